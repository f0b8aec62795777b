"""The gradient of a gather: each row of the table gets the sum of the rows taken from it.

Sorting the indices puts equal ones side by side, in runs. The sorted list is cut into equal chunks,
so that the work is even however long a run is. The first and last runs of a chunk may go on in its
neighbours. Their sums make a new list, at least 16 times shorter, which is summed in the same way.
That needs no atomics and no float32 copy of the table, and gives the same bits on every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import indices, layout
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two
from labkit._runtime.layout import corner, offsets, tile_columns

_CHUNKS = 32, 64, 128  # rows. A short one is quicker, and a long one needs less scratch
_IN_FLIGHT = 16  # rows that are loaded before the first is used
_MOST_RANKED = 4096  # up to so many indices, comparing all pairs is quicker than PyTorch's sort
_SKIPPED = tl.constexpr(-1)  # the key of a row that adds to nothing
_PAST_END = tl.constexpr(-2)


@triton.jit(do_not_specialize=["count", "length", "pad"])
def keys_kernel(
    keys_ptr: tl.tensor, order_ptr: tl.tensor, rows_ptr: tl.tensor,
    count: tl.tensor, length: tl.tensor, pad: tl.int64, stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Turn indices into sort keys. Given an `order` to fill, sort them too."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    keys, place = _keys(rows_ptr, i, count, length, pad, stride, keys_ptr.dtype.element_ty), i
    if order_ptr is not None:  # a key's place is the number of keys that come before it
        earlier = tl.zeros([BLOCK, 512], tl.int32)
        for start in range(0, count, 512):
            j = start + tl.arange(0, 512)[None, :]
            others = _keys(rows_ptr, j, count, length, pad, stride, keys.dtype)
            first = (others < keys[:, None]) | (others == keys[:, None]) & (j < i[:, None])
            earlier += (first & (j < count)).to(tl.int32)
        place = tl.sum(earlier, 1).to(tl.int64)
        tl.store(order_ptr + place, i, mask=i < count)
    tl.store(keys_ptr + place, keys, mask=i < count)


@triton.jit
def _keys(
    rows_ptr: tl.tensor, i: tl.tensor, count: tl.tensor, length: tl.tensor, pad: tl.tensor,
    stride: tl.tensor, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row = tl.load(rows_ptr + i.to(tl.int64) * stride, mask=i < count, other=_SKIPPED)
    return tl.where((row >= 0) & (row < length) & (row != pad), row, _SKIPPED).to(dtype)


@triton.jit(do_not_specialize=["count"])
def sum_runs_kernel(
    out_ptr: tl.tensor, values_ptr: tl.tensor, keys_ptr: tl.tensor, order_ptr: tl.tensor,
    edges_ptr: tl.tensor, edge_keys_ptr: tl.tensor,  # the new list, unless this is one chunk
    count: tl.tensor, chunk_rows: tl.tensor, vectors: tl.tensor,
    sizes: tl.tuple, out_strides: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr,
    IN_FLIGHT: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """`keys[i]` is the i-th smallest key, and its row is `values[order[i]]`, or `values[i]`."""
    ACC: tl.constexpr = tl.float64 if out_ptr.dtype.element_ty == tl.float64 else tl.float32
    first_chunk, first_vector = corner(vectors, BLOCK_R, BLOCK_C // VECTOR)
    c, in_row = tile_columns(first_vector, vectors, VECTOR, BLOCK_C)
    chunk = first_chunk + tl.arange(0, BLOCK_R)[:, None]  # narrow rows: several, side by side
    start, end = chunk * chunk_rows, tl.minimum((chunk + 1) * chunk_rows, count)
    live = start < end
    head = tl.load(keys_ptr + start, mask=live, other=_PAST_END)
    tail = tl.load(keys_ptr + end - 1, mask=live, other=_PAST_END)

    total, key = tl.zeros([BLOCK_R, BLOCK_C], ACC), head
    for step in range(0, tl.minimum(count, chunk_rows), IN_FLIGHT):
        keys: tl.tuple = (key,)
        rows: tl.tuple = ()
        for j in tl.static_range(IN_FLIGHT):
            i = start + step + j
            taken = i if order_ptr is None else tl.load(order_ptr + i, mask=i < end, other=0)
            ptrs = values_ptr + offsets(taken, c, sizes, strides, VECTOR)
            rows += (tl.load(ptrs, mask=(keys[j] >= 0) & in_row, other=0),)
            keys += (tl.load(keys_ptr + i + 1, mask=i + 1 < end, other=_PAST_END),)
        for j in tl.static_range(IN_FLIGHT):
            total += rows[j].to(ACC)
            ends_run = keys[j] != keys[j + 1]
            whole = ends_run & (keys[j] >= 0)
            if edges_ptr is not None:
                on_edge = (keys[j] == head) | (keys[j] == tail)
                edge = offsets(2 * chunk + (keys[j] != head), c, sizes, out_strides, VECTOR)
                tl.store(edges_ptr + edge, total, mask=whole & on_edge & in_row)
                whole &= ~on_edge
            to = offsets(keys[j].to(tl.int64), c, sizes, out_strides, VECTOR)
            tl.store(out_ptr + to, total, mask=whole & in_row)
            total = tl.where(ends_run, 0, total)
        key = keys[IN_FLIGHT]

    if edges_ptr is not None:  # a chunk of one run has zeros for its second sum
        second = offsets(2 * chunk + 1, c, sizes, out_strides, VECTOR)
        tl.store(edges_ptr + second, total, mask=live & (head == tail) & in_row)
        tl.store(edge_keys_ptr + 2 * chunk, head, mask=live & (first_vector == 0))
        tl.store(edge_keys_ptr + 2 * chunk + 1, tail, mask=live & (first_vector == 0))


@planned
def _keys_plan(rows: Tensor, length: int, pad: int | None) -> Plan:
    block = 8 if len(rows) <= _MOST_RANKED else 1024
    return Plan(
        keys_kernel,
        cdiv(len(rows), block),
        count=len(rows),
        length=length,
        pad=-1 if pad is None else pad,
        stride=rows.stride(0),
        BLOCK=block,
    )


def _chunk_rows(values: Tensor, table: Tensor) -> int:
    """The shortest chunk whose two sums take an eighth of the table's memory, or a megabyte."""
    sums = 2 * values.numel() * max(values.itemsize, 4)  # bytes, if each row were a chunk
    room = max(table.nbytes // 8, 2**20)
    return next((rows for rows in _CHUNKS if sums // rows <= room), _CHUNKS[-1])


@planned
def _sum_plan(values: Tensor, chunk_rows: int) -> Plan:
    out_strides = layout.contiguous_strides(values.shape)
    row = layout.row_layout(values.shape[1:], out_strides, values.stride(), values.itemsize)
    tile = 32 * max(row.vector, 4)  # one warp
    block_c = min(power_of_two(row.width), tile)
    block_r = min(tile // block_c, 32)
    return Plan(
        sum_runs_kernel,
        cdiv(len(values), chunk_rows * block_r) * cdiv(row.width, block_c),
        count=len(values),
        chunk_rows=chunk_rows,
        vectors=row.width // row.vector,
        sizes=row.sizes,
        out_strides=row.dst_strides,
        strides=row.src_strides,
        VECTOR=row.vector,
        IN_FLIGHT=_IN_FLIGHT,
        BLOCK_R=block_r,
        BLOCK_C=block_c,
        num_warps=1,
    )


def _sorted(rows: Tensor, length: int, pad: int | None) -> tuple[Tensor, Tensor]:
    """The keys in order, and where each came from. A narrower key takes fewer passes to sort."""
    dtype = torch.int16 if length < 2**15 else torch.int32 if length < 2**31 else torch.int64
    keys = rows.new_empty(len(rows), dtype=dtype)
    order = rows.new_empty(len(rows), dtype=torch.int64) if len(rows) <= _MOST_RANKED else None
    _keys_plan(rows, length, pad)(keys, order, rows)
    return keys.sort(stable=True) if order is None else (keys, order)


def empty_table(grad: Tensor, rows: Tensor, pad: int | None, length: int) -> Tensor:
    return grad.new_empty((length, *grad.shape[rows.ndim :]))


def sum_rows(grad: Tensor, rows: Tensor, pad: int | None, length: int) -> Tensor:
    """`zeros(length, ...).index_add_(0, rows, grad)`, skipping `pad` and any index out of range."""
    table = empty_table(grad, rows, pad, length).zero_()
    out, values = table, grad.reshape(rows.numel(), *grad.shape[rows.ndim :])
    if grad.is_complex():
        out, values = torch.view_as_real(out), torch.view_as_real(values)
    if not values.numel() or not length:
        return table
    order: Tensor | None
    keys, order = _sorted(indices.flat_on(grad.device, rows), length, pad)
    wide = torch.promote_types(values.dtype, torch.float32)
    while len(values) > (chunk_rows := _chunk_rows(values, table)):
        chunks = cdiv(len(values), chunk_rows)
        edges = values.new_empty((2 * chunks, *values.shape[1:]), dtype=wide)
        edge_keys = keys.new_empty(2 * chunks)
        _sum_plan(values, chunk_rows)(out, values, keys, order, edges, edge_keys)
        values, keys, order = edges, edge_keys, None
    _sum_plan(values, chunk_rows)(out, values, keys, order, None, None)
    return table
