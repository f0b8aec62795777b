"""The opening chapter's figures: a tensor in memory, two clocks, threads, a GPU and an SM."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from labkit._tables import counted
from labkit.bench import Record, report
from labkit.lessons.basics.benchmarks import CHAPTER, FUSED
from labkit.sim import Launch
from labkit.sim.cards import CARDS, WARP
from labkit.sim.placement import Placement, explained
from labkit.sim.profile.occupancy import Occupancy
from labkit.ui.colours import GREY, INK, ORANGE, PALE, PROGRAM_COLOURS, SKY
from labkit.ui.picture import WIDTH, Picture, Sheet, centred, draw_cells
from labkit.ui.text import Markdown, table

_MOST_ELEMENTS = 48  # in a row of memory, if each is to have room for its number
_SM_REGISTERS = 65_536
_REGISTER_LOT = 8  # a thread is given registers in such lots


def _box(axes: Axes, place: tuple[float, float, float, float], colour: str, text: str = "") -> None:
    """`place` is its left, top, width and height, on axes whose y runs down."""
    left, top, width, height = place
    axes.add_patch(Rectangle((left, top), width, height, fc=colour, ec="white", lw=1))
    centred(axes, left + width / 2, top + height / 2, text)


def _colour(number: int) -> str:
    return PROGRAM_COLOURS[number % len(PROGRAM_COLOURS)]


def in_memory(matrix: torch.Tensor) -> Picture:
    """A small matrix, above the row of memory that holds it."""
    size = matrix.untyped_storage().nbytes() // matrix.element_size()
    if matrix.ndim != 2 or not matrix.numel() or size > _MOST_ELEMENTS:
        raise ValueError(
            f"this draws a matrix that lies in 1 to {_MOST_ELEMENTS} elements of memory, and not "
            f"shape {tuple(matrix.shape)} in {size}"
        )
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    cell = min(0.32, (WIDTH - 1) / size)
    title = f"With strides {matrix.stride()}, x[r, c] is at x_ptr + {down} * r + {across} * c"
    note = "A number is how many elements past x_ptr it lies. A colour is a row of the matrix."
    sheet = Sheet(title, cell * (rows + 1) + 1.55, [note])
    above = sheet.panel(0.7, 0.25, cell * columns, cell * rows, "The matrix")
    below = sheet.panel(0.7, cell * rows + 1.05, cell * size, cell, "Memory")
    first = int(matrix.storage_offset())
    for address in range(size):
        _box(below, (address - first - 0.5, 0, 1, 1), PALE)
    for row, column in np.ndindex(rows, columns):
        offset = row * down + column * across
        _box(above, (column - 0.5, row - 0.5, 1, 1), _colour(row), str(offset))
        _box(below, (offset - 0.5, 0, 1, 1), _colour(row), str(offset))
    above.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xlabel="c", ylabel="r")
    above.set(xticks=range(columns), yticks=range(rows))
    below.set(xlim=(-first - 0.5, size - first - 0.5), xticks=[], yticks=[])
    below.set_xlabel("address (grey elements are not in the matrix)")
    return sheet.finish()


def swept() -> dict[tuple[int, int], Record]:
    """The recordings of `add_relu` on the large input, by BLOCK and num_warps."""
    run = report.recorded(CHAPTER, "large")
    return {(r.config["BLOCK"], r.config["num_warps"]): r for r in run if r.config}


def block_times() -> Markdown:
    """A table of the recorded times of `add_relu` at each block size."""
    records = swept()
    blocks, warps = (sorted(set(values)) for values in zip(*records, strict=True))
    rows = [(f"{b:,}", *(report.cell(records[b, w]) for w in warps)) for b in blocks]
    first = records[blocks[0], warps[0]]
    origin = f"{first.title}. In brackets, over the copy's time. Measured on {first.origin}."
    return table(["`BLOCK`", *(f"`num_warps={w}`" for w in warps)], rows, origin)


def clocks() -> Picture:
    """One launch as Python and the GPU see it, with lengths from the recordings."""
    host, device = (
        next(r for r in report.recorded(CHAPTER, case) if r.method == FUSED and not r.config)
        for case in ("large-enqueue", "large")
    )
    queued, ran = host.median_us, device.median_us
    assert queued and ran
    title = f"A host clock stops after {queued:.0f} µs, and the kernel runs for {ran:.0f} µs"
    note = f"The two lengths were measured separately, on {device.origin}."
    sheet = Sheet(title, 1.6, [note])
    axes = sheet.panel(0.9, 0.1, WIDTH - 1.2, 1.0)
    _box(axes, (0, -0.4, queued, 0.8), ORANGE, "launch")
    _box(axes, (queued, -0.4, ran, 0.8), PALE, "Python has gone on to its next line")
    _box(axes, (queued, 0.6, ran, 0.8), SKY, "the kernel runs: this is the device time")
    axes.set(xlim=(0, queued + ran), ylim=(1.5, -0.5), xlabel="time (µs)")
    axes.set_yticks([0, 1], ["Python", "GPU"])
    return sheet.finish()


def holders(launch: Launch, title: str, *, by_warp: bool) -> Picture:
    """The thread that holds each lane of the first block that a launch loads, with none masked."""
    with explained(launch):
        threads = Placement(launch).first_threads(launch.select(kind="load")[0])
    assert threads is not None
    lines = threads.reshape(-1, WARP)
    note = "A box is a lane, and its number is the first thread that holds it. A colour is a "
    sheet = Sheet(title, 0.28 * len(lines) + 0.65, [note + ("warp." if by_warp else "thread.")])
    axes = sheet.panel(0.75, 0.1, WIDTH - 0.9, 0.28 * len(lines))
    draw_cells(
        axes, np.take(PROGRAM_COLOURS, lines // WARP if by_warp else lines, mode="wrap"), lines, 8
    )
    axes.set_xticks(range(0, WARP, 4))
    axes.set(xlabel=f"+ offset (the block is folded into lines of {WARP})", ylabel="lane")
    axes.set_yticks(range(len(lines)), [str(WARP * line) for line in range(len(lines))])
    return sheet.finish()


def gpu() -> Picture:
    """An H100's SMs and memories."""
    card = CARDS[90]
    title = (
        f"An H100 is {card.sms} SMs around one memory, and each SM runs several programs at once"
    )
    note = "Not to scale. The lower a memory is in the picture, the longer a thread waits for it."
    sheet = Sheet(title, 3.2, [note])
    axes = sheet.panel(0.15, 0.05, WIDTH - 0.3, 3.05)
    axes.set(xlim=(0, 30), ylim=(10, 0))
    axes.set_axis_off()
    for left, sm in [(0, 0), (9.4, 1), (21, card.sms - 1)]:
        _box(axes, (left, 0, 9, 6), PALE)
        axes.text(left + 0.3, 0.55, f"SM {sm}", va="center", size=10, weight="bold", c=INK)
        for slot in range(3):
            _box(axes, (left + 0.3 + 2.8 * slot, 1.1, 2.8, 1.3), _colour(slot), "a program")
        memories = [
            f"{_SM_REGISTERS:,} registers:\neach thread has its own",
            f"{card.shared_kib} KB of shared memory:\neach program has its own part",
        ]
        for level, text in enumerate(memories):
            _box(axes, (left + 0.3, 2.6 + 1.65 * level, 8.4, 1.5), "white", text)
        axes.annotate("", (left + 4.5, 7), (left + 4.5, 6), arrowprops={"arrowstyle": "<->"})
    centred(axes, 19.7, 3, "…", 16)
    _box(axes, (0, 7, 30, 1.2), PALE, "50 MB of L2 cache: keeps the sectors that were used lately")
    _box(axes, (0, 8.4, 30, 1.6), "#d4d4d4", "80 GB of global memory: your tensors")
    return sheet.finish()


def claims(fit: Occupancy) -> dict[str, tuple[int, int]]:
    """Of each thing that an SM has, how much one program takes, and how much there is."""
    registers = -(-fit.registers // _REGISTER_LOT) * _REGISTER_LOT
    return {
        "warps": (fit.warps, fit.card.warps),
        "programs": (1, fit.card.programs),
        "registers": (32 * fit.warps * registers, _SM_REGISTERS),
        "shared memory": (fit.shared + fit.card.reserved_shared, 1024 * fit.card.shared_kib),
    }


def occupancy(fit: Occupancy) -> Picture:
    """One SM, with as many programs as it can hold."""
    programs, warps = fit.programs_per_sm, fit.programs_per_sm * fit.warps
    title = (
        f"An SM of {fit.card.name} holds {counted(programs, 'program')}, with {warps} of its "
        f"{fit.card.warps} warps: {warps / fit.card.warps:.0%} occupancy"
    )
    note = f"A thread is given registers in lots of {_REGISTER_LOT}."
    if reserved := fit.card.reserved_shared:
        note += f" The driver takes {reserved:,} bytes of shared memory for each program."
    sheet = Sheet(title, 2.6, [note])
    axes = sheet.panel(1.5, 0.1, WIDTH - 4.1, 1.7)
    shares = claims(fit)
    for row, (name, (each, there_is)) in enumerate(shares.items()):
        axes.add_patch(Rectangle((0, row - 0.35), 100, 0.7, color=PALE, lw=0))
        width = 100 * each / there_is
        for program in range(programs):
            place = (program * width, row - 0.35), width, 0.7
            axes.add_patch(Rectangle(*place, fc=SKY, ec="white", lw=min(width, 1.2)))
        is_limit = name == fit.limited_by or (programs + 1) * each > there_is
        text = f"{programs * each:,} of {there_is:,}{' bytes' if name == 'shared memory' else ''}"
        text, weight = (f"{text}: a limit", "bold") if is_limit else (text, "normal")
        axes.text(102, row, text, va="center", size=9, weight=weight)
    axes.set(xlim=(0, 100), ylim=(len(shares) - 0.5, -0.5), xlabel="share of what the SM has (%)")
    axes.set_yticks(range(len(shares)), list(shares))
    return sheet.finish({"one program's share": SKY, "free": Patch(fc=PALE, ec=GREY)})
