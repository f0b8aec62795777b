"""Chapter 1's figures."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle, Wedge

from labkit import bench, sim
from labkit.bench import Case, report
from labkit.lessons.conv1d.steps import RING_BLOCKS
from labkit.sim import Launch
from labkit.ui.charts import run_chart
from labkit.ui.colours import GREY, INK, PALE, PROGRAM_COLOURS
from labkit.ui.picture import Picture, Sheet, centred, draw_cells

STEPS = 12  # of the input that the ring turns over
_KEPT, _NEW = PROGRAM_COLOURS[:2]
_ARROW = {"arrowstyle": "-|>", "color": INK, "lw": 1.3, "shrinkA": 0, "shrinkB": 0}
_RECORDED = "ring with halo"


def _box(axes: Axes, x: float, y: float, text: str, colour: str) -> None:
    axes.add_patch(Rectangle((x - 0.47, y - 0.42), 0.94, 0.84, color=colour))
    centred(axes, x, y, text)


def _name(row: int) -> str:
    return f"x[{row}]" if row >= 0 else "zeros"


def _colour(row: int, newest: int) -> str:
    return PALE if row < 0 else _NEW if row == newest else _KEPT


def slots(t: int, width: int) -> list[tuple[int, int]]:
    """For each slot of a ring buffer at time `t`: the row that it holds, and the tap it meets."""
    ages = [(t - slot) % width for slot in range(width)]
    return [(t - age, width - 1 - age) for age in ages]


def turning(t: int, width: int) -> Picture:
    """One time step of a ring, kept as a block and as a tuple."""
    oldest = t - width + 1
    terms = " + ".join(f"w[{j}] x[{oldest + j}]" for j in range(width) if oldest + j >= 0)
    title = f"At t = {t}, x[{t}] comes in and {_name(t - width)} can go: the rest is kept"
    sheet = Sheet(title, 4.35, [f"Both give y[{t}] = {terms}."])

    strip = sheet.panel(0.2, 0.2, 8.6, 0.4, f"The input, and its window of the last K = {width}")
    for row in range(STEPS):
        _box(strip, row, 0, _name(row), _colour(row, t) if oldest <= row <= t else "white")
    first = max(oldest, 0)
    strip.add_patch(Rectangle((first - 0.5, -0.5), t - first + 1, 1, fill=False, ec=INK, lw=1.5))
    strip.set(xlim=(-0.55, STEPS - 0.45), ylim=(0.6, -0.6))
    strip.axis("off")

    _wheel(sheet.panel(0.2, 1.0, 3.9, 2.95, "As a block: the rows stay, the taps turn"), t, width)
    _queue(sheet.panel(4.2, 1.0, 4.7, 2.95, "As a tuple: the rows shift, the taps stay"), t, width)
    return sheet.finish(
        {"just loaded": _NEW, "kept from earlier steps": _KEPT, "before the start": PALE}
    )


def _wheel(axes: Axes, t: int, width: int) -> None:
    half = 180 / width
    for slot, (row, tap) in enumerate(slots(t, width)):
        angle = 90 - 2 * half * slot
        style = {"fc": _colour(row, t), "ec": "white", "lw": 2}
        axes.add_patch(Wedge((0, 0), 1.05, angle - half, angle + half, width=0.68, **style))
        x, y = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        centred(axes, 0.73 * x, 0.73 * y, f"{_name(row)}\n× w[{tap}]")
        centred(axes, 1.34 * x, 1.2 * y, f"slot {slot}")
        if row == t:
            axes.annotate("", (0.36 * x, 0.36 * y), (0, 0), arrowprops=_ARROW)
    axes.plot(0, 0, "o", color=INK, ms=4)
    centred(axes, 0, -1.45, f"The new row goes to slot {t} % {width} = {t % width}.")
    axes.set(xlim=(-1.95, 1.95), ylim=(-1.58, 1.37))
    axes.axis("off")


def _queue(axes: Axes, t: int, width: int) -> None:
    for j in range(width):
        row = t - width + 1 + j
        centred(axes, j, -0.75, f"ring[{j}]", size=8.5)
        _box(axes, j, 0, _name(row - 1), _colour(row - 1, t))
        _box(axes, j, 2, _name(row), _colour(row, t))
        centred(axes, j, 2.8, f"× w[{j}]")
        if j:
            axes.annotate("", (j - 1, 1.55), (j, 0.45), arrowprops=_ARROW)
    for y, when in ((0, "before"), (2, "after")):
        axes.text(-0.6, y, when, ha="right", va="center", size=9, color=INK)
    middle = (width - 1) / 2
    axes.text(middle, 4, "ring = ring[1:] + (row,)", ha="center", size=9, family="monospace")
    axes.set(xlim=(middle - max(width, 5) * 0.63, middle + max(width, 5) * 0.52), ylim=(4.4, -1.6))
    axes.axis("off")


def trips(title: str, unrolls: Sequence[int], width: int = 4) -> Picture:
    """A sketch of which register holds which row, through one trip of a loop."""
    note = (
        "A sketch for one channel. Each new row takes the register of the oldest. "
        "The next trip runs the same code, so it needs the rows in order again, oldest first."
    )
    tall = max(unrolls) + 3
    sheet = Sheet(title, 0.36 * tall + 1.15, [note])
    pitch = 8.7 / max(len(unrolls), 3)
    for i, unroll in enumerate(unrolls):
        axes = sheet.panel(0.85 + pitch * i, 0.25, pitch - 0.85, 0.36 * tall, f"UNROLL = {unroll}")
        for step in range(unroll + 1):
            t = width - 1 + step
            for register, (row, _) in enumerate(slots(t, width)):
                _box(axes, register, step, _name(row), _NEW if step and row == t else _KEPT)
        bottom = unroll + 2
        for register, (row, place) in enumerate(slots(width - 1 + unroll, width)):
            needed = place > 0  # the oldest row is about to be dropped
            _box(axes, place, bottom, _name(row) if needed else "", _KEPT if needed else PALE)
            if needed and place != register:
                axes.annotate(
                    "", (place, bottom - 0.45), (register, unroll + 0.45), arrowprops=_ARROW
                )
        steps = [f"step {step + 1}" for step in range(unroll)]
        axes.set_yticks([*range(unroll + 1), bottom], ["start", *steps, "next trip"])
        axes.set_xticks(range(width))
        axes.set(xlim=(-0.5, width - 0.5), ylim=(tall - 0.5, -0.5), xlabel="register")
        axes.spines[:].set_visible(False)
    legend = {"just loaded": _NEW, "kept": _KEPT, "no longer needed": PALE}
    return sheet.finish(legend | {"Each arrow is a move.": "white"})


def loads_by_block(launch: Launch) -> np.ndarray:
    """How often channel 0 of `x` is loaded: a row for each block of time, a column for each t."""
    counts = np.zeros((launch.grid[1], len(launch.arguments["x_ptr"])), int)
    for access in launch.select("x_ptr", "load"):
        t, n = access.indices
        np.add.at(counts[access.program // launch.grid[0]], t[n == 0], 1)
    return counts


def loads(launch: Launch, title: str) -> Picture:
    """Which rows each block of time loads, and how often."""
    counts, span = loads_by_block(launch), launch.arguments["BLOCK_T"]
    blocks, steps = counts.shape
    sheet = Sheet(title, 0.42 * blocks + 1.0, ["Each number says how often that row is loaded."])
    axes = sheet.panel(1.5, 0.1, min(0.55 * steps, 7.2), 0.42 * blocks)
    own = np.arange(steps) // span == np.arange(blocks)[:, None]
    colours = np.where(counts, np.where(own, _KEPT, _NEW), "white")
    draw_cells(axes, colours, np.where(counts, counts.astype(str), ""), size=9, gap=3)
    axes.vlines(np.arange(span, steps, span) - 0.5, -0.5, blocks - 0.5, color=GREY, ls=":", lw=1)
    axes.set_yticks(range(blocks), [f"program (0, {block})" for block in range(blocks)])
    axes.set(xticks=range(steps), xlabel="time t of the row of x")
    return sheet.finish(
        {"in the program's own block of time": _KEPT, "from before that block": _NEW}
    )


def beside_labkit(case: Case) -> Picture:
    """Time the method that `Case.plus` added. With none, or no GPU, show a recording instead."""
    has_yours = any(method.role == "reader" for method in case.methods)
    if has_yours and torch.cuda.is_available():
        methods = [method for method in case.methods if method.role in ("labkit", "reader")]
        with sim.no_other_fake_gpu():
            return run_chart(list(bench.measure(dataclasses.replace(case, methods=methods))))
    run = [
        record
        for record in report.recorded(case.chapter, case.name)
        if record.role in ("ceiling", "labkit")
        or (record.method, record.config) == (_RECORDED, RING_BLOCKS)
    ]
    why = "there is no GPU here" if has_yours else "ring_launcher has not passed its check yet"
    remark = (
        f"Your kernel was not timed, since {why}. “{_RECORDED}” is a recording of "
        "steps.halo_ring, which makes the same loads and stores as the model answer, "
        "at the launcher's block sizes."
    )
    return run_chart(run, remarks=[remark])
