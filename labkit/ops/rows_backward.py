"""The gradient of a gather: each row of the table gets the sum of the rows taken from it.

Sorting the indices puts equal ones side by side, so one program owns each sum. That needs no
atomics and no float32 copy of the table, and gives the same bits on every run.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl

from labkit.ops import _indices, _layout
from labkit.ops._launch import PLANS, Plan, Work, cdiv, power_of_two
from labkit.ops._layout import columns, corner, offsets

_TILE = 1024  # elements per program
_FEWEST_ROWS = 4


@triton.jit
def sum_rows_kernel(
    out_ptr: tl.tensor, grad_ptr: tl.tensor, sorted_ptr: tl.tensor, order_ptr: tl.tensor,
    count: tl.tensor, length: tl.tensor,
    vectors: tl.tensor, sizes: tl.tuple, out_strides: tl.tuple, grad_strides: tl.tuple,
    VECTOR: tl.constexpr, PAD: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """`sorted[i]` is the i-th smallest index, and `grad[order[i]]` is the row that it gave."""
    ACC: tl.constexpr = tl.float64 if out_ptr.dtype.element_ty == tl.float64 else tl.float32
    start, first = corner(vectors, BLOCK_R, BLOCK_C // VECTOR)
    c, in_row = columns(first, vectors, VECTOR, BLOCK_C)
    end = tl.minimum(start + BLOCK_R, count)
    i = start + tl.arange(0, BLOCK_R)[:, None]
    grad_ptrs = grad_ptr + offsets(0, c, sizes, grad_strides, VECTOR)

    # The first of a run of equal indices owns its sum.
    row = tl.load(sorted_ptr + i, mask=i < end, other=-1).to(tl.int64)
    before = tl.load(sorted_ptr + i - 1, mask=(i > 0) & (i < end), other=-1)
    owner = (row != before) & (row >= 0) & (row < length) & (row != PAD)

    # All owners walk their runs side by side, as far as this program's last row.
    total = tl.zeros([BLOCK_R, BLOCK_C], ACC)
    at, going = i, owner
    while tl.max(going.to(tl.int32)) > 0:
        taken = tl.load(order_ptr + at, mask=going) * grad_strides[0] * VECTOR
        total += tl.load(grad_ptrs + taken, mask=going & in_row, other=0).to(ACC)
        at += 1
        going &= tl.load(sorted_ptr + at, mask=going & (at < end), other=-1) == row

    # The last run may go on, however far: take it a whole tile at a time.
    last = tl.load(sorted_ptr + end - 1)
    owns_last = owner & (row == last)
    if tl.max(owns_last.to(tl.int32)) > 0:
        while tl.load(sorted_ptr + end, mask=end < count, other=-1) == last:
            at = end + tl.arange(0, BLOCK_R)[:, None]
            going = tl.load(sorted_ptr + at, mask=at < count, other=-1) == last
            taken = tl.load(order_ptr + at, mask=going) * grad_strides[0] * VECTOR
            more = tl.load(grad_ptrs + taken, mask=going & in_row, other=0).to(ACC)
            total += tl.where(owns_last, tl.sum(more, 0, keep_dims=True), 0)
            end += BLOCK_R
    tl.store(out_ptr + offsets(row, c, sizes, out_strides, VECTOR), total, mask=owner & in_row)


@lru_cache(PLANS)
def _plan(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, length: int, pad: int | None
) -> Plan:
    count, *row_shape = shape
    layout = _layout.row_layout(row_shape, _layout.contiguous_strides(shape), strides, itemsize)
    block_c = min(power_of_two(layout.width), _TILE // _FEWEST_ROWS)
    block_c = max(block_c, layout.vector)
    block_r = min(_TILE // block_c, 64)
    programs = cdiv(count, block_r) * cdiv(layout.width, block_c)
    return Plan(
        "gather_rows",
        sum_rows_kernel,
        programs,
        Work(24 * programs, 4 * programs * block_r * (block_c + 2)),
        count=count,
        length=length,
        vectors=layout.width // layout.vector,
        sizes=layout.sizes,
        out_strides=layout.dst_strides,
        grad_strides=layout.src_strides,
        VECTOR=layout.vector,
        PAD=-1 if pad is None else pad,
        BLOCK_R=block_r,
        BLOCK_C=block_c,
    )


def output(grad: torch.Tensor, rows: torch.Tensor, pad: int | None, length: int) -> torch.Tensor:
    return grad.new_zeros((length, *grad.shape[rows.ndim :]))


def sum_rows(grad: torch.Tensor, rows: torch.Tensor, pad: int | None, length: int) -> torch.Tensor:
    """`zeros(length, ...).index_add_(0, rows, grad)`, skipping `pad` and any index out of range."""
    flat = grad.reshape(rows.numel(), *grad.shape[rows.ndim :]).resolve_conj().resolve_neg()
    flat = torch.view_as_real(flat) if grad.is_complex() else flat
    plan = _plan(flat.shape, flat.stride(), flat.itemsize, length, pad)
    plan.check_size(grad.device)
    out = output(grad, rows, pad, length)
    ordered, order = _indices.flat_on(grad.device, rows).contiguous().sort(stable=True)
    plan(torch.view_as_real(out) if grad.is_complex() else out, flat, ordered, order)
    return out
