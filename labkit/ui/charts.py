"""Charts of benchmark runs."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator

from labkit.bench import Record, report
from labkit.ui.picture import BLUE, GREEN, GREY, INK, ORANGE, PALE, SKY, Picture, Sheet

_ROLES = {
    "ceiling": (GREY, "the copy ceiling"),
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
_BAR = 0.27  # inches


def run_chart(
    run: Sequence[Record],
    swept: str | None = None,
    ceiling: bool = True,
    against: Sequence[Record] = (),
    remarks: Sequence[str] = (),
) -> Picture:
    """Every method against the copy and, below, one method at each of its block sizes.

    The methods of the run `against` are drawn as thin bars under those of the same name.
    """
    best = [r for r in report.best(run) if ceiling or r.role != "ceiling"] or list(run)
    sweep = [r for r in run if r.method == swept and r.config]
    first = run[0]
    notes = [
        f"{first.origin}. {_CLOCKS.get(first.clock, first.clock)}: the median, with a black line "
        "from the 10th to the 90th percentile.",
        *(f"{r.method} is {r.status}: {r.reason}" for r in best if r.status != "ok"),
        *remarks,
    ]
    others = {r.method: r for r in report.best(against) if r.median_us}
    if others:
        notes.insert(1, f"The other run, in thin bars and after “against”: {against[0].origin}.")
    bars = _BAR * len(best) * (1.25 if others else 1)
    grid = _grid(sweep) if sweep else None
    below = 0.32 * len(grid[0]) + 0.95 if grid else 0
    sheet = Sheet(f"{first.title}: {_verdict(best)}", bars + below + 1.0, notes)
    _bars(sheet.panel(1.9, 0.1, 6.9, bars), best, ceiling, others)
    if grid:
        title = f"{swept} by block size, in µs (darker is slower; the best is bold)"
        _heat(
            sheet.panel(1.9, bars + 1.0, min(6.9, 1.3 * len(grid[1])), below - 0.95, title), sweep
        )
    roles = dict.fromkeys(r.role for r in best if r.role in _ROLES and r.role != "ceiling")
    entries: list[Artist] = [Patch(color=_ROLES[role][0], label=_ROLES[role][1]) for role in roles]
    entries += [Patch(color=INK, label="the other run")] * bool(others)
    line = Line2D([], [], color=INK, ls=":", label=_ROLES["ceiling"][1])
    sheet.legend([line, *entries] if ceiling else entries)
    return sheet.finish()


def _verdict(records: Sequence[Record]) -> str:
    times = {r.method: r.median_us for r in records if r.median_us and r.role != "ceiling"}
    leaders = [method for method, us in times.items() if us <= 1.02 * min(times.values())]
    if len(leaders) > 1:
        return f"the fastest {len(leaders)} are within 2%"
    return f"{leaders[0]} is fastest" if leaders else "no result"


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
    for (method, points), (colour, style) in zip(times.items(), cycle(styles)):
        hollow = "none" if "--" in style else colour
        axes.loglog(*zip(*points.items(), strict=True), style, c=colour, mfc=hollow, label=method)
    axes.set_xticks(list(runs), [str(size) for size in runs])
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(axis="y", color=PALE)
    axes.set(xlabel=label, ylabel="time in µs (logarithmic)")
    sheet.legend(axes.lines)
    return sheet.finish()


def _bars(
    axes: Axes, records: Sequence[Record], ceiling: bool, others: Mapping[str, Record]
) -> None:
    times = [r.median_us or 0 for r in records]
    copy = (records[0].copy_us if ceiling else min(filter(None, times), default=0)) or 1
    # One very slow peer must not flatten the differences that matter.
    limit = min(max(*times, copy), max(5 * copy, 1.5 * float(np.median(times))))
    colours = [_ROLES.get(r.role, _ROLES["peer"])[0] for r in records]
    rivals = [(others[r.method].median_us or 0) if r.method in others else 0 for r in records]
    limit = max(limit, min(max(rivals), 2 * limit))
    rows = np.arange(len(records))
    axes.barh(rows, np.minimum(times, limit), 0.5 if others else 0.7, color=colours)
    if others:
        axes.barh(rows + 0.37, np.minimum(rivals, limit), 0.12, color=INK)
    for y, record in enumerate(records):
        label = report.cell(record, ceiling)
        if record.median_us and record.median_us > limit:
            axes.plot(limit * 0.985, y, ">", color="white", ms=6)
            label += "" if others else ", off the scale"
        elif record.median_us:
            axes.hlines(y, record.p10_us or 0, min(record.p90_us or 0, limit), color=INK, lw=1.5)
        if rivals[y]:
            label += f", against {report.cell(others[record.method], ceiling)}"
        if rivals[y] > limit:
            axes.plot(limit, y + 0.37, ">", color=INK, ms=5)
        end = min(max(times[y], rivals[y], record.p90_us or 0, copy), limit)
        axes.text(end + limit * 0.015, y, label, va="center", size=9, color=INK, parse_math=False)
    if ceiling:
        axes.axvline(copy, color=INK, ls=":", lw=1)
    axes.set_yticks(range(len(records)), [r.method for r in records], size=9, parse_math=False)
    # The scale ends with the longest bar. Past that there is only room for the labels.
    axes.set_xticks([t for t in MaxNLocator(6).tick_values(0, limit) if 0 <= t <= limit])
    axes.spines["bottom"].set_bounds(0, limit)
    axes.set(xlim=(0, limit * (2.05 if others else 1.55)), ylim=(len(records) - 0.45, -0.5))
    brackets = "; in brackets, the time over that of the copy" * ceiling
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
        axes.text(
            x,
            y,
            report.microseconds(us) if us else record.status,
            ha="center",
            va="center",
            size=9,
            parse_math=False,
            color="white" if shade[y, x] > 0.62 * darkest else INK,
            weight="bold" if us == fastest else "normal",
        )
    axes.imshow(shade, cmap="Greys", vmin=-0.1 * darkest, vmax=1.2 * darkest, aspect="auto")
    axes.set_xticks(range(len(columns)), [str(value) for value in columns])
    axes.set_yticks(range(len(rows)), [", ".join(map(str, row)) for row in rows])
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(", ".join(down), parse_math=False)
    axes.spines[:].set_visible(False)
