"""One warp's request, drawn over the sectors that it moves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from labkit.sim import Launch, Trace
from labkit.sim.memory import Ints
from labkit.sim.threads.placement import OFF, WARP, Placement, addresses, explained
from labkit.sim.trace import SECTOR, Kind
from labkit.ui.footprint import last_launch
from labkit.ui.picture import INK, ORANGE, PALE, SKY, WIDTH, Picture, Sheet

_LINE = 4 * SECTOR  # bytes in a row of the picture: one cache line
_ROW = 0.26  # inches


def request(
    run: Launch | Trace,
    argument: str,
    kind: Kind | None = None,
    *,
    program: int = 0,
    warp: int = 0,
    number: int = 0,
    arch: str | None = None,
    title: str | None = None,
) -> Picture:
    """Draw a request that one warp makes to `argument`: its first, or that `number`, from 0."""
    launch = last_launch(run)
    with explained(launch):
        placement = Placement(launch, arch)
        if not 0 <= warp < placement.outline.warps:
            raise ValueError(f"warp={warp} must be from 0 to {placement.outline.warps - 1}")
        made = [
            (access, instruction, starts)
            for access in launch.select(argument, kind)
            if access.program == program and not access._buffer.on_chip
            for instruction in placement.instructions(access, hoisted=False)
            if instruction.path != "tma"
            for starts in addresses([access], instruction)[warp]
            if (starts != OFF).any()
        ]
    if not 0 <= number < len(made):
        raise ValueError(
            f"warp {warp} of program {program} makes {len(made)} such requests to {argument}, so "
            f"there is no number {number}"
        )
    access, instruction, starts = made[number]
    live, width = starts[starts != OFF], instruction.width
    sectors, wanted = np.unique(live // SECTOR).size, np.unique(live).size * width
    title = title or (
        f"Warp {warp} asks for {wanted:,} bytes of {argument}, and {sectors * SECTOR:,} move: "
        f"{wanted / (sectors * SECTOR):.0%} are wanted"
    )
    notes = [
        f"This {access.kind}, on line {access.site.line}, is request {number + 1} of {len(made)} "
        f"by that warp of program {launch.program_id(program)}. A thread asks for {width} bytes, "
        f"but memory moves in whole sectors of {SECTOR}, which are the outlined boxes. "
        "A number is the first thread that wants those bytes. Untouched rows are left out."
    ]
    buffer = access._buffer
    origin = (
        (buffer.address - buffer.tensor.untyped_storage().data_ptr() % SECTOR) // SECTOR * SECTOR
    )
    offsets = np.where(starts == OFF, OFF, starts - origin)
    height = _ROW * np.unique(offsets[offsets != OFF] // _LINE).size
    sheet = Sheet(title, height + 1.0, notes)
    _draw(sheet.panel(1.0, 0.1, WIDTH - 1.2, height), offsets, width, WARP * warp)
    meanings = {SKY: "asked for", ORANGE: "moved too, and wasted", PALE: "not moved"}
    sheet.legend(Patch(color=colour, label=label) for colour, label in meanings.items())
    return sheet.finish()


def _draw(axes: Axes, offsets: Ints, width: int, first_thread: int) -> None:
    starts, lanes = np.unique(offsets, return_index=True)
    starts, lanes = starts[starts != OFF], lanes[starts != OFF]
    lines = np.unique(starts // _LINE).tolist()
    moved = set((starts // SECTOR * SECTOR).tolist())
    for row, line in enumerate(lines):
        for left in range(0, _LINE, SECTOR):
            is_moved = line * _LINE + left in moved
            box = (left, row - 0.4), SECTOR, 0.8
            axes.add_patch(Rectangle(*box, color=ORANGE if is_moved else PALE, lw=0))
            axes.add_patch(Rectangle(*box, fill=False, ec=INK, lw=0.8, zorder=3, clip_on=False))
    for start, lane in zip(starts.tolist(), lanes.tolist(), strict=True):
        row, left = lines.index(start // _LINE), start % _LINE
        axes.add_patch(Rectangle((left, row - 0.4), width, 0.8, fc=SKY, ec="white", lw=0.6))
        if width >= 4 or (width == 2 and first_thread < 100):
            text = str(first_thread + lane)
            axes.text(
                left + width / 2, row, text, ha="center", va="center", size=min(2.6 * width, 8)
            )
    axes.set(xlim=(0, _LINE), ylim=(len(lines) - 0.5, -0.5), xlabel="+ bytes", ylabel="byte")
    axes.set_xticks(range(0, _LINE + 1, SECTOR))
    axes.set_yticks(range(len(lines)), [f"{line * _LINE:,}" for line in lines])
    axes.spines[:].set_visible(False)
