"""The conv1d kernels for inputs in which time is contiguous, with `conv1d_kernel`'s arguments.

A thread loads a run of `RUN` time steps in vectors, and the steps beside it too, which its
neighbours have just brought into the cache. Taken apart, those are the rows of a ring.

The runs are numbered through all the sequences, and a block takes the next few in each of its
channels, so that short sequences leave no threads idle. Packed sequences, and those that fill whole
blocks, are given `runs=None`: each block then lies in one sequence, and is quicker to locate.

A vector must be aligned, and if the layout is `ODD`, a channel's row starts part-way through one.
So its runs start that much early, and what they take in from the row before is replaced by zeros.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime.launch import cdiv, power_of_two, warps_for
from labkit.ops.conv1d import parts
from labkit.ops.conv1d.parts import Config, Strides

WIDEST_BACKWARD = 16  # taps; with more, a thread's window would not fit in its registers
_LARGEST_TILE = 2**14  # elements; a config that asks for more is cut down
_FAR = tl.constexpr(256)  # steps: beyond any window


@triton.jit(do_not_specialize=["T", "runs", "together"])
def time_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    state_ptr: tl.tensor, blocks_ptr: tl.tensor, ids_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    x_strides: tl.tuple, y_strides: tl.tuple, state_strides: tl.tuple,
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr, ODD: tl.constexpr,
    VECTORS: tl.constexpr,  # the steps in one access to y, and to x
    runs: tl.tensor, together: tl.tensor,
) -> None:  # fmt: skip
    ACC: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    EARLIEST: tl.constexpr = ODD * (VECTORS[0] - 1)
    block, n = _program(N, together, BLOCK_N)
    taps, bias = _weights(w_ptr, bias_ptr, n, n < N, W_STRIDES, bias_stride, K, ACC)
    sequence, first, length, t, live = _runs(
        blocks_ptr, block, runs, T, n, N, y_strides, EARLIEST, BLOCK_T, RUN
    )
    low, high = _extent(t, length, live)

    x_ptrs = _run_starts(x_ptr, x_strides, sequence, first + t, n, VECTORS[1])
    xs = _window(x_ptrs, x_strides[1], low, high, K - 1, RUN, VECTORS[1], EARLIEST, ACC)
    if ODD and VECTORS[1] > 1:  # what lies past the end reaches no output that is stored
        xs = _within(xs[: K - 1 + EARLIEST], 1 - K, low, None, EARLIEST) + xs[K - 1 + EARLIEST :]
    xs = _with_state(xs, state_ptr, state_strides, sequence, t, n, live, K, EARLIEST)
    if ids_ptr is not None:
        ids = parts.load_ids(ids_ptr + sequence * T, t - (K - 1), T, K - 1 + RUN)
    ys: tl.tuple = ()
    for u in tl.static_range(RUN):
        own = None if ids_ptr is None else ids[u : u + K]
        ys += (parts.output(xs[u : u + K], own, taps, bias, SILU),)
    y_ptrs = _run_starts(y_ptr, y_strides, sequence, first + t, n, VECTORS[0])
    _store(y_ptrs, ys, low, high, VECTORS[0], ODD)


@triton.jit(do_not_specialize=["T", "runs", "together", "blocks", "shares"])
def time_backward_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, state_ptr: tl.tensor,
    dy_ptr: tl.tensor, dnew_ptr: tl.tensor, blocks_ptr: tl.tensor, ids_ptr: None,
    dx_ptr: tl.tensor, dstate_ptr: tl.tensor, sums_ptr: tl.tensor,
    T: tl.tensor, N: tl.tensor, blocks: tl.tensor, shares: tl.tensor,
    x_strides: tl.tuple, state_strides: tl.tuple, dy_strides: tl.tuple, dnew_strides: tl.tuple,
    dx_strides: tl.tuple, dstate_strides: tl.tuple,
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, RUN: tl.constexpr, ODD: tl.constexpr,
    VECTORS: tl.constexpr,  # the steps in one access to dx, to x and to dy
    runs: tl.tensor, together: tl.tensor,
) -> None:  # fmt: skip
    ACC: tl.constexpr = sums_ptr.dtype.element_ty
    EARLIEST: tl.constexpr = ODD * (VECTORS[0] - 1)
    share, n = _program(N, together, BLOCK_N)
    taps, bias = _weights(w_ptr, bias_ptr, n, n < N, W_STRIDES, bias_stride, K, ACC)
    turned = parts.backwards(taps)
    sums: tl.tuple = ()
    for _ in tl.static_range(K + 1):
        sums += (tl.zeros([BLOCK_T // RUN, BLOCK_N], ACC),)

    for block in range(share, blocks, shares):
        sequence, first, length, t, live = _runs(
            blocks_ptr, block, runs, T, n, N, dx_strides, EARLIEST, BLOCK_T, RUN
        )
        low, high = _extent(t, length, live)
        x_ptrs = _run_starts(x_ptr, x_strides, sequence, first + t, n, VECTORS[1])
        dy_ptrs = _run_starts(dy_ptr, dy_strides, sequence, first + t, n, VECTORS[2])
        # An input reaches the K - 1 outputs after it, so each run needs that many more gradients.
        # They are loaded first, or the assembler would put that off until they are needed.
        AFTER: tl.constexpr = RUN + (K - 1) * SILU
        dys = _window(dy_ptrs, dy_strides[1], low, high, 0, RUN + K - 1, VECTORS[2], EARLIEST, ACC)
        xs = _window(x_ptrs, x_strides[1], low, high, K - 1, AFTER, VECTORS[1], EARLIEST, ACC)
        if ODD and VECTORS[1] > 1:
            xs = _within(xs, 1 - K, low, high, EARLIEST)
        if ODD and VECTORS[2] > 1:
            dys = _within(dys, 0, low, high, EARLIEST)
        used = live & (length > 0)
        xs = _with_state(xs, state_ptr, state_strides, sequence, t, n, used, K, EARLIEST)
        grads: tl.tuple = ()
        for u in tl.static_range(RUN + K - 1):
            grads += (
                parts.before_activation(dys[u], xs[u * SILU : u * SILU + K], taps, bias, SILU),
            )
        dxs: tl.tuple = ()
        for u in tl.static_range(RUN):
            # Under SiLU an infinite input makes every sum NaN anyway, so no mask is needed.
            counts = True if SILU else _reaches(u, u, low, high, EARLIEST)
            sums = parts.add_products(sums, xs[u : u + K], grads[u], counts)
            dx = ll.ring_dot(grads[u : u + K], turned)
            dxs += (
                parts.add_state_gradient(
                    dx, dnew_ptr, dnew_strides, sequence, t + u - length, n, live, K
                ),
            )
        dx_ptrs = _run_starts(dx_ptr, dx_strides, sequence, first + t, n, VECTORS[0])
        _store(dx_ptrs, dxs, low, high, VECTORS[0], ODD)
        if dstate_ptr is not None:  # noqa: SIM102 (one is settled at compile time, and one is not)
            if tl.min(t) <= 0:  # a sequence's first run also has the gradients of the steps before
                for j in tl.static_range(K - 1 + EARLIEST):
                    if j < K - 1:
                        dx = ll.ring_dot(grads[: j + 1], turned[K - 1 - j :])
                        from_end = t + j - (K - 1) - length
                        dx = parts.add_state_gradient(
                            dx, dnew_ptr, dnew_strides, sequence, from_end, n, live, K
                        )
                    else:
                        dx = dxs[j - (K - 1)]
                    ptrs = parts.pointers(dstate_ptr, dstate_strides, sequence, t + j, n)
                    tl.store(ptrs, dx, live & (t <= 0) & (t + j >= 0) & (t + j < K - 1))

    for j in tl.static_range(K + 1):
        total = tl.sum(sums[j], 0, keep_dims=True)
        tl.store(sums_ptr + (share.to(tl.int64) * (K + 1) + j) * N + n, total, n < N)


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
def _program(N: tl.tensor, together: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's block and channels, in an order that keeps neighbours close in memory.

    Neighbouring programs take neighbouring channels, or first `together` blocks of the same ones.
    """
    pid, n_blocks = tl.program_id(0), (N - 1) // BLOCK_N + 1
    if together is None:
        block = pid // n_blocks
    else:
        block = pid // together // n_blocks * together + pid % together
        pid //= together
    return block, (pid % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit
def _runs(
    blocks_ptr: tl.tensor, block: tl.tensor, runs: tl.tensor, T: tl.tensor, n: tl.tensor,
    N: tl.tensor, strides: tl.tuple, EARLIEST: tl.constexpr, BLOCK_T: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `locate_block`, for each run and channel of a block, and then which of those exist.

    Runs are on the first axis, since that is the one along which Triton lays a warp's threads.
    """
    lane, live = tl.arange(0, BLOCK_T // RUN)[:, None], n < N
    if runs is None:
        sequence, first, length, start = parts.locate_block(blocks_ptr, block, T, BLOCK_T)
        start += RUN * lane
    else:
        run = block.to(runs.dtype) * (BLOCK_T // RUN) + lane
        run, live = tl.minimum(run, runs - 1), live & (run < runs)
        sequence, first, length, start = parts.locate_block(None, run, T, RUN, EARLIEST)
    early = (sequence * strides[0] + n * strides[2]) & EARLIEST  # so that the output is aligned
    return sequence, first, length, start - early, live


@triton.jit
def _extent(t: tl.tensor, length: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Counted from a run's start, the steps from `low` up to `high` exist. 32 bits are cheaper."""
    low, high = tl.maximum(-t, -_FAR).to(tl.int32), tl.minimum(length - t, _FAR).to(tl.int32)
    live &= (t < length) & (length > 0)
    return tl.where(live, low, _FAR), tl.where(live, high, -_FAR)


@triton.jit
def _reaches(
    FIRST: tl.constexpr, LAST: tl.constexpr, low: tl.tensor, high: tl.tensor, EARLIEST: tl.constexpr
) -> tl.tensor:
    """Whether the row reaches any of these steps. Most steps can miss only one of its ends."""
    if LAST < 0 or high is None:
        return low <= LAST
    elif LAST >= EARLIEST:
        return high > FIRST
    else:
        return (low <= LAST) & (high > FIRST)


@triton.jit
def _run_starts(
    ptr: tl.tensor, strides: tl.tuple, sequence: tl.tensor, t: tl.tensor, n: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The shifts change nothing, but show the compiler the alignment."""
    BITS: tl.constexpr = (VECTOR > 1) + (VECTOR > 2) + (VECTOR > 4)
    return ptr + ((sequence * strides[0] + t * strides[1] + n * strides[2]) >> BITS) * VECTOR


@triton.jit
def _window(
    ptrs: tl.tensor, stride: tl.tensor, low: tl.tensor, high: tl.tensor,
    BEFORE: tl.constexpr, AFTER: tl.constexpr, VECTOR: tl.constexpr, EARLIEST: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The steps from `-BEFORE` up to `AFTER`, as a tuple. A vector outside the row is 0."""
    BACK: tl.constexpr = (BEFORE + VECTOR - 1) // VECTOR * VECTOR
    steps: tl.tuple = ()
    for j in tl.static_range(-BACK, AFTER, VECTOR):
        exists = _reaches(j, j + VECTOR - 1, low, high, EARLIEST)
        vector = ptrs[:, :, None] + (j + tl.arange(0, VECTOR)).to(tl.int64) * stride
        steps += parts.split_steps(tl.load(vector, exists[:, :, None], other=0).to(ACC))
    return steps[BACK - BEFORE : BACK + AFTER]


@triton.jit
def _within(
    steps: tl.tuple, FIRST: tl.constexpr, low: tl.tensor, high: tl.tensor, EARLIEST: tl.constexpr
) -> tl.tuple:
    """The steps from `FIRST` on, with zeros for those that belong to another row."""
    kept: tl.tuple = ()
    for j in tl.static_range(FIRST, FIRST + len(steps)):
        kept += (tl.where(_reaches(j, j, low, high, EARLIEST), steps[j - FIRST], 0),)
    return kept


@triton.jit
def _with_state(
    xs: tl.tuple, state_ptr: tl.tensor, strides: tl.tuple, sequence: tl.tensor, t: tl.tensor,
    n: tl.tensor, live: tl.tensor, K: tl.constexpr, EARLIEST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if state_ptr is None or K == 1:
        return xs
    else:
        older: tl.tuple = ()
        for j in tl.static_range(K - 1 + EARLIEST):
            ptrs = parts.pointers(state_ptr, strides, sequence, t + j, n)
            held = live & (t + j >= 0) & (t + j < K - 1)
            older += (xs[j] + tl.load(ptrs, held, other=0).to(xs[j].dtype),)
        return older + xs[K - 1 + EARLIEST :]


@triton.jit
def _store(
    ptrs: tl.tensor, steps: tl.tuple, low: tl.tensor, high: tl.tensor,
    VECTOR: tl.constexpr, ODD: tl.constexpr,
) -> None:  # fmt: skip
    """Store whole vectors, and at the ends of a row, their halves, quarters and so on.

    Every store is a request to the L2 cache, however small, and short rows would run out of those.
    """
    SIZE: tl.constexpr = VECTOR if VECTOR > 1 else len(steps)
    ptrs, low, high = ptrs[:, :, None], low[:, :, None], high[:, :, None]
    for first in tl.static_range(0, len(steps), SIZE):
        j, values = first + tl.arange(0, SIZE), parts.join_steps(steps[first : first + SIZE])
        stored = False
        for halvings in tl.static_range(4 if ODD else 1):
            if VECTOR >> halvings:
                start = j // (VECTOR >> halvings) * (VECTOR >> halvings)
                whole = high >= start + (VECTOR >> halvings)
                if ODD and first == 0:
                    whole &= low <= start
                tl.store(ptrs + j, values, whole ^ stored)
                stored = whole


def choose(
    x: Tensor, width: int, output: Strides, inputs: Sequence[Strides], packed: bool, given: Config
) -> dict[str, Any]:
    """The block sizes. Most lengths share them, and so a compilation."""
    batch, steps, channels = (1, *x.shape)[-3:]
    vector, backward = 16 // x.itemsize, len(inputs) > 1

    def drift(strides: Strides) -> tuple[int, int]:
        """How far into a vector the next sequence starts, and the next channel."""
        return strides[0] % vector if batch > 1 else 0, strides[2] % vector

    def lines_up(strides: Strides) -> bool:
        """Whether the output's vectors are whole vectors of this input too."""
        sequence, step, channel = strides
        dense = steps  # the elements that follow each other with no gap
        if channel == steps:
            dense *= channels * (batch if sequence == steps * channels else 1)
        elif (sequence, channel) == (steps, batch * steps):
            dense *= batch * channels
        starts = drift(strides)
        aligned = not any(starts) or (channel == steps and not starts[0]) or dense == x.numel()
        return step == 1 and dense % vector == 0 and aligned and starts == drift(output)

    # Triton compiles apart for multiples of 16 anyway.
    odd = (steps % 16 > 0 or any(drift(output))) and not packed
    # Where rows are short, or an input goes by channels, only many channels fill the cache's lines.
    many_channels = backward and (steps <= 12 * vector or any(each[1] > 1 for each in inputs))
    fills_blocks = -steps % (128 * vector) < steps // 8
    long = width <= 4 and fills_blocks and not (odd or packed or many_channels)
    # A longer run shares its taps and its halo among more steps.
    short_runs = long or (width <= 8 and (packed or not backward))
    run = vector * (1 if short_runs else 4 if 16 < width <= 32 else 2)
    block_t = run * (128 if long else 8 if many_channels else 32)
    block_t = max(power_of_two(min(given.BLOCK_T or block_t, _LARGEST_TILE)), run)
    light = x.itemsize == 2 and width <= 8 and not (odd or backward)
    per_thread = run * (2 if long or light else 1)
    tile = 32 * (given.num_warps or (2 if long else 4 if width <= 8 else 1)) * per_thread
    block_n = given.BLOCK_N or min(power_of_two(channels), max(tile // block_t, 1))
    block_n = min(block_n, _LARGEST_TILE // block_t)
    runs = batch * cdiv(max(steps, 1) + odd * (vector - 1), run)
    return {
        "BLOCK_T": block_t,
        "BLOCK_N": block_n,
        "RUN": run,
        "ODD": odd,
        "runs": None if long or packed else runs,
        "VECTORS": tuple(
            vector if wide and not packed else 1 for wide in (True, *map(lines_up, inputs))
        ),
        "num_warps": given.num_warps or warps_for(block_n * block_t, 32 * per_thread),
    }


def block_count(sequences: int, steps: int, packed: bool, sizes: dict[str, Any]) -> int:
    if sizes["runs"] is None:
        return parts.block_count(sequences, steps, sizes["BLOCK_T"], packed)
    return cdiv(sizes["runs"] * sizes["RUN"], sizes["BLOCK_T"])
