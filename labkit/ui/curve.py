"""The time of a sweep over one of its controls, against the copy ceiling."""

import math
from functools import lru_cache
from typing import NamedTuple

from matplotlib.ticker import LogLocator, MaxNLocator

from labkit.bench.report import microseconds
from labkit.ui.colours import BLUE, GREY, INK, RED
from labkit.ui.picture import Picture, Sheet, centred

WIDTH = 3.7  # inches
_LOGARITHMIC = 10  # from this ratio of the slowest time to the fastest


class Point(NamedTuple):
    label: str
    us: float | None
    copy_us: float | None


@lru_cache(256)
def curve(control: str, points: tuple[Point, ...], chosen: int) -> Picture:
    """Draw the points, with a ring round the `chosen` one. At least one must have a time."""
    timed = {point.label: point.us for point in points if point.us}
    title = _verdict(control, [point for point in points if point.us])
    sheet = Sheet(title, 1.15, width=WIDTH)
    axes = sheet.panel(0.78, 0.02, WIDTH - 0.88, 1.0)
    times, copies = ([us or math.nan for us in row] for row in list(zip(*points, strict=True))[1:])
    edges = [x - 0.5 for x in range(len(points) + 1)]
    axes.hlines(copies, edges[:-1], edges[1:], color=INK, ls=":", lw=1.2)
    axes.plot(times, "o-", color=BLUE, ms=4)
    axes.plot(chosen, times[chosen], "o", mec=RED, mfc="none", ms=11, mew=1.6)
    known = [us for us in times + copies if not math.isnan(us)]
    if max(known) > _LOGARITHMIC * min(known):
        axes.set(yscale="log", ylim=(min(known) / 2.5, max(known) * 1.8))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=8))
        axes.minorticks_off()
    else:
        axes.set_ylim(0, max(known) * 1.2)
        axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.yaxis.set_major_formatter("{x:,g}")
    sheet.text(WIDTH - 0.1, 1.25, "····· copy ceiling", size=8, ha="right")
    for x, point in enumerate(points):
        if not point.us:
            at = axes.get_xaxis_transform()
            centred(axes, x, 0.5, "no time", 10, transform=at, rotation=90, color=GREY)
    labels = [point.label for point in points]
    crowded = max(map(len, labels)) * len(labels) > 42
    axes.set_xticks(range(len(points)), labels, parse_math=False, size=6.2 if crowded else 8.5)
    axes.set_xlabel(control, labelpad=1, x=0.4, parse_math=False)
    axes.set(xlim=(edges[0], edges[-1]), ylabel="time in µs")
    listed = ", ".join(f"{microseconds(us)} µs at {label}" for label, us in timed.items())
    return Picture(title, sheet.finish().png, (f"The time over {control}: {listed}.",))


def _verdict(control: str, timed: list[Point]) -> str:
    if len(timed) == 1:
        return f"Only {control} = {timed[0].label} has a time"
    copies = [point.copy_us or 1 for point in timed]
    resized = max(copies) > 1.2 * min(copies)  # this control changes how much there is to move
    cost = {
        p.label: (p.us or 0) / (c if resized else 1) for p, c in zip(timed, copies, strict=True)
    }
    best = min(cost, key=cost.__getitem__)
    if max(cost.values()) <= 1.05 * cost[best]:
        return f"{control} matters by under 5%"
    return f"{'Least time per byte' if resized else 'Fastest'}: {control} = {best}"
