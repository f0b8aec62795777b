"""The opening chapter's explorers: one for each part of a GPU, and two that put them together."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import ui
from labkit._tables import counted
from labkit.bench import report
from labkit.lessons.basics import figures, steps
from labkit.lessons.basics.sweep import SWEEP
from labkit.lessons.basics.warp import one_warp
from labkit.sim import Launch
from labkit.sim.cards import WARP
from labkit.sim.profile.occupancy import occupancy
from labkit.ui.explorer import menu, slider
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.picture import Picture
from labkit.ui.simulated import Simulated

_BINS = 128
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHAPES = [(1, 32), (2, 32), (4, 32), (8, 32), (8, 16), (8, 4)]


def _one_program(block: int, warps: int) -> Launch:
    with labkit.simulate() as trace:
        steps.add_relu(torch.ones(block), torch.ones(block), block, warps)
    return trace.launches[0]


@lru_cache(16)
def _lanes(block: int) -> Picture:
    title = f"{WARP} threads share {block} lanes, so each holds {block // WARP}"
    return figures.holders(_one_program(block, 1), title, by_warp=False)


def explore_lanes() -> ui.Explorer:
    """Which of 32 threads holds each lane of a block."""
    return ui.Explorer(_lanes, block=slider("BLOCK", [32, 64, 128, 256], 64))


@lru_cache(16)
def _warps(warps: int, block: int) -> Picture:
    threads = WARP * warps
    title = f"{counted(warps, 'warp')}, or {threads} threads, for {block} lanes: "
    if threads <= block:
        title += f"each thread holds {block // threads}"
    else:
        title += f"{counted(warps - block // WARP, 'warp')} can only repeat the others' loads"
    return figures.holders(_one_program(block, warps), title, by_warp=True)


def explore_warps() -> ui.Explorer:
    """Which warp holds each lane of a block."""
    return ui.Explorer(
        _warps, warps=slider("num_warps", [1, 2, 4, 8, 16], 4), block=menu("BLOCK", [128, 32])
    )


def _sectors(kernel: Any, stride: int, dtype: torch.dtype) -> Picture:
    x, out = torch.ones(WARP * stride, dtype=dtype), torch.empty(WARP, dtype=dtype)
    with labkit.simulate() as trace:
        kernel[(1,)](x, out, WARP, stride, BLOCK=WARP, MASK=True, num_warps=1)
    return ui.request(trace, "x_ptr")


def explore_sectors(kernel: Any = steps.strided_copy) -> ui.Explorer:
    """The sectors that one warp moves, to load 32 elements of `x[::stride]`."""
    return ui.Explorer(
        lru_cache(16)(partial(_sectors, kernel)),
        stride=slider("stride", [1, 2, 3, 4, 8], 2),
        dtype=menu("dtype", [("float32", torch.float32), ("float16", torch.float16)]),
    )


@lru_cache(32)
def _occupancy(block: int, warps: int, arch: str) -> Picture:
    x = torch.empty(block)
    compiled = labkit.compile(
        steps.add_relu_kernel, x, x, x, block, BLOCK=block, num_warps=warps, arch=arch
    )
    fit, record = occupancy(compiled, warps), figures.swept()[block, warps]
    time = f"{report.cell(record)} on {record.card}" if arch == "sm_90" else "none for this card"
    caption = (
        f"A thread holds {counted(max(block // (WARP * warps), 1), 'lane')} of each block, uses "
        f"{fit.registers} registers, and spills {fit.spills:,} bytes.\n"
        f"Recorded time, and over the copy's: {time}."
    )
    return replace(figures.occupancy(fit), caption=caption)


def explore_occupancy() -> ui.Explorer:
    """How many programs of `add_relu` fit on an SM, at each setting that has a recorded time."""
    blocks, warps = (sorted(set(values)) for values in zip(*figures.swept(), strict=True))
    return ui.Explorer(
        _occupancy,
        block=slider("BLOCK", blocks, 128),
        warps=slider("num_warps", warps, 4),
        arch=menu("compile for", [("H100 (sm_90)", "sm_90"), ("T4 (sm_75)", "sm_75")]),
    )


def _title(run: Simulated) -> str:
    n, block, programs = run.setting["n"], run.setting["BLOCK"], run.launch.grid[0]
    return (
        f"out = x[::{run.setting['stride']}]: {counted(programs, 'program')} of {block:,} lanes "
        f"for {n:,} elements, with {counted(programs * block - n, 'lane')} to spare"
    )


def explore_blocks() -> KernelExplorer:
    start = {"BLOCK": 128, "num_warps": 4, "n": 1000}
    return KernelExplorer(SWEEP, start, footprints(title=_title))


@triton.jit
def tally(
    counts_ptr: tl.tensor, x_ptr: tl.tensor, STRIDE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, BINS: tl.constexpr, COPIES: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(x_ptr + i * STRIDE)
    bins = ll.shared_bins(BINS, tl.int32, COPIES)
    bins.add(x.to(tl.int32), 1)
    tl.store(counts_ptr + tl.arange(0, BINS), bins.read())


@lru_cache(256)
def _threads(
    shape: tuple[int, int], itemsize: int, stride: int, warps: int, copies: int, last: bool
) -> Picture:
    x = (torch.arange(shape[0] * shape[1] * stride) % _BINS).to(_INTEGERS[itemsize])
    counts = torch.empty(_BINS, dtype=torch.int32)
    with labkit.simulate() as trace:
        tally[(1,)](counts, x, stride, *shape, _BINS, copies, num_warps=warps)
    assert counts.tolist() == torch.bincount(x[::stride], minlength=_BINS).tolist()
    return one_warp(trace.launches[0], "x_ptr", shape, warps - 1 if last else 0)


def explore_threads() -> ui.Explorer:
    return ui.Explorer(
        _threads,
        shape=menu("block", [(f"{m} × {n}", (m, n)) for m, n in _SHAPES], (8, 32)),
        itemsize=slider("element bytes", list(_INTEGERS), 4),
        stride=slider("stride", [1, 2, 3, 4, 8], 2),
        warps=slider("num_warps", [1, 2, 4], 2),
        copies=menu("copies of the bins", [1, 32]),
        last=menu("follow", [("the first warp", False), ("the last warp", True)]),
    )
