"""A lab book's entries as HTML, for the widgets and the exported page. Text stays text."""

from collections.abc import Sequence
from html import escape

from labkit.bench import Record, report
from labkit.bench.entries import Entry
from labkit.ui.charts import settings, verdict
from labkit.ui.picture import GREY, RED

# No colour is set for text or ground, so these read in a light theme and a dark one.
STYLE = f"""<style>
.labkit-entry, .labkit-numbers {{ line-height: 1.4; overflow-wrap: anywhere; text-align: left }}
.labkit-row {{ border-top: 1px solid {GREY}88 }}
.labkit-entry {{ padding: 6px 0 }}
.labkit-entry .words {{ display: grid; grid-template-columns: 2fr 3fr; gap: 2px 16px }}
.labkit-entry .words > div {{ white-space: pre-wrap; margin-top: 4px }}
.labkit-entry .words > .note {{ grid-column: span 2 }}
.labkit-entry .faint {{ opacity: 0.75 }}
.labkit-entry .gap {{ border-left: 4px solid {RED}; padding-left: 8px; margin-top: 4px }}
.labkit-numbers summary {{ cursor: pointer; display: list-item }}
.labkit-numbers table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
.labkit-numbers :is(td, th) {{ padding: 2px 16px 2px 0; border-bottom: 1px solid {GREY}55 }}
</style>"""
_NO_MATHS = "tex2jax_ignore mathjax_ignore"  # or Jupyter would typeset a note's dollar signs


def summary(entry: Entry) -> str:
    """The case, when and where, the prediction beside the result, and the note."""
    first = entry.first
    where = " · ".join([entry.when, first.card, entry.name, f"entry {first.run[:6]}"])
    prediction = escape(entry.prediction) or '<span class="faint">none</span>'
    gap = f'<div class="gap">{entry.gap}</div>' if entry.gap else ""
    note = f'<div class="note"><b>Note:</b> {escape(entry.note)}</div>' if entry.note else ""
    return (
        f'<div class="labkit-entry {_NO_MATHS}">'
        f'<div role="heading" aria-level="2"><b>{escape(first.title)}</b></div>'
        f'<div class="faint">{escape(where)}</div>{gap}<div class="words">'
        f"<div><b>Prediction:</b> {prediction}</div>"
        f"<div><b>Result:</b> {escape(_result(entry.records))}</div>{note}</div></div>"
    )


def _result(run: Sequence[Record]) -> str:
    """The verdict, the best time, and how the reader's own methods did."""
    best = [r for r in report.best(run) if r.role != "ceiling"]
    fastest = min((r for r in best if r.median_us), key=lambda r: r.median_us or 0, default=None)
    lines = [verdict(run)]
    if fastest:
        named = "" if fastest.method in lines[0] else f"{fastest.method}, "
        lines[0] += f": {named}{_time(fastest)}"
    own = [r for r in best if r.role == "reader" and r is not fastest]
    return "\n".join([*lines, *(f"{r.method}: {_time(r)}" for r in own)])


def _time(record: Record) -> str:
    return report.cell(record).replace("×)", "× the copy)")


def numbers(entry: Entry, other: Entry | None = None) -> str:
    """Every measurement behind a chart, in a table that unfolds and can be copied."""
    sides = [{(r.method, settings(r)): r for r in e.records} for e in (entry, other) if e]
    header = ["method", "block sizes", "median time (over the copy's)", "the other run"]
    rows = [_row("th", header[: 2 + len(sides)])]
    for key in dict.fromkeys(key for side in sides for key in side):
        rows.append(_row("td", [*key, *(_outcome(side.get(key)) for side in sides)]))
    return (
        f'<details class="labkit-numbers {_NO_MATHS}"><summary>The numbers, as text</summary>'
        f"<table>{''.join(rows)}</table></details>"
    )


def _outcome(record: Record | None) -> str:
    return report.cell(record) + (f": {record.reason}" if record and record.reason else "")


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def counted(entries: Sequence[Entry]) -> str:
    return "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"
