"""What the conv1d kernels have in common. Strides are always (sequence, time, channel)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit._runtime.launch import cdiv

Strides = tuple[int, ...]


class Config(NamedTuple):
    """The forward pass's block sizes. Those that are None follow from the shape."""

    BLOCK_T: int | None = None  # time steps per program
    BLOCK_N: int | None = None  # channels per program
    UNROLL: int | None = None  # time steps per loop trip
    num_warps: int | None = None


@triton.jit
def _root_of_sigmoid(y: tl.tensor) -> tl.tensor:
    """sqrt(sigmoid(y)). It takes half a division's instructions, so kernels stay memory-bound."""
    return tl.rsqrt(1 + tl.exp2(y * -1.4426950408889634))


@triton.jit
def activate(y: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    if SILU:
        root = _root_of_sigmoid(y)
        y = y * root * root
    return y


@triton.jit
def before_activation(
    dy: tl.tensor, ring: tl.tuple, taps: tl.tuple, bias: tl.tensor, SILU: tl.constexpr
) -> tl.tensor:
    """The gradient of the sum, given that of the output. The sum is worked out again."""
    grad = dy.to(ring[0].dtype)
    if SILU:
        y = ll.ring_dot(ring, taps, bias)
        root = _root_of_sigmoid(y)
        sigmoid = root * root
        grad *= sigmoid * (1 + y * (1 - sigmoid))
    return grad


@triton.jit
def add_products(sums: tl.tuple, ring: tl.tuple, grad: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Add one step's share to the gradients of the taps, and last to that of the bias.

    A step that does not count is left out. Its gradient may be 0, but 0 times infinity is NaN.
    """
    updated: tl.tuple = ()
    for j in tl.static_range(len(ring)):
        updated += (tl.where(counts, tl.fma(ring[j], grad, sums[j]), sums[j]),)
    return updated + (tl.where(counts, sums[len(ring)] + grad, sums[len(ring)]),)


@triton.jit
def backwards(taps: tl.tuple) -> tl.tuple:
    turned: tl.tuple = ()
    for j in tl.static_range(len(taps)):
        turned = (taps[j],) + turned
    return turned


@triton.jit
def load_taps(
    w_ptr: tl.tensor, n: tl.tensor, live: tl.tensor,
    STRIDES: tl.constexpr, K: tl.constexpr, ACC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The taps of a row of channels. With a channel stride of 0, each is one number."""
    if STRIDES[0] == 0:
        return ll.load_rows(w_ptr, STRIDES[1], 0, K, K, dtype=ACC)
    else:  # one coalesced tile, taken apart: a load per tap would touch a sector per channel
        j = tl.arange(0, triton.next_power_of_2(K))[None, :]
        w_ptrs = w_ptr + n[:, None] * STRIDES[0] + j.to(tl.int64) * STRIDES[1]
        return ll.columns(tl.load(w_ptrs, mask=live[:, None] & (j < K), other=0).to(ACC))[:K]


@triton.jit
def locate_block(
    blocks_ptr: tl.tensor, block: tl.tensor, T: tl.tensor, BLOCK_T: tl.tensor,
    EXTRA: tl.constexpr = 0,  # steps that the blocks cover beyond T
) -> tl.tuple:  # fmt: skip
    """A time block's sequence, the first row and length of that, and the block's start in it."""
    if blocks_ptr is None:
        each = tl.maximum(T + EXTRA - 1, 0) // BLOCK_T + 1
        return (block // each).to(tl.int64), 0, T, (block % each).to(tl.int64) * BLOCK_T
    else:  # packed sequences, whose blocks `packing` has listed
        row = blocks_ptr + 4 * block.to(tl.int64)
        return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def aligned(strides: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    """The same strides. Triton sees multiples of 16 for itself, but must be shown smaller ones."""
    return strides[0] // VECTOR * VECTOR, strides[1] // VECTOR * VECTOR, strides[2]


@triton.jit
def pointers(
    ptr: tl.tensor, strides: tl.tuple, sequence: tl.tensor, t: tl.tensor, n: tl.tensor
) -> tl.tensor:
    return ptr + sequence * strides[0] + t * strides[1] + n * strides[2]


@triton.jit
def load_history(
    x_ptrs: tl.tensor, x_stride: tl.tensor, state_ptrs: tl.tensor, state_stride: tl.tensor,
    start: tl.tensor, length: tl.tensor, live: tl.tensor, K: tl.constexpr, ACC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A ring of the K - 1 inputs before `start`, behind one row that the first push drops."""
    ring = ll.ring_zeros(1, live.shape[0], ACC)
    if K > 1:
        halo = ll.load_rows(x_ptrs, x_stride, start - (K - 1), length, K - 1, live, ACC)
        if state_ptrs is None:
            ring += halo  # joins the two tuples
        else:
            older = ll.load_rows(state_ptrs, state_stride, start, K - 1, K - 1, live, ACC)
            for j in tl.static_range(K - 1):
                ring += (halo[j] + older[j],)  # one of the two is zeros
    return ring


@triton.jit
def load_ids(row_ptr: tl.tensor, first: tl.tensor, T: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The ids of `COUNT` tokens. The state has the first token's, and past the end is padding."""
    ids: tl.tuple = ()
    for i in tl.static_range(COUNT):
        t = tl.maximum(first + i, 0)
        ids += (tl.load(row_ptr + t, mask=t < T, other=-1),)
    return ids


@triton.jit
def with_id(ring: tl.tuple, ids: tl.tuple, OWN: tl.constexpr) -> tl.tuple:
    """The ring, with zeros in place of the rows whose id is not that of row `OWN`."""
    kept: tl.tuple = ()
    for j in tl.static_range(len(ring)):
        kept += (ring[j] if j == OWN else tl.where(ids[j] == ids[OWN], ring[j], 0),)
    return kept


@triton.jit
def output(
    ring: tl.tuple, ids: tl.tuple, taps: tl.tuple, bias: tl.tensor, SILU: tl.constexpr
) -> tl.tensor:
    """The output at the ring's newest row. With `ids`, rows of another sequence count as zeros."""
    if ids is None:
        return activate(ll.ring_dot(ring, taps, bias), SILU)
    else:
        y = activate(ll.ring_dot(with_id(ring, ids, len(ids) - 1), taps, bias), SILU)
        return tl.where(ids[len(ids) - 1] >= 0, y, 0)  # a negative id marks padding


@triton.jit
def split_steps(runs: tl.tensor) -> tl.tuple:
    """A block of (channel, run, step) as a tuple by step. This is free, within a thread."""
    if runs.shape[2] == 1:
        result = (tl.reshape(runs, [runs.shape[0], runs.shape[1]]),)
    else:
        halves = tl.reshape(runs, [runs.shape[0], runs.shape[1], 2, runs.shape[2] // 2])
        early, late = tl.split(tl.permute(halves, [0, 1, 3, 2]))
        result = split_steps(early) + split_steps(late)
    return result


@triton.jit
def join_steps(steps: tl.tuple) -> tl.tensor:
    """A tuple of blocks as one, with a last axis for the step."""
    if len(steps) == 1:
        runs = tl.expand_dims(steps[0], -1)
    else:
        runs = tl.interleave(join_steps(steps[0::2]), join_steps(steps[1::2]))
    return runs


@triton.jit
def add_state_gradient(
    dx: tl.tensor, dnew_ptr: tl.tensor, strides: tl.tuple, sequence: tl.tensor,
    from_end: tl.tensor, n: tl.tensor, live: tl.tensor, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """An input's gradient, plus that of its copy in the returned state. The last input is at -1."""
    if dnew_ptr is not None:
        row = from_end + (K - 1)
        kept = live & (row >= 0) & (from_end < 0)
        dx += tl.load(pointers(dnew_ptr, strides, sequence, row, n), kept, other=0).to(dx.dtype)
    return dx


def strides_of(tensor: torch.Tensor | None) -> Strides:
    return (0, 0, 0) if tensor is None else (0, *tensor.stride())[-3:]


def filter_arguments(weight: torch.Tensor, bias: torch.Tensor | None, silu: bool) -> dict[str, Any]:
    """What every kernel is told about the filter. Its strides are (channel, tap)."""
    return {
        "W_STRIDES": (0, *weight.stride())[-2:],
        "bias_stride": 0 if bias is None else (0, *bias.stride())[-1],
        "K": weight.shape[-1],
        "SILU": silu,
    }


def sequences_shape(x: torch.Tensor, cu_seqlens: torch.Tensor | None) -> tuple[int, int, int]:
    """How many sequences `x` holds, and its last two sizes."""
    if cu_seqlens is not None:
        return cu_seqlens.shape[0] - 1, x.shape[0], x.shape[1]
    return x.shape[0] if x.ndim == 3 else 1, x.shape[-2], x.shape[-1]


def state_shape(
    x: torch.Tensor, weight: torch.Tensor, cu_seqlens: torch.Tensor | None
) -> tuple[int, ...]:
    shape = sequences_shape(x, cu_seqlens)[0], weight.shape[-1] - 1, x.shape[-1]
    return shape[1:] if x.ndim == 2 and cu_seqlens is None else shape


def state_dtype(x: torch.Tensor, state: torch.Tensor | None) -> torch.dtype:
    return x.dtype if state is None else torch.promote_types(x.dtype, state.dtype)


def block_count(sequences: int, steps: int, block_t: int, packed: bool) -> int:
    if packed:
        return sequences and steps // block_t + sequences
    return sequences * max(cdiv(steps, block_t), 1)


def widest_vector(most: int, channels: int, *layouts: Strides) -> int:
    """How many channels, up to `most`, one aligned access can take from any row of each layout."""
    return math.gcd(most, channels, *(stride for strides in layouts for stride in strides[:2]))


def time_is_contiguous(strides: Sequence[int]) -> bool:
    return strides[-2] == 1 and strides[-1] > 1


def empty_like(x: torch.Tensor) -> torch.Tensor:
    """Contiguous, unless time is the contiguous dimension of `x`: then it stays so."""
    steps, channels = x.shape[-2:]
    inner = (1, steps) if time_is_contiguous(x.stride()) else (channels, 1)
    return x.new_empty_strided(x.shape, (steps * channels, *inner)[-x.ndim :])
