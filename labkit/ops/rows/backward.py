"""The gradient of a gather: each row of the table gets the sum of the rows taken from it.

Sorting the indices puts equal ones side by side, so one program owns each sum. That needs no
atomics and no float32 copy of the table, and gives the same bits on every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import indices, layout
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two
from labkit._runtime.layout import corner, offsets, tile_columns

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
    c, in_row = tile_columns(first, vectors, VECTOR, BLOCK_C)
    end = tl.minimum(start + BLOCK_R, count)
    i = start + tl.arange(0, BLOCK_R)[:, None]
    grad_ptrs = grad_ptr + offsets(0, c, sizes, grad_strides, VECTOR)

    # The first of a run of equal indices owns its sum.
    row = tl.load(sorted_ptr + i, mask=i < end, other=-1).to(tl.int64)
    before = tl.load(sorted_ptr + i - 1, mask=(i > 0) & (i < end), other=-1)
    owner = (row != before) & (row >= 0) & (row < length) & (row != PAD)

    # All owners walk their runs side by side, as far as this program's last row.
    total = tl.zeros([BLOCK_R, BLOCK_C], ACC)
    cursor, going = i, owner
    while tl.max(going.to(tl.int32)) > 0:
        taken = tl.load(order_ptr + cursor, mask=going) * grad_strides[0] * VECTOR
        total += tl.load(grad_ptrs + taken, mask=going & in_row, other=0).to(ACC)
        cursor += 1
        going &= tl.load(sorted_ptr + cursor, mask=going & (cursor < end), other=-1) == row

    # The last run may go on, however far: take it a whole tile at a time.
    last = tl.load(sorted_ptr + end - 1)
    owns_last = owner & (row == last)
    if tl.max(owns_last.to(tl.int32)) > 0:
        while tl.load(sorted_ptr + end, mask=end < count, other=-1) == last:
            cursor = end + tl.arange(0, BLOCK_R)[:, None]
            going = tl.load(sorted_ptr + cursor, mask=cursor < count, other=-1) == last
            taken = tl.load(order_ptr + cursor, mask=going) * grad_strides[0] * VECTOR
            more = tl.load(grad_ptrs + taken, mask=going & in_row, other=0).to(ACC)
            total += tl.where(owns_last, tl.sum(more, 0, keep_dims=True), 0)
            end += BLOCK_R
    tl.store(out_ptr + offsets(row, c, sizes, out_strides, VECTOR), total, mask=owner & in_row)


@planned
def _plan(grad: Tensor, rows: Tensor, length: int, pad: int | None) -> Plan:
    count, out_strides = len(rows), layout.contiguous_strides(grad.shape)
    row = layout.row_layout(grad.shape[1:], out_strides, grad.stride(), grad.itemsize)
    block_c = min(power_of_two(row.width), _TILE // _FEWEST_ROWS)
    block_c = max(block_c, row.vector)
    block_r = min(_TILE // block_c, 64)
    programs = cdiv(count, block_r) * cdiv(row.width, block_c)
    return Plan(
        sum_rows_kernel,
        programs,
        count=count,
        length=length,
        vectors=row.width // row.vector,
        sizes=row.sizes,
        out_strides=row.dst_strides,
        grad_strides=row.src_strides,
        VECTOR=row.vector,
        PAD=-1 if pad is None else pad,
        BLOCK_R=block_r,
        BLOCK_C=block_c,
    )


def empty_table(grad: Tensor, rows: Tensor, pad: int | None, length: int) -> Tensor:
    return grad.new_empty((length, *grad.shape[rows.ndim :]))


def sum_rows(grad: Tensor, rows: Tensor, pad: int | None, length: int) -> Tensor:
    """`zeros(length, ...).index_add_(0, rows, grad)`, skipping `pad` and any index out of range."""
    flat = grad.reshape(rows.numel(), *grad.shape[rows.ndim :])
    flat = torch.view_as_real(flat) if grad.is_complex() else flat
    out = empty_table(grad, rows, pad, length).zero_()
    ordered, order = indices.flat_on(grad.device, rows).contiguous().sort(stable=True)
    plan = _plan(flat, ordered, length, pad)
    plan(torch.view_as_real(out) if grad.is_complex() else out, flat, ordered, order)
    return out
