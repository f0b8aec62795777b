"""Streaming conv1d: between calls, each sequence's last inputs wait in a ring in global memory."""

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime import alarms, checks, indices, layout
from labkit._runtime.dispatch import operator
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two, warps_for
from labkit._runtime.repeat import repeatable
from labkit.ops.conv1d import check_filter, parts
from labkit.ops.conv1d.parts import state_dtype

_COMPARED = tl.constexpr(8)  # the sequences whose slots one program compares with the others


@triton.jit
def _shift(
    ring_ptrs: tl.tensor, stride: tl.tensor, live: tl.tensor, T: tl.tensor, L: tl.constexpr
) -> None:
    """Move the rows from `T` on to the front, a few at a time."""
    ROWS: tl.constexpr = 4
    for first in range(0, L - T, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        moved = live[None, :] & (rows + T < L)
        kept = tl.load(ring_ptrs[None, :] + (rows + T) * stride, mask=moved)
        tl.debug_barrier()  # every thread has read the rows that are about to be replaced
        tl.store(ring_ptrs[None, :] + rows * stride, kept, mask=moved)


@triton.jit
def _assert_distinct(
    slots_ptr: tl.tensor, stride: tl.tensor, first: tl.tensor, B: tl.tensor
) -> None:
    """Compare the slots of a few sequences, from `first` on, with those of all before them."""
    b = first + tl.arange(0, _COMPARED)[:, None]
    own = tl.load(slots_ptr + b * stride, mask=b < B, other=-1)
    repeated = tl.zeros([_COMPARED, 256], tl.int1)
    for start in range(0, first + _COMPARED, 256):
        earlier = start + tl.arange(0, 256)[None, :].to(tl.int64)
        others = tl.load(slots_ptr + earlier * stride, mask=earlier < B, other=-1)
        repeated |= (others == own) & (earlier < b)
    tl.device_assert(~repeated | (own < 0), "labkit: conv_state_indices holds a row twice")


@triton.jit(do_not_specialize=["B"])
def step_kernel(
    x_ptr: tl.tensor, ring_ptr: tl.tensor, pos_ptr: tl.tensor, slots_ptr: tl.tensor,
    w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, flag_ptr: tl.tensor,
    B: tl.tensor, T: tl.tensor, N: tl.tensor, S: tl.tensor,
    x_strides: tl.tuple, y_strides: tl.tuple, ring_strides: tl.tuple, index_strides: tl.tuple,
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor,
    K: tl.constexpr, L: tl.constexpr, SILU: tl.constexpr, FROM_ZEROS: tl.constexpr,
    ASSERT_POS: tl.constexpr, ASSERT_SLOTS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """With no positions, the ring is kept oldest first, and its rows move up to make room.

    With `FROM_ZEROS`, inputs before position 0 are zeros, whatever the ring holds. Given the
    batch size `B`, the grid ends with a few more programs, which look for a repeated slot.
    """
    ACC: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    n_blocks = (N - 1) // BLOCK_N + 1
    b = (tl.program_id(0) // n_blocks).to(tl.int64)
    if B is not None:  # noqa: SIM102 (one is settled at compile time, and one is not)
        if b >= B:
            first = (tl.program_id(0) - B * n_blocks).to(tl.int64) * _COMPARED
            _assert_distinct(slots_ptr, index_strides[1], first, B)
            return
    n = (tl.program_id(0) % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    pos = tl.full((), L, tl.int32) if pos_ptr is None else tl.load(pos_ptr + b * index_strides[0])
    slot = b if slots_ptr is None else tl.load(slots_ptr + b * index_strides[1]).to(tl.int64)
    x_ptrs, live = parts.pointers(x_ptr, x_strides, b, 0, n), n < N
    x = tl.load(x_ptrs, mask=live)
    bias = None if bias_ptr is None else tl.load(bias_ptr + n * bias_stride, mask=live).to(ACC)
    taps = parts.load_taps(w_ptr, n, live, W_STRIDES, K, ACC)
    wanted = (slot >= 0) & (slot < S)
    if flag_ptr is not None:  # some slot is bad, so nothing may be written
        wanted &= tl.load(flag_ptr) == 0
    active = wanted & (pos >= 0)

    # Input t lives in row t % L. Triton's % is C's, so it must never see a negative t.
    ring_ptrs = parts.pointers(ring_ptr, ring_strides, slot, 0, n)
    row = (pos % max(L, 1)).to(tl.int64)
    ring = ll.ring_zeros(1, BLOCK_N, ACC)
    for back in tl.static_range(K - 1, 0, -1):
        ptrs = ring_ptrs + tl.where(row >= back, row - back, row - back + L) * ring_strides[1]
        held = active & (pos >= back) if FROM_ZEROS else active
        ring += (tl.load(ptrs, mask=live & held, other=0).to(ACC),)
    if pos_ptr is None:
        _shift(ring_ptrs, ring_strides[1], live & active, T, L)
        row += L - T  # so the last input lands in the last row
    tl.debug_barrier()  # every thread has read the rows that are about to be replaced

    y_ptrs = parts.pointers(y_ptr, y_strides, b, 0, n)
    for t in range(T):
        ring = ll.ring_push(ring, x)
        y = parts.activate(ll.ring_dot(ring, taps, bias), SILU)
        tl.store(y_ptrs, tl.where(active, y, 0), mask=live)
        tl.store(ring_ptrs + row * ring_strides[1], x, mask=live & active & (T - t <= L))
        row = tl.where(row + 1 < L, row + 1, 0)
        x_ptrs += x_strides[1]
        y_ptrs += y_strides[1]
        x = tl.load(x_ptrs, mask=live & (t + 1 < T))

    # These come last, so that no load waits for them. A bad row has not touched the ring.
    if ASSERT_POS:
        tl.device_assert(active == wanted, "labkit: pos or cache_seqlens is negative")
    if ASSERT_SLOTS:
        tl.device_assert(slot < S, "labkit: conv_state_indices is past conv_state's last row")


class Config(NamedTuple):
    BLOCK_N: int | None = None
    num_warps: int | None = None


_LIMITS = Config(BLOCK_N=4096, num_warps=32)


@planned
def plan_step(
    x: Tensor,
    y: Tensor,
    ring: Tensor,
    pos: Tensor | None,
    slots: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    from_zeros: bool,
    assert_pos: bool,
    assert_slots: bool,
    config: Config,
) -> Plan:
    """Plan a step. It checks by device assertions, since a wait or a second launch is slow."""
    batch, steps, channels = x.shape
    per_thread = 1
    if batch * channels >= 2**17:
        per_thread = min(8, max(32 // power_of_two(weight.shape[-1]), 1))
    block_n = config.BLOCK_N or min(128 * per_thread, power_of_two(channels))
    comparing = cdiv(batch, _COMPARED.value) if assert_slots and batch > 1 else 0
    return Plan(
        step_kernel,
        batch * cdiv(channels, block_n) + comparing if steps and channels else 0,
        B=batch if comparing else None,
        T=steps,
        N=channels,
        S=ring.shape[0],
        x_strides=x.stride(),
        y_strides=y.stride(),
        ring_strides=ring.stride(),
        index_strides=tuple(0 if index is None else index.stride(0) for index in (pos, slots)),
        **parts.filter_arguments(weight, bias, silu),
        L=ring.shape[1],
        FROM_ZEROS=from_zeros,
        ASSERT_POS=assert_pos,
        ASSERT_SLOTS=assert_slots,
        BLOCK_N=block_n,
        num_warps=config.num_warps or warps_for(block_n, 32 * per_thread),
        debug=True,  # or Triton would leave the assertions out
        sanitize_overflow=False,  # or it would add one to each 32-bit sum and product
    )


def check_arguments(
    x: Tensor,
    ring: Tensor,
    pos: checks.Indices,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: checks.Indices | None,
) -> tuple[Tensor, Tensor | None]:
    """Refuse bad arguments to `causal_conv1d_step`, and return `pos` and `slots` as tensors."""
    checks.floats("x", x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (B, T, N), as x[:, None] is")
    check_filter(x, weight, bias, activation)
    checks.floats("ring", ring, like=x)
    batch, kept, channels = x.shape[0], weight.shape[-1] - 1, x.shape[2]
    if ring.ndim != 3 or ring.shape[1] < kept or ring.shape[2] != channels:
        raise ValueError(
            f"ring has shape {tuple(ring.shape)}; it must be (S, L, {channels}), with a length L "
            f"of at least K - 1 = {kept}"
        )
    if state_dtype(x, ring) != ring.dtype:
        raise TypeError(f"ring is {ring.dtype}, which cannot hold x exactly; use {x.dtype}")
    if slots is None and ring.shape[0] < batch:
        raise ValueError(
            f"ring has {ring.shape[0]} slots and x has {batch} sequences; each needs a slot"
        )
    given = checks.indices("pos", pos), None if slots is None else checks.indices("slots", slots)
    for name, value in zip(("pos", "slots"), given, strict=True):
        if value is not None and value.shape != (batch,):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}; it must be ({batch},), like x's batch"
            )
    return given


def check_positions(pos: Tensor, slots: Tensor | None) -> None:
    """Refuse a negative position, except in a row that is skipped."""
    if (negative := pos.cpu() < 0).any() and slots is not None:
        negative &= slots.cpu() != -1
    if len(bad := negative.nonzero()):
        raise ValueError(f"pos[{int(bad[0])}] is {int(pos[bad[0]])}; a position must be at least 0")


def check_slots(slots: Tensor, count: int) -> None:
    slots = slots.cpu().long()
    used = indices.in_range("slots", slots, count, -1, f"ring has {count} slots", "rows")
    indices.distinct("slots", slots, used, "slot")


@operator(
    "causal_conv1d_step", fake=lambda x, *_: x.new_empty(x.shape), mutates=["ring"], tables=["ring"]
)
def _step(
    x: Tensor,
    ring: Tensor,
    pos: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slots: Tensor | None,
    silu: bool,
    check: str,
    config: Config,
) -> Tensor:
    for name, read in (("x", x), ("weight", weight), ("bias", bias)):
        if read is not None and read.numel() and ring.numel() and layout.overlap(ring, read):
            raise ValueError(f"{name} shares memory with ring; pass {name}.clone()")
    positions = indices.flat_on(x.device, pos)
    rows = None if slots is None else indices.flat_on(x.device, slots)
    y = x.new_empty(x.shape)
    checked = check != "none"
    plan = plan_step(x, y, ring, positions, rows, weight, bias, silu, True, checked, False, config)

    flag, finish = None, alarms.nothing
    if checked and pos.is_cpu:
        check_positions(pos, slots)
    if slots is not None and rows is not None:
        on_host, on_gpu = partial(check_slots, slots, ring.shape[0]), slots.is_cuda and rows.is_cuda
        problem = "a slot is out of range, or is repeated"
        alarm, finish = alarms.start(check, rows, on_gpu, on_host, problem)
        if alarm:
            flag = indices.validate(alarm, rows, ring.shape[0], rows, ring.shape[0], -1)
    plan(x, ring, positions, rows, weight, bias, y, flag)
    finish()
    return y


@repeatable(writes="ring")
def causal_conv1d_step(
    x: Tensor,
    ring: Tensor,
    pos: checks.Indices,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    slots: checks.Indices | None = None,
    check: bool = True,
    config: checks.Config | None = None,
) -> Tensor:
    """The next outputs of `causal_conv1d`, for sequences whose earlier inputs are in `ring`.

    Args:
        x: `(B, T, N)`: the new inputs.
        ring: `(S, L, N)` with `L >= K - 1`, written in place. Input `t` of a sequence lives at
            `ring[slot, t % L]`. Inputs before 0 count as zeros, so a ring needs no clearing.
        pos: `(B,)`: how many inputs each sequence has seen. The caller adds `T` afterwards.
        slots: `(B,)`: each sequence's place in `ring`, `0..B-1` by default. A slot of -1 skips its
            row and gives zeros.
        check: Raise for a slot that is out of range or repeated, and leave `ring` untouched. That
            costs one synchronisation if `slots` is on the GPU. A negative position raises too, or
            if `pos` is on the GPU, fails an assertion there, which needs no synchronisation.
        config: Any of `BLOCK_N` and `num_warps`.
    """
    positions, rows = check_arguments(x, ring, pos, weight, bias, activation, slots)
    advice = "train with labkit.causal_conv1d and its state"
    checks.no_gradient("causal_conv1d_step", advice, x=x, ring=ring, weight=weight, bias=bias)
    mode, sizes = checks.index_mode(check), checks.config(config, _LIMITS)
    return _step(x, ring, positions, weight, bias, rows, activation == "silu", mode, sizes)
