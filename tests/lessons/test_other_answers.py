"""For each task, a right answer that is built otherwise than the model. Its name is the task's.

Those that are not here are in the test file of their chapter.
"""

from importlib import import_module

import pytest
import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.lessons.basics.exercises import double_rows
from labkit.tasks import KernelTask, LauncherTask, catalogue

TASKS = {
    name: task
    for chapter in catalogue.tasks().values()
    for name, task in chapter.items()
    if isinstance(task, KernelTask | LauncherTask)  # chapter 4's tests have other spellings of PTX
}


@triton.jit
def scale(x, out, a, n, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    source = ll.make_block_ptr(x, (n,), (1,), (start,), (BLOCK,), (0,))
    target = ll.make_block_ptr(out, (n,), (1,), (start,), (BLOCK,), (0,))
    ll.store(target, ll.load(source, boundary_check=(0,)) * a, boundary_check=(0,))


@triton.jit
def reverse(x, out, n, BLOCK: tl.constexpr):
    start, lane = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    to = n - start - BLOCK + lane
    tl.store(out + to, tl.flip(tl.load(x + start + lane, mask=start + lane < n), 0), mask=to >= 0)


@triton.jit
def row_max(x, out, columns, row_stride, BLOCK: tl.constexpr):
    x += tl.program_id(0) * row_stride
    top, start = tl.load(x), 0
    while start < columns:
        c = start + tl.arange(0, 2 * BLOCK)
        top = tl.maximum(top, tl.max(tl.where(c < columns, tl.load(x + c, mask=c < columns), top)))
        start += 2 * BLOCK
    tl.store(out + tl.program_id(0), top)


@triton.jit
def add_up(x, total, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.where(i < n, tl.load(x + i, mask=i < n), 0).to(tl.float64))
    tl.atomic_add(total, part.to(tl.float32), sem="relaxed")


def doubled(x):
    out = torch.zeros(x.shape, device=x.device)
    if x.numel():
        block = min(triton.next_power_of_2(x.shape[1]), 512)
        double_rows[lambda meta: (len(x), -(-x.shape[1] // meta["BLOCK"]))](
            x, out, x.shape[1], *x.stride(), block
        )
    return out


@triton.jit
def difference(x, y, T, N, BLOCK_N: tl.constexpr):
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    x, y, ring = x + n, y + n, ll.ring_zeros(2, BLOCK_N, tl.float32)
    for _ in range(T):
        ring = ll.ring_push(ring, tl.load(x, mask=n < N))
        tl.store(y, ring[1] - ring[0], mask=n < N)
        x, y = x + N, y + N


@triton.jit
def subtract_row(x, y, r, T, N, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr):
    t, n = tl.arange(0, BLOCK_T)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = tl.load(x + t * N + n, mask=(t < T) & (n < N))
    row = tl.gather(tile, tl.zeros((1, BLOCK_N), tl.int32) + r, 0)
    tl.store(y + t * N + n, tile - row, mask=(t < T) & (n < N))


@triton.jit
def moving_max(x, y, T, N, K: tl.constexpr, BLOCK_N: tl.constexpr):
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    SLOTS: tl.constexpr = triton.next_power_of_2(K)
    ring = tl.full((SLOTS, BLOCK_N), float("-inf"), tl.float32)
    for t in range(T):
        row = tl.load(x + t * N + n, mask=n < N)
        ring = tl.where(tl.arange(0, SLOTS)[:, None] == t % K, row[None, :], ring)
        tl.store(y + t * N + n, tl.max(ring, 0), mask=n < N)


@triton.jit
def dilated(
    x, w, y, T, N, K: tl.constexpr, D: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr
):
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_T
    t = start + tl.arange(0, BLOCK_T)[:, None]
    total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    for s in range(tl.maximum(start - (K - 1) * D, 0), tl.minimum(start + BLOCK_T, T)):
        meets = (t >= s) & (t - s < K * D) & ((t - s) % D == 0)
        tap = tl.load(w + K - 1 - (t - s) // D, mask=meets, other=0)
        total += tap * tl.load(x + s * N + n, mask=n < N)[None, :]
    tl.store(y + t * N + n, total, mask=(t < T) & (n < N))


@triton.jit
def gather(out, src, rows, width, src_stride, BLOCK_C: tl.constexpr):
    i, start = tl.program_id(0), tl.program_id(1) * BLOCK_C
    src += tl.load(rows + i) * tl.cast(src_stride, tl.int64)
    window = ll.make_block_ptr(src, (width,), (1,), (start,), (BLOCK_C,), (0,))
    c = start + tl.arange(0, BLOCK_C)
    tl.store(out + i * width + c, ll.load(window, boundary_check=(0,)), mask=c < width)


@triton.jit
def padded(out, src, rows, count, width, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    i, c = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_C)
    row = tl.load(rows + i, mask=i < count).to(tl.int64)[:, None]
    inside = (i < count)[:, None] & (c < width)
    values = tl.load(src + tl.maximum(row, 0) * width + c, mask=inside)
    tl.store(out + i[:, None] * width + c, tl.where(row < 0, 0.0, values), mask=inside)


@triton.jit
def wide(out, src, rows, width, BLOCK_C: tl.constexpr):
    i, c = tl.program_id(0), tl.arange(0, BLOCK_C)
    inside = tl.max_constancy(c < width, 4)
    source = tl.multiple_of(src + tl.load(rows + i).to(tl.int64) * width, 16)
    tl.store(tl.multiple_of(out + i * width, 16) + c, tl.load(source + c, mask=inside), mask=inside)


@triton.jit
def append(cache, new, table, lengths, max_pages, width, PAGE: tl.constexpr, BLOCK_C: tl.constexpr):
    b, c = tl.program_id(0), tl.arange(0, BLOCK_C)
    length = tl.load(lengths + b).to(tl.int64)
    if length < 0:
        return
    page = tl.load(table + b * max_pages + length // PAGE).to(tl.int64)
    cache += (page * PAGE + length % PAGE) * width
    tl.store(cache + c, tl.load(new + b * width + c, mask=c < width), mask=c < width)


@triton.jit
def bordered(out, x, M, N, x_stride, border, BLOCK: tl.constexpr):
    m, n = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    window = ll.make_block_ptr(x, (M, N), (x_stride, 1), (m, n), (BLOCK, BLOCK), (1, 0))
    tile = window.advance((-border, -border)).load(boundary_check=(0, 1), padding_option="zero")
    rows, columns = m + tl.arange(0, BLOCK)[:, None], n + tl.arange(0, BLOCK)
    inside = (rows < M + 2 * border) & (columns < N + 2 * border)
    tl.store(out + rows * (N + 2 * border) + columns, tile, mask=inside)


@triton.jit
def row_sums(out, x, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    m, total = tl.program_id(0) * BLOCK_M, tl.zeros((BLOCK_M,), tl.float32)
    for n in range(0, N, BLOCK_N):
        window = ll.make_block_ptr(x, (M, N), (N, 1), (m, n), (BLOCK_M, BLOCK_N), (1, 0))
        total += tl.sum(ll.load(window, boundary_check=(0, 1), padding_option="zero"), 1)
    rows = m + tl.arange(0, BLOCK_M)
    tl.store(out + rows, total, mask=rows < M)


@triton.jit
def plus_transpose(out, a, b, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    turned = tl.load(b + n[:, None] * M + m, mask=(n < N)[:, None] & (m < M)).T
    at, inside = m[:, None] * N + n, (m < M)[:, None] & (n < N)
    tl.store(out + at, tl.load(a + at, mask=inside) + turned, mask=inside)


@triton.jit
def ported(out, x, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    n, total = tl.program_id(0) * BLOCK_N, tl.zeros((BLOCK_N,), tl.float32)
    tiles = tl.make_tensor_descriptor(x, [M, N], [N, 1], [BLOCK_M, BLOCK_N])
    for step in range(tl.cdiv(M, BLOCK_M)):
        total += tl.sum(tl.load_tensor_descriptor(tiles, [step * BLOCK_M, n]), 0)
    tl.make_tensor_descriptor(out, [N], [1], [BLOCK_N]).store([n], total)


@triton.jit
def histogram(counts, x, n, bins, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, mask=i < n, other=-1)
    for first in range(0, bins, 32):
        b = first + tl.arange(0, 32)
        hits = tl.sum((values[:, None] == b).to(tl.int32), 0)
        tl.atomic_add(counts + b, hits, mask=b < bins, sem="relaxed")


@triton.jit
def on_chip(sums, index, values, n, BINS: tl.constexpr, BLOCK: tl.constexpr):
    b = tl.arange(0, triton.next_power_of_2(BINS))
    share = tl.cdiv(tl.cdiv(n, BLOCK), tl.num_programs(0)) * BLOCK
    total, first = tl.zeros(b.shape, tl.float32), tl.program_id(0) * share
    for start in range(first, tl.minimum(first + share, n), BLOCK):
        i = start + tl.arange(0, BLOCK)[:, None]
        hit = tl.load(index + i, mask=i < n, other=-1) == b
        total += tl.sum(tl.where(hit, tl.load(values + i, mask=i < n), 0), 0)
    tl.atomic_add(sums + b, total, mask=b < BINS, sem="relaxed")


@triton.jit
def positives(out, count, x, n, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    i = tl.program_id(0) * BLOCK + lane
    values = tl.sort(tl.load(x + i, mask=i < n, other=-1), descending=True)
    kept = tl.sum(tl.where(values > 0, 1, 0))
    if kept > 0:
        tl.store(out + tl.atomic_add(count, kept, sem="relaxed") + lane, values, mask=lane < kept)


@triton.jit
def runs(sums, index, values, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    done = 2**31 - 1
    left, block = tl.load(index + i, mask=i < n, other=done), tl.load(values + i, mask=i < n)
    least = tl.min(left)
    while least < done:
        tl.atomic_add(sums + least, tl.sum(tl.where(left == least, block, 0)), sem="relaxed")
        left = tl.where(left == least, done, left)
        least = tl.min(left)


@triton.jit
def champion(best, lock, x, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    block = tl.load(x + first + tl.arange(0, BLOCK))
    value, where = tl.max(block), first + tl.argmax(block, 0)
    while tl.atomic_cas(lock, 0, 1, sem="acquire") != 0:
        pass
    better = value > tl.load(best)
    tl.debug_barrier()
    pair = tl.arange(0, 2)
    tl.store(best + pair, tl.where(pair == 0, value, where), mask=better)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem="release")


@triton.jit
def below_top(out, tops, barrier, x, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(x + i)
    top = tl.max(block)
    tl.store(tops + tl.program_id(0), top)
    ll.signal(barrier, 1, add=True)
    ll.wait(barrier, tl.num_programs(0))
    for other in range(tl.num_programs(0)):
        top = tl.maximum(top, tl.load(tops + other))
    tl.store(out + i, top - block)


@triton.jit
def pipe(out, slot, flags, x, rows, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    if tl.program_id(0) == 0:
        for row in range(rows):
            tl.store(slot + i, tl.load(x + row * BLOCK + i))
            ll.signal(flags)
            ll.wait(flags + 1, update=0)
    else:
        for row in range(rows):
            ll.wait(flags, update=0)
            tl.store(out + row * BLOCK + i, tl.load(slot + i))
            ll.signal(flags + 1)


@triton.jit
def last_out(total, parts, count, x, BLOCK: tl.constexpr):
    me = tl.program_id(0)
    tl.store(parts + me, tl.sum(tl.load(x + me * BLOCK + tl.arange(0, BLOCK))))
    tl.debug_barrier()
    if tl.atomic_add(count, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        result = 0.0
        for other in range(tl.num_programs(0)):
            result += tl.load(parts + other)
        tl.store(total, result)
        tl.atomic_xchg(count, 0, sem="relaxed")


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in TASKS if name in globals()])
def test_an_answer_in_another_style_passes(name):
    verdict = TASKS[name].check(globals()[name])
    assert verdict.passed, verdict
    assert verdict.efficient is (name not in ("reverse", "dilated", "on_chip", "runs")), verdict


@pytest.mark.parametrize("chapter", catalogue.tasks())
def test_every_task_has_such_an_answer(chapter):
    known = globals() | vars(import_module(f"tests.lessons.test_{chapter}_chapter"))
    assert [name for name in catalogue.tasks()[chapter] if name in TASKS.keys() - known] == []
