"""Charts of benchmark runs."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from labkit.bench import Record, report
from labkit.bench.labbook.comparisons import Comparison
from labkit.ui.colours import BLUE, GREEN, GREY, INK, ORANGE, PALE, SKY
from labkit.ui.picture import WIDTH, Picture, Sheet, centred

_ROLES = {
    "labkit": (BLUE, "labkit, untuned"),
    "lesson": (SKY, "this chapter's kernels, tuned"),
    "peer": (ORANGE, "PyTorch and others"),
    "reader": (GREEN, "yours"),
}
_CLOCKS = {
    "device": "Device time from a flushed cache",
    "held": "Device time from a flushed cache",
    "graph": "Time per call inside a CUDA graph, cache warm",
    "wall": "Host time per eager call, cache warm",
    "enqueue": "Host time to queue one call, which says nothing of the kernel",
}
_BAR, _CELL = 0.27, 0.32  # inches, for a method and for a row of a sweep
_MOST_ROWS, _MOST_COLUMNS = 40, 12  # more than this cannot be read


def run_chart(
    run: Sequence[Record],
    swept: str | None = None,
    against: Sequence[Record] = (),
    remarks: Sequence[str] = (),
) -> Picture:
    """Every method against the copy and, below, one method at each of its block sizes.

    The methods of the run `against` are drawn as thin bars, and its sweep under this one's.
    """
    first = run[0]
    ceiling = bool(first.copy_us)
    ours, others = _by_method(run, ceiling), _by_method(against, ceiling)
    methods = list(ours | others)
    sweeps, no_sweep = _sweeps(run, against, swept)
    notes = [*_notes(ours, others), *no_sweep, *filter(None, remarks)]
    if len(methods) > _MOST_ROWS:
        notes.append(f"Only the first {_MOST_ROWS} of {len(methods):,} methods are drawn.")
    labels = {method: _wrapped(method, 36) for method in methods[:_MOST_ROWS]}
    lines = [line for label in labels.values() for line in label.split("\n")]
    left = max(1.9, 0.3 + 0.08 * max(map(len, lines)))
    bars = _BAR * len(labels) * (1.4 if len(lines) > len(labels) else 1.25 if others else 1)
    heights = [_CELL * len(_grid(sweep)[0]) for sweep in sweeps.values()]

    title = f"{_cut(first.title, 200)}: {_cut(report.verdict(run), 200)}"
    height = bars + 1.0 + sum(heights) + 0.95 * len(heights)
    sheet = Sheet(title, height, [_cut(note, 400) for note in notes])
    _bars(sheet.panel(left, 0.1, 8.8 - left, bars), labels, ours, others, ceiling)
    top = bars + 1.0
    for (whose, sweep), rows in zip(sweeps.items(), heights, strict=True):
        heading = f"{whose} by block size, in µs (darker is slower; the best is bold)"
        _heat(sheet.panel(1.9, top, min(6.9, 1.3 * len(_grid(sweep)[1])), rows, heading), sweep)
        top += rows + 0.95
    legend: dict[str, str | Artist] = {}
    if ceiling:
        legend["the copy ceiling"] = Line2D([], [], color=INK, ls=":")
    legend |= {_ROLES[r.role][1]: _ROLES[r.role][0] for r in ours.values() if r.role in _ROLES}
    legend |= {"the other run": INK} if others else {}
    with warnings.catch_warnings():  # a name in a script that the font lacks is whole in the text
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        return sheet.finish(legend)


def comparison_chart(comparison: Comparison, remarks: Sequence[str] = ()) -> Picture:
    """An entry's chart, as the explorers, the lab book's view and an exported page all draw it."""
    entry, other, swept, remark = comparison
    run, against = entry.to_show, other.to_show if other else ()
    swept = swept or next(iter(swept_methods(run + against)), None)
    gaps = entry.gap, f"The other run: {other.gap}" if other and other.gap else ""
    return run_chart(run, swept, against, [*gaps, remark, *remarks])


def chart_html(comparison: Comparison) -> str:
    return comparison_chart(comparison).as_html()


def swept_methods(records: Iterable[Record]) -> list[str]:
    """The methods that were measured at block sizes of their own, the reader's first."""
    swept = sorted((r for r in records if r.config), key=lambda r: r.role != "reader")
    return list(dict.fromkeys(record.method for record in swept))


def _by_method(run: Sequence[Record], ceiling: bool) -> dict[str, Record]:
    best = [r for r in report.best(run) if ceiling or r.role != "ceiling"] or run
    return {record.method: record for record in best}


def _notes(ours: Mapping[str, Record], others: Mapping[str, Record]) -> list[str]:
    first, other = next(iter(ours.values())), next(iter(others.values()), None)
    notes = [
        f"{first.origin}. {_CLOCKS.get(first.clock, first.clock)}: the median, with a black line "
        "from the 10th to the 90th percentile."
    ]
    if other:
        notes.append(f"The other run, in thin bars and after “against”: {other.origin}.")
        if (other.title, other.clock) != (first.title, first.clock):
            notes.append(f"It is of another problem: {other.title}, on the {other.clock} clock.")
        if only_ours := [method for method in ours if method not in others]:
            notes.append(f"The other run did not try {'; '.join(only_ours)}.")
    for where, records in (("", ours), ("In the other run, ", others)):
        by_reason: dict[tuple[str, str | None], list[str]] = {}
        for record in list(records.values())[:_MOST_ROWS]:
            if record.status != "ok":
                by_reason.setdefault((record.status, record.reason), []).append(record.method)
        for (status, reason), methods in by_reason.items():
            verb = "is" if len(methods) == 1 else "are"
            who = methods[0] if len(methods) == 1 else f"{len(methods)} methods"
            notes.append(f"{where}{who} {verb} {status}: {reason}")
    return notes


def _sweeps(
    run: Sequence[Record], against: Sequence[Record], swept: str | None
) -> tuple[dict[str, list[Record]], list[str]]:
    """The sweeps to draw, by heading, and why any is not drawn."""
    sweeps, notes = {}, []
    name = _cut(swept or "", 30)
    sides = [(run, "This run", name), (against, "The other run", "the other run")]
    for records, whose, heading in sides:
        if not (records and swept):
            continue
        sweep = [r for r in records if r.method == swept and r.config]
        if not sweep:
            notes.append(f"{whose} has no sweep of {swept} over block sizes.")
            continue
        rows, columns, *_ = _grid(sweep)
        if len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
            notes.append(f"{whose} has too many block sizes to draw; they are in the table.")
        else:
            sweeps[heading] = sweep
    return sweeps, notes


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _wrapped(name: str, width: int) -> str:
    """A name on two lines if need be, broken after an underscore or a space."""
    if len(name) <= width:
        return " ".join(name.split())
    end = max(name.rfind("_", 0, width), name.rfind(" ", 0, width)) + 1 or width
    return "\n".join(" ".join(line.split()) for line in (name[:end], _cut(name[end:], width)))


def growth_chart(runs: Mapping[int, Sequence[Record]], label: str, title: str) -> Picture:
    """Each method's time against the size, both on logarithmic axes."""
    times: dict[str, dict[int, float]] = {}
    for size, run in runs.items():
        for record in report.best(run):
            if record.median_us:
                times.setdefault(record.method, {})[size] = record.median_us
    first = next(iter(runs.values()))[0]
    sheet = Sheet(title, 3.9, [f"{first.origin}. {_CLOCKS.get(first.clock, first.clock)}."])
    axes = sheet.panel(0.8, 0.1, 7.6, 2.9)
    # Methods may tie, so one that could hide another has a hollow marker and a dashed line.
    styles = [(INK, ":"), (SKY, "s-"), (BLUE, "o-"), (ORANGE, "D--"), (GREEN, "^-")]
    for points, (colour, style) in zip(times.values(), cycle(styles)):
        hollow = "none" if "--" in style else colour
        axes.loglog(*zip(*points.items(), strict=True), style, c=colour, mfc=hollow)
    axes.set_xticks(list(runs), [str(size) for size in runs])
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(axis="y", color=PALE)
    axes.set(xlabel=label, ylabel="time in µs (logarithmic)")
    return sheet.finish(dict(zip(times, axes.lines, strict=True)))


def _bars(
    axes: Axes,
    labels: Mapping[str, str],
    ours: Mapping[str, Record],
    others: Mapping[str, Record],
    ceiling: bool,
) -> None:
    times = [(ours[m].median_us or 0) if m in ours else 0 for m in labels]
    rivals = [(others[m].median_us or 0) if m in others else 0 for m in labels]
    timed = [us for us in times if us] or [us for us in rivals if us] or [1]
    copy = (next(iter(ours.values())).copy_us if ceiling else None) or min(timed)
    # One very slow peer must not flatten the differences that matter.
    limit = min(max(*timed, copy), max(5 * copy, 1.5 * float(np.median(timed))))
    limit = max(limit, min(max(rivals), 2 * limit))
    colours = [_ROLES.get((ours.get(m) or others[m]).role, (GREY, ""))[0] for m in labels]
    rows = np.arange(len(labels))
    axes.barh(rows, np.minimum(times, limit), 0.5 if others else 0.7, color=colours)
    if others:
        axes.barh(rows + 0.37, np.minimum(rivals, limit), 0.12, color=INK)
    for y, method in enumerate(labels):
        record = ours.get(method)
        label = report.cell(record, ceiling) or "not in this run"
        p10, p90 = (record.p10_us or 0, record.p90_us or 0) if record else (0, 0)
        if times[y] > limit:
            axes.plot(limit * 0.985, y, ">", color="white", ms=6)
            label += "" if others else ", off the scale"
        elif times[y]:
            axes.hlines(y, min(p10, limit), min(p90, limit), color=INK, lw=1.5)
        if method in others:
            label += f", against {report.cell(others[method], ceiling)}"
        if rivals[y] > limit:
            axes.plot(limit, y + 0.37, ">", color=INK, ms=5)
        end = min(max(times[y], rivals[y], p90, copy if ceiling else 0), limit)
        axes.text(end + limit * 0.015, y, label, va="center", size=9, color=INK, parse_math=False)
    if ceiling:
        axes.axvline(copy, color=INK, ls=":", lw=1)
    axes.set_yticks(rows, list(labels.values()), size=9, parse_math=False)
    # The scale ends with the longest bar. Past that there is only room for the labels.
    axes.set_xticks([t for t in MaxNLocator(6).tick_values(0, limit) if 0 <= t <= limit])
    axes.spines["bottom"].set_bounds(0, limit)
    for_labels = (3.5 if others else 2.45) / (axes.get_position().width * WIDTH)
    axes.set(xlim=(0, limit / (1 - for_labels)), ylim=(len(labels) - 0.45, -0.5))
    brackets = "; in brackets, the time over that of the copy" if ceiling else ""
    axes.set_xlabel(f"time in µs (shorter is better){brackets}", loc="left")


def _grid(sweep: Sequence[Record]) -> tuple[list[tuple[int, ...]], list[int], list[str], str]:
    """Rows, columns and their names: the last setting that varies runs across."""
    configs = [r.config or {} for r in sweep]
    names = sorted({name for config in configs for name in config})
    varying = [n for n in names if len({config.get(n) for config in configs}) > 1] or names[:1]
    *down, across = varying
    rows = sorted({tuple(config.get(n, 0) for n in down) for config in configs})
    return rows, sorted({config.get(across, 0) for config in configs}), down, across


def _heat(axes: Axes, sweep: Sequence[Record]) -> None:
    rows, columns, down, across = _grid(sweep)
    fastest = min((r.median_us for r in sweep if r.median_us), default=1.0)
    darkest = max([1.2, *(math.log2(r.median_us / fastest) for r in sweep if r.median_us)])
    shade = np.full((len(rows), len(columns)), np.nan)
    for record in sweep:
        config = record.config or {}
        y = rows.index(tuple(config.get(name, 0) for name in down))
        x = columns.index(config.get(across, 0))
        us = record.median_us
        shade[y, x] = math.log2(us / fastest) if us else np.nan
        ink = "white" if shade[y, x] > 0.62 * darkest else INK
        text = report.microseconds(us) if us else record.status
        centred(axes, x, y, text, color=ink, weight="bold" if us == fastest else "normal")
    axes.imshow(shade, cmap="Greys", vmin=-0.1 * darkest, vmax=1.2 * darkest, aspect="auto")
    axes.set_xticks(range(len(columns)), [str(value) for value in columns])
    axes.set_yticks(range(len(rows)), [", ".join(map(str, row)) for row in rows])
    axes.set_xlabel(across, parse_math=False)
    # Level, since the names can be longer than the panel is high.
    axes.set_ylabel(",\n".join(down), rotation=0, ha="right", va="center", parse_math=False)
    axes.yaxis.labelpad = 8
    axes.spines[:].set_visible(False)
