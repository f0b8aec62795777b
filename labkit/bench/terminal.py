"""Records and entries as the lines that `labkit bench` prints."""

import re
import textwrap

from labkit.bench import report
from labkit.bench.book import Record
from labkit.bench.cases import TARGET_CARD, Case
from labkit.bench.entries import Entry

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def record_line(record: Record, case: Case | None) -> str:
    config = " ".join(f"{key}={value}" for key, value in sorted((record.config or {}).items()))
    if record.status != "ok":
        return f"  {record.method:23} {record.status}: {record.reason}  {config}".rstrip()
    remark = record.origin if record.role == "ceiling" else config or _verdict(record, case)
    spread = (
        f"{record.p10_us:.1f} to {record.p90_us:.1f}" if record.p10_us and record.p90_us else ""
    )
    return f"  {record.method:24}{report.cell(record):>22}  {spread:>20}  {remark}".rstrip()


def _verdict(record: Record, case: Case | None) -> str:
    """A target is for a case's first method, on the problem and the card that it was set for."""
    if not (case and case.target and record.ratio):
        return ""
    if (record.method, record.title, record.card) != (
        case.methods[0].name,
        case.title,
        TARGET_CARD,
    ):
        return ""
    return f"target {case.target:.2f}×: {'met' if record.ratio <= case.target else 'MISSED'}"


def entry_lines(entry: Entry, case: Case | None, sweep: bool) -> str:
    records = entry.records if sweep else report.best(entry.records)
    lines = [f"{entry.name}: {entry.first.title}", f"  {entry.when}, {entry.first.card}"]
    lines += [f"  {entry.gap}"] * bool(entry.gap)
    lines += [record_line(record, case) for record in records]
    for label, text in (("prediction", entry.prediction), ("note", entry.note)):
        if text:
            lines.append(f"  {label}: {textwrap.indent(text, '    ').lstrip()}")
    # A book may come from someone else, so its text must not steer the terminal.
    return _CONTROLS.sub("?", "\n".join(lines))
