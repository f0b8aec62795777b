"""When each program of a launch touched memory, waited, or raced."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from labkit.sim import Access, Finding, Launch, Trace
from labkit.sim.errors import element
from labkit.sim.threads.placement import OFF, Placement, addresses
from labkit.ui.footprint import last_launch
from labkit.ui.picture import BLUE, GREEN, GREY, INK, ORANGE, RED, WIDTH, Picture, Sheet

_RING: dict[str, Any] = {"color": RED, "marker": "o", "mfc": "none", "mew": 1.5}
_LOOK = "look at a flag"
_MARKS = {  # the marker, its outline and its filling
    "load": ("o", BLUE, BLUE),
    "store": ("s", ORANGE, ORANGE),
    "atomic": ("D", GREEN, GREEN),
    _LOOK: ("D", GREEN, "white"),
}


def _kind(access: Access) -> str:
    """An atomic load, or a compare-and-swap that failed, only looks."""
    failed = access._swapped is not None and not access._swapped.any()
    return _LOOK if failed or (access.kind == "load" and access.order) else access.kind


def _waits(launch: Launch) -> list[tuple[int, int, int]]:
    """(program, from, to): between two tries on one line, and after a try that nothing follows."""
    last: dict[int, Access] = {}
    spans = []
    for access in launch.accesses:
        before, last[access.program] = last.get(access.program), access
        if before and _kind(before) == _LOOK and before.site == access.site:
            spans.append((access.program, before.step, access.step))
    for program, parked in launch._waits:
        mine = [access.step for access in launch.accesses if access.program == program]
        then = next((step for step in mine if step >= parked), len(launch.accesses))
        spans.append((program, max(step for step in mine if step < parked), then))
    return sorted(set(spans))


def _draw_warps(axes: Axes, launch: Launch, race: Finding, placement: Placement) -> list[Artist]:
    """One program's accesses around a race between two of its warps, with a row for each warp."""
    mine = [a for a in launch.accesses if a.program == race.programs[0] and not a._buffer.on_chip]
    ends = [mine.index(access) for access in race.accesses]
    shown = sorted({i for end in ends for i in range(max(end - 3, 0), min(end + 4, len(mine)))})
    passed, entries = None, []
    for column, access in enumerate(mine[i] for i in shown):
        marker, edge, face = _MARKS[_kind(access)]
        for instruction in placement.instructions(access):
            warps = [0]  # which sends the TMA its orders
            if instruction.path != "tma":
                warps = (
                    (addresses([access], instruction) != OFF).any(axis=(1, 2)).nonzero()[0].tolist()
                )
            axes.plot([column] * len(warps), warps, marker, mec=edge, mfc=face, ms=6)
        if (barriers := placement.barriers_before(access)) is not None:
            if passed is not None and barriers > passed:
                axes.axvline(column - 0.5, color=INK, lw=2)
                entries = [
                    Line2D([], [], color=INK, lw=0, marker="|", ms=11, mew=2, label="barrier")
                ]
            passed = barriers
    axes.plot([shown.index(end) for end in ends], race.warps, ms=13, **_RING)
    count = placement.outline.warps
    axes.hlines(range(count), -0.5, len(shown) - 0.5, GREY, lw=0.5, zorder=0)
    labels = [f"line {mine[i].site.line}\n{mine[i].argument[:10]}" for i in shown]
    axes.set_xticks(range(len(shown)), labels)
    axes.set(xlim=(-0.5, len(shown) - 0.5), ylim=(count - 0.4, -0.6), ylabel="warp")
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return list(entries)


def timeline(
    run: Launch | Trace,
    *arguments: str,
    title: str = "The programs take turns at memory",
    notes: Sequence[str] = (),
    width: float = WIDTH,
) -> Picture:
    """One row per program, marking its accesses to the named tensor arguments, or to all.

    A race between warps gets a second panel, with a row for each warp of that program.
    """
    launch = last_launch(run)
    programs = math.prod(launch.grid)
    shown = [a for name in arguments for a in launch.select(name)] or launch.accesses
    steps: dict[int, list[int]] = defaultdict(list)
    for access in launch.accesses:
        steps[access.program].append(access.step)
    end = len(launch.accesses)

    height = min(max(0.3 * programs, 0.8), 3.6 if width >= WIDTH else 1.3)
    note = "Left to right is the order of events in this schedule. It is not time on a GPU."
    if arguments:
        note += f" Only accesses to {', '.join(arguments)} are marked."
    if any(finding.kind == "race" for finding in launch.findings):
        note += " Nothing forces the ringed pair into this order, whether or not it did harm here."
    if idle := programs - len(steps):
        note += f" An empty row is a program that never touched memory ({idle:,} of them)."
    findings = launch.findings if width >= WIDTH else launch.findings[:1]  # less room, less detail
    inside = next((finding for finding in findings if finding.warps), None)
    placement = Placement(launch) if inside else None
    below = min(max(0.22 * placement.outline.warps, 0.8), 2.6) if placement else 0
    if inside:
        note += " Each warp runs through the program at its own pace, and waits only at a barrier."
    sheet = Sheet(title, height + 0.95 + (below + 1.0 if inside else 0), [note, *notes], width)
    axes = sheet.panel(0.85, 0.1, width - 1.05, height)
    axes.hlines(
        list(steps), [s[0] for s in steps.values()], [s[-1] for s in steps.values()], GREY, lw=0.8
    )
    entries: list[Artist] = [Line2D([], [], color=GREY, lw=0.8, label="running")]
    waits = _waits(launch)
    if waits:
        axes.hlines(*zip(*waits, strict=True), color=INK, lw=2.5, ls=(0, (1, 1)))
        entries.append(Line2D([], [], color=INK, lw=2.5, ls=(0, (1, 1)), label="waiting"))
    size = min(max(min(500 / max(end, 1), 55 * height / max(programs, 1)), 2.0), 8.0)
    for kind, (marker, edge, face) in _MARKS.items():
        if points := [(a.step, a.program) for a in shown if _kind(a) == kind]:
            axes.plot(*zip(*points, strict=True), marker, mec=edge, mfc=face, ms=0.9 * size)
            entries.append(Line2D([], [], ls="", marker=marker, mec=edge, mfc=face, label=kind))
    races = [finding.accesses for finding in launch.findings if finding.kind != "same-value"]
    for pair in races:
        axes.plot([a.step for a in pair], [a.program for a in pair], ms=size + 6, **_RING)
    if races:
        entries.append(Line2D([], [], color=RED, marker="o", mfc="none", label="a racing pair"))
    axes.set(xlim=(-0.5 - end / 100, end * 1.01 - 0.49), ylim=(max(programs, 1) - 0.4, -0.6))
    axes.set(xlabel="memory accesses, in order", ylabel="program")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(
        MaxNLocator(12 if width >= WIDTH else 6, integer=True, min_n_ticks=1)
    )
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda y, _: launch.program_id(int(y)) if 0 <= y < programs else "")
    )
    if inside and placement:
        heading = (
            f"Inside program {launch.program_id(inside.programs[0])}: warps {inside.warps[0]} and "
            f"{inside.warps[1]} race on {element(inside.argument, inside.index)}"
        )
        panel = sheet.panel(0.85, height + 1.05, width - 1.05, below, heading)
        entries += _draw_warps(panel, launch, inside, placement)
    sheet.legend(entries)
    return sheet.finish()
