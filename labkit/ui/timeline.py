"""When each program of a launch touched memory, waited, handed over, or raced."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from labkit.sim import Access, Finding, Launch, Trace
from labkit.sim.memory import element
from labkit.sim.placement import OFF, Placement, addresses
from labkit.ui.colours import BLUE, GREEN, GREY, INK, ORANGE, PALE, RED, YELLOW
from labkit.ui.footprint import last_launch
from labkit.ui.picture import WIDTH, Picture, Sheet

_RING: dict[str, Any] = {"color": RED, "marker": "o", "mfc": "none", "mew": 1.5}
_POLL = "look at a flag"
_MARKS = {  # the marker, its outline and its filling
    "load": ("o", BLUE, BLUE),
    "store": ("s", ORANGE, ORANGE),
    "atomic": ("D", GREEN, GREEN),
    _POLL: ("D", GREEN, "white"),
    "release": ("^", INK, GREEN),
    "acquire": ("v", INK, GREEN),
    "lock": (">", INK, INK),
    "unlock": ("<", INK, "white"),
}
_MOST_FOLLOWED = 1000  # accesses: in a longer launch, arrows would only hide the marks
_MOST_ARROWS = 16
_NAMES_PER_INCH = 8

Pair = tuple[Access, Access]


def _is_poll(access: Access) -> bool:
    """Whether an access reads a flag, and leaves it as it was."""
    if access.order is None or access.kind == "store":
        return False
    polls = access.swapped is not None or access.order.sem == "acquire"
    return access.kind == "load" or (polls and access.changed_nothing)


def _retries(launch: Launch) -> dict[Access, Access]:
    """Each poll that did not end its wait, with the next try on the same line."""
    last: dict[int, Access] = {}
    retries = {}
    for access in launch.accesses:
        before, last[access.program] = last.get(access.program), access
        if before and _is_poll(before) and before.site == access.site:
            retries[before] = access
    return retries


def _acquired(launch: Launch) -> dict[Access, set[int]]:
    """Each acquire, with the addresses at which it found what it was waiting for."""
    retries, parked = _retries(launch), dict(launch.waits)
    last = {access.program: access for access in launch.accesses}
    stuck = {last[program] for program, step in parked.items() if last[program].step < step}
    found = {}
    for access in launch.accesses:
        if access.order and access.order.acquires and access not in stuck:
            again = retries.get(access)
            if again is None:
                found[access] = access.cells()
            elif again.argument == access.argument:  # of a block of flags, some may have come
                found[access] = access.cells() - again.cells()
    return {access: flags for access, flags in found.items() if flags}


def _locks(launch: Launch) -> list[Pair]:
    """Each swap of one cell, if the same program is the next to change it, on another line."""
    taken: dict[int, Access] = {}
    locks = []
    for access in launch.accesses:
        if access.kind != "load" and not access.changed_nothing and access.byte_offsets.size == 1:
            (address,) = access.cells()
            lock = taken.pop(address, None)
            if lock and lock.program == access.program and lock.site != access.site:
                locks.append((lock, access))
            elif access.swapped is not None or (access.order and access.order.sem == "acquire"):
                taken[address] = access
    return locks


def _hand_overs(launch: Launch) -> list[Pair]:
    """Each release with an acquire that saw it, unless other such pairs already lead there."""
    if len(launch.accesses) > _MOST_FOLLOWED:
        return []
    # An atomic both releases and acquires by default, and that alone does not make it a flag.
    ordered = [access for access in launch.accesses if access.order]
    flags = {a.argument for a in ordered if _is_poll(a) or _kind(a) != "atomic"}
    flags |= {lock.argument for lock, _ in _locks(launch)}
    acquired = _acquired(launch)
    known: dict[int, set[Access]] = defaultdict(set)  # by program, the releases that it follows
    follows: dict[Access, set[Access]] = {}  # the same, for each release
    released: dict[int, set[Access]] = defaultdict(set)  # by address
    pairs = []
    for access in (access for access in launch.accesses if access.argument in flags):
        mine = known[access.program]
        news = {each for flag in acquired.get(access, ()) for each in released[flag]} - mine
        implied = {earlier for each in news for earlier in follows[each]}
        pairs += [(each, access) for each in sorted(news - implied, key=lambda a: a.step)]
        mine |= news | implied
        for flag in access.cells(written=True) if access.kind == "store" else ():
            released[flag].clear()
        if access.order and access.order.releases and not _is_poll(access):
            follows[access] = set(mine)
            mine.add(access)
            for flag in access.cells(written=True):
                released[flag].add(access)
    return pairs


def _kind(access: Access) -> str:
    """The mark for an access, judged without the accesses around it."""
    if _is_poll(access):
        return _POLL
    if access.order and access.order.crosses_programs and access.order.sem in _MARKS:
        return access.order.sem
    return access.kind


def _kinds(launch: Launch, hand_overs: list[Pair], locks: list[Pair]) -> dict[Access, str]:
    kinds = {access: _kind(access) for access in launch.accesses}
    kinds |= {access: "acquire" for access in _acquired(launch) if kinds[access] == _POLL}
    for names, pairs in [(("release", "acquire"), hand_overs), (("lock", "unlock"), locks)]:
        for pair in pairs:
            kinds.update(zip(pair, names, strict=True))
    return kinds


def _waits(launch: Launch) -> list[tuple[int, int, int]]:
    """(program, from, to): between two tries on one line, and after a try that nothing follows."""
    spans = [(poll.program, poll.step, again.step) for poll, again in _retries(launch).items()]
    for program, parked in launch.waits:
        mine = [access.step for access in launch.accesses if access.program == program]
        then = next((step for step in mine if step >= parked), len(launch.accesses))
        spans.append((program, max(step for step in mine if step < parked), then))
    return sorted(set(spans))


def _address(access: Access) -> str:
    """The elements that an access touches, as a slice of each axis. An ellipsis means gaps."""
    name, indices = access.argument.removesuffix("_ptr")[:12], access.indices
    if not indices.size:
        return name if access.offsets.size else f"{name}, masked"
    ends = list(zip(indices.min(1).tolist(), indices.max(1).tolist(), strict=True))
    whole = math.prod(high + 1 - low for low, high in ends) == len(set(access.offsets.tolist()))
    parts = [
        str(low) if low == high else f"{low}:{high + 1}" if whole else f"{low}…{high}"
        for low, high in ends
    ]
    return f"{name}[{', '.join(parts)}]"


def _draw_arrows(axes: Axes, pairs: list[Pair], size: float) -> None:
    style = {"arrowstyle": "-|>", "color": INK, "lw": 0.9, "shrinkA": size / 2, "shrinkB": size / 2}
    for release, acquire in pairs:
        start, end = (release.step, release.program), (acquire.step, acquire.program)
        axes.annotate("", end, start, arrowprops=style, zorder=1.5, annotation_clip=False)


def _draw_warps(
    axes: Axes, launch: Launch, race: Finding, placement: Placement, kinds: dict[Access, str]
) -> dict[str, Artist]:
    """One program's accesses around a race between two of its warps, with a row for each warp."""
    mine = [a for a in launch.accesses if a.program == race.programs[0] and not a.buffer.on_chip]
    ends = [mine.index(access) for access in race.accesses]
    shown = sorted({i for end in ends for i in range(max(end - 3, 0), min(end + 4, len(mine)))})
    passed = None
    legend: dict[str, Artist] = {}
    for column, access in enumerate(mine[i] for i in shown):
        marker, edge, face = _MARKS[kinds[access]]
        for instruction in placement.instructions(access):
            warps = [0]  # which sends the TMA its orders
            if instruction.path != "tma":
                active = (addresses([access], instruction) != OFF).any(axis=(1, 2))
                warps = np.flatnonzero(active).tolist()
            axes.plot([column] * len(warps), warps, marker, mec=edge, mfc=face, ms=6)
        if (barriers := placement.barriers_before(access)) is not None:
            if passed is not None and barriers > passed:
                axes.axvline(column - 0.5, color=INK, lw=2)
                legend["barrier"] = Line2D([], [], color=INK, lw=0, marker="|", ms=11, mew=2)
            passed = barriers
    axes.plot([shown.index(end) for end in ends], race.warps, ms=13, **_RING)
    count = placement.outline.warps
    axes.hlines(range(count), -0.5, len(shown) - 0.5, GREY, lw=0.5, zorder=0)
    labels = [f"line {mine[i].site.line}\n{mine[i].argument[:10]}" for i in shown]
    axes.set_xticks(range(len(shown)), labels)
    axes.set(xlim=(-0.5, len(shown) - 0.5), ylim=(count - 0.4, -0.6), ylabel="warp")
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return legend


def timeline(
    run: Launch | Trace,
    *arguments: str,
    title: str = "The programs take turns at memory",
    notes: Sequence[str] = (),
    width: float = WIDTH,
) -> Picture:
    """One row per program, marking its accesses to the named tensor arguments, or to all.

    An arrow leads from a release to its acquire, and where there is room each access is named.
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
    locks, arrows = _locks(launch), _hand_overs(launch)
    kinds, marked = _kinds(launch, arrows, locks), set(shown)
    arrows = [pair for pair in arrows if marked.issuperset(pair)]
    if len(arrows) > _MOST_ARROWS:
        arrows = list({acquire: (release, acquire) for release, acquire in arrows}.values())
        note += " Each acquire has an arrow from its last release only."
    elif arrows:
        note += " An arrow leads from a release to its acquire."
    if locks:
        note += " In a yellow band, the program holds a lock."
    names = {}
    if end <= _NAMES_PER_INCH * (width - 1.05) and width >= WIDTH:
        names = {access.step: _address(access) for access in shown}
    longest = 0.058 * max(map(len, names.values()), default=0)  # inches
    upright = (longest + 0.1) * end > width - 1.05
    named = max(longest - 0.1, 0) if upright else 0  # the room that they need below the axis
    findings = launch.findings if width >= WIDTH else launch.findings[:1]  # less room, less detail
    inside = next((finding for finding in findings if finding.warps), None)
    placement = Placement(launch) if inside else None
    below = min(max(0.22 * placement.outline.warps, 0.8), 2.6) if placement else 0
    if inside:
        note += " Each warp runs through the program at its own pace, and waits only at a barrier."
    room = height + named + 0.95 + (below + 1.0 if inside else 0)
    sheet = Sheet(title, room, [note, *notes], width)
    axes = sheet.panel(0.85, 0.1, width - 1.05, height)
    axes.hlines(
        list(steps), [s[0] for s in steps.values()], [s[-1] for s in steps.values()], GREY, lw=0.8
    )
    legend: dict[str, Artist] = {"running": Line2D([], [], color=GREY, lw=0.8)}
    waits = _waits(launch)
    if waits:
        axes.hlines(*zip(*waits, strict=True), color=INK, lw=2.5, ls=(0, (1, 1)))
        legend["waiting"] = Line2D([], [], color=INK, lw=2.5, ls=(0, (1, 1)))
    size = min(max(min(500 / max(end, 1), 55 * height / max(programs, 1)), 2.0), 8.0)
    for lock, unlock in locks:
        axes.hlines(lock.program, lock.step, unlock.step, YELLOW, lw=size + 4, zorder=0.9)
    _draw_arrows(axes, arrows, size)
    for kind, (marker, edge, face) in _MARKS.items():
        if points := [(a.step, a.program) for a in shown if kinds[a] == kind]:
            axes.plot(*zip(*points, strict=True), marker, mec=edge, mfc=face, ms=0.9 * size)
            legend[kind] = Line2D([], [], ls="", marker=marker, mec=edge, mfc=face)
    races = [finding.accesses for finding in launch.findings if finding.kind != "same-value"]
    for pair in races:
        axes.plot([a.step for a in pair], [a.program for a in pair], ms=size + 6, **_RING)
    if races:
        legend["a racing pair"] = Line2D([], [], color=RED, marker="o", mfc="none")
    axes.set(xlim=(-0.5 - end / 100, end * 1.01 - 0.49), ylim=(max(programs, 1) - 0.4, -0.6))
    axes.set(xlabel="memory accesses, in order", ylabel="program")
    if names:
        axes.set_xticks(list(names), list(names.values()), rotation=90 * upright, size=7.5)
        axes.grid(axis="x", color=PALE, lw=0.6)
        axes.set_axisbelow(True)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(
        MaxNLocator(12 if width >= WIDTH else 6, integer=True, min_n_ticks=1)
    )
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda y, _: launch.program_id(int(y)) if 0 <= y < programs else "")
    )
    if inside and placement:
        assert inside.argument and inside.index is not None
        heading = (
            f"Inside program {launch.program_id(inside.programs[0])}: warps {inside.warps[0]} and "
            f"{inside.warps[1]} race on {element(inside.argument, inside.index)}"
        )
        panel = sheet.panel(0.85, height + named + 1.05, width - 1.05, below, heading)
        legend |= _draw_warps(panel, launch, inside, placement, kinds)
    if len(legend) > (8 if width >= WIDTH else 6):
        del legend["running"]  # the grey line needs no telling
    return sheet.finish(legend)
