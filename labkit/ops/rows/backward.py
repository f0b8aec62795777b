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
from labkit.ops.rows.sorting import sorted_keys

_CHUNKS = 32, 64, 128  # rows. A short one is quicker, and a long one needs less scratch
_WIDE = tl.constexpr(16)  # elements of a row, above which a warp takes one row at a time
_ENOUGH_WARPS = 2048  # to keep memory busy


@triton.jit(do_not_specialize=["count", "chunk_rows"])
def sum_runs_kernel(
    out_ptr: tl.tensor, values_ptr: tl.tensor, keys_ptr: tl.tensor, order_ptr: tl.tensor,
    edges_ptr: tl.tensor, edge_keys_ptr: tl.tensor,  # the new list
    count: tl.tensor, chunk_rows: tl.tensor, vectors: tl.tensor,
    sizes: tl.tuple, out_strides: tl.tuple, strides: tl.tuple, KEY_STRIDE: tl.constexpr,
    VECTOR: tl.constexpr, WIDE: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """`keys[i]` is the i-th smallest key, and its row is `values[order[i]]`, or `values[i]`."""
    chunk, first_vector = corner(vectors, 1, BLOCK_C // VECTOR)
    c, in_row = tile_columns(first_vector, vectors, VECTOR, BLOCK_C)
    start = chunk * chunk_rows
    last = (tl.minimum(count - start, chunk_rows) - 1).to(tl.int32)
    keys_ptr += start * KEY_STRIDE
    # The keys of the first and last runs. A list of one chunk has no neighbours, so it has neither.
    head = tl.load(keys_ptr, mask=count > chunk_rows, other=-1)
    tail = tl.load(keys_ptr + last * KEY_STRIDE, mask=count > chunk_rows, other=-1)
    source = values_ptr + offsets(0, c, sizes, strides, VECTOR), strides[0] * VECTOR, in_row
    columns, width = offsets(0, c, sizes, out_strides, VECTOR), out_strides[0] * VECTOR
    edge_ptrs = edges_ptr + 2 * chunk * width + columns
    target = out_ptr + columns, edge_ptrs, width, head, tail

    total = tl.zeros([1, BLOCK_C], edges_ptr.dtype.element_ty)
    for step in range(0, last + 1, BLOCK_R):
        if WIDE:  # all threads are on one row, so they can branch past the store together
            loaded: tl.tuple = ()
            for j in tl.static_range(BLOCK_R):
                loaded += (_load(step + j, start, last, keys_ptr, order_ptr, KEY_STRIDE, *source),)
            for j in tl.static_range(BLOCK_R):
                key, ends_run, row = loaded[j]
                total += row.to(total.dtype)
                if ends_run:
                    _store(total, key, in_row, *target)
                    total = tl.zeros_like(total)
        else:  # a running sum down a tile of rows, which starts again at each new key
            r = tl.arange(0, BLOCK_R)[:, None]
            keys, ends, rows = _load(
                step + r, start, last, keys_ptr, order_ptr, KEY_STRIDE, *source
            )
            rows = rows.to(total.dtype) + tl.where(r == 0, total, 0)
            sums = tl.associative_scan((rows, keys.broadcast_to(rows.shape)), 0, _add_in_run)[0]
            _store(sums, keys, ends & in_row, *target)
            total = tl.sum(tl.where((r == BLOCK_R - 1) & ~ends, sums, 0), 0, keep_dims=True)

    tl.store(edge_ptrs + width, 0, mask=(head == tail) & in_row)  # one run has no second sum
    tl.store(edge_keys_ptr + 2 * chunk, head, mask=first_vector == 0)
    tl.store(edge_keys_ptr + 2 * chunk + 1, tail, mask=first_vector == 0)


@triton.jit
def _load(
    i: tl.tensor, start: tl.tensor, last: tl.tensor, keys_ptr: tl.tensor, order_ptr: tl.tensor,
    KEY_STRIDE: tl.constexpr, ptrs: tl.tensor, stride: tl.tensor, in_row: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Entry `i` of a chunk: its key, whether it ends a run, and its row.

    Past the end it repeats the last row, which is cheaper than a mask, and ends no run.
    """
    at = tl.minimum(i, last)
    key = tl.load(keys_ptr + at * KEY_STRIDE)
    ends_run = (key != tl.load(keys_ptr + tl.minimum(i + 1, last) * KEY_STRIDE)) | (i == last)
    taken = start + at if order_ptr is None else tl.load(order_ptr + (start + at) * KEY_STRIDE)
    taken = tl.where(key < 0, 0, taken)  # skipped rows need not come from memory
    # A wide row is read once, so it need not push the sums out of the cache. Narrow ones share.
    EVICT: tl.constexpr = "evict_first" if ptrs.numel >= _WIDE else ""
    row = tl.load(ptrs + taken.to(tl.int64) * stride, in_row, 0, eviction_policy=EVICT)
    return key, ends_run, row


@triton.jit
def _store(
    sums: tl.tensor, key: tl.tensor, mask: tl.tensor, out_ptrs: tl.tensor, edge_ptrs: tl.tensor,
    width: tl.tensor, head: tl.tensor, tail: tl.tensor,
) -> None:  # fmt: skip
    on_edge = (key == head) | (key == tail)
    tl.store(edge_ptrs + tl.where(key == head, 0, width), sums, mask & on_edge)
    tl.store(out_ptrs + key.to(tl.int64) * width, sums, mask & ~on_edge & (key >= 0))


@triton.jit
def _add_in_run(a: tl.tensor, a_key: tl.tensor, b: tl.tensor, b_key: tl.tensor) -> tl.tuple:
    return tl.where(a_key == b_key, a + b, b), b_key


@planned
def _plan(values: Tensor, keys: Tensor, table_bytes: int, first: bool) -> Plan:
    # The shortest chunk whose two sums take an eighth of the table's memory, or a megabyte.
    sums, room = 2 * values.numel() * max(values.itemsize, 4), max(table_bytes // 8, 2**20)
    chunk_rows = next((rows for rows in _CHUNKS if sums // rows <= room), _CHUNKS[-1])
    width = values[0].numel()
    if wide := first and width > _WIDE.value:
        block_c = min(power_of_two(width), 32 * max(16 // values.itemsize, 4))
        chunks = cdiv(len(values), chunk_rows)
        while chunk_rows > 32 and block_c > 64 and chunks * cdiv(width, block_c) < _ENOUGH_WARPS:
            block_c //= 2
        block_r, per_thread = 8, block_c // 32
    else:  # the later lists are short, and tall tiles finish them in the fewest launches
        block_c = min(power_of_two(width), _WIDE.value if first else 4)
        per_thread = min(block_c, 4)
        block_r = 128 * per_thread // block_c
    out_strides = layout.contiguous_strides(values.shape)
    itemsize = max(values.itemsize, 16 // per_thread)  # a vector is at most a thread's share
    row = layout.row_layout(values.shape[1:], out_strides, values.stride(), itemsize)
    chunk_rows = max(chunk_rows, block_r)
    return Plan(
        sum_runs_kernel,
        cdiv(len(values), chunk_rows) * cdiv(width, block_c),
        count=len(values),
        chunk_rows=chunk_rows,
        vectors=width // row.vector,
        sizes=row.sizes,
        out_strides=row.dst_strides,
        strides=row.src_strides,
        KEY_STRIDE=keys.stride(0),
        VECTOR=row.vector,
        WIDE=wide,
        BLOCK_R=block_r,
        BLOCK_C=block_c,
        num_warps=1,
    )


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
    keys, order = sorted_keys(indices.flat_on(grad.device, rows), length, pad)
    wide = torch.promote_types(values.dtype, torch.float32)
    while True:
        plan = _plan(values, keys, table.nbytes, order is not None)
        chunks = cdiv(len(values), plan.arguments["chunk_rows"])
        edges = values.new_empty((2 * chunks, *values.shape[1:]), dtype=wide)
        edge_keys = keys.new_empty(2 * chunks)
        plan(out, values, keys, order, edges, edge_keys)
        if chunks == 1:
            return table
        values, keys, order = edges, edge_keys, None
