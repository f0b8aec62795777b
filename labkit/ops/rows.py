"""Gather and copy whole rows by index, bit for bit."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from labkit import _checks
from labkit.ops import _indices, _layout, rows_backward
from labkit.ops._launch import PLANS, Plan, Work, cdiv, operator, power_of_two, warps_for
from labkit.ops._layout import columns, corner, offsets
from labkit.ops._shortcut import shortcut
from labkit.sim.trace import SECTOR as SECTOR_BYTES

_CONFIG_LIMITS = {"BLOCK_R": 1024, "BLOCK_C": 16384, "num_warps": 32}
_LARGEST_TILE = 2**16
_LONG_ROW = 256  # elements


@triton.jit
def rows_kernel(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, dst_rows_ptr: tl.tensor, src_rows_ptr: tl.tensor,
    abort_ptr: tl.tensor,  # if given: a flag, set by an earlier kernel that found a bad index
    count: tl.tensor, dst_len: tl.tensor, src_len: tl.tensor, index_strides: tl.tuple,
    vectors: tl.tensor, sizes: tl.tuple, dst_strides: tl.tuple, src_strides: tl.tuple,
    VECTOR: tl.constexpr, PAD: tl.constexpr, STAGED: tl.constexpr, SECTOR: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    # A program takes BLOCK_C columns of BLOCK_R rows. Everything that indexes memory is 64-bit.
    first_row, first_vector = corner(vectors + SECTOR - 1, BLOCK_R, BLOCK_C // VECTOR)
    i = first_row + tl.arange(0, BLOCK_R)[:, None]
    live = i < count

    # One index per row. A bad one is masked off, so it can never reach outside a tensor.
    src_row = tl.load(src_rows_ptr + i * index_strides[1], mask=live, other=-1).to(tl.int64)
    read = (src_row >= 0) & (src_row < src_len) & (src_row != PAD)
    if STAGED:  # `src` holds the rows already gathered, in order
        src_row = i
    if dst_rows_ptr is None:  # a gather: every output row is written, with zeros if skipped
        dst_row, write = i, live
    else:
        dst_row = tl.load(dst_rows_ptr + i * index_strides[0], mask=live, other=-1).to(tl.int64)
        write = read & (dst_row >= 0) & (dst_row < dst_len) & (dst_row != PAD)
    if abort_ptr is not None:
        write &= tl.load(abort_ptr) == 0

    back = None
    if SECTOR > 1:  # odd rows: start each tile at a sector's edge, so that stores fill sectors
        back = (dst_row * dst_strides[0] % SECTOR).to(tl.int32)
    c, in_row = columns(first_vector, vectors, VECTOR, BLOCK_C, back)
    src_ptrs = src_ptr + offsets(src_row, c, sizes, src_strides, VECTOR)
    dst_ptrs = dst_ptr + offsets(dst_row, c, sizes, dst_strides, VECTOR)
    tl.store(dst_ptrs, tl.load(src_ptrs, mask=read & in_row, other=0), mask=write & in_row)


def _choose(
    count: int, layout: _layout.RowLayout, itemsize: int, given: tuple[int, ...]
) -> tuple[int, int, int]:
    """Fill the gaps in (BLOCK_R, BLOCK_C, num_warps), by rules drawn from sweeps."""
    block_r, block_c, warps = given
    if layout.vector * itemsize == 16:
        per_thread, threads = 4 * layout.vector, 32 * (warps or 4)
    else:  # narrow loads need many in flight, and few rows under way at once keep stores together
        per_thread, threads = min(32, 64 // itemsize), 32 * (warps or 1)
    tile = threads * per_thread
    if not block_c:
        block_c = min(power_of_two(layout.width), tile)
        while block_c > tile // 8 and -layout.width % block_c > layout.width // 8:
            block_c //= 2  # the last block of each row would be mostly masked
    block_r = block_r or min(max(tile // block_c, 1), power_of_two(count))
    if block_r * block_c > _LARGEST_TILE:
        raise ValueError(
            f"config asks for {block_r} × {block_c} elements per program; "
            f"BLOCK_R * BLOCK_C can be at most {_LARGEST_TILE:,}"
        )
    return block_r, block_c, warps or warps_for(block_r * block_c, 32 * per_thread)


@lru_cache(PLANS)
def _plan(
    row_shape: tuple[int, ...],
    itemsize: int,
    count: int,
    dst_side: tuple[int, tuple[int, ...] | None, int | None],
    src_side: tuple[int, tuple[int, ...], int],
    pad: int | None,
    config: tuple[int, ...],
    staged: bool = False,
) -> Plan:
    """Each side is (rows, strides, the stride of its indices). A gather's `dst` has neither."""
    (dst_len, dst_strides, dst_step), (src_len, src_strides, src_step) = dst_side, src_side
    dst_strides = dst_strides or _layout.contiguous_strides((count, *row_shape))
    if itemsize == 16:  # complex128 moves as two words
        row_shape, itemsize = (*row_shape, 2), 8
        dst_strides, src_strides = ((*(2 * s for s in t), 1) for t in (dst_strides, src_strides))
    layout = _layout.row_layout(row_shape, dst_strides, src_strides, itemsize)
    block_r, block_c, warps = _choose(count, layout, itemsize, config)
    block_c = max(block_c, layout.vector)
    sector = 1
    if layout.vector == 1 and layout.dst_strides[1:] == (1,) and layout.width >= _LONG_ROW:
        sector = SECTOR_BYTES // itemsize
    programs = cdiv(count, block_r) * cdiv(layout.width + sector - 1, block_c)
    return Plan(
        "gather_rows" if dst_step is None else "copy_rows",
        rows_kernel,
        programs,
        Work(12 * programs, 2 * programs * block_r * (block_c + 1)),
        _layout.as_words(itemsize),
        count=count,
        dst_len=dst_len,
        src_len=src_len,
        index_strides=(dst_step or 0, src_step),
        vectors=layout.width // layout.vector,
        sizes=layout.sizes,
        dst_strides=layout.dst_strides,
        src_strides=layout.src_strides,
        VECTOR=layout.vector,
        PAD=-1 if pad is None else pad,
        STAGED=staged,
        SECTOR=sector,
        BLOCK_R=block_r,
        BLOCK_C=block_c,
        num_warps=warps,
    )


def _gathered(src: torch.Tensor, rows: torch.Tensor, *_: object) -> torch.Tensor:
    return src.new_empty(rows.shape + src.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    src, rows, ctx.pad, *_ = inputs
    ctx.length = src.shape[0]
    ctx.save_for_backward(rows)


def _gather_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _sum_rows(grad, ctx.saved_tensors[0], ctx.pad, ctx.length), None, None, None, None


def _sum_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    grad = grad.resolve_conj().resolve_neg()
    return gather_rows(grad, ctx.saved_tensors[0], pad=ctx.pad, check=False), None, None, None


_sum_rows = operator("sum_rows", fake=rows_backward.output, gradient=(_save, _sum_backward))(
    rows_backward.sum_rows
)


@operator("gather_rows", fake=_gathered, gradient=(_save, _gather_backward))
def _gather(
    src: torch.Tensor, rows: torch.Tensor, pad: int | None, check: str, config: list[int]
) -> torch.Tensor:
    shape, device = src.shape, src.device
    sources = _indices.flat_on(device, rows)
    src_side = shape[0], src.stride(), sources.stride(0)
    plan = _plan(shape[1:], src.itemsize, rows.numel(), (0, None, None), src_side, pad, (*config,))
    plan.check_size(device)
    _, finish = _indices.check(check, pad, (rows, sources, shape[0]))
    out = _gathered(src, rows)
    plan(out, src, None, sources, None)
    finish()
    return out


@operator("copy_rows", fake=lambda *_: None, mutates=["dst"])
def _copy(
    dst: torch.Tensor,
    dst_rows: torch.Tensor,
    src: torch.Tensor,
    src_rows: torch.Tensor,
    pad: int | None,
    check: str,
    config: list[int],
) -> None:
    _layout.check_writable("dst", dst)
    shape, device = src.shape, src.device
    targets, sources = _indices.flat_on(device, dst_rows), _indices.flat_on(device, src_rows)
    if dst.dtype in _checks.INDEX_DTYPES:  # the indices might be among the rows written
        targets, sources = (i.clone() if _layout.overlap(dst, i) else i for i in (targets, sources))
    staged = _layout.overlap(dst, src) and not _apart(dst, dst_rows, src, src_rows, pad)
    strides = _layout.contiguous_strides(shape) if staged else src.stride()
    dst_side = dst.shape[0], dst.stride(), targets.stride(0)
    src_side = shape[0], strides, sources.stride(0)
    count = sources.shape[0]
    plan = _plan(shape[1:], src.itemsize, count, dst_side, src_side, pad, (*config,), staged)
    plan.check_size(device)
    flag, finish = _indices.check(
        check, pad, (src_rows, sources, shape[0]), (dst_rows, targets, dst_side[0])
    )
    plan(dst, _gather(src, sources, pad, "none", config) if staged else src, targets, sources, flag)
    finish()
    torch.autograd.graph.increment_version(dst)


def _apart(
    dst: torch.Tensor,
    dst_rows: torch.Tensor,
    src: torch.Tensor,
    src_rows: torch.Tensor,
    pad: int | None,
) -> bool:
    """Whether the host can see that a copy within one tensor writes no row that it reads."""
    same = dst.data_ptr() == src.data_ptr() and dst.stride() == src.stride()
    if not same or len(dst) < len(src) or dst_rows.is_cuda or src_rows.is_cuda:
        return False
    return set(np.intersect1d(dst_rows.numpy(), src_rows.numpy()).tolist()) <= {pad}


@shortcut
def gather_rows(
    src: torch.Tensor,
    rows: _checks.Indices,
    *,
    pad: int | None = None,
    check: bool = True,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """`src[rows]`, bit for bit. Differentiable: repeated rows are summed in float32 or wider.

    Args:
        src: Any rank from 1, any dtype, any strides. Rows run along dimension 0.
        rows: A list, range, NumPy array, or int32 or int64 tensor on either device, of any shape.
        pad: An index that gives a row of zeros. Any other negative index is out of range.
        check: Raise IndexError for an index out of range, which costs one synchronisation if
            the indices are on the GPU. If False, such an index gives zeros.
        config: Any of `BLOCK_R` (rows per program), `BLOCK_C` (columns) and `num_warps`.
    """
    indices, pad = _checks.gather_rows(src, rows), _checks.padding(pad)
    return _gather(src, indices, pad, _indices.mode(check), _checks.config(config, _CONFIG_LIMITS))


@shortcut
def copy_rows(
    dst: torch.Tensor,
    dst_rows: _checks.Indices,
    src: torch.Tensor,
    src_rows: _checks.Indices,
    *,
    pad: int | None = None,
    check: bool = True,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """`dst[dst_rows] = src[src_rows]`, bit for bit, as if every row were read first. Returns `dst`.

    The arguments are those of `gather_rows`. A pair in which either index is `pad` is skipped.
    With `check`, an index out of range (IndexError) or a repeated destination (ValueError) leaves
    `dst` untouched. Without, the first is skipped and the second gets a mixture of its sources.
    """
    targets, sources = _checks.copy_rows(dst, dst_rows, src, src_rows)
    pad = _checks.padding(pad)
    _checks.no_gradient("copy_rows", "use dst.index_copy with labkit.gather_rows", dst=dst, src=src)
    blocks = _checks.config(config, _CONFIG_LIMITS)
    _copy(dst, targets, src, sources, pad, _indices.mode(check), blocks)
    return dst
