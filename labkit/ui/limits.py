"""An estimate as bars: the time that each limit alone would take."""

from collections.abc import Sequence
from functools import lru_cache
from textwrap import shorten
from typing import Any

from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from labkit.bench.report import microseconds
from labkit.sim.estimating import Estimate, LaunchEstimate
from labkit.ui.colours import GREY, INK, ORANGE, PALE
from labkit.ui.picture import COLUMN, WIDTH, Picture, Sheet

_MOST_IN_A_COLUMN = 4
_BINDING: dict[str, Any] = {"fc": ORANGE, "ec": "white", "hatch": "///", "lw": 0}
_OTHER: dict[str, Any] = {"fc": PALE, "ec": GREY, "lw": 0.6}


def limits(estimate: Estimate | LaunchEstimate, title: str | None = None) -> Picture:
    """Draw what `labkit.estimate` gives, or one of its `launches`, and name the binding limit."""
    if not isinstance(estimate, Estimate | LaunchEstimate):
        raise TypeError(f"expected what labkit.estimate gives, not {type(estimate).__name__}")
    if estimate.microseconds is None:
        return Sheet(title or "There is no estimate", 0.05, [estimate.unknown]).finish()
    total = f"{microseconds(estimate.microseconds)} µs on the {estimate.card}"
    notes = [*explanation(estimate), estimate.accuracy]
    heading = title or f"An estimate: {total}, limited by {estimate.limited_by}"
    return _bars(heading, _shown(estimate), estimate.microseconds, tuple(notes), WIDTH)


def in_a_column(estimate: Estimate) -> Picture:
    """The largest limits alone, for an explorer, which has the words beside them."""
    heading = f"Limited by {estimate.limited_by} (estimate)"
    return _bars(heading, _shown(estimate)[:_MOST_IN_A_COLUMN], estimate.microseconds, (), COLUMN)


def explanation(estimate: Estimate | LaunchEstimate) -> tuple[str, str]:
    """The cause of the binding limit, with its source line if it has one, and the usual cure."""
    assert estimate.limited_by
    cause = estimate.causes[estimate.limited_by]
    if not (site := cause.site):
        return cause.text, cause.cure
    text = shorten(site.text, 60, placeholder=" …")
    return f"{cause.text} See {site.function}, line {site.line}: {text}", cause.cure


def _shown(estimate: Estimate | LaunchEstimate) -> tuple[tuple[str, float], ...]:
    """The limits that are large enough to see. The binding one is the first."""
    least = max(estimate.limits.values()) / 200
    return tuple(bar for bar in estimate.limits.items() if bar[1] >= least)


@lru_cache(256)
def _bars(
    title: str, bars: Sequence[tuple[str, float]], total: float, notes: Sequence[str], width: float
) -> Picture:
    is_wide = width == WIDTH
    height = (0.27 if is_wide else 0.165) * len(bars)
    sheet = Sheet(title, height + (0.9 if is_wide else -0.3), notes, width)
    axes = sheet.panel(1.3, 0.05 if is_wide else -0.05, width - 1.45, height)
    for row, (_, us) in enumerate(bars):
        axes.barh(row, us, 0.75, **(_OTHER if row else _BINDING))
        ground = {"fc": "white", "lw": 0, "pad": 0.5}
        label = f"{microseconds(us)} µs"
        axes.text(us + total / 50, row, label, va="center", size=8.5, color=INK, bbox=ground)
    names, times = zip(*bars, strict=True)
    axes.set_yticks(range(len(bars)), names)
    axes.set(
        xlim=(0, max(total, *times) * (1.12 if is_wide else 1.4)), ylim=(len(bars) - 0.5, -0.5)
    )
    legend = {}
    if is_wide:
        axes.axvline(total, color=INK, ls="--", lw=1, zorder=0)
        axes.set_xlabel("the time that each limit alone would take, in µs (estimated)")
        legend = {
            "the binding limit": Patch(**_BINDING),
            "the others": Patch(**_OTHER),
            "all of them together": Line2D([], [], color=INK, ls="--", lw=1),
        }
    else:
        axes.set_xticks([])
        axes.spines["bottom"].set_visible(False)
    listed = ", ".join(f"{name} {microseconds(us)} µs" for name, us in bars)
    return Picture(title, sheet.finish(legend).png, (f"Each alone would take: {listed}.", *notes))
