"""The opening chapter's explorers: one copy at any block size, and one block's threads."""

from functools import lru_cache

import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import ui
from labkit.lessons.sweeps import BLOCKS
from labkit.ui.explorer import menu, slider
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.picture import Picture
from labkit.ui.text import counted
from labkit.ui.trial import Trial
from labkit.ui.warp import one_warp

_BINS = 128
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHAPES = [(1, 32), (2, 32), (4, 32), (8, 32), (8, 16), (8, 4)]


def _title(trial: Trial) -> str:
    n, block, programs = trial.setting["n"], trial.setting["BLOCK"], trial.launch.grid[0]
    return (
        f"out = x[::{trial.setting['stride']}]: {counted(programs, 'program')} of {block:,} lanes "
        f"for {n:,} elements, with {counted(programs * block - n, 'lane')} to spare"
    )


def explore_blocks() -> KernelExplorer:
    start = {"BLOCK": 128, "num_warps": 4, "n": 1000}
    return KernelExplorer(BLOCKS, start, footprints(title=_title))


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
