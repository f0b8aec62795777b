"""The conv1d kernels for inputs whose contiguous dimension is time. Arguments are as for the ring.

A thread loads a run of `RUN` time steps as one vector, and the runs beside it too, which its
neighbours have just brought into the cache. Taken apart, those are the rows of a ring.
"""

import math
from typing import Any

import triton
import triton.language as tl

import labkit.language as ll
from labkit._runtime.launch import power_of_two, warps_for
from labkit.ops.conv1d import parts
from labkit.ops.conv1d.parts import Config, Strides

WIDEST_BACKWARD = 16  # taps; with more, a thread's window would not fit in its registers
_LARGEST_TILE = 2**14  # elements; a config that asks for more is cut down


@triton.jit
def time_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    state_ptr: tl.tensor, blocks_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    x_strides: tl.tuple, y_strides: tl.tuple, state_strides: tl.tuple,
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr, ALIGN: tl.constexpr,
    blocks: tl.tensor,
) -> None:  # fmt: skip
    ACC: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    # Neighbouring programs take neighbouring time blocks of one sequence.
    each = blocks if blocks_ptr is not None else (T - 1) // BLOCK_T + 1
    pid, n_blocks = tl.program_id(0), (N - 1) // BLOCK_N + 1
    block = pid // each // n_blocks * each + pid % each
    n = (pid // each % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    sequence, first, length, start = parts.locate_block(blocks_ptr, block, T, BLOCK_T)
    taps, bias = _weights(w_ptr, bias_ptr, n, n < N, W_STRIDES, bias_stride, K, ACC)
    t, length = start + RUN * tl.arange(0, BLOCK_T // RUN)[None, :], length // ALIGN * ALIGN

    x_ptrs = _rows(x_ptr, x_strides, sequence, first, n, ALIGN)
    xs = _window(x_ptrs, x_strides[1], t, length, n < N, K - 1, RUN, RUN, ACC)
    xs = _with_state(xs, state_ptr, state_strides, sequence, t, n, n < N, K)
    ys: tl.tuple = ()
    for u in tl.static_range(RUN):
        ys += (parts.activate(ll.ring_dot(xs[u : u + K], taps, bias), SILU),)
    _store(_rows(y_ptr, y_strides, sequence, first, n, ALIGN), ys, t, length, n < N)


@triton.jit
def time_backward_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, state_ptr: tl.tensor,
    dy_ptr: tl.tensor, dnew_ptr: tl.tensor, blocks_ptr: tl.tensor,
    dx_ptr: tl.tensor, dstate_ptr: tl.tensor, sums_ptr: tl.tensor,
    T: tl.tensor, N: tl.tensor, blocks: tl.tensor, shares: tl.tensor,
    x_strides: tl.tuple, state_strides: tl.tuple, dy_strides: tl.tuple, dnew_strides: tl.tuple,
    dx_strides: tl.tuple, dstate_strides: tl.tuple,
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = sums_ptr.dtype.element_ty
    share = tl.program_id(0) % shares
    n = (tl.program_id(0) // shares).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    live = n < N
    taps, bias = _weights(w_ptr, bias_ptr, n, live, W_STRIDES, bias_stride, K, ACC)
    turned = parts.backwards(taps)
    sums: tl.tuple = ()
    for _ in tl.static_range(K + 1):
        sums += (tl.zeros([BLOCK_N, BLOCK_T // RUN], ACC),)

    for block in range(share, blocks, shares):
        sequence, first, length, start = parts.locate_block(blocks_ptr, block, T, BLOCK_T)
        t, length = start + RUN * tl.arange(0, BLOCK_T // RUN)[None, :], length // ALIGN * ALIGN
        x_ptrs = _rows(x_ptr, x_strides, sequence, first, n, ALIGN)
        dy_ptrs = _rows(dy_ptr, dy_strides, sequence, first, n, ALIGN)
        # An input reaches the K - 1 outputs after it, so each run needs that many more gradients.
        xs = _window(x_ptrs, x_strides[1], t, length, live, K - 1, RUN + (K - 1) * SILU, RUN, ACC)
        dys = _window(dy_ptrs, dy_strides[1], t, length, live, 0, RUN + K - 1, RUN, ACC)
        xs = _with_state(xs, state_ptr, state_strides, sequence, t, n, live, K)
        grads: tl.tuple = ()
        for u in tl.static_range(RUN + K - 1):
            grads += (
                parts.before_activation(dys[u], xs[u * SILU : u * SILU + K], taps, bias, SILU),
            )
        dxs: tl.tuple = ()
        for u in tl.static_range(RUN):
            sums = parts.add_products(sums, xs[u : u + K], grads[u])
            dx = ll.ring_dot(grads[u : u + K], turned)
            dxs += (
                parts.add_state_gradient(
                    dx, dnew_ptr, dnew_strides, sequence, t + u - length, n, live, K
                ),
            )
        _store(_rows(dx_ptr, dx_strides, sequence, first, n, ALIGN), dxs, t, length, live)
        if dstate_ptr is not None:  # noqa: SIM102 (one is settled at compile time, and one is not)
            if start == 0:
                for j in tl.static_range(K - 1):
                    dx = ll.ring_dot(grads[: j + 1], turned[K - 1 - j :])
                    from_end = t + j - (K - 1) - length
                    dx = parts.add_state_gradient(
                        dx, dnew_ptr, dnew_strides, sequence, from_end, n, live, K
                    )
                    ptrs = parts.pointers(dstate_ptr, dstate_strides, sequence, t + j, n)
                    tl.store(ptrs, dx, live & (t == 0))

    for j in tl.static_range(K + 1):
        total = tl.sum(sums[j], 1, keep_dims=True)
        tl.store(sums_ptr + (share.to(tl.int64) * (K + 1) + j) * N + n, total, live)


@triton.jit
def _weights(
    w_ptr: tl.tensor, bias_ptr: tl.tensor, n: tl.tensor, live: tl.tensor,
    STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, ACC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    taps = ll.load_rows(w_ptr + n * STRIDES[0], STRIDES[1], 0, K, K, live, ACC)
    if bias_ptr is None:
        return taps, tl.zeros(n.shape, ACC) * -1  # adding -0.0 changes nothing, not even a zero
    else:
        return taps, tl.load(bias_ptr + n * bias_stride, live, other=0).to(ACC)


@triton.jit
def _rows(
    ptr: tl.tensor, strides: tl.tuple, sequence: tl.tensor, first: tl.tensor, n: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where each channel's sequence starts. The multiplication shows the compiler its alignment."""
    rows = (sequence * (strides[0] // ALIGN) + n * (strides[2] // ALIGN)) * ALIGN
    return ptr + first * strides[1] + rows


@triton.jit
def _window(
    ptrs: tl.tensor, stride: tl.tensor, t: tl.tensor, length: tl.tensor, live: tl.tensor,
    BEFORE: tl.constexpr, AFTER: tl.constexpr, RUN: tl.constexpr, ACC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The steps from `t - BEFORE` up to `t + AFTER`, as a tuple. Those that do not exist are 0."""
    BACK: tl.constexpr = (BEFORE + RUN - 1) // RUN * RUN
    steps: tl.tuple = ()
    for offset in tl.static_range(-BACK, AFTER, RUN):
        times = (t + offset)[:, :, None] + tl.arange(0, RUN)
        exists = live[:, :, None] & (times >= 0) & (times < length)
        steps += _split_steps(tl.load(ptrs[:, :, None] + times * stride, exists, other=0).to(ACC))
    return steps[BACK - BEFORE : BACK + AFTER]


@triton.jit
def _with_state(
    xs: tl.tuple, state_ptr: tl.tensor, strides: tl.tuple, sequence: tl.tensor, t: tl.tensor,
    n: tl.tensor, live: tl.tensor, K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if state_ptr is None or K == 1:
        return xs
    else:
        older: tl.tuple = ()
        for j in tl.static_range(K - 1):
            ptrs = parts.pointers(state_ptr, strides, sequence, t + j, n)
            older += (xs[j] + tl.load(ptrs, live & (t + j < K - 1), other=0).to(xs[j].dtype),)
        return older + xs[K - 1 :]


@triton.jit
def _store(
    ptrs: tl.tensor, steps: tl.tuple, t: tl.tensor, length: tl.tensor, live: tl.tensor
) -> None:
    times = t[:, :, None] + tl.arange(0, len(steps))
    tl.store(ptrs[:, :, None] + times, _join_steps(steps), live[:, :, None] & (times < length))


@triton.jit
def _split_steps(runs: tl.tensor) -> tl.tuple:
    """A block of (channel, run, step) as a tuple by step. This is free, within a thread."""
    if runs.shape[2] == 1:
        result = (tl.reshape(runs, [runs.shape[0], runs.shape[1]]),)
    else:
        halves = tl.reshape(runs, [runs.shape[0], runs.shape[1], 2, runs.shape[2] // 2])
        early, late = tl.split(tl.permute(halves, [0, 1, 3, 2]))
        result = _split_steps(early) + _split_steps(late)
    return result


@triton.jit
def _join_steps(steps: tl.tuple) -> tl.tensor:
    if len(steps) == 1:
        runs = steps[0][:, :, None]
    else:
        halves = tl.join(
            _join_steps(steps[: len(steps) // 2]), _join_steps(steps[len(steps) // 2 :])
        )
        runs = tl.reshape(
            tl.permute(halves, [0, 1, 3, 2]), [halves.shape[0], halves.shape[1], len(steps)]
        )
    return runs


def choose(
    steps: int, channels: int, itemsize: int, strides: list[Strides], given: Config
) -> dict[str, Any]:
    """The block sizes. `strides` are those of `x` and its like, or none if it is packed."""
    run = 16 // itemsize
    block_t = min(given.BLOCK_T or min(steps, 256 * run), _LARGEST_TILE)
    block_t = max(power_of_two(block_t), run)
    block_n = given.BLOCK_N or min(power_of_two(channels), max(256 * run // block_t, 1))
    block_n = min(block_n, _LARGEST_TILE // block_t)
    warps = given.num_warps or warps_for(block_n * block_t, 64 * run)
    outer = [stride for each in strides for stride in each[::2]]
    align = math.gcd(run, steps, *outer) if strides else 1
    return {"BLOCK_T": block_t, "BLOCK_N": block_n, "RUN": run, "ALIGN": align, "num_warps": warps}
