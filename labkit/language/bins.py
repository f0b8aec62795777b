"""Bins in a program's shared memory, with atomic adds: inline PTX.

Inline PTX runs once for every register of every thread that holds an element, and the compiler is
free to keep an element in several. So each add elects one holder. In every layout that Triton
makes, each bit of a thread's number, and of a register's, either supplies one bit of the element's
position or is spare. The copies of an element differ only in the spare bits. Exactly one has them
all clear: the one whose thread and register numbers have as many set bits as the position has.
"""

from typing import Any

import triton
import triton.language as tl

from labkit.language._internals import aggregate, launch_option, needs_nvidia, to_tensor

BUDGET = 32 * 1024  # bytes in one set of bins
_BUDGET = tl.constexpr(BUDGET)


@aggregate
class SharedBins:
    """What `shared_bins` returns. It can be passed to functions and used inside loops."""

    base: tl.tensor
    count: tl.constexpr
    element: tl.constexpr
    copies: tl.constexpr

    @triton.constexpr_function
    def __init__(self, base: Any, count: Any, element: Any, copies: Any) -> None:
        self.base = base
        self.count = tl.constexpr(count)
        self.element = tl.constexpr(element)
        self.copies = tl.constexpr(copies)

    @triton.jit
    def add(self, index: tl.tensor, values: tl.tensor = 1, mask: tl.tensor = None) -> None:
        """`bins[index] += values` in the lanes that `mask` leaves on. The three broadcast.

        An index that names no bin stops the kernel, unless its lane is off.
        """
        update(self, "add", index, values, mask)

    @triton.jit
    def read(self, index: tl.tensor = None) -> tl.tensor:
        """The bins at `index`, or all of them in a block padded to a power of two.

        Every earlier add is included. An index that names no bin gives 0.
        """
        return combine(self, "add", index)

    @triton.jit
    def clear(self) -> None:
        """Set every bin to zero."""
        tl.debug_barrier()
        _zero(self.base, _size(self.count, self.element, self.copies))
        tl.debug_barrier()


@triton.jit
def shared_bins(count: tl.constexpr, dtype: tl.constexpr, copies: tl.constexpr = 1) -> SharedBins:
    """`count` bins of zeros that belong to this program.

    With `copies`, each thread of a warp adds to copy `thread % copies`, and a read sums the copies.
    """
    _check_bins(count, dtype, copies)
    # No annotation here: Triton evaluates the right side of an annotated assignment twice.
    bins = SharedBins(_allocate(count, dtype, copies), count, dtype, copies)
    bins.clear()
    return bins  # type: ignore[no-any-return]


@triton.jit
def unfilled(count: tl.constexpr, dtype: tl.constexpr) -> SharedBins:
    """Bins that are not cleared, for a kernel that will `poke` each before it reads it."""
    return SharedBins(_allocate(count, dtype, 1), count, dtype, 1)  # type: ignore[no-any-return]


@triton.jit
def update(
    bins: SharedBins, OP: tl.constexpr, index: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """`OP` is "add" or "max"; or, for float32, "fetch_add" or "fetch_xchg".

    Those two give what the bins held, but only to the elected holder of a lane that is on.
    """
    index, mask = to_tensor(index), to_tensor(True if mask is None else mask)
    values *= tl.full([], 1, bins.element)  # makes a constant a tensor, at the bins' precision
    _check_lanes(index.dtype, values.dtype, mask.dtype, bins.element)
    index, values = tl.broadcast(index, values.to(bins.element))
    index, mask = tl.broadcast(index, mask)
    index, values = tl.broadcast(index, values)
    return _reduce(bins.base, index, values, mask, OP, bins.count, bins.copies)


@triton.jit
def combine(bins: SharedBins, OP: tl.constexpr, index: tl.tensor) -> tl.tensor:
    which = tl.arange(0, triton.next_power_of_2(bins.count)) if index is None else index
    which = to_tensor(which)
    tl.static_assert(which.dtype.is_int(), "the index of shared bins must be an integer")
    which = which.to(tl.int64 if which.dtype.primitive_bitwidth == 64 else tl.int32)
    exists = (which >= 0) & (which < bins.count)
    which = which.to(tl.int32)
    tl.debug_barrier()
    total = tl.zeros_like(which).to(bins.element)
    for copy in tl.static_range(bins.copies):
        # Each bin starts at another copy, so that neighbours do not all queue for one bank.
        cell = which * bins.copies + (which + copy) % bins.copies
        part = _fetch(bins.base, cell, exists, bins.element)
        total = total + part if OP == "add" else tl.maximum(total, part)
    tl.debug_barrier()
    return total


@triton.jit
def peek(bins: SharedBins, index: tl.tensor) -> tl.tensor:
    """A read with no barrier, of bins that have one copy and have not changed since the last."""
    return _fetch(bins.base, index, (index >= 0) & (index < bins.count), bins.element)


@triton.jit
def poke(bins: SharedBins, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """A write with no barrier, to bins that have one copy. Two lanes of one bin must agree."""
    BITS: tl.constexpr = bins.element.primitive_bitwidth
    inside = mask & (index >= 0) & (index < bins.count)
    tl.inline_asm_elementwise(
        _sized("@$3 st.shared.bBITS [$1], $2;", BITS), _sized("=r,r,REGISTER,b", BITS),
        [bins.base + index * (BITS // 8), values, inside], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.constexpr_function
def _size(count: int, dtype: Any, copies: int) -> Any:
    return count * copies * dtype.primitive_bitwidth // 8


@triton.constexpr_function
def _check_bins(count: Any, dtype: Any, copies: Any) -> None:
    if dtype not in (tl.int32, tl.float32, tl.int64, tl.float64):
        raise TypeError(f"dtype={dtype} must be tl.int32, tl.float32, tl.int64 or tl.float64")
    if not isinstance(count, int) or count < 1:
        raise ValueError("count must be a constant integer (a tl.constexpr) of at least 1")
    if not isinstance(copies, int) or copies not in (1, 2, 4, 8, 16, 32):
        raise ValueError(f"copies={copies} must be a constant power of two from 1 to 32")
    if (size := _size(count, dtype, copies)) > _BUDGET.value:
        raise ValueError(
            f"{count} bins of {dtype} with copies={copies} take {size:,} bytes of shared memory, "
            f"and the budget is {_BUDGET.value:,}. Use fewer bins or copies, or global atomics."
        )


@triton.constexpr_function
def _check_lanes(index: Any, values: Any, mask: Any, bins: Any) -> None:
    if not index.is_int():
        raise TypeError(f"the index of shared bins must be an integer, not {index}")
    if not mask.is_bool():
        raise TypeError(f"the mask of shared bins must be a comparison's result, not {mask}")
    if bins.is_int() and not values.is_int():
        raise TypeError(f"these bins are {bins}, so adding {values} would drop the fractions")


# The four primitives, in inline PTX. The simulator watches `_allocate` and `_reduce` by name.


@triton.jit
def _allocate(count: tl.constexpr, dtype: tl.constexpr, copies: tl.constexpr) -> tl.tensor:
    needs_nvidia()
    tl.static_assert(launch_option("num_ctas") == 1, "shared bins need num_ctas=1")
    SIZE: tl.constexpr = _size(count, dtype, copies)
    PTX: tl.constexpr = _allocate_ptx(SIZE, 32 * launch_option("num_warps"))
    return tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def _allocate_ptx(size: int, threads: int) -> str:
    # Triton's own shared memory comes next, and a matmul is wrong unless it starts on a whole KiB.
    # Warp specialisation adds threads and renumbers them, which the election cannot follow.
    return f"""{{
        .shared .align 1024 .b8 labkit_bins[{-(-size // 1024) * 1024}];
        .reg .pred specialised;
        mov.u32 $0, %ntid.x;
        setp.ne.u32 specialised, $0, {threads};
        @specialised trap;
        mov.u32 $0, labkit_bins;
    }}"""


@triton.jit
def _zero(base: tl.tensor, SIZE: tl.constexpr) -> None:
    offset = tl.arange(0, triton.next_power_of_2((SIZE + 15) // 16)) * 16
    tl.inline_asm_elementwise(
        "@$2 st.shared.v4.b32 [$1], {0, 0, 0, 0};", "=r,r,b",
        [base + offset, offset < SIZE], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def _fetch(base: tl.tensor, cell: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = dtype.primitive_bitwidth
    PTX: tl.constexpr = _sized("mov.bBITS $0, 0; @$2 ld.shared.bBITS $0, [$1];", BITS)
    return tl.inline_asm_elementwise(
        PTX, _sized("=&REGISTER,r,b", BITS),
        [base + cell * (BITS // 8), mask], dtype.value, is_pure=False, pack=1,
    )  # fmt: skip


@triton.constexpr_function
def _sized(text: str, bits: int) -> str:
    return text.replace("BITS", str(bits)).replace("REGISTER", "r" if bits == 32 else "l")


@triton.jit
def _reduce(
    base: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor,
    OP: tl.constexpr, COUNT: tl.constexpr, COPIES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BITS: tl.constexpr = values.dtype.primitive_bitwidth
    set_bits = tl.zeros_like(index).to(tl.int32)
    if len(index.shape) > 0:
        position = tl.arange(0, index.numel).reshape(index.shape)
        for bit in tl.static_range(_log2(index.numel)):
            set_bits += (position >> bit) & 1
    # A bad index would land in someone else's shared memory, so it stops the kernel.
    bad = index.to(tl.uint64 if index.dtype.primitive_bitwidth == 64 else tl.uint32) >= COUNT
    tl.inline_asm_elementwise("@$1 trap;", "=r,b", [mask & bad], tl.int32, is_pure=False, pack=1)
    address = base + index.to(tl.int32) * (COPIES * BITS // 8)
    # The repeats of the add number themselves, by counting up in a register that they all get as
    # an input. If the compiler ever gave each a copy instead, the last line would stop the kernel.
    register = tl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
    held = tl.inline_asm_elementwise(
        _reduce_ptx(OP, values.dtype, COPIES), _sized("=&r,r,REGISTER,b,r,r,r", BITS),
        [address, values, mask, set_bits, register, base], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    tl.inline_asm_elementwise(
        "{ .reg .pred lost; setp.eq.u32 lost, $1, 0; @lost trap; }",
        "=r,r", [register], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    return held.to(tl.float32, bitcast=True)


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1


@triton.constexpr_function
def _reduce_ptx(op: str, dtype: Any, copies: int) -> str:
    kind = {"int32": "s32", "fp32": "f32", "int64": "u64", "fp64": "f64"}[dtype.name]
    action = f"@elected red.relaxed.cta.shared.{op}.{kind} [at], $2;"
    if op.startswith("fetch_"):
        fetch = {"fetch_add": "add.f32", "fetch_xchg": "exch.b32"}[op]
        action = f"mov.b32 $0, 0; @elected atom.relaxed.cta.shared.{fetch} $0, [at], $2;"
    elif kind == "s32":  # one instruction, which a branch would slow: the others add 0 somewhere
        action = f"""and.b32 spare, thread, 31;
        mad.lo.u32 spare, spare, 4, $6;
        selp.b32 at, at, spare, elected;
        selp.b32 spare, $2, 0, elected;
        red.relaxed.cta.shared.{op}.s32 [at], spare;"""
    return f"""{{
        .reg .b32 thread, at, spare;
        .reg .pred elected;
        mov.b32 thread, %tid.x;
        popc.b32 at, $5;
        sub.s32 at, $4, at;
        popc.b32 spare, thread;
        setp.eq.and.s32 elected, at, spare, $3;
        and.b32 at, thread, {copies - 1};
        mad.lo.u32 at, at, {dtype.primitive_bitwidth // 8}, $1;
        {action}
        add.s32 $5, $5, 1;
    }}"""
