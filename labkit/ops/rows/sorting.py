"""Sorts a gather's indices, keeping equal ones in their order, for its backward pass.

A few thousand are ranked by comparing all pairs, which takes one launch. More go through a radix
sort. Only what is too large for that goes to PyTorch's, which takes a dozen launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import indices
from labkit._runtime.launch import Launch, Plan, cdiv, planned
from labkit.ops.rows import radix
from labkit.ops.rows.radix import key_of

_MOST_RANKED = 4096


@triton.jit(do_not_specialize=["count", "length", "pad", "padded"])
def keys_kernel(
    keys_ptr: tl.tensor, order_ptr: tl.tensor, rows_ptr: tl.tensor,
    count: tl.tensor, length: tl.tensor, pad: tl.int64, padded: tl.tensor, stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Turn indices into sort keys. Given an `order` to fill, sort them too."""
    KEY: tl.constexpr = keys_ptr.dtype.element_ty
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    keys = key_of(tl.load(rows_ptr + i * stride, i < count, 0), length, pad, padded).to(KEY)
    place = i
    if order_ptr is not None:  # a key's place is the number of keys that come before it
        earlier = tl.zeros([BLOCK, 512], tl.int32)
        for start in range(0, count, 512):
            j = start + tl.arange(0, 512)[None, :]
            others = tl.load(rows_ptr + j.to(tl.int64) * stride, j < count, 0)
            others = key_of(others, length, pad, padded).to(KEY)
            first = (others < keys[:, None]) | (others == keys[:, None]) & (j < i[:, None])
            earlier += (first & (j < count)).to(tl.int32)
        place = tl.sum(earlier, 1).to(tl.int64)
        tl.store(order_ptr + place, i, mask=i < count)
    tl.store(keys_ptr + place, keys, mask=i < count)


@planned
def _keys_plan(rows: Tensor, length: int, pad: int | None) -> Plan:
    block = 8 if len(rows) <= _MOST_RANKED else 1024
    sizes = {"count": len(rows), "length": length, "stride": rows.stride(0), "BLOCK": block}
    return Plan(keys_kernel, cdiv(len(rows), block), **indices.padding(pad), **sizes)


def sorted_keys(
    rows: Tensor, length: int, pad: int | None, clear: Tensor
) -> tuple[list[Launch], Tensor, Tensor]:
    """Launches, after which the two tensors hold the keys in order, and where each came from.

    The two have the same stride. By then `clear` is all zeros, which a radix sort does on the side.
    """
    count = len(rows)
    if _MOST_RANKED < count <= radix.LIMIT and length <= radix.LIMIT:
        bits = length.bit_length()
        shifts = range(0, bits, max(cdiv(bits, cdiv(bits, radix.MOST_BITS)), radix.USUAL_BITS))
        launches, items, _ = radix.sort(rows, length, pad, shifts, clear=clear)
        return launches, *radix.halves(items)
    clear.zero_()
    keys = rows.new_empty(count, dtype=torch.int32 if length < 2**31 else torch.int64)
    if count <= _MOST_RANKED:
        order = rows.new_empty(count, dtype=torch.int64)
        return [(_keys_plan(rows, length, pad), (keys, order, rows))], keys, order
    _keys_plan(rows, length, pad)(keys, None, rows)
    keys, order = keys.sort(stable=True)
    return [], keys, order
