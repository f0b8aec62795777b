"""One warp's request, drawn over the sectors that it moves."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from labkit.sim import Access, Launch, Trace
from labkit.sim.access import AccessKind
from labkit.sim.cards import CACHE_LINE, SECTOR, WARP
from labkit.sim.memory import Ints
from labkit.sim.placement import OFF, Placement, addresses, explained
from labkit.ui.colours import INK, ORANGE, PALE, SKY
from labkit.ui.footprint import last_launch
from labkit.ui.picture import WIDTH, Picture, Sheet, centred, inches

_ROW = 0.26  # inches


class Request(NamedTuple):
    """One instruction of one warp."""

    access: Access
    starts: Ints  # the different bytes at which threads start, from the tensor's first sector
    threads: Ints  # the first that wants each of those
    width: int  # bytes a thread

    @property
    def wanted(self) -> int:
        return self.starts.size * self.width

    @property
    def moved(self) -> int:
        return np.unique(self.starts // SECTOR).size * SECTOR

    @property
    def lines(self) -> Ints:
        return np.unique(self.starts // CACHE_LINE)


def requests_by_warp(
    launch: Launch,
    argument: str,
    kind: AccessKind | None = None,
    program: int = 0,
    arch: str | None = None,
) -> list[list[Request]]:
    """For each warp of one program, its requests to `argument` in the order that it makes them."""
    with explained(launch):
        placement = Placement(launch, arch)
        issued = [
            (access, instruction)
            for access in launch.select(argument, kind)
            if access.program == program and not access.buffer.on_chip
            for instruction in placement.instructions(access, hoisted=False)
            if instruction.path != "tma"
        ]
    requests: list[list[Request]] = [[] for _ in range(placement.outline.warps)]
    for access, instruction in issued:
        start = access.buffer.gpu_address // SECTOR * SECTOR
        by_warp = addresses([access], instruction)
        for warp, number in np.ndindex(by_warp.shape[:2]):
            starts, lanes = np.unique(by_warp[warp, number], return_index=True)
            if (live := starts != OFF).any():
                where = starts[live] - start, WARP * warp + lanes[live]
                requests[warp].append(Request(access, *where, instruction.width))
    return requests


def request(
    run: Launch | Trace,
    argument: str,
    kind: AccessKind | None = None,
    *,
    program: int = 0,
    warp: int = 0,
    number: int = 0,
    arch: str | None = None,
    title: str | None = None,
) -> Picture:
    """Draw a request that one warp makes to `argument`: its first, or that `number`, from 0."""
    launch = last_launch(run)
    by_warp = requests_by_warp(launch, argument, kind, program, arch)
    if not 0 <= warp < len(by_warp):
        raise ValueError(f"warp={warp} must be from 0 to {len(by_warp) - 1}")
    made = by_warp[warp]
    if not 0 <= number < len(made):
        raise ValueError(
            f"warp {warp} of program {program} makes {len(made)} such requests to {argument}, so "
            f"there is no number {number}"
        )
    chosen = made[number]
    title = title or (
        f"Warp {warp} asks for {chosen.wanted:,} bytes of {argument}, and {chosen.moved:,} move: "
        f"{chosen.wanted / chosen.moved:.0%} are wanted"
    )
    notes = [
        f"This {chosen.access.kind}, on line {chosen.access.site.line}, is request {number + 1} of "
        f"{len(made)} by that warp of program {launch.program_id(program)}. A thread asks for "
        f"{chosen.width} bytes, but memory moves in whole sectors of {SECTOR}, which are the "
        "outlined boxes. A number is the first thread that wants those bytes. Untouched rows are "
        "left out."
    ]
    height = _ROW * chosen.lines.size
    sheet = Sheet(title, height + 1.0, notes)
    draw_request(sheet.panel(1.0, 0.1, WIDTH - 1.2, height), chosen)
    return sheet.finish({"asked for": SKY, "moved too, and wasted": ORANGE, "not moved": PALE})


def draw_request(axes: Axes, request: Request, numbers: bool = True, size: float = 8) -> None:
    lines, width = request.lines.tolist(), request.width
    moved = set((request.starts // SECTOR * SECTOR).tolist())
    for row, line in enumerate(lines):
        for left in range(0, CACHE_LINE, SECTOR):
            is_moved = line * CACHE_LINE + left in moved
            box = (left, row - 0.4), SECTOR, 0.8
            axes.add_patch(Rectangle(*box, color=ORANGE if is_moved else PALE, lw=0))
            axes.add_patch(Rectangle(*box, fill=False, ec=INK, lw=0.8, zorder=3, clip_on=False))
    # A number that has no room to lie level in its box, in points, may have room to stand upright.
    across, down = (
        72 * inches(axes)[0] * width / CACHE_LINE,
        72 * inches(axes)[1] * 0.8 / len(lines),
    )
    digits = len(str(request.threads.max()))
    level, upright = min(1.15 * across / digits, size), min(1.5 * down / digits, across, size)
    fitting, rotation = (level, 0) if level >= 5.5 else (upright, 90)
    for start, thread in zip(request.starts.tolist(), request.threads.tolist(), strict=True):
        row, left = lines.index(start // CACHE_LINE), start % CACHE_LINE
        axes.add_patch(Rectangle((left, row - 0.4), width, 0.8, fc=SKY, ec="white", lw=0.6))
        if numbers and fitting >= 5:
            centred(axes, left + width / 2, row, thread, fitting, rotation=rotation)
    axes.set(xlim=(0, CACHE_LINE), ylim=(len(lines) - 0.5, -0.5), xlabel="+ bytes", ylabel="byte")
    axes.set_xticks(range(0, CACHE_LINE + 1, SECTOR))
    rows = range(0, len(lines), math.ceil(0.17 * len(lines) / inches(axes)[1]))
    axes.set_yticks(rows, [f"{lines[row] * CACHE_LINE:,}" for row in rows])
    axes.spines[:].set_visible(False)
