"""The gradients of a conv1d in one pass, with a ring of inputs and a ring of gradients.

A thread follows a few channels through a run of time steps. A block is `RUNS` runs of the same
channels side by side, so that even a few channels keep all of a program's threads busy.

Each program sums its own share of the weights' gradient, and a second small kernel adds the shares
in a fixed order. With no atomics, every run gives the same bits. A long sum in float32 drifts, so a
larger input gets more shares and not longer ones, and that kernel adds them in float64.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime import checks
from labkit._runtime.dispatch import operator
from labkit._runtime.launch import (
    Plan,
    cdiv,
    planned,
    power_of_two,
    processors,
    snug_block,
    warps_for,
)
from labkit._runtime.layout import contiguous_strides
from labkit.ops.conv1d import packing, parts, time_major

_LONGEST_SUM = 1536  # terms. Each rounds by at most 2**-24 of the sum, so all by under 1e-4.
_MANY_CHANNELS = 2**14  # enough to fill a GPU with only a few shares


@triton.jit(do_not_specialize=["T", "blocks", "shares", "runs", "run_t"])
def backward_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, state_ptr: tl.tensor,
    dy_ptr: tl.tensor, dnew_ptr: tl.tensor,  # dnew: of the state returned
    blocks_ptr: tl.tensor, ids_ptr: tl.tensor,
    dx_ptr: tl.tensor, dstate_ptr: tl.tensor, sums_ptr: tl.tensor,  # sums: (share, K + 1, N)
    T: tl.tensor, N: tl.tensor, blocks: tl.tensor, shares: tl.tensor,
    x_strides: tl.tuple, state_strides: tl.tuple, dy_strides: tl.tuple, dnew_strides: tl.tuple,
    dx_strides: tl.tuple, dstate_strides: tl.tuple,
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, SILU: tl.constexpr,
    runs: tl.tensor, run_t: tl.tensor,  # how many runs there are in all, and the steps in each
    RUNS: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr, VECTOR: tl.constexpr,
    BY_TIME: tl.constexpr,  # whether time is contiguous in x, in dy and in dx
) -> None:  # fmt: skip
    ACC: tl.constexpr = sums_ptr.dtype.element_ty
    x_strides = x_strides if BY_TIME[0] else parts.aligned(x_strides, VECTOR)
    dy_strides = dy_strides if BY_TIME[1] else parts.aligned(dy_strides, VECTOR)
    dx_strides = dx_strides if BY_TIME[2] else parts.aligned(dx_strides, VECTOR)
    pid, n_blocks, lane = tl.program_id(0), (N - 1) // BLOCK_N + 1, tl.arange(0, RUNS * BLOCK_N)
    share, corner = pid // n_blocks, (pid % n_blocks).to(tl.int64) * BLOCK_N
    n = corner + lane % BLOCK_N
    inside = n < N // VECTOR * VECTOR
    bias = None if bias_ptr is None else tl.load(bias_ptr + n * bias_stride, inside).to(ACC)
    taps = parts.load_taps(w_ptr, n, inside, W_STRIDES, K, ACC)
    turned, sums = parts.backwards(taps), ll.ring_zeros(K + 1, RUNS * BLOCK_N, ACC)

    for block in range(share, blocks, shares):
        run = block if RUNS == 1 else tl.cast(block, runs.dtype) * RUNS + lane // BLOCK_N
        live = inside & (run < runs)
        sequence, first, length, start = parts.locate_block(blocks_ptr, run, T, run_t)
        readable = tl.minimum(length - start, run_t + K - 1).to(tl.int32)
        longest = tl.minimum(readable, run_t) if RUNS == 1 else run_t
        readable = tl.where(live, readable, -K)
        steps = tl.minimum(readable, run_t)
        x_ptrs = parts.pointers(x_ptr, x_strides, sequence, first, n)
        state_ptrs = (
            None if state_ptr is None else parts.pointers(state_ptr, state_strides, sequence, 0, n)
        )
        ring = parts.load_history(  # not for an empty sequence, whose state reaches no output
            x_ptrs, x_strides[1], state_ptrs, state_strides[1], start, length, steps > 0, K, ACC
        )
        grads = ll.ring_zeros(K, RUNS * BLOCK_N, ACC)
        x_ptrs += start * x_strides[1]
        dy_ptrs = parts.pointers(dy_ptr, dy_strides, sequence, first + start, n)
        dx_ptrs = parts.pointers(dx_ptr, dx_strides, sequence, first + start - (K - 1), n)

        # An input's gradient is complete K - 1 steps later, so the loop overruns by that many.
        # It has much arithmetic, during which the loads of the next trip are under way.
        next_xs, x_ptrs = _load(x_ptrs, x_strides[1], readable, UNROLL, BY_TIME[0])
        next_dys, dy_ptrs = _load(dy_ptrs, dy_strides[1], readable, UNROLL, BY_TIME[1])
        for t in range(0, longest + K - 1, UNROLL):
            xs = ll.columns(next_xs) if BY_TIME[0] else next_xs
            dys = ll.columns(next_dys) if BY_TIME[1] else next_dys
            readable -= UNROLL
            next_xs, x_ptrs = _load(x_ptrs, x_strides[1], readable, UNROLL, BY_TIME[0])
            next_dys, dy_ptrs = _load(dy_ptrs, dy_strides[1], readable, UNROLL, BY_TIME[1])
            if ids_ptr is not None:
                ids = parts.load_ids(ids_ptr + sequence * T, start + t - (K - 1), T, K - 1 + UNROLL)
            dxs: tl.tuple = ()
            for u in tl.static_range(UNROLL):
                ring = ll.ring_push(ring, xs[u])
                seen, counts = ring, u < (longest if RUNS == 1 else steps) - t
                if ids_ptr is not None:
                    seen, exists = parts.with_id(ring, ids[u : u + K], K - 1), ids[u + K - 1] >= 0
                    counts &= exists
                grad = parts.before_activation(dys[u], seen, taps, bias, SILU)
                if RUNS > 1 or K <= 16:
                    sums = parts.add_products(sums, seen, grad, counts)
                elif counts:  # with many taps, a branch is quicker than a mask
                    sums = parts.add_products(sums, seen, grad, True)
                if ids_ptr is not None:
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
            dx_ptrs = _store(dx_ptrs, dx_strides[1], t, steps - t, dxs, K - 1, BY_TIME[2])

    n = corner + tl.arange(0, BLOCK_N)
    for j in tl.static_range(K + 1):
        total = tl.sum(tl.reshape(sums[j], [RUNS, BLOCK_N]), 0)
        tl.store(sums_ptr + (share.to(tl.int64) * (K + 1) + j) * N + n, total, mask=n < N)


@triton.jit
def _load(
    ptrs: tl.tensor, stride: tl.tensor, left: tl.tensor, COUNT: tl.constexpr, BY_TIME: tl.constexpr
) -> tl.tuple:
    """The next `COUNT` steps, of which `left` exist, and pointers to the step after them.

    They are a tuple of rows; or where time is contiguous a tile, since rows would not be coalesced.
    """
    if BY_TIME:
        u = tl.arange(0, COUNT)[None, :]
        return tl.load(ptrs[:, None] + u, u < left[:, None], other=0), ptrs + COUNT
    else:
        rows: tl.tuple = ()
        for u in tl.static_range(COUNT):
            rows += (tl.load(ptrs, u < left, other=0),)
            ptrs += stride
        return rows, ptrs


@triton.jit
def _store(
    ptrs: tl.tensor, stride: tl.tensor, t: tl.tensor, left: tl.tensor, rows: tl.tuple,
    LAG: tl.constexpr, BY_TIME: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store rows from step `t - LAG` on, if they are in the run, which ends at `t + left`."""
    if BY_TIME:
        u = tl.arange(0, len(rows))[None, :]
        in_run = (t >= LAG - u) & (u - LAG < left[:, None])
        tl.store(ptrs[:, None] + u, parts.join_steps(rows), in_run)
        ptrs += len(rows)
    else:
        for u in tl.static_range(len(rows)):
            tl.store(ptrs, rows[u], (u >= LAG or t >= LAG - u) & (u - LAG < left))
            ptrs += stride
    return ptrs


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
    x: Tensor, width: int, by_rows: list[parts.Strides], plain: bool, one_run: bool
) -> dict[str, Any]:
    """The ring's sizes, by rules drawn from sweeps. No length changes them, so none compiles anew.

    `by_rows` has the strides of the tensors that go row by row. A `plain` call has three of those,
    no state and no ids.
    """
    channels = x.shape[-1]
    # The channels for each thread. Many taps leave room for few warps, so each must load more.
    most = 1 if x.itemsize == 8 or width > 16 or (x.itemsize == 4 and width <= 8) else 2
    vector = parts.widest_vector(most, channels, *by_rows)
    lanes = (32 if width > 16 else 128) * vector
    widest = lanes if one_run or channels > _MANY_CHANNELS else min(max(32 * vector, 64), lanes)
    block_n = snug_block(channels, widest, 32)
    runs = 1 if one_run else lanes // block_n
    # A thread holds four values for each tap of each channel, and two trips' loads. With its
    # registers capped just above that, we know how many warps fit on an SM.
    registers = (64 if plain else 96) + 32 * (vector * x.itemsize > 4)
    registers += 4 * (width + 1) * vector * cdiv(x.itemsize, 4)
    return {
        "RUNS": runs,
        "BLOCK_N": block_n,
        "UNROLL": 8 if width <= 32 else 2,  # more taps take long to compile unrolled
        "VECTOR": vector,
        "num_warps": warps_for(runs * block_n, 32 * vector),
        "maxnreg": next((cap for cap in (96, 128, 168) if registers <= cap), 255),
    }


def _run_length(sequences: int, steps: int, width: int, unroll: int, room: int, most: int) -> int:
    """The steps in a run, up to about `most`, that finish soonest if `room` runs go at once."""

    def length(rounds: int) -> int:
        pieces = rounds * room // sequences  # of each sequence
        return cdiv(cdiv(steps, pieces) + width - 1, unroll) * unroll - (width - 1)

    fewest = cdiv(sequences * cdiv(steps, most - unroll), room)
    return length(min(range(fewest, fewest + 4), key=lambda n: n * (length(n) + width + 3)))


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
    packed, width = cu_seqlens is not None, weight.shape[-1]
    x_strides, dy_strides = inputs = parts.strides_of(x), parts.strides_of(dy)
    by_time = tuple(map(parts.time_is_contiguous, (*inputs, dx_strides)))
    # The shares of the weights' gradient may take a twelfth of the memory that that of x does,
    # or more if their sums would be too long.
    steps_each = min(12 * max(4 // x.itemsize, 1) * (width + 1), _LONGEST_SUM // 2)
    affordable = max(cdiv(steps if packed else sequences * steps, steps_each), 1)

    def wave(warps: int, least: int = 1) -> int:
        """How many shares come to about so many warps."""
        each = max(cdiv(channels, sizes["BLOCK_N"]), 1) * sizes["num_warps"]
        return min(max(warps // each, least), affordable)

    if by_time[0] and by_time[2] and width <= time_major.WIDEST_BACKWARD and not has_ids:
        kernel = time_major.time_backward_kernel
        sizes = time_major.choose(x, width, dx_strides, inputs, packed, parts.Config())
        blocks = time_major.block_count(sequences, steps, packed, sizes)
        block_t, terms = sizes["BLOCK_T"], sizes["RUN"]  # terms: that a block adds to each sum
        at_once = wave(2**13 if width > 4 else 2**15 if sizes["runs"] else 2**16)
    else:
        kernel = backward_kernel
        by_rows = [each for each in (*inputs, dx_strides) if not parts.time_is_contiguous(each)]
        plain = not (has_ids or any(by_time + parts.strides_of(state) + parts.strides_of(dnew)))
        sizes = _choose(x, width, by_rows, plain, packed or has_ids or any(by_time))
        # One wave of programs does it all. Each of an SM's four parts has 512 registers a lane.
        at_once = wave(processors(x.device) * 4 * (512 // sizes["maxnreg"]), 4)
        # Packed sequences leave gaps in their runs, and only short ones even those out.
        count, most = (1, max(16 * width, 64)) if packed else (max(sequences, 1), _LONGEST_SUM)
        room = at_once * sizes["RUNS"]
        block_t = terms = _run_length(count, max(steps, 1), width, sizes["UNROLL"], room, most)
        runs = parts.block_count(sequences, steps, block_t, packed)
        blocks = cdiv(runs, sizes["RUNS"])
        sizes |= {"runs": runs, "run_t": block_t, "BY_TIME": by_time}
    shares = min(at_once * cdiv(blocks, at_once * (_LONGEST_SUM // terms)), blocks)
    if 0 < blocks < 16 * shares:  # with so few blocks each, the shares must be equal
        shares = cdiv(blocks, cdiv(blocks, shares))
    if kernel is time_major.time_backward_kernel:
        sizes["together"] = shares if sizes["runs"] is None else None
    first = Plan(
        kernel,
        shares * cdiv(channels, sizes["BLOCK_N"]),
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
    # The fewer the channels, the more the shares, and the more programs must split the channels.
    block_n = min(max(power_of_two(channels) // 16, 4), 64 if channels <= _MANY_CHANNELS else 1024)
    second = Plan(
        shares_kernel,
        (width + 1) * cdiv(channels, block_n),
        N=channels,
        shares=shares,
        K=width,
        BLOCK_S=2048 // block_n,
        BLOCK_N=block_n,
        num_warps=8,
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
