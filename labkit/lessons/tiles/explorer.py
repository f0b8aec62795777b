"""Chapter 3's explorers: one block pointer's window, and the finished kernels for any tile."""

from functools import lru_cache

import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import ui
from labkit.lessons.tiles.sweep import SWEEP
from labkit.lessons.tiles.window import window
from labkit.ui.explorer import menu, slider
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.picture import Picture
from labkit.ui.simulated import Simulated

_ROWS, _COLUMNS = 6, 8


@triton.jit
def peek(
    out_ptr: tl.tensor, x_ptr: tl.tensor, shape: tl.tuple, strides: tl.tuple, offsets: tl.tuple,
    BLOCK: tl.constexpr, ORDER: tl.constexpr, CHECK: tl.constexpr, PADDING: tl.constexpr,
) -> None:  # fmt: skip
    x = ll.make_block_ptr(x_ptr, shape, strides, offsets, BLOCK, ORDER)
    out = ll.make_block_ptr(out_ptr, BLOCK, (BLOCK[1], 1), (0, 0), BLOCK, (1, 0))
    ll.store(out, ll.load(x, boundary_check=CHECK, padding_option=PADDING))


@lru_cache(256)
def _window(
    row: int,
    column: int,
    block: tuple[int, int],
    order: tuple[int, int],
    checked: tuple[int, ...],
    padding: str,
) -> Picture:
    strides = (_COLUMNS, 1) if order == (1, 0) else (1, _ROWS)
    x = torch.arange(float(_ROWS * _COLUMNS)).as_strided((_ROWS, _COLUMNS), strides)
    out = torch.empty(block)
    with labkit.simulate():
        peek[(1,)](out, x, (*x.shape,), strides, (row, column), block, order, checked, padding)
    return window(x, (row, column), out, checked)


def explore_window() -> ui.Explorer:
    row = slider("offsets[0]", range(-3, _ROWS), 1)
    column = slider("offsets[1]", range(-3, _COLUMNS), 6)
    row.continuous_update = column.continuous_update = True
    return ui.Explorer(
        _window,
        row=row,
        column=column,
        block=menu("block_shape", [(str(b), b) for b in [(4, 4), (2, 4), (4, 2), (1, 4)]]),
        order=menu("stored", [("row by row", (1, 0)), ("column by column", (0, 1))]),
        checked=menu("check axes", [(str(axes), axes) for axes in [(0, 1), (0,), (1,), ()]]),
        padding=menu("padding", ["zero", "nan"]),
    )


def _title(run: Simulated) -> str:
    tile = tuple(run.launch.arguments[side] for side in ("BLOCK_M", "BLOCK_N"))
    if run.profile.apart:
        widened = min(tile) > run.setting["BLOCK_M"]
        return (
            f"The TMA moves each tile{', widened to rows of at least 16 bytes' if widened else ''}"
        )
    wanted = {line.kind: line.wanted for line in run.profile.lines}
    return (
        f"The loads use {wanted['load']:.0%} of their sectors, and the stores {wanted['store']:.0%}"
    )


def explore_tiles() -> KernelExplorer:
    return KernelExplorer(SWEEP, {"BLOCK_M": 16, "BLOCK_N": 16}, footprints(title=_title))
