"""All the settings of one problem side by side, fastest first."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from labkit._tables import counted
from labkit.bench.report import microseconds
from labkit.bench.sweep import Setting
from labkit.ui.colours import BLUE, ORANGE
from labkit.ui.explorer import small_print

_STYLE = """<style>
.labkit-ranking {max-height: 430px; overflow: auto; font-size: 11.5px}
.labkit-ranking table {border-collapse: collapse; margin: 0; width: 100%; table-layout: auto}
.labkit-ranking :is(td, th) {padding: 1px 4px; text-align: right; white-space: nowrap}
.labkit-ranking th {position: sticky; top: 0; background: var(--jp-layout-color1, white)}
.labkit-ranking :is(td, th):last-child {text-align: left}
.labkit-ranking .labkit-chosen {font-weight: bold; background: rgb(128 128 128 / 25%)}
</style>"""
_FILLS = BLUE, f"repeating-linear-gradient(135deg, {ORANGE} 0 3px, transparent 3px 5px)"


class Row(NamedTuple):
    """One setting of an explorer's ranking. Its times are in microseconds."""

    setting: Setting
    measured: float | None
    estimate: float | None
    limited_by: str | None
    absent: str  # why it has no estimate: "fails", "no estimate", or "…" if that is still to come


def ranked(rows: Iterable[Row]) -> list[Row]:
    """Measured settings come first, by their times, and then the others, by their estimates."""
    return sorted(rows, key=lambda r: (r.measured or math.inf, r.estimate or math.inf, r.absent))


def as_html(rows: Sequence[Row], names: Sequence[str], chosen: Setting) -> str:
    """A table with a column for each of the controls that have these `names`."""
    is_measured = any(row.measured for row in rows)
    times = [us for row in rows for us in (row.measured, row.estimate) if us] or [1]
    longest = min(max(times), 10 * min(times))  # one very slow setting must not flatten the rest

    def line(row: Row) -> str:
        both = (row.measured, row.estimate)
        bars = "".join(
            f'<div style="height: 5px; margin: 1px 0; width: {50 * min(us / longest, 1):.0f}px; '
            f'background: {fill}"></div>'
            for us, fill in zip(both, _FILLS, strict=True)
            if us
        )
        figures = [microseconds(us) if us else "" for us in both[not is_measured :]]
        texts = [*(str(row.setting[name]) for name in names), *figures]
        cells = [*map(html.escape, texts), bars, row.limited_by or row.absent]
        is_chosen = all(str(row.setting[name]) == str(chosen[name]) for name in names)
        mark = ' class="labkit-chosen"' if is_chosen else ""
        return f"<tr{mark}>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"

    columns = ["measured", "estimate"] if is_measured else ["estimate"]
    header = "".join(f"<th>{html.escape(x)}</th>" for x in [*names, *columns, "", "limited by"])
    title = f"{counted(len(rows), 'setting')}, fastest first, in µs"
    if left := sum(row.absent == "…" for row in rows):
        title += f" ({left:,} still to estimate)"
    table = f"<table><tr>{header}</tr>{''.join(map(line, rows))}</table>"
    return f'{_STYLE}{small_print(title, bold=True)}<div class="labkit-ranking">{table}</div>'
