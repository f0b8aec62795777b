"""An entry as text for the terminal, and as HTML for the widgets and the exported page.

A book may come from someone else, so what it holds is never taken as markup or control codes.
"""

import textwrap
from collections.abc import Sequence
from html import escape

from labkit._tables import as_html, printable
from labkit.bench import report
from labkit.bench.cases import Case
from labkit.bench.labbook.entries import SHIPPED, Entry
from labkit.bench.labbook.records import Record

# No colour is set for text or ground, so these read in a light theme and a dark one.
STYLE = """<style>
.labkit-entry, .labkit-numbers { line-height: 1.4; overflow-wrap: anywhere; text-align: left }
.labkit-row { border-top: 1px solid #8a8a8a88 }
.labkit-entry { padding: 6px 0 }
.labkit-entry .words { display: grid; grid-template-columns: 2fr 3fr; gap: 2px 16px }
.labkit-entry .words > div { white-space: pre-wrap; margin-top: 4px }
.labkit-entry .words > .note { grid-column: span 2 }
.labkit-entry .faint { opacity: 0.75 }
.labkit-entry .gap { border-left: 4px solid #D55E00; padding-left: 8px; margin-top: 4px }
.labkit-numbers summary { cursor: pointer; display: list-item }
.labkit-numbers table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.labkit-numbers :is(td, th) { padding: 2px 16px 2px 0; border-bottom: 1px solid #8a8a8a55 }
</style>"""
_OURS = "labkit's recording"  # marks a run that the reader saved, and did not measure
_NO_MATHS = "tex2jax_ignore mathjax_ignore"  # or Jupyter would typeset a note's dollar signs


def as_text(entry: Entry, case: Case | None, sweep: bool) -> str:
    """The entry as `labkit bench --book` prints it. With `sweep`, it has every block size."""
    records = entry.to_show if sweep else report.best(entry.to_show)
    lines = [f"{entry.name}: {entry.first.title}", f"  {entry.when}, {_card(entry)}"]
    lines += [f"  {entry.gap}"] if entry.gap else []
    lines += [report.line(record, case) for record in records]
    for heading, text in (("prediction", entry.prediction), ("note", entry.note)):
        if text:
            indented = textwrap.indent(text.expandtabs(), "    ").lstrip()
            lines += f"  {heading}: {indented}".split("\n")
    return "\n".join(map(printable, lines))


def label(entry: Entry) -> str:
    """One line for a menu. It depends on no other entry, so joining books does not change it."""
    first = entry.first
    if entry.source == SHIPPED:
        return f"{SHIPPED}: {first.card}, {first.date[:10]}"
    words = " ".join(" ".join(w.note or w.prediction or "" for w in entry.words).split())
    quoted = f" “{words[:40]}{'…' if len(words) > 40 else ''}”" if words else ""
    about = f"{_card(entry)}, {entry.when}{', incomplete' if entry.gap else ''}"
    return f"{entry.source}: {about} [{first.run[:6]}]{quoted}"


def _card(entry: Entry) -> str:
    return f"{_OURS} on {entry.first.card}" if entry.is_ours else entry.first.card


def summary(entry: Entry) -> str:
    """The case, when and where, the prediction beside the result, and the note."""
    first = entry.first
    where = " · ".join([entry.when, _card(entry), entry.name, f"entry {first.run[:6]}"])
    prediction = escape(entry.prediction) or '<span class="faint">none</span>'
    gap = f'<div class="gap">{entry.gap}</div>' if entry.gap else ""
    note = f'<div class="note"><b>Note:</b> {escape(entry.note)}</div>' if entry.note else ""
    return (
        f'<div class="labkit-entry {_NO_MATHS}">'
        f'<div role="heading" aria-level="2"><b>{escape(first.title)}</b></div>'
        f'<div class="faint">{escape(where)}</div>{gap}<div class="words">'
        f"<div><b>Prediction:</b> {prediction}</div>"
        f"<div><b>Result:</b> {escape(_result(entry.to_show))}</div>{note}</div></div>"
    )


def _result(run: Sequence[Record]) -> str:
    """The verdict, the best time, and how the reader's own methods did."""
    lines, ahead = [report.verdict(run)], report.leaders(run)
    if ahead:
        named = f"{ahead[0].method}, " if len(ahead) > 1 else ""
        lines[0] += f": {named}{report.cell(ahead[0], unit='× the copy')}"
    own = [r for r in report.best(run) if r.role == "reader" and r not in ahead[:1]]
    return "\n".join([*lines, *(f"{r.method}: {report.cell(r, unit='× the copy')}" for r in own)])


def numbers(entry: Entry, other: Entry | None = None) -> str:
    """Every measurement behind a chart, in a table that unfolds and can be copied."""
    sides = [{(r.method, report.block_sizes(r)): r for r in e.to_show} for e in (entry, other) if e]
    ratios = " (over the copy's)" if any(r.ratio for side in sides for r in side.values()) else ""
    header = ["method", "block sizes", f"median time{ratios}", "the other run"]
    keys = dict.fromkeys(key for side in sides for key in side)
    rows = [[*key, *(_outcome(side.get(key)) for side in sides)] for key in keys]
    return (
        f'<details class="labkit-numbers {_NO_MATHS}"><summary>The numbers, as text</summary>'
        f"{as_html(header[: 2 + len(sides)], rows)}</details>"
    )


def _outcome(record: Record | None) -> str:
    return report.cell(record) + (f": {record.reason}" if record and record.reason else "")
