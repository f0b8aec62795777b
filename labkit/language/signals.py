"""Flags in global memory, by which one program, GPU or host waits for another."""

from typing import Any

import triton
import triton.language as tl

from labkit.language import _spin
from labkit.language._internals import to_tensor
from labkit.language._spin import TIMEOUT

_GPU = tl.constexpr("gpu")  # Triton 3.6 cannot pass a bare string on as a default


@triton.jit
def signal(
    flags: tl.tensor, value: tl.tensor = 1, wait_for: tl.tensor = None,
    scope: tl.constexpr = _GPU, release: tl.constexpr = True,
    mask: tl.tensor = None, add: tl.constexpr = False,
    timeout: tl.tensor = TIMEOUT, status: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """Set the flags to `value`, or add it to them, and return what they held.

    With `release`, whoever sees the new value with an acquire also sees everything that this
    program did before. With `wait_for`, each flag is set only once it holds that value; `timeout`
    and `status` are then as for `wait`.
    """
    _check(flags, scope, timeout, status)
    tl.static_assert(not add or wait_for is None, "signal takes add=True or wait_for, not both")
    SEM: tl.constexpr = "release" if release else "relaxed"
    if release:
        _spin.order_descriptors(SEM)
        tl.debug_barrier()  # one thread signals for all, so all must have finished
    if wait_for is not None:
        old, _ = _swap(flags, wait_for, value, mask, SEM, scope, timeout, status)
    elif add:
        old = tl.atomic_add(flags, _each(flags, value), _on(flags, mask), sem=SEM, scope=scope)
    else:
        old = tl.atomic_xchg(flags, _each(flags, value), _on(flags, mask), sem=SEM, scope=scope)
    return old


@triton.jit
def wait(
    flags: tl.tensor, value: tl.tensor = 1, update: tl.tensor = None,
    scope: tl.constexpr = _GPU, acquire: tl.constexpr = True,
    mask: tl.tensor = None, at_least: tl.constexpr = False,
    timeout: tl.tensor = TIMEOUT, status: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """Wait until each flag has been seen to equal `value`, or to be `at_least` that.

    With `update`, each flag is swapped for that as it is seen. After `timeout` seconds the kernel
    stops with a device fault; or, given a `status` cell, the wait records 1 + the program's number
    there and returns False.
    """
    _check(flags, scope, timeout, status)
    tl.static_assert(not at_least or update is None, "wait takes at_least=True or update, not both")
    SEM: tl.constexpr = "acquire" if acquire else "relaxed"
    if update is not None:
        _, arrived = _swap(flags, value, update, mask, SEM, scope, timeout, status)
    else:
        low = _each(flags, value).to(tl.uint32)
        TOP: tl.constexpr = 2**31 - 1 if flags.dtype.element_ty == tl.int32 else 2**32 - 1
        span = tl.full([], TOP, tl.uint32) - low if at_least else tl.zeros_like(low)
        arrived = _until(flags, low, span, mask, SEM, scope, timeout, status)
    if acquire:
        # One thread has seen the flag, and the others must not run ahead. Nor must the compiler:
        # it starts a loop's loads some trips early, unless it sees this barrier in the loop.
        tl.debug_barrier()
        _spin.order_descriptors(SEM)
    return arrived


@triton.jit
def grid_barrier(
    counter: tl.tensor, timeout: tl.tensor = TIMEOUT, status: tl.tensor = None
) -> tl.tensor:
    """Wait for every program of the launch, and see all that they did before they got here.

    `counter` is one flag that starts at 0. Each round adds 2**31 to it in all, so its top bit turns
    over when the last program arrives, and it never needs clearing. `timeout` and `status` work as
    they do in `wait`.
    """
    _check(counter, _GPU, timeout, status)
    tl.static_assert(len(counter.shape) == 0, "grid_barrier takes one counter, not a block")
    programs = tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)
    top = tl.full([], 2**31, tl.uint32)
    amount = tl.where(_program() == 0, top + 1 - programs.to(tl.uint32), 1)
    _spin.order_descriptors("release")
    tl.debug_barrier()
    turned = (_spin.arrive(counter, amount) & top) ^ top
    arrived = _until(counter, turned, top - 1, None, "acquire", _GPU, timeout, status)
    _spin.order_descriptors("acquire")
    return arrived


@triton.jit
def peer_pointers(
    table: tl.tensor, peers: tl.tensor, dtype: tl.constexpr = tl.uint32, mask: tl.tensor = None
) -> tl.tensor:
    """Pointers to `dtype`, from the addresses `table[peers]`.

    `table` points to 64-bit addresses, or is itself such an address, as symmetric memory gives it.
    """
    if table.dtype.is_ptr():
        tl.static_assert(
            table.dtype.element_ty.is_int() and table.dtype.element_ty.primitive_bitwidth == 64,
            "a table of pointers must hold int64 or uint64 addresses",
        )
    else:
        table = table.to(tl.int64).to(tl.pointer_type(tl.int64))
    addresses = tl.load(table + peers) if mask is None else tl.load(table + peers, mask, other=0)
    return addresses.to(tl.pointer_type(dtype))


@triton.jit
def _until(
    flags: tl.tensor, low: tl.tensor, span: tl.tensor, mask: tl.tensor,
    SEM: tl.constexpr, SCOPE: tl.constexpr, timeout: tl.tensor, status: tl.tensor,
) -> tl.tensor:  # fmt: skip
    pending, deadline = _on(flags, mask), tl.zeros([], tl.int64)
    waiting, late = tl.full([], True, tl.int1), tl.full([], False, tl.int1)
    while waiting & ~late:
        pending = _spin.watch(flags, low, span, pending, SEM, SCOPE)
        waiting = _any(pending)
        if SEM == "acquire" or len(flags.shape) > 0 or status is not None:
            waiting = _spin.anyone(waiting)  # on the last trip, the barrier after the acquire
        if waiting:
            deadline, late = _spin.overdue(deadline, timeout, status)
    return _record(late, status)


@triton.jit
def _swap(
    flags: tl.tensor, old: tl.tensor, new: tl.tensor, mask: tl.tensor,
    SEM: tl.constexpr, SCOPE: tl.constexpr, timeout: tl.tensor, status: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Compare and swap until each flag has gone from `old` to `new`. Gives what each last held."""
    old, new, pending = _each(flags, old), _each(flags, new), _on(flags, mask)
    if mask is not None and len(flags.shape) > 0:
        # A swap has no mask. A lane that is off borrows the address of one that is on.
        borrowed = tl.max(tl.where(pending, flags.to(tl.int64), 0)).to(flags.dtype)
        flags = tl.where(pending, flags, borrowed)
    seen, deadline, late = tl.zeros_like(old), tl.zeros([], tl.int64), tl.full([], False, tl.int1)
    waiting = _any(pending)
    while waiting & ~late:
        # A lane that is off, or done, swaps a value for itself, which changes nothing.
        idle = ~old
        compare, swap = tl.where(pending, old, idle), tl.where(pending, new, idle)
        seen = tl.where(pending, tl.atomic_cas(flags, compare, swap, sem=SEM, scope=SCOPE), seen)
        pending &= seen != old
        waiting = _any(pending)
        if waiting:
            deadline, late = _spin.overdue(deadline, timeout, status)
    return seen, _record(late, status)


@triton.jit
def _record(late: tl.tensor, status: tl.tensor) -> tl.tensor:
    if status is not None:  # noqa: SIM102 (one is settled at compile time, and the other is not)
        if late:
            zero = tl.zeros([], status.dtype.element_ty)
            tl.atomic_cas(status, zero, (_program() + 1).to(zero.dtype), sem="relaxed", scope="sys")
    return ~late


@triton.jit
def _program() -> tl.tensor:
    layer = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    return layer * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _each(flags: tl.tensor, value: tl.tensor) -> tl.tensor:
    """`value` for each flag, in the flags' type."""
    value = to_tensor(value)
    tl.static_assert(value.dtype.is_int(), "the value of a flag must be an integer")
    each = tl.zeros(flags.shape, flags.dtype.element_ty) + value.to(flags.dtype.element_ty)
    tl.static_assert(each.numel == flags.numel, "there are more values than flags")
    return each


@triton.jit
def _on(flags: tl.tensor, mask: tl.tensor) -> tl.tensor:
    every = tl.full(flags.shape, True, tl.int1)
    on = every if mask is None else every & mask
    tl.static_assert(on.dtype == tl.int1, "the mask of flags must be a comparison's result")
    tl.static_assert(on.numel == flags.numel, "the mask has more lanes than there are flags")
    return on


@triton.jit
def _any(lanes: tl.tensor) -> tl.tensor:
    return lanes if len(lanes.shape) == 0 else tl.max(lanes.to(tl.int32)) != 0


@triton.jit
def _check(flags: tl.tensor, scope: tl.constexpr, timeout: tl.tensor, status: tl.tensor) -> None:
    _check_cells("flags", flags.dtype)
    _check_scope(scope)
    tl.static_assert(timeout is not None, 'timeout is in seconds; float("inf") waits for ever')
    if status is not None:
        _check_cells("status", status.dtype)
        tl.static_assert(len(status.shape) == 0, "status must point to one cell, not to a block")


@triton.constexpr_function
def _check_cells(name: str, dtype: Any) -> None:
    if not dtype.is_ptr():
        raise TypeError(f"{name} must be a pointer to int32 or uint32, not a value of {dtype}")
    if dtype.element_ty not in (tl.int32, tl.uint32):
        raise TypeError(f"{name} must point to int32 or uint32, not to {dtype.element_ty}")


@triton.constexpr_function
def _check_scope(scope: Any) -> None:
    if scope not in ("gpu", "sys"):
        raise ValueError(f"scope={scope!r} must be 'gpu' or 'sys'")
