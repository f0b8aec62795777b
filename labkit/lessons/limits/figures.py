"""Chapter 7's figures: the roofline, and the tiles of scores that attention works out."""

from collections.abc import Mapping

import numpy as np
from matplotlib.patches import Rectangle

from labkit.bench import Record, report
from labkit.lessons.limits.benchmarks import CHAPTER, SIDE
from labkit.sim import Launch
from labkit.ui.colours import BLUE, GREY, INK, PALE, PROGRAM_COLOURS
from labkit.ui.picture import NARROW, WIDTH, Picture, Sheet


def recorded(case: str, method: str) -> Record:
    """A method's measurement in one of this chapter's shipped benchmarks."""
    return next(record for record in report.recorded(CHAPTER, case) if record.method == method)


def top_speeds() -> tuple[float, float]:
    """The bytes of a large copy and the FLOPs of a large cuBLAS product, in one microsecond."""
    copy, product = recorded("softmax", "plain copy"), recorded("matmul", "cuBLAS")
    assert copy.median_us and product.median_us
    return copy.bytes / copy.median_us, 2 * SIDE**3 / product.median_us


def roofline(flops: Mapping[tuple[str, str], float]) -> Picture:
    """Some recordings under the two top speeds. `flops` has a count for each case and method."""
    bandwidth, rate = top_speeds()
    note = (
        "Bytes and FLOPs are the fewest that the job needs. A point's distance below the line is "
        f"what is left to gain. Measured on {recorded('matmul', 'cuBLAS').origin}."
    )
    title = "Memory caps the jobs on the left, and the tensor cores those on the right"
    sheet = Sheet(title, 3.5, [note])
    axes = sheet.panel(0.9, 0.1, WIDTH - 1.3, 2.8)
    across = np.array([0.2, rate / bandwidth, 40_000])
    axes.loglog(across, np.minimum(across * bandwidth, rate) / 1e6, color=GREY, lw=2)
    axes.text(4, 8e-6 * bandwidth, "the speed of a copy", ha="right", size=9, color=INK)
    axes.text(across[1], 1.3e-6 * rate, "the speed of cuBLAS", size=9, color=INK)
    for (case, method), count in flops.items():
        record = recorded(case, method)
        assert record.median_us
        point = count / record.bytes, count / record.median_us / 1e6
        axes.plot(*point, "o", color=BLUE)
        axes.annotate(f"{case}, {method}", point, (7, -9), textcoords="offset points", size=9)
    axes.set(xlim=across[[0, -1]], ylim=(0.2, 3e-6 * rate))
    axes.set(xlabel="FLOPs for each byte", ylabel="TFLOP/s (10¹² FLOPs a second)")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:,g}")
    return sheet.finish()


def score_tiles(launch: Launch) -> Picture:
    """The tiles of one head's scores for which each program loaded keys."""
    T, D, tall, wide = (int(launch.arguments[name]) for name in ("T", "D", "BLOCK_Q", "BLOCK_K"))
    tiles = [
        (load.program, int(load.offsets.min()) // D)
        for load in launch.select("k_ptr")
        if load.offsets.size and load.program < launch.grid[0]
    ]
    first_query = {load.program: int(load.offsets.min()) // D for load in launch.select("q_ptr")}
    whole = launch.grid[0] * -(-T // wide)
    note = "A colour is one program, and a box one trip of its loop."
    title = f"The programs work out {len(tiles)} of the {whole} tiles of scores"
    sheet = Sheet(title, 3.0, [note], NARROW)
    axes = sheet.panel(0.8, 0.1, 2.4, 2.4)
    axes.set_facecolor(PALE)
    for program, key in tiles:
        colour = PROGRAM_COLOURS[program % len(PROGRAM_COLOURS)]
        axes.add_patch(Rectangle((key, first_query[program]), wide, tall, fc=colour, ec="white"))
    axes.plot([0, T], [0, T], color=INK, lw=1)
    axes.text(0.95 * T, 0.05 * T, "the future", ha="right", va="top", size=9, color=INK)
    axes.set(xlim=(0, T), ylim=(T, 0), xlabel="key", ylabel="query")
    return sheet.finish()
