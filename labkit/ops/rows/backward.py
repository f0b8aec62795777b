"""The gradient of a gather: each row of the table gets the sum of the rows taken from it.

Sorting the indices puts equal ones side by side, in runs. The sorted list is cut into equal chunks,
so that the work is even however long a run is. A few threads walk down each chunk with a running
sum, and a program then joins the runs that cross from one of its chunks to the next. Its first and
last runs may go on in other programs. Their sums make a new, far shorter list, which is summed in
the same way. That needs no atomics and no float32 copy of the table, and gives the same bits on
every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import indices, layout
from labkit._runtime.launch import Plan, cdiv, launch_all, planned, power_of_two
from labkit._runtime.layout import corner, offsets
from labkit.language._spin import wait_for_earlier_launch
from labkit.ops.rows.sorting import sorted_keys

_AHEAD = tl.constexpr(8)  # rows that a thread loads before it adds any
_ENOUGH_PROGRAMS = 512  # to keep memory busy
# A tile's axes are chunks and pieces of a row, in some order, and then lanes. The warps must go to
# different chunks. Triton 3.6 spreads them along the first axis, and later ones along the second.
_CHUNK_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 1)


@triton.jit(do_not_specialize=["count", "chunk_rows"])
def sum_runs_kernel(
    out_ptr: tl.tensor, values_ptr: tl.tensor, keys_ptr: tl.tensor, order_ptr: tl.tensor,
    edges_ptr: tl.tensor, edge_keys_ptr: tl.tensor,  # the new list
    count: tl.tensor, chunk_rows: tl.tensor, vectors: tl.tensor,
    sizes: tl.tuple, out_strides: tl.tuple, strides: tl.tuple, KEY_STRIDE: tl.constexpr,
    VECTOR: tl.constexpr, EVICT: tl.constexpr,
    CHUNKS: tl.constexpr, PIECES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """`keys[i]` is the i-th smallest key, and its row is `values[order[i]]`, or `values[i]`.

    The key -1 is for a row to skip, and stands for what lies past the end of the list too. A
    program takes CHUNKS chunks, and of their rows PIECES pieces of LANES elements.
    """
    wait_for_earlier_launch()
    block, first_vector = corner(vectors, 1, PIECES * LANES // VECTOR)
    chunk = tl.expand_dims(tl.arange(0, CHUNKS), (1 - _CHUNK_AXIS, 2))
    piece = tl.expand_dims(tl.arange(0, triton.next_power_of_2(PIECES)), (_CHUNK_AXIS, 2))
    lane = piece * LANES + tl.arange(0, LANES)
    in_row = lane // VECTOR < tl.minimum(vectors - first_vector, PIECES * LANES).to(tl.int32)
    in_row &= piece < PIECES  # the compiler leaves out all the work on the others
    sources = offsets(0, first_vector * VECTOR + lane, sizes, strides, VECTOR)
    columns = offsets(0, first_vector * VECTOR + lane, sizes, out_strides, VECTOR)
    width = out_strides[0] * VECTOR

    start = block * CHUNKS * chunk_rows
    left = tl.minimum(count - start, 2**30).to(tl.int32)
    keys_ptr += start * KEY_STRIDE
    i = chunk * chunk_rows
    first_key = tl.load(keys_ptr + i * KEY_STRIDE, i < left, -1)
    key, goes_on = first_key, chunk >= 0
    total = tl.zeros((chunk + lane).shape, edges_ptr.dtype.element_ty)
    first_sum = total  # that of a chunk's first run, which may have begun in the chunk before
    for _ in range(0, chunk_rows, _AHEAD):
        keys: tl.tuple = (key,)
        rows: tl.tuple = ()
        key_ptrs, entries = keys_ptr + i * KEY_STRIDE, left - i
        for j in tl.static_range(_AHEAD):
            taken = start + i + j
            if order_ptr is not None:
                order_ptrs = order_ptr + (start + i) * KEY_STRIDE
                taken = tl.load(order_ptrs + j * KEY_STRIDE, j < entries, 0)
            ptrs = values_ptr + taken.to(tl.int64) * strides[0] * VECTOR + sources
            rows += (tl.load(ptrs, in_row & (keys[j] >= 0), 0, eviction_policy=EVICT),)
            keys += (tl.load(key_ptrs + (j + 1) * KEY_STRIDE, j + 1 < entries, -1),)
        for j in tl.static_range(_AHEAD):
            row = rows[j].to(total.dtype)
            total = tl.where(goes_on, total + row, row)
            goes_on, is_first = keys[j] == keys[j + 1], keys[j] == first_key
            first_sum = tl.where(is_first, total, first_sum)
            ptrs = out_ptr + keys[j].to(tl.int64) * width + columns
            tl.store(ptrs, total, in_row & ~(goes_on | is_first))
        key = keys[_AHEAD]
        i += _AHEAD

    # `key` is now that of the next chunk's first run. Hand that chunk what the run has so far.
    so_far = tl.where(goes_on, total, 0), key.broadcast_to(total.shape)
    open_sums = tl.associative_scan(so_far, _CHUNK_AXIS, _add_in_run)[0]
    before = tl.gather(open_sums, tl.maximum(chunk - 1, 0).broadcast_to(total.shape), _CHUNK_AXIS)
    ended, is_last = key != first_key, chunk == CHUNKS - 1
    first_sum = tl.where(ended, first_sum + tl.where(chunk > 0, before, 0), 0)

    # The program's first run, its head, and the run that it leaves open go on the new list.
    head = tl.load(keys_ptr, block > 0, -1)
    real = in_row & (first_key >= 0)
    ptrs = out_ptr + first_key.to(tl.int64) * width + columns
    tl.store(ptrs, first_sum, real & ended & (first_key != head))
    tail_ptrs = edges_ptr + (2 * block + 1) * width + columns + 0 * chunk
    tl.store(tail_ptrs - width, first_sum, real & (ended | is_last) & (first_key == head))
    tl.store(tail_ptrs, open_sums, in_row & is_last)
    tl.store(edge_keys_ptr + 2 * block, head, first_vector == 0)
    tl.store(edge_keys_ptr + 2 * block + 1 + 0 * chunk, key, is_last & (first_vector == 0))


@triton.jit
def _add_in_run(a: tl.tensor, a_key: tl.tensor, b: tl.tensor, b_key: tl.tensor) -> tl.tuple:
    return tl.where(a_key == b_key, a + b, b), b_key


def _choose(count: int, vectors: int, vector: int, first: bool) -> tuple[int, int, int, int]:
    """The threads on a row, the pieces of it that each takes, the warps, and a chunk's rows."""
    if not first:  # the later lists are short, and tall tiles finish them in the fewest launches
        threads = min(power_of_two(vectors), max(8 // vector, 2))
        return threads, 1, 8, 16 if 8 < cdiv(count * threads, 256) <= 16 else 8
    # Narrow loads must share the cost of a row's key and address, so a thread takes several.
    most = max(4 // vector, 1)
    threads = min(max(power_of_two(cdiv(vectors, most)), 16 // vector), power_of_two(vectors), 32)
    across = cdiv(vectors, threads * most)
    # Long chunks leave a shorter list. But the fewer threads share a key, the more of a warp's
    # loads of keys should be in the same cache lines.
    rows = min(64, 8 * threads)
    while rows > 8 and across * cdiv(count * threads, 128 * rows) < _ENOUGH_PROGRAMS:
        rows //= 2
    return threads, cdiv(vectors, threads * across), 4, rows


@planned
def _plan(values: Tensor, keys: Tensor, first: bool) -> Plan:
    out_strides = layout.contiguous_strides(values.shape)
    row = layout.row_layout(values.shape[1:], out_strides, values.stride(), values.itemsize)
    count, vectors = len(values), row.width // row.vector
    threads, pieces, warps, chunk_rows = _choose(count, vectors, row.vector, first)
    chunks = 32 * warps // threads
    return Plan(
        sum_runs_kernel,
        cdiv(count, chunks * chunk_rows) * cdiv(vectors, pieces * threads),
        count=count,
        chunk_rows=chunk_rows,
        vectors=vectors,
        sizes=row.sizes,
        out_strides=row.dst_strides,
        strides=row.src_strides,
        KEY_STRIDE=keys.stride(0),
        VECTOR=row.vector,
        # Each row is read once, so it need not push anything else out of the cache.
        EVICT="evict_first" if first else "",
        CHUNKS=chunks,
        PIECES=pieces,
        LANES=threads * row.vector,
        num_warps=warps,
        launch_pdl=True,
    )


def empty_table(grad: Tensor, rows: Tensor, pad: int | None, length: int) -> Tensor:
    return grad.new_empty((length, *grad.shape[rows.ndim :]))


def sum_rows(grad: Tensor, rows: Tensor, pad: int | None, length: int) -> Tensor:
    """`zeros(length, ...).index_add_(0, rows, grad)`, skipping `pad` and any index out of range."""
    table = empty_table(grad, rows, pad, length)
    out, values = table, grad.reshape(rows.numel(), *grad.shape[rows.ndim :])
    if grad.is_complex():
        out, values = torch.view_as_real(out), torch.view_as_real(values)
    if not values.numel() or not length:
        return table.zero_()
    order: Tensor | None
    launches, keys, order = sorted_keys(indices.flat_on(grad.device, rows), length, pad, clear=out)
    wide = torch.promote_types(values.dtype, torch.float32)
    while True:
        plan = _plan(values, keys, order is not None)
        blocks = cdiv(len(values), plan.arguments["CHUNKS"] * plan.arguments["chunk_rows"])
        edges = values.new_empty((2 * blocks, *values.shape[1:]), dtype=wide)
        edge_keys = keys.new_empty(2 * blocks)
        launches.append((plan, (out, values, keys, order, edges, edge_keys)))
        if blocks == 1:
            launch_all(launches)
            return table
        values, keys, order = edges, edge_keys, None
