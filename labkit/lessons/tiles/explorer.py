"""Chapter 3's explorers: one block pointer's window, and the finished kernels for any tile."""

import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import ui
from labkit.sim.trace import SECTOR
from labkit.ui.explorer import choice, compiler_note, gpu_choice, slider, traffic_note
from labkit.ui.picture import Picture

_ROWS, _COLUMNS = 6, 8


@triton.jit
def peek(
    out_ptr: tl.tensor, x_ptr: tl.tensor, shape: tl.tuple, strides: tl.tuple, offsets: tl.tuple,
    BLOCK: tl.constexpr, ORDER: tl.constexpr, CHECK: tl.constexpr, PADDING: tl.constexpr,
) -> None:  # fmt: skip
    x = ll.make_block_ptr(x_ptr, shape, strides, offsets, BLOCK, ORDER)
    out = ll.make_block_ptr(out_ptr, BLOCK, (BLOCK[1], 1), (0, 0), BLOCK, (1, 0))
    ll.store(out, ll.load(x, boundary_check=CHECK, padding_option=PADDING))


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
    return ui.window(x, (row, column), out, checked)


def explore_window() -> ui.Explorer:
    row = slider("offsets[0]", range(-3, _ROWS), 1)
    column = slider("offsets[1]", range(-3, _COLUMNS), 6)
    row.continuous_update = column.continuous_update = True
    return ui.Explorer(
        _window,
        row=row,
        column=column,
        block=choice("block_shape", [(str(b), b) for b in [(4, 4), (2, 4), (4, 2), (1, 4)]]),
        order=choice("stored", [("row by row", (1, 0)), ("column by column", (0, 1))]),
        checked=choice("check axes", [(str(axes), axes) for axes in [(0, 1), (0,), (1,), ()]]),
        padding=choice("padding", ["zero", "nan"]),
    )


def _tiles(
    block_m: int,
    block_n: int,
    warps: int,
    turn: bool,
    addressing: str,
    shape: tuple[int, int],
    arch: str,
) -> Picture:
    x, config = torch.randn(shape), {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": warps}
    with labkit.simulate() as trace:
        if turn:
            out = labkit.transpose(x, addressing=addressing, config=config).T
        else:
            out = labkit.copy_tiles(torch.empty(shape), x, addressing=addressing, config=config)
    torch.testing.assert_close(out, x, rtol=0, atol=0)
    (launch,) = trace.launches
    counts, compiled = launch.counts(), launch.compile(arch)
    title = (
        f"The loads use {counts.bytes_loaded / (counts.sectors_loaded * SECTOR):.0%} of their "
        f"sectors, and the stores {counts.bytes_stored / (counts.sectors_stored * SECTOR):.0%}"
    )
    shared = f"Shared memory: {compiled.shared:,} bytes per program."
    notes = [traffic_note(launch), compiler_note(compiled), shared]
    if min(block_m, block_n) < min(launch.arguments["BLOCK_M"], launch.arguments["BLOCK_N"]):
        notes.insert(0, "The tile was widened: a descriptor needs rows of at least 16 bytes.")
    return ui.touched(launch, *launch.kernel.arg_names[1::-1], title=title, notes=notes)


def explore_tiles() -> ui.Explorer:
    return ui.Explorer(
        _tiles,
        block_m=slider("BLOCK_M", [2, 4, 8, 16, 32], 16),
        block_n=slider("BLOCK_N", [8, 16, 32, 64], 16),
        warps=slider("num_warps", [1, 2, 4], 1),
        turn=choice("operation", [("transpose", True), ("copy", False)]),
        addressing=choice("addressing", ["pointers", "block_ptr", "descriptor"]),
        shape=choice("matrix", [(f"{m} × {n}", (m, n)) for m, n in [(32, 48), (28, 44), (31, 45)]]),
        arch=gpu_choice(),
    )
