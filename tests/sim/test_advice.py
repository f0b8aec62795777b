"""Following the advice of a finding mends the bug: the result is then right, as well as clean.

Each example takes `cured`, which says whether the advice has been applied, and gives its result and
PyTorch's. `@case` enters it in the table, with its kind and the words of advice that it follows.
"""

from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import _allocation
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit.language as ll
from labkit import sim
from labkit.sim.findings import KINDS

# From 3.8, Triton waits until a descriptor store has been written.
AWAITS_TMA = not triton.__version__.startswith(("3.6.", "3.7."))
INF = tl.constexpr(float("inf"))


class Case(NamedTuple):
    kind: str
    words: str
    example: Any
    options: dict


CASES = {}


def case(kind, words, *variant, fake_gpu=False, **options):
    """A `variant` is passed to the example, before `cured`."""

    def enter(example):
        name = "-".join([kind, example.__name__, *map(str, variant)])
        CASES[name] = Case(
            kind, words, partial(example, *variant), {"fake_gpu": fake_gpu, **options}
        )
        return example

    return enter


def numbers(*shape, **options):
    """1, 2, 3 and so on, in this shape."""
    return torch.arange(1.0, torch.Size(shape).numel() + 1, **options).reshape(shape)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@triton.jit
def copy(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n), mask=i < n)


# Addresses


@case("out-of-bounds", "Only the block's tail is past the end. Switch it off with mask=")
def ragged_tail(cured):
    @triton.jit
    def kernel(x, y, n, CURED: tl.constexpr):
        i = tl.program_id(0) * 8 + tl.arange(0, 8)
        tl.store(y + i, tl.load(x + i, mask=i < n), mask=i < n if CURED else None)

    x, y = numbers(20), torch.zeros(20)
    kernel[(3,)](x, y, 20, cured)
    return y, x


@case("out-of-bounds", "if those elements should exist, make the tensor larger")
def output_too_small(cured):
    x, y = numbers(8), torch.zeros(8 if cured else 6)
    copy[(2,)](x, y, 8, 4)
    return y, x


@triton.jit
def row_sums(x, y, stride, step):
    row = tl.program_id(0)
    tl.store(y + row, tl.sum(tl.load(x + row * stride + tl.arange(0, 8) * step)))


@case("out-of-bounds", "Check the grid")
def grid_of_elements(cured):
    x, y = numbers(3, 8), torch.zeros(3)
    row_sums[(len(x) if cured else x.numel(),)](x, y, 8, 1)
    return y, x.sum(1)


@case("out-of-bounds", "If not, mend the strides")
def wrong_stride(cured):
    x, y = numbers(3, 8), torch.zeros(3)
    row_sums[(3,)](x, y, x.stride(0) if cured else 10, 1)
    return y, x.sum(1)


@case("out-of-bounds", "Multiply each index by the tensor's own stride", "slice")
@case("out-of-bounds", "Multiply each index by the tensor's own stride", "expansion")
@case("not-contiguous", "Pass the kernel each stride", "transpose")
def strides_ignored(view, cured):
    x = {
        "slice": numbers(3, 16)[:, :8],
        "expansion": numbers(8).expand(3, 8),
        "transpose": numbers(8, 3).T,
    }[view]
    row_sums[(3,)](x, y := torch.zeros(3), *(x.stride() if cured else (8, 1)))
    return y, x.sum(1)


@case("not-contiguous", "call .contiguous() on an input")
def transposed_input(cured):
    x, y = numbers(8, 3).T, torch.zeros(3)
    row_sums[(3,)](x.contiguous() if cured else x, y, 8, 1)
    return y, x.sum(1)


@case("out-of-bounds", "the program id, which is multiplied by the block size")
def unscaled_program_id(cured):
    x, y = numbers(16), torch.zeros(16)
    row_sums[(2 if cured else 10,)](x, y, 8 if cured else 1, 1)
    return y[:2], x.view(2, 8).sum(1)


@case("out-of-bounds", "switch off what overhangs each axis with mask=")
def overhanging_tile(cured):
    @triton.jit
    def kernel(x, y, CURED: tl.constexpr):
        r, c = tl.arange(0, 4)[:, None], tl.arange(0, 8)
        tl.store(y, tl.sum(tl.load(x + r * 6 + c, (r < 3) & ((c < 6) | (not CURED)), 0)))

    x, y = numbers(3, 6), torch.zeros(())
    kernel[(1,)](x, y, cured)
    return y, x.sum()


@case("out-of-bounds", "If those lanes are padding, mask them", "pad")
@case("out-of-bounds", "add the size, before any %", "wrap")
def before_the_start(edge, cured):
    @triton.jit
    def kernel(x, y, WRAP: tl.constexpr, CURED: tl.constexpr):
        i = tl.arange(0, 8)
        if WRAP:
            tl.store(y + i, tl.load(x + (i - 1 + 8 * CURED) % 8))
        else:
            tl.store(y + i, tl.load(x + i - 1, (i >= 1) | (not CURED), 0))

    x, y = numbers(8), torch.zeros(8)
    kernel[(1,)](x, y, edge == "wrap", cured)
    return y, x.roll(1) if edge == "wrap" else torch.nn.functional.pad(x, (1, -1))


@case("out-of-bounds", "in boundary_check=", "unchecked")
@case("out-of-bounds", "shape, strides or offsets do not suit the tensor, mend them", "shape")
def block_pointer(slip, cured):
    @triton.jit
    def kernel(x, y, n, AXES: tl.constexpr):
        block = ll.make_block_ptr(x, (n,), (1,), (0,), (8,), (0,))
        tl.store(y, tl.sum(ll.load(block, boundary_check=AXES, padding_option="zero")))

    x, y = numbers(6), torch.zeros(())
    wrong = (7, (0,)) if slip == "shape" else (6, ())
    kernel[(1,)](x, y, *((6, (0,)) if cured else wrong))
    return y, x.sum()


@case("out-of-bounds", "the tensor's own shape and strides")
def descriptor_too_long(cured):
    @triton.jit
    def kernel(x, y, rows):
        tiles = tl.make_tensor_descriptor(x, [rows, 8], [8, 1], [4, 8])
        tl.store(y, tl.sum(tiles.load([0, 0])))

    x, y = numbers(3, 8), torch.zeros(())
    kernel[(1,)](x, y, 3 if cured else 8)
    return y, x.sum()


@case("out-of-bounds", "make more bins", "counted")
@case("out-of-bounds", "If not, mask it off", "ignored")
def bin_past_the_last(value, cured):
    @triton.jit
    def kernel(x, y, BINS: tl.constexpr, MASKED: tl.constexpr):
        bins, index = ll.shared_bins(BINS, tl.int32), tl.load(x + tl.arange(0, 4))
        bins.add(index, mask=(index < BINS) | (not MASKED))
        tl.store(y + tl.arange(0, BINS), bins.read())

    x, size = ints(0, 3, 3, 7), 8 if cured and value == "counted" else 4
    kernel[(1,)](x, y := ints(*[0] * size), size, cured and value == "ignored")
    return y, x.bincount().int()[:size]


@case("out-of-bounds", "data_ptr() whole, as an int64", fake_gpu=True)
def truncated_address(cured):
    @triton.jit
    def kernel(table, y):
        tl.store(y, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))

    x, y = numbers(1, device="cuda"), torch.zeros(1, device="cuda")
    kernel[(1,)](torch.tensor([x.data_ptr() if cured else x.data_ptr() % 2**16]).cuda(), y)
    return y, x


@case("misaligned", "Add the offset to a pointer of the wider type")
def offset_before_the_cast(cured):
    @triton.jit
    def kernel(x, y, CURED: tl.constexpr):
        WORDS: tl.constexpr = tl.pointer_type(tl.int32)
        tl.store(y, tl.load(x.to(WORDS) + 1 if CURED else (x + 1).to(WORDS)))

    x, y = ints(5, 6), ints(0)
    kernel[(1,)](x.view(torch.int8), y, cured)
    return y, x[1:]


@triton.jit
def through_shared(x, y, PTX: tl.constexpr):
    i = tl.arange(0, 128)
    value = tl.inline_asm_elementwise(PTX, "=r,r,r", [i, tl.load(x + i)], tl.int32, False, 1)
    tl.store(y + i, value)


@case("out-of-bounds", "or the array's size", "size")
@case("misaligned", "An address counts bytes", "step")
@case("unwritten-read", "Store to it first", "store")
def shared_array(slip, cured):
    right = {"size": 512, "step": 4, "store": "st.shared.b32 [a], $2;"}
    parts = right if cured else right | {slip: {"size": 128, "step": 1, "store": ""}[slip]}
    ptx = """{{ .shared .align 4 .b8 cells[{size}]; .reg .b32 a; mov.b32 a, cells;
        mad.lo.s32 a, $1, {step}, a; {store} ld.shared.b32 $0, [a]; }}""".format(**parts)
    x, y = numbers(128).int(), torch.zeros(128).int()
    through_shared[(1,)](x, y, ptx)
    return y, x


# Races and waits


@case("race", "If both should contribute, combine them with an atomic", 4, 1)
@case("colliding-store", "If all should contribute, combine them with an atomic", 1, 4)
def shared_total(programs, lanes, cured):
    @triton.jit
    def kernel(x, total, LANES: tl.constexpr, CURED: tl.constexpr):
        i = tl.program_id(0) + tl.arange(0, LANES)
        if CURED:
            tl.atomic_add(total + 0 * i, tl.load(x + i))
        else:
            tl.store(total + 0 * i, tl.load(total) + tl.load(x + i))

    x, total = numbers(4), torch.zeros(())
    kernel[(programs,)](x, total, lanes, cured)
    return total, x.sum()


@case("race", "mend the offsets: they need every program id, times its block size", 2, 4)
@case("colliding-store", "mend the offsets", 1, 8)
def overlapping_rows(programs, lanes, cured):
    @triton.jit
    def kernel(x, y, stride, LANES: tl.constexpr):
        i = tl.program_id(0) * LANES + tl.arange(0, LANES)
        tl.store(y + i // 4 * stride + i % 4, tl.load(x + i))

    x, y = numbers(2, 4), torch.zeros(2, 4)
    kernel[(programs,)](x, y, 4 if cured else 1, lanes)
    return y, x


@triton.jit
def next_one(x, y):
    tl.store(y + tl.program_id(0), tl.load(x + tl.program_id(0) + 1))


@case("race", "If the load wants the old value, store to another tensor")
def shift_in_place(cured):
    x = numbers(5)
    next_one[(4,)](x, y := torch.zeros(5) if cured else x)
    return y[:4], numbers(5)[1:]


@case("race", "If it wants the new one, move it to a later launch", "store")
@case("race", "If the load wants the finished result, move it to a later launch", "atomic")
def read_too_soon(write, cured):
    @triton.jit
    def kernel(box, y, first, ATOMIC: tl.constexpr):
        if first + tl.program_id(0) == 1:
            tl.store(y, tl.load(box))
        elif ATOMIC:
            tl.atomic_add(box, 7)
        else:
            tl.store(box, 7)

    box, y = ints(0), ints(0)
    for first, programs in [(0, 1), (1, 1)] if cured else [(0, 2)]:
        kernel[(programs,)](box, y, first, write == "atomic")
    return y, ints(7)


@triton.jit
def hand_over(x, box, flag, y, SLIP: tl.constexpr):
    SCOPE: tl.constexpr = "cta" if SLIP == "scope" else "gpu"
    SET: tl.constexpr = "relaxed" if SLIP == "release" else "release"
    GET: tl.constexpr = "relaxed" if SLIP == "acquire" else "acquire"
    if tl.program_id(0) == 0:
        if SLIP == "clear":
            tl.store(flag, 0)
        tl.store(box, tl.load(x))
        if SLIP == "store":
            tl.store(flag, 1)
        else:
            tl.atomic_xchg(flag, 2 if SLIP == "value" else 1, sem=SET, scope=SCOPE)
    else:
        if SLIP != "no wait":
            while tl.atomic_add(flag, 0, sem=GET, scope=SCOPE) != 1:
                pass
        tl.store(y, tl.load(box))


@case("race", "hand the element over with a release and an acquire", "no wait")
@case("race", 'the atomic that sets it needs sem="release"', "release")
@case("race", 'the atomic that reads it needs sem="acquire"', "acquire")
@case("race", 'Between programs use scope="gpu"', "scope")
@case("race", "a signal or an unlock, it must be atomic too", "store")
@case("race", "Drop the store, and clear the tensor before each launch", "clear")
@case("race", "old signal, clear it before each launch", "stale")
@case("deadlock", "who should set the flag, and to what value", "value")
def flagged(slip, cured):
    x, box, flag, y = numbers(2, 1), torch.zeros(1), ints(0), torch.zeros(2, 1)
    for row in range(2):
        if cured or slip not in ("clear", "stale"):
            flag.zero_()
        hand_over[(2,)](x[row], box, flag, y[row], "" if cured else slip)
    return y, x


@case("race", "If the store gives a starting value, fill the tensor before each launch")
def maximum_started_in_the_kernel(cured):
    @triton.jit
    def kernel(x, top, CURED: tl.constexpr):
        if not CURED and tl.program_id(0) == 0:
            tl.store(top, -99)
        tl.atomic_max(top, tl.load(x + tl.program_id(0)))

    x, top = ints(-3, -2, -5), ints(-99 if cured else 0)
    kernel[(3,)](x, top, cured)
    return top[0], x.max()


@case("race", "the look and the set must be one step: tl.atomic_cas(lock, 0, 1)", "two steps")
@case("race", "or under a lock", "none")
def locking(slip, cured):
    @triton.jit
    def kernel(lock, count, SLIP: tl.constexpr, CURED: tl.constexpr):
        if CURED:
            while tl.atomic_cas(lock, 0, 1) != 0:
                pass
        elif SLIP == "two steps":
            ll.wait(lock, 0)
            ll.signal(lock, 1)
        tl.store(count, tl.load(count) + 1)
        if CURED or SLIP != "none":
            ll.signal(lock, 0)

    kernel[(8,)](ints(0), count := ints(0), slip, cured)
    return count, ints(8)


@case("race", "a second hand-over, from the reader back to the writer")
def box_reused(cured):
    @triton.jit
    def kernel(x, box, sent, taken, y, CURED: tl.constexpr):
        for turn in range(2):
            if tl.program_id(0) == 0:
                if CURED:
                    ll.wait(taken, turn)
                tl.store(box, tl.load(x + turn))
                ll.signal(sent, turn + 1)
            else:
                ll.wait(sent, turn + 1, at_least=True)
                tl.store(y + turn, tl.load(box))
                if CURED:
                    ll.signal(taken, turn + 1)

    x, y = numbers(2), torch.zeros(2)
    kernel[(2,)](x, torch.zeros(1), ints(0), ints(0), y, cured)
    return y, x


@case("race", "Put tl.debug_barrier() between the two", 4)
@case("lane-race", "Put tl.debug_barrier() between the two", 1)
def reversed_through_memory(warps, cured):
    @triton.jit
    def kernel(x, box, y, CURED: tl.constexpr):
        i = tl.arange(0, 128)
        tl.store(box + i, tl.load(x + i))
        if CURED:
            tl.debug_barrier()
        tl.store(y + i, tl.load(box + 127 - i))

    x, y = numbers(128), torch.zeros(128)
    kernel[(1,)](x, torch.zeros(128), y, cured, num_warps=warps)
    return y, x.flip(0)


@case("race", "if the two were not meant to overlap, mend their offsets")
def halves_overlap(cured):
    @triton.jit
    def kernel(x, y, half):
        i = tl.arange(0, 128)
        tl.store(y + i, tl.load(x + i))
        tl.store(y + half + i, -tl.load(x + i))

    x, y = numbers(128), torch.zeros(256)
    kernel[(1,)](x, y, 128 if cured else 64)
    return y, torch.cat([x, -x])


@case("race", "Write this block with tl.store, and put tl.debug_barrier()", "store")
@case("descriptor-race", "Make the load without a descriptor too", "both")
@case("descriptor-race", "Read this block with tl.load", "load")
@case("descriptor-race", "put a proxy fence before the load", "fence")
def through_a_descriptor(way, cured):
    @triton.jit
    def kernel(x, box, tiles, y, STORE: tl.constexpr, LOAD: tl.constexpr, FENCE: tl.constexpr):
        i = tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)
        if STORE:
            tiles.store([0, 0], tl.load(x + i))
        else:
            tl.store(box + i, tl.load(x + i))
        tl.debug_barrier()
        if FENCE:
            tl.inline_asm_elementwise("fence.proxy.async;", "=r", [], tl.int32, False, 1)
        tl.store(y + i, tiles.load([0, 0]) if LOAD else tl.load(box + i))

    if AWAITS_TMA and way in ("store", "both"):
        pytest.skip("this Triton has no such race")
    x, box, y = numbers(4, 32), torch.zeros(4, 32), torch.zeros(4, 32)
    store, load = way in ("store", "both"), way != "store"
    choices = (False, way == "fence", way == "fence") if cured else (store, load, False)
    kernel[(1,)](x, box, TensorDescriptor.from_tensor(box, [4, 32]), y, *choices)
    return y, x


@triton.jit
def meet_then_copy(x, y, count, n):
    tl.atomic_add(count, 1)
    while tl.atomic_add(count, 0) < tl.num_programs(0):
        pass
    for i in range(tl.program_id(0), n, tl.num_programs(0)):
        tl.store(y + i, tl.load(x + i))


@case("deadlock", "no more programs than fit, each looping over its share", False, resident=4)
@case("resources", "Launch fewer, each looping over more of the work", True, fake_gpu=True)
def too_many_to_meet(cooperative, cured):
    x, y = numbers(8), torch.zeros(8)
    meet_then_copy[(4 if cured else 10_000,)](x, y, ints(0), 8, launch_cooperative_grid=cooperative)
    return y, x


# Loops, and code that Triton refuses


@triton.jit
def loops(x, y, n, step, SLIP: tl.constexpr):
    i, total = 0, 0.0
    if SLIP == "no step":
        while i < n:
            total += tl.load(x + i)
    elif SLIP == "steps over":
        while i != n:
            total += tl.load(x + i, i < n, 0)
            i += step
    elif SLIP == "break":
        for j in range(100):
            if j >= n:
                break
            total += tl.load(x + j)
    elif SLIP == "number":
        while n - i:
            total += tl.load(x + i)
            i += step
    else:
        while i < n:
            if SLIP != "zero step":
                total += tl.load(x + i)
            i += step * (SLIP != "zero step")
    tl.store(y, total)


@case("endless-loop", "Advance the counter", "no step")
@case("endless-loop", "that the step is not zero", "zero step")
@case("endless-loop", "cannot step over it", "steps over", max_steps=1000)
@case("compile", "Put the condition in a `while`", "break")
@case("compile", "Write `while n != 0:`", "number")
def every_other(slip, cured):
    x, y = numbers(5), torch.zeros(())
    loops[(1,)](x, y, 5, 2, "" if cured else slip)
    return y, x[::2].sum()


@case("negative-step", "Make it a tl.constexpr")
def counting_down(cured):
    @triton.jit
    def kernel(x, y, step, STEP: tl.constexpr):
        for i in range(3, -1, step if STEP is None else STEP):
            tl.store(y + 3 - i, tl.load(x + i))

    x, y = numbers(4), torch.zeros(4)
    kernel[(1,)](x, y, -1, -1 if cured else None)
    return y, x.flip(0)


@case("invalid-code", "Write x * x", "power")
@case("invalid-code", "Build a new one with tl.where", "assignment")
@case("invalid-code", "for j in tl.static_range(len(pair))", "tuple")
def python_habit(slip, cured):
    @triton.jit
    def kernel(x, y, SLIP: tl.constexpr):
        i = tl.arange(0, 4)
        v = tl.load(x + i)
        v = v**2 if SLIP == "power" else v * v
        if SLIP == "assignment":
            v[0] = 0
        else:
            v = tl.where(i == 0, 0, v)
        pair = (v, v)
        if SLIP == "tuple":
            for each in pair:
                v += each
        else:
            for j in tl.static_range(len(pair)):
                v += pair[j]
        tl.store(y + i, v)

    x, y = numbers(4), torch.zeros(4)
    kernel[(1,)](x, y, "" if cured else slip)
    return y, 3 * x.square().index_fill(0, torch.tensor(0), 0)


@case("assertion", "assume only what always holds", "assumption")
@case("false-hint", "promise no more than always holds", "hint")
def false_promise(promise, cured):
    @triton.jit
    def kernel(x, y, start, ASSUME: tl.constexpr, MULTIPLE: tl.constexpr):
        if ASSUME:
            tl.assume(start % MULTIPLE == 0)
        i = tl.arange(0, 4)
        tl.store(y + i, tl.load(x + tl.multiple_of(start + i, MULTIPLE)))

    x, y = numbers(6), torch.zeros(4)
    kernel[(1,)](x, y, 2, promise == "assumption", 2 if cured else 4)
    return y, x[2:]


# Values


@triton.jit
def padded(x, y, n, USE: tl.constexpr, CURED: tl.constexpr):
    i = tl.arange(0, 8)
    OTHER: tl.constexpr = -INF if USE == "max" else INF if USE == "min" else 0
    v = tl.load(x + i, i < n, OTHER if CURED and USE != "absmax" else None)
    if USE == "variance":
        v = tl.where((i < n) | (not CURED), v - tl.sum(v) / n, 0)
        tl.store(y, tl.sum(v * v) / n)
    elif USE == "absmax":
        tl.store(y, tl.max(tl.where((i < n) | (not CURED), tl.abs(v), -INF)))
    else:
        tl.store(y, tl.max(v) if USE == "max" else tl.min(v) if USE == "min" else tl.sum(v))


@case("masked-lanes", "other=0, as they go into a sum", "sum")
@case("masked-lanes", "such as x - mean, zero them again with tl.where", "variance")
@case("masked-lanes", 'other=-float("inf"), as they go into a maximum', "max")
@case("masked-lanes", "such as tl.abs or tl.dot, set them to that with tl.where", "absmax")
@case("masked-lanes", 'other=float("inf"), as they go into a minimum', "min")
def reduced(use, cured):
    x, y = numbers(5) if use == "min" else -numbers(5), torch.zeros(())
    padded[(1,)](x, y, 5, use, cured)
    wanted = {"variance": x.var(correction=0), "absmax": x.abs().max()}
    return y, wanted[use] if use in wanted else getattr(x, use)()


@case("masked-lanes", "If those lanes are spare, keep them out there with a mask")
def stored_unmasked(cured):
    @triton.jit
    def kernel(x, y, CURED: tl.constexpr):
        i = tl.arange(0, 8)
        tl.store(y + i, tl.load(x + i, i < 5), i < 5 if CURED else None)

    x, y = numbers(5), torch.ones(8)
    kernel[(1,)](x, y, cured)
    return y, torch.cat([x, torch.ones(3)])


@triton.jit
def square(x, y, n, OTHER: tl.constexpr, PRECISION: tl.constexpr):
    r, c = tl.arange(0, 16)[:, None], tl.arange(0, 16)
    a = tl.load(x + r * n + c, c < n, OTHER)
    tl.store(y + r * 16 + c, tl.dot(a, tl.trans(a), input_precision=PRECISION))


@case("masked-lanes", "as for tl.dot, give the load other=0", None, "ieee")
@case("tf32", 'Pass input_precision="ieee"', 0, None)
def product(other, precision, cured):
    x, y = torch.rand(16, 12), torch.zeros(16, 16)
    square[(1,)](x, y, 12, *((0, "ieee") if cured else (other, precision)))
    return y, x @ x.T


@triton.jit
def store_by_ptx(y, PURE: tl.constexpr):
    tl.inline_asm_elementwise("st.global.b32 [$1], 7;", "=r,l", [y], tl.int32, PURE, 1)


@case("pure-ptx", "Pass is_pure=False")
def pure_store(cured):
    store_by_ptx[(1,)](y := ints(0), not cured)
    return y, ints(7)


@triton.jit
def first_sum(x, y, n):
    i = tl.arange(0, 8)
    tl.store(y, tl.load(y) + tl.sum(tl.load(x + i, i < n, 0)))


@case("unwritten-read", "is spare, keep it out with mask= and other=", "spare", fake_gpu=True)
@case("unwritten-read", "hold data, mend the grid or the mask", "grid", fake_gpu=True)
@case("unwritten-read", "torch.zeros only if this kernel adds to it", "total", fake_gpu=True)
def cache_of_six(slip, cured):
    slip = "" if cured else slip
    x, cache = numbers(6), torch.empty(8)
    total = torch.empty(()) if slip == "total" else torch.zeros(())
    copy[(6 // 4 if slip == "grid" else triton.cdiv(6, 4),)](x, cache, 6, 4)
    first_sum[(1,)](cache, total, 8 if slip == "spare" else 6)
    return total, x.sum()


@case("unwritten-read", "torch.zeros for a sum", "sum", fake_gpu=True)
@case("unwritten-read", "torch.full with -inf for a maximum", "max", fake_gpu=True)
def atomic_into_empty(use, cured):
    @triton.jit
    def kernel(x, y, SUM: tl.constexpr):
        if SUM:
            tl.atomic_add(y, tl.load(x + tl.program_id(0)))
        else:
            tl.atomic_max(y, tl.load(x + tl.program_id(0)))

    start = torch.zeros(()) if use == "sum" else torch.full((), -torch.inf)
    x, y = -numbers(3), start if cured else torch.empty(())
    kernel[(3,)](x, y, use == "sum")
    return y, getattr(x, use)()


@case("unwritten-output", "the grid rounds up, with triton.cdiv", fake_gpu=True)
def grid_rounds_down(cured):
    x, y = numbers(6), torch.empty(6)
    copy[(triton.cdiv(6, 4) if cured else 6 // 4,)](x, y, 6, 4)
    return y + 0, x


@case("unwritten-output", "torch.zeros only if those elements should be zero", fake_gpu=True)
def padding_left_out(cured):
    x, y = numbers(6), torch.zeros(8) if cured else torch.empty(8)
    copy[(2,)](x, y, 6, 4)
    return y + 0, torch.nn.functional.pad(x, (0, 2))


@triton.jit
def arithmetic(x, y, USE: tl.constexpr, CURED: tl.constexpr):
    i = tl.arange(0, 2)
    v = tl.load(x + i)
    if USE == "square":
        v = v.to(tl.float32) if CURED else v
        v = v * v
    elif USE == "softmax":
        v = tl.exp(v - tl.max(v) if CURED else v)
        v /= tl.sum(v)
    elif USE == "masked row":
        top = tl.max(v)
        v = tl.exp(v - (tl.where(top == -INF, 0, top) if CURED else top))
    elif USE == "root":
        v = tl.sqrt(tl.maximum(v, 0) if CURED else v)
    elif USE == "empty row":
        total = tl.sum(v)
        v /= tl.where(total == 0, 1, total) if CURED else total
    elif USE == "saturate":
        v = tl.minimum(v, 127) if CURED else v
    elif USE == "low bits":
        v = v & 0xFF if CURED else v
    tl.store(y + i, v)


HALVES, LARGE = torch.tensor([2.0, 300.0]).half(), torch.tensor([100.0, 101.0])
ARITHMETIC = {  # an input, and the right output
    "square": (HALVES, HALVES.float().square()),
    "softmax": (LARGE, LARGE.softmax(0)),
    "masked row": (torch.full((2,), -torch.inf), torch.zeros(2)),
    "root": (torch.tensor([4.0, -1e-9]), torch.tensor([2.0, 0.0])),
    "empty row": (torch.zeros(2), torch.zeros(2)),
    "saturate": (ints(5, 300), ints(5, 127).char()),
    "low bits": (ints(5, 300), ints(5, 300).byte()),
}


@case("not-finite", "convert before this step, as with .to(tl.float32)", "square")
@case("not-finite", "Before an exp, subtract the maximum", "softmax")
@case("not-finite", 'tl.where(m == -float("inf"), 0, m)', "masked row")
@case("not-finite", "clamp one that rounding took to zero or below", "root")
@case("not-finite", "tl.where(divisor == 0, 1, divisor)", "empty row")
@case("integer-overflow", "If it should saturate, clamp it first", "saturate")
@case("integer-overflow", "If only its low bits count, say so with &", "low bits")
def out_of_range(use, cured):
    x, wanted = ARITHMETIC[use]
    arithmetic[(1,)](x, y := torch.zeros_like(wanted), use, cured)
    return y, wanted


@case("not-finite", "it is the result that needs the wider type", torch.float32, torch.float16)
@case("integer-overflow", "If the whole value counts, use a wider type", torch.int32, torch.int8)
def narrow_output(wide, narrow, cured):
    x, y = torch.tensor([1, 70_000], dtype=wide), torch.zeros(2, dtype=wide if cured else narrow)
    copy[(1,)](x, y, 2, 2)
    return y, x


@case("integer-overflow", "Convert a factor first, as in tl.program_id(0).to(tl.int64)")
def product_wraps(cured):
    @triton.jit
    def kernel(y, size, CURED: tl.constexpr):
        row = tl.program_id(0).to(tl.int64) if CURED else tl.program_id(0)
        tl.store(y + row, 1, mask=row * size >= size)

    kernel[(4,)](y := ints(0, 0, 0, 0), 2**30, cured)
    return y, (torch.arange(4) * 2**30 >= 2**30).int()


# Launches


@case("grid", "Put a large count on axis 0, and read it with tl.program_id(0)")
def long_second_axis(cured):
    @triton.jit
    def kernel(y, AXIS: tl.constexpr):
        tl.store(y + tl.program_id(AXIS), tl.program_id(AXIS))

    # A grid past the real limit would take seconds to run.
    with mock.patch("labkit.sim.admission._GRID_LIMITS", (100, 7, 7)):
        kernel[(8,) if cured else (1, 8)](y := torch.zeros(8), 0 if cured else 1)
    return y, torch.arange(8.0)


@case("grid", "it is usually triton.cdiv(n, BLOCK)")
def negative_count(cured):
    x, y = numbers(6), torch.zeros(6)
    copy[(triton.cdiv(6, 4) if cured else -6 // 4,)](x, y, 6, 4)
    return y, x


@case("resources", "Lower num_warps", fake_gpu=True)
def too_many_warps(cured):
    x, y = numbers(6), torch.zeros(6)
    copy[(2,)](x, y, 6, 4, num_warps=4 if cured else 64)
    return y, x


@case("resources", "Lower num_stages", fake_gpu=True)
def too_many_stages(cured):
    @triton.jit
    def kernel(x, y, n, STAGES: tl.constexpr):
        i, total = tl.arange(0, 4096), tl.zeros((4096,), tl.float32)
        for row in tl.range(n, num_stages=STAGES):
            total += tl.load(x + row * 4096 + i)
        tl.store(y + i, total)

    x, y = numbers(2, 4096), torch.zeros(4096)
    kernel[(1,)](x, y, 2, 2 if cured else 16, num_warps=32)
    return y, x.sum(0)


@case("no-allocator", "call triton.set_allocator(lambda size, align, stream:", fake_gpu=True)
def descriptor_needs_memory(cured):
    @triton.jit
    def kernel(x, y):
        tl.store(y, tl.sum(tl.make_tensor_descriptor(x, [4, 8], [8, 1], [4, 8]).load([0, 0])))

    if cured:
        triton.set_allocator(
            lambda size, align, stream: torch.empty(size, dtype=torch.int8, device="cuda")
        )
    x, y = numbers(4, 8), torch.zeros(())
    kernel[(1,)](x, y)
    return y, x.sum()


@triton.jit
def add_into(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(y + i, i < n) + tl.load(x + i, i < n), i < n)


def tuned(kernel, **options):
    configs = [triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})]
    return triton.autotune(configs, ["n"], **options)(kernel)


def covering(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


@case("autotune-in-place", "restore_value=['y']", "restore_value", 1.0, fake_gpu=True)
@case("autotune-in-place", "as zeros, reset_to_zero=['y']", "reset_to_zero", 0.0, fake_gpu=True)
def tuned_in_place(option, start, cured):
    x, y = numbers(6), torch.full((6,), start)
    tuned(add_into, **{option: ["y"] if cured else None})[covering](x, y, 6)
    return y, x + start


@case("configurations-differ", 'lambda meta: (triton.cdiv(n, meta["BLOCK"]),)', fake_gpu=True)
def grid_for_one_configuration(cured):
    x, y = numbers(6), torch.zeros(6)
    tuned(copy)[covering if cured else (1,)](x, y, 6)
    return y, x


# PyTorch around the kernel


@case("device", "Make it on the GPU, with device=x.device", fake_gpu=True)
def output_on_the_cpu(cured):
    x = numbers(6, device="cuda")
    copy[(2,)](x, y := torch.zeros(6, device=x.device if cured else "cpu"), 6, 4)
    return y, x


@case("device", "An input can go by .to(x.device)", "kernel", fake_gpu=True)
@case("device", "move one with .to(x.device)", "PyTorch", fake_gpu=True)
def input_on_the_cpu(user, cured):
    y = torch.zeros(6, device="cuda")
    x = numbers(6).to(y.device) if cured else numbers(6)
    if user == "kernel":
        copy[(2,)](x, y, 6, 4)
    else:
        y = y + x
    return y, x


@case("device", "launch inside `with torch.cuda.device(x.device):`", fake_gpu=True)
def another_gpu(cured):
    x, y = numbers(6, device="cuda:1"), torch.zeros(6, device="cuda:1")
    with torch.cuda.device(x.device if cured else 0):
        copy[(2,)](x, y, 6, 4)
    return y, x


@case("capture", "changes between replays must stay in a tensor on the GPU", fake_gpu=True)
def item_in_a_graph(cured):
    x = torch.ones(6, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x / (x.max() if cured else x.max().item())
    x.copy_(numbers(6))
    graph.replay()
    return y, numbers(6) / 6


@case("capture", "as for a warm-up, do it before the capture", fake_gpu=True)
def tuning_in_a_graph(cured):
    x, y, kernel = torch.ones(6, device="cuda"), torch.zeros(6, device="cuda"), tuned(copy)
    if cured:
        kernel[covering](x, y, 6)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[covering](x, y, 6)
    x.copy_(numbers(6))
    graph.replay()
    return y, numbers(6)


@case("capture", "Use `with torch.cuda.graph(graph):`", fake_gpu=True)
def capture_on_the_default_stream(cured):
    x, graph = numbers(6, device="cuda"), torch.cuda.CUDAGraph()
    if not cured:
        graph.capture_begin()
    with torch.cuda.graph(graph):
        y = 2 * x
    graph.replay()
    return y, 2 * numbers(6)


@case("stream-race", "meant for one stream, put it there", "one", fake_gpu=True)
@case("stream-race", "call second.wait_stream(first)", "wait", fake_gpu=True)
def two_streams(cure, cured):
    x, y = numbers(6, device="cuda"), torch.zeros(6, device="cuda")
    first = torch.cuda.current_stream()
    second = first if cured and cure == "one" else torch.cuda.Stream()
    if cured and cure == "wait":
        second.wait_stream(first)
    with torch.cuda.stream(second):
        copy[(2,)](x, y, 6, 4)
    torch.cuda.synchronize()
    return y, x


@case("saved-tensor", "Write to a new tensor", "copy", fake_gpu=True)
@case("saved-tensor", "If the kernel reads it too, give it a clone", "add", fake_gpu=True)
def saved_result_overwritten(use, cured):
    x, ones = numbers(6, device="cuda").requires_grad_(), torch.ones(6, device="cuda")
    loss = (saved := x.exp()).sum()
    y = saved.detach()
    if cured:
        y = torch.empty_like(y) if use == "copy" else y.clone()
    (copy if use == "copy" else add_into)[(2,)](ones, y, 6, 4)
    loss.backward()
    exp = numbers(6).exp()
    return torch.cat([x.grad, y]), torch.cat([exp, 1 + exp * (use == "add")])


def run(case, cured):
    def example():
        return [each.cpu() for each in case.example(cured)]

    # The allocator is global, and one example both needs there to be none, and sets one.
    previous = _allocation._allocator.set(_allocation.NullAllocator())
    try:
        return sim.run(example, **case.options)
    finally:
        _allocation._allocator.reset(previous)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_advice_cures(case):
    before = run(case, cured=False)
    found = [each.message for each in before.all_findings if each.kind == case.kind]
    assert any(case.words in message for message in found), (found, before.exception)

    after = run(case, cured=True)
    assert [each.message for each in after.all_findings if each.severity != "note"] == []
    assert after.exception is None
    torch.testing.assert_close(*after.result)


def test_every_error_and_warning_has_a_case():
    faults = {kind for kind, severity in KINDS.items() if severity in ("error", "warning")}
    assert {case.kind for case in CASES.values()} == faults
