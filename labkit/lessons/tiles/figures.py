"""Chapter 3's figures: a block of offsets, a tile in registers, and a tile's way from memory."""

import re
from collections.abc import Mapping

import numpy as np
from matplotlib.patches import Rectangle

from labkit.sim import Compiled, Launch
from labkit.sim.cards import WARP
from labkit.ui.colours import BLUE, INK, PALE, PROGRAM_COLOURS, RED
from labkit.ui.picture import WIDTH, Picture, Sheet, draw_cells
from labkit.ui.text import Markdown, table

_REGISTERS = 255  # the most that a thread can have
_CELL = 0.4  # inches
_SKY, _SAND, _MINT = PROGRAM_COLOURS[:3]


def offsets(rows: int, columns: int, stride: int) -> Picture:
    """How a column and a row broadcast to the offsets of a tile."""
    down, across = np.arange(rows)[:, None] * stride, np.arange(columns)[None, :]
    parts = [
        (f"i[:, None] * {stride}", down, _SAND, "+"),
        ("j[None, :]", across, _MINT, "="),
        ("the offset of each lane", down + across, _SKY, ""),
    ]
    note = f"A {rows} × {columns} tile, in a matrix whose rows are {stride} elements apart."
    sheet = Sheet("A column plus a row gives a block of offsets", rows * _CELL + 0.9, [note])
    left = 0.8
    for heading, values, colour, sign in parts:
        height, width = (side * _CELL for side in values.shape)
        axes = sheet.panel(left, 0.3, width, height, heading)
        draw_cells(axes, np.full(values.shape, colour), values, size=10, gap=2)
        tall, wide = values.shape
        axes.set_xticks(range(wide) if wide > 1 else [])
        axes.set_yticks(range(tall) if tall > 1 else [])
        axes.set(xlabel="column j" if wide > 1 else "", ylabel="row i" if tall > 1 else "")
        left += width + 1.4
        sheet.text(left - 0.85, 0.35, sign, size=18)
    return sheet.finish()


def held_by_a_thread(launch: Launch) -> int:
    """How many elements of the first block that is loaded each thread holds."""
    threads: int = WARP * launch.arguments.get("num_warps", 4)
    return launch.select(kind="load")[0].offsets.size // threads


def registers(launch: Launch) -> Picture:
    """A thread's share of a float32 tile, against the registers that it can have."""
    held = held_by_a_thread(launch)
    over = max(held - _REGISTERS, 0)
    sheet = Sheet(f"A thread holds {held} floats, and has at most {_REGISTERS} registers", 1.3)
    axes = sheet.panel(0.3, 0.1, WIDTH - 0.6, 0.65)
    for start, count, colour, words in [
        (0, held - over, BLUE, "could fit, if nothing else needed a register"),
        (_REGISTERS, over, RED, "cannot fit"),
    ]:
        if count:
            axes.barh(0, count, left=start, color=colour)
            axes.text(start + count / 2, 0, words, ha="center", va="center", color="white")
    axes.set(
        yticks=[], xticks=[0, _REGISTERS, held], xlabel="floats, each of which takes a register"
    )
    axes.spines["left"].set_visible(False)
    return sheet.finish()


def routes() -> Picture:
    """Where a tile goes when the threads load it, and when the TMA does."""
    memory, held = ("global\nmemory", PALE), ("the threads'\nregisters", _SKY)
    ways = {
        "Through pointers": [
            (0, memory, "every thread works out addresses,\nand loads (LDG)"),
            (6.6, held, ""),
        ],
        "Through a descriptor, on a GPU with a TMA": [
            (0, memory, "one order to the TMA\n(UTMALDG)"),
            (3.3, ("shared\nmemory", _SAND), "only if the threads\nneed the values"),
            (6.6, held, ""),
        ],
    }
    sheet = Sheet("The TMA fetches a whole tile by itself, into shared memory", 2.4)
    for row, (heading, stops) in enumerate(ways.items()):
        axes = sheet.panel(0.4, 0.3 + 1.15 * row, 8, 0.7, heading)
        axes.set(xlim=(0, 8), ylim=(0, 1))
        axes.axis("off")
        for number, (left, (name, colour), step) in enumerate(stops):
            axes.add_patch(Rectangle((left, 0.05), 1.3, 0.9, fc=colour, ec=INK, clip_on=False))
            axes.text(left + 0.65, 0.5, name, ha="center", va="center", size=9.5)
            if step:
                start, end = left + 1.35, stops[number + 1][0] - 0.05
                axes.annotate("", (end, 0.3), (start, 0.3), arrowprops={"arrowstyle": "-|>"})
                axes.text((start + end) / 2, 0.4, step, ha="center", va="bottom", size=9)
    return sheet.finish()


def machine_code(kernels: Mapping[str, Compiled], *opcodes: str) -> Markdown:
    """How often each kernel has these machine instructions, and what else it takes."""
    rows = [
        (name, *(each.opcodes()[op] for op in opcodes), each.opcodes().total(), each.registers)
        for name, each in kernels.items()
    ]
    return table(["", *opcodes, "all instructions", "registers"], rows)


def loaded_types(kernels: Mapping[str, Compiled]) -> Markdown:
    """The type of what each kernel's first load is given, in the TTGIR, less its layout."""
    rows = []
    for name, compiled in kernels.items():
        load = re.search(r"tt\.load .* : (\S.*?) loc\(", compiled.ttgir)
        given = re.sub(r", #\w+", "", load[1]) if load else "nothing: there is no tt.load"
        rows.append((name, f"`{given}`"))
    return table(["", "what its load is given"], rows)
