"""The gradients of a conv1d in one pass, with a ring of inputs and a ring of gradients.

Each program sums its own share of the weights' gradient, and a second small kernel adds the shares
in a fixed order. With no atomics, every run gives the same bits. A long sum in float32 drifts, so a
larger input gets more shares and not longer ones, and that kernel adds them in float64.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime import checks
from labkit._runtime.dispatch import operator
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two, processors, warps_for
from labkit._runtime.layout import contiguous_strides
from labkit.ops.conv1d import packing, parts, time_major

_LONGEST_SUM = 1536  # terms. Each rounds by at most 2**-24 of the sum, so all by under 1e-4.


@triton.jit(do_not_specialize=["T", "blocks", "shares", "block_t"])
def backward_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, state_ptr: tl.tensor,
    dy_ptr: tl.tensor, dnew_ptr: tl.tensor,  # dnew: of the state returned
    blocks_ptr: tl.tensor, ids_ptr: tl.tensor,
    dx_ptr: tl.tensor, dstate_ptr: tl.tensor, sums_ptr: tl.tensor,  # sums: (share, K + 1, N)
    T: tl.tensor, N: tl.tensor, blocks: tl.tensor, shares: tl.tensor,
    x_strides: tl.tuple, state_strides: tl.tuple, dy_strides: tl.tuple, dnew_strides: tl.tuple,
    dx_strides: tl.tuple, dstate_strides: tl.tuple,
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, SILU: tl.constexpr,
    block_t: tl.tensor, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr,
    BY_TIME: tl.constexpr,  # whether time is contiguous in x, in dy and in dx
) -> None:  # fmt: skip
    ACC: tl.constexpr = sums_ptr.dtype.element_ty
    n_blocks = (N - 1) // BLOCK_N + 1
    share = tl.program_id(0) // n_blocks
    n = (tl.program_id(0) % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    live = n < N
    bias = None if bias_ptr is None else tl.load(bias_ptr + n * bias_stride, mask=live).to(ACC)
    taps = parts.load_taps(w_ptr, n, live, W_STRIDES, K, ACC)
    turned, sums = parts.backwards(taps), ll.ring_zeros(K + 1, BLOCK_N, ACC)

    for block in range(share, blocks, shares):
        sequence, first, length, start = parts.locate_block(blocks_ptr, block, T, block_t)
        steps = tl.minimum(length - start, block_t).to(tl.int32)
        readable = tl.minimum(length - start, block_t + K - 1).to(tl.int32)
        x_ptrs = parts.pointers(x_ptr, x_strides, sequence, first, n)
        state_ptrs = (
            None if state_ptr is None else parts.pointers(state_ptr, state_strides, sequence, 0, n)
        )
        ring = parts.load_history(
            x_ptrs, x_strides[1], state_ptrs, state_strides[1], start, length, live, K, ACC
        )
        grads = ll.ring_zeros(K, BLOCK_N, ACC)
        x_ptrs += start * x_strides[1]
        dy_ptrs = parts.pointers(dy_ptr, dy_strides, sequence, first + start, n)
        dx_ptrs = parts.pointers(dx_ptr, dx_strides, sequence, first + start, n)

        # An input's gradient is complete K - 1 steps later, so the loop overruns by that many.
        # It has much arithmetic, during which the loads of the next trip are under way.
        next_xs = _load(x_ptrs, x_strides[1], 0, readable, UNROLL, live, BY_TIME[0])
        next_dys = _load(dy_ptrs, dy_strides[1], 0, readable, UNROLL, live, BY_TIME[1])
        for t in range(0, steps + K - 1, UNROLL):
            xs = ll.columns(next_xs) if BY_TIME[0] else next_xs
            dys = ll.columns(next_dys) if BY_TIME[1] else next_dys
            next_xs = _load(x_ptrs, x_strides[1], t + UNROLL, readable, UNROLL, live, BY_TIME[0])
            next_dys = _load(dy_ptrs, dy_strides[1], t + UNROLL, readable, UNROLL, live, BY_TIME[1])
            if ids_ptr is not None:
                ids = parts.load_ids(ids_ptr + sequence * T, start + t - (K - 1), T, K - 1 + UNROLL)
            dxs: tl.tuple = ()
            for u in tl.static_range(UNROLL):
                ring = ll.ring_push(ring, xs[u])
                seen, exists, counts = ring, t + u < readable, t + u < steps
                if ids_ptr is not None:
                    seen, exists = parts.with_id(ring, ids[u : u + K], K - 1), ids[u + K - 1] >= 0
                    counts &= exists
                grad = parts.before_activation(dys[u], seen, taps, bias, SILU)
                if counts:  # as a mask, this would be slower
                    sums = parts.add_products(sums, seen, grad, True)
                if SILU or ids_ptr is not None:  # otherwise it is 0 there already
                    grad = tl.where(exists, grad, 0)
                grads = ll.ring_push(grads, grad)
                done = t + u - (K - 1)  # the step whose gradient this is; below 0 it is the state's
                reached = grads if ids_ptr is None else parts.with_id(grads, ids[u : u + K], 0)
                dx = ll.ring_dot(reached, turned)
                dx = parts.add_state_gradient(
                    dx, dnew_ptr, dnew_strides, sequence, start + done - length, n, live, K
                )
                dxs += (dx,)
                if dstate_ptr is not None:
                    ptrs = parts.pointers(dstate_ptr, dstate_strides, sequence, start + t + u, n)
                    tl.store(ptrs, dx, mask=live & (done < 0) & (start == 0))
            _store(dx_ptrs, dx_strides[1], t - (K - 1), steps, dxs, live, BY_TIME[2])

    for j in tl.static_range(K + 1):
        tl.store(sums_ptr + (share.to(tl.int64) * (K + 1) + j) * N + n, sums[j], mask=live)


@triton.jit
def _load(
    ptrs: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr,
    live: tl.tensor, BY_TIME: tl.constexpr,
) -> tl.tuple | tl.tensor:  # fmt: skip
    """A tuple of rows; or where time is contiguous a tile, since rows would not be coalesced."""
    if BY_TIME:
        t = first + tl.arange(0, COUNT)[None, :]
        return tl.load(ptrs[:, None] + t, live[:, None] & (t < end), other=0)
    else:
        return ll.load_rows(ptrs, stride, first, end, COUNT, live)


@triton.jit
def _store(
    ptrs: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, rows: tl.tuple,
    live: tl.tensor, BY_TIME: tl.constexpr,
) -> None:  # fmt: skip
    if BY_TIME:
        t = first + tl.arange(0, len(rows))[None, :]
        tl.store(ptrs[:, None] + t, parts.join_steps(rows), live[:, None] & (t >= 0) & (t < end))
    else:
        ptrs += tl.cast(first, tl.int64) * stride
        for u in tl.static_range(len(rows)):
            tl.store(ptrs, rows[u], live & (first + u >= 0) & (first + u < end))
            ptrs += stride


@triton.jit(do_not_specialize=["shares"])
def shares_kernel(
    dw_ptr: tl.tensor, dbias_ptr: tl.tensor, sums_ptr: tl.tensor, N: tl.tensor, shares: tl.tensor,
    K: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    j = tl.program_id(0) % (K + 1)
    n = (tl.program_id(0) // (K + 1)).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_S, BLOCK_N], tl.float64)
    for first in range(0, shares, BLOCK_S):
        s = first + tl.arange(0, BLOCK_S)[:, None].to(tl.int64)
        total += tl.load(sums_ptr + (s * (K + 1) + j) * N + n, (s < shares) & (n < N), other=0)
    sums = tl.sum(total, 0).to(sums_ptr.dtype.element_ty)
    tl.store(dw_ptr + n * K + j, sums, mask=(n < N) & (j < K))
    if dbias_ptr is not None:
        tl.store(dbias_ptr + n, sums, mask=(n < N) & (j == K))


def _choose(
    x: Tensor, shape: tuple[int, int, int], width: int, plain: bool
) -> tuple[dict[str, Any], int]:
    """The ring's sizes and how many warps to aim for, by rules drawn from sweeps.

    A thread holds four values for each tap of each channel. A `plain` call has no state and no ids.
    """
    sequences, steps, channels = shape
    hopper = x.is_cpu or torch.cuda.get_device_capability(x.device)[0] == 9
    unroll = 8 if width <= 32 else 2  # more taps take long to compile unrolled
    if hopper and plain and width <= 4 and x.itemsize == 2 and channels >= 512:
        # Mamba's own case fits three programs on an SM of an H100. One wave of them, which takes
        # short blocks in turn, reads the memory almost in order.
        sizes = {"block_t": 32 - (width - 1), "BLOCK_N": 512, "num_warps": 4, "maxnreg": 168}
        return sizes | {"UNROLL": unroll}, 12 * processors(x.device)

    wide = width > time_major.WIDEST_BACKWARD
    per_thread = 1 if wide or x.itemsize == 8 else 2
    block_n = min(32 if wide else 128 * per_thread, power_of_two(channels))
    warps = 8 * processors(x.device) if wide else 2**13  # wide: all that the registers allow
    pieces = max(cdiv(steps, max(128, 17 * width)), 1)  # of each sequence
    if wide:  # so that the programs of that one wave finish together
        shares = max(warps // max(cdiv(channels, 32), 1), 1)
        pieces = min(
            range(max(cdiv(steps, _LONGEST_SUM - unroll), 1), 4 * pieces + 1),
            key=lambda count: cdiv(sequences * count, shares) * (steps / count + 2 * width),
        )
    trips = cdiv(max(cdiv(steps, pieces), 1) + width - 1, unroll)
    sizes = {"block_t": trips * unroll - (width - 1), "BLOCK_N": block_n, "UNROLL": unroll}
    return sizes | {"num_warps": warps_for(block_n, 32 * per_thread)}, warps


@planned
def _plan(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dnew: Tensor | None,
    dx_strides: parts.Strides,
    has_ids: bool,
    silu: bool,
) -> tuple[Plan, Plan, int]:
    """The launch that sums the shares, the one that adds them up, and the steps in a block."""
    sequences, steps, channels = parts.sequences_shape(x, cu_seqlens)
    packed, width, itemsize = cu_seqlens is not None, weight.shape[-1], x.itemsize
    x_strides, dy_strides = inputs = parts.strides_of(x), parts.strides_of(dy)
    by_time = tuple(map(parts.time_is_contiguous, (*inputs, dx_strides)))
    if by_time[0] and by_time[2] and width <= time_major.WIDEST_BACKWARD and not has_ids:
        kernel, enough_warps = time_major.time_backward_kernel, 2**16 if width <= 4 else 2**13
        sizes = time_major.choose(x, width, dx_strides, inputs, packed, parts.Config())
        reach, block_t = time_major.reach(steps, sizes), sizes["BLOCK_T"]
        terms = sizes["RUN"]  # that a block adds to each sum
    else:
        plain = not (has_ids or any(parts.strides_of(state) + parts.strides_of(dnew)))
        shape = 1 if packed else sequences, steps, channels
        kernel, (sizes, enough_warps) = backward_kernel, _choose(x, shape, width, plain)
        sizes["BY_TIME"] = by_time
        reach, block_t = steps, sizes["block_t"]
        terms = block_t
    blocks = parts.block_count(sequences, reach, block_t, packed)
    channel_blocks = cdiv(channels, sizes["BLOCK_N"])

    wave = max(enough_warps // (max(channel_blocks, 1) * sizes["num_warps"]), 1)
    wanted = wave * cdiv(blocks, wave * (_LONGEST_SUM // terms))
    # The shares of the weights' gradient may take a twelfth of the memory that that of x does,
    # or more if their sums would be too long.
    steps_each = min(12 * max(4 // itemsize, 1) * (width + 1), _LONGEST_SUM // 2)
    affordable = cdiv(steps if packed else sequences * steps, steps_each)
    shares = min(max(min(wanted, affordable), 1), blocks)
    if 0 < blocks < 16 * shares:  # with so few blocks each, the shares must be equal
        shares = cdiv(blocks, cdiv(blocks, shares))
    first = Plan(
        kernel,
        shares * channel_blocks,
        T=steps,
        N=channels,
        blocks=blocks,
        shares=shares,
        x_strides=x_strides,
        state_strides=parts.strides_of(state),
        dy_strides=dy_strides,
        dnew_strides=parts.strides_of(dnew),
        dx_strides=dx_strides,
        dstate_strides=(0, 0, 0) if state is None else (0, *contiguous_strides(state.shape))[-3:],
        **parts.filter_arguments(weight, bias, silu),
        **sizes,
    )
    block_s = 32 if channels <= 2**14 else 2  # the more channels, the fewer shares
    block_n = min(2048 // block_s, power_of_two(channels))
    second = Plan(
        shares_kernel,
        (width + 1) * cdiv(channels, block_n),
        N=channels,
        shares=shares,
        K=width,
        BLOCK_S=block_s,
        BLOCK_N=block_n,
    )
    return first, second, block_t


def empty_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate all gradients but `x`'s. An absent one is empty: operators cannot return None."""
    dw, dbias, dstate = (
        x.new_empty(0) if t is None else t.new_empty(t.shape) for t in (weight, bias, state)
    )
    return dw, dbias, dstate


def _refuse(*_: object) -> None:
    raise NotImplementedError(
        "labkit.causal_conv1d has no second derivative; labkit.reference.causal_conv1d has"
    )


def write_gradients(
    dx: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    ids: Tensor | None,
    dy: Tensor,
    dnew: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Write the gradient of `x` to `dx`, and return those of `weight`, `bias` and `state`."""
    dw, dbias, dstate = empty_gradients(x, weight, bias, state)
    layout = parts.strides_of(dx), ids is not None
    first, second, block_t = _plan(x, weight, bias, state, cu_seqlens, dy, dnew, *layout, silu)
    table = None
    if cu_seqlens is not None:
        table, _ = packing.blocks(cu_seqlens, x, block_t, "none")
    shares, width = first.arguments["shares"], weight.shape[-1]
    sums = x.new_empty((shares, width + 1, x.shape[-1]), dtype=checks.sum_dtype(x))
    first(x, weight, bias, state, dy, dnew, table, ids, dx, None if state is None else dstate, sums)
    if weight.ndim == 2 and (bias is None or bias.ndim == 1):
        second(dw, None if bias is None else dbias, sums)
    else:  # something is shared by the channels, so it is summed over them too
        dw.copy_(sums[:, :width].sum((0, 2)) if weight.ndim == 1 else sums[:, :width].sum(0).T)
        if bias is not None:
            dbias.copy_(sums[:, width].sum(0 if bias.ndim else None))
    return dw, dbias, dstate


@operator(
    "causal_conv1d_backward",
    lambda x, *rest: (parts.empty_like(x), *empty_gradients(x, *rest)),
    gradient=(lambda *_: None, _refuse),
    part_of="causal_conv1d",
)
def gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dnew: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dx = parts.empty_like(x)
    return dx, *write_gradients(dx, x, weight, bias, state, cu_seqlens, None, dy, dnew, silu)
