"""The time of a sweep over one of its controls: measured, estimated, or both."""

import math
import textwrap
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from matplotlib.ticker import LogLocator, MaxNLocator

from labkit.bench.report import microseconds
from labkit.ui.colours import BLUE, GREY, INK, ORANGE, RED
from labkit.ui.picture import COLUMN, Picture, Sheet, centred

_LOGARITHMIC = 10  # from this ratio of the slowest time to the fastest
_CHARACTERS = 40  # of the labels, that fit side by side under the curve


class Point(NamedTuple):
    label: str
    us: float | None = None  # measured
    yardstick_us: float | None = None
    estimate: float | None = None
    bytes: int = 0  # of its problem
    absent: str = ""  # what to write in its place, if it has no time of either kind
    yardstick: str = ""  # the name of what it is held against, such as the copy ceiling


@lru_cache(256)
def curve(control: str, points: tuple[Point, ...], chosen: int, cards: tuple[str, str]) -> Picture:
    """Draw the points, with a ring round the `chosen` one. At least one must have a time.

    `cards` are the names of the card that was measured, and of the one that was estimated.
    """
    title = _verdict(control, points)
    labels, style, below = _fitted([point.label for point in points])
    sheet = Sheet(title, 1.22 + below, width=COLUMN)
    axes = sheet.panel(0.78, 0.08, COLUMN - 0.88, 0.98)
    times = [point.us or math.nan for point in points]
    yardsticks = [point.yardstick_us or math.nan for point in points]
    against = max(point.yardstick for point in points)
    estimates = [point.estimate or math.nan for point in points]
    edges = [x - 0.5 for x in range(len(points) + 1)]
    legend = {
        f"{cards[0]}, measured": axes.plot(times, "o-", color=BLUE, ms=4, zorder=3)[0],
        f"{cards[1]}, estimate": axes.plot(estimates, "D--", c=ORANGE, mfc="white", ms=4.5)[0],
        against: axes.hlines(yardsticks, edges[:-1], edges[1:], color=INK, ls=":", lw=1.2),
    }
    drawn = [not all(map(math.isnan, row)) for row in (times, estimates, yardsticks)]
    legend = {name: line for (name, line), on in zip(legend.items(), drawn, strict=True) if on}
    axes.legend(
        legend.values(), legend, loc="lower right", bbox_to_anchor=(1.03, 0.93), ncols=3,
        frameon=False, fontsize=8, handlelength=1.7, handletextpad=0.4, columnspacing=0.9,
    )  # fmt: skip
    ringed = points[chosen].us or estimates[chosen]
    axes.plot(chosen, ringed, "o", mec=RED, mfc="none", ms=11, mew=1.6, zorder=4)
    known = [us for us in times + yardsticks + estimates if not math.isnan(us)]
    if max(known) > _LOGARITHMIC * min(known):
        axes.set(yscale="log", ylim=(min(known) / 2.5, max(known) * 1.8))
        subs = (1,) if max(known) > 200 * min(known) else (1, 3)
        axes.yaxis.set_major_locator(LogLocator(subs=subs, numticks=8))
        axes.minorticks_off()
    else:
        axes.set_ylim(0, max(known) * 1.2)
        axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.yaxis.set_major_formatter("{x:,g}")
    for x, point in enumerate(points):
        if not (point.us or point.estimate):
            at = axes.get_xaxis_transform()
            centred(axes, x, 0.5, point.absent, 9, transform=at, rotation=90, color=GREY)
    axes.set_xticks(range(len(points)), labels, parse_math=False, **style)
    axes.set_xlabel(control, labelpad=1, parse_math=False)
    axes.set(xlim=(edges[0], edges[-1]), ylabel="time in µs")
    lists = {
        "The time": [f"{microseconds(p.us)} µs at {p.label}" for p in points if p.us],
        "The estimate": [
            f"{microseconds(p.estimate)} µs at {p.label}" for p in points if p.estimate
        ],
    }
    notes = [f"{what} over {control}: {', '.join(each)}." for what, each in lists.items() if each]
    return Picture(title, sheet.finish().png, tuple(notes))


def _fitted(labels: list[str]) -> tuple[list[str], dict[str, Any], float]:
    """Labels that do not run together: the text, its style, and the extra inches that it needs."""
    room = _CHARACTERS // len(labels) - 1
    wrapped = [textwrap.wrap(label, max(room, 1), break_long_words=False) for label in labels]
    lines = max(map(len, wrapped))
    if lines <= 2 and all(len(line) <= room for label in wrapped for line in label):
        return ["\n".join(label) for label in wrapped], {}, 0.13 * (lines - 1)
    every = -(-len(labels) // 16)
    short = [label if len(label) <= 12 else f"{label[:5]}…{label[-6:]}" for label in labels]
    slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "size": 8}
    kept = ["" if i % every else label for i, label in enumerate(short)]
    return kept, slanted, 0.045 * max(map(len, short))


def _verdict(control: str, points: Sequence[Point]) -> str:
    """The measurements decide, if there are any."""
    measured = {point: point.us for point in points if point.us}
    timed = measured or {point: point.estimate for point in points if point.estimate}
    sizes = [point.bytes or 1 for point in timed]
    resized = max(sizes) > 1.2 * min(sizes)  # this control changes how much there is to move
    cost = {p.label: us / (p.bytes or 1 if resized else 1) for p, us in timed.items()}
    best = min(cost, key=cost.__getitem__)
    if len(cost) == 1:
        return f"Only {control} = {best} has {'a time' if measured else 'an estimate'}"
    if max(cost.values()) <= 1.05 * cost[best]:
        verdict = f"{control} matters by under 5%"
    elif resized:
        verdict = f"{control} = {best} is best per byte"
    else:
        verdict = f"{control} = {best} is fastest"
    return verdict if measured else f"Estimate: {verdict}"
