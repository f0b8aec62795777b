"""Right launchers with their references, for tools/measure_suspects.py to break.

Each stands in a string, so that its mutants can be written out and imported. The sizes are awkward.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, randint, randn


class Case(NamedTuple):
    source: str  # it defines `launch`
    reference: Callable[..., Any]
    inputs: Callable[[], tuple[Any, ...]]


ATTENTION = """
@triton.jit
def attention(q_ptr, k_ptr, v_ptr, o_ptr, T, GROUP, scale, D: tl.constexpr, BM: tl.constexpr,
              BN: tl.constexpr):
    block = tl.program_id(0)
    head = tl.program_id(1)
    key_head = head // GROUP
    m = block * BM + tl.arange(0, BM)
    d = tl.arange(0, D)
    q_at = (head * T + m[:, None]) * D + d[None, :]
    q = tl.load(q_ptr + q_at, mask=m[:, None] < T, other=0.0)
    top = tl.full((BM,), float("-inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for start in range(0, (block + 1) * BM, BN):
        n = start + tl.arange(0, BN)
        k_at = (key_head * T + n[None, :]) * D + d[:, None]
        k = tl.load(k_ptr + k_at, mask=n[None, :] < T, other=0.0)
        scores = tl.dot(q, k, input_precision="ieee") * scale * 1.44269504
        scores = tl.where(m[:, None] >= n[None, :], scores, float("-inf"))
        new = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2(scores - new[:, None])
        fade = tl.exp2(top - new)
        v_at = (key_head * T + n[:, None]) * D + d[None, :]
        v = tl.load(v_ptr + v_at, mask=n[:, None] < T, other=0.0)
        acc = acc * fade[:, None] + tl.dot(p, v, input_precision="ieee")
        total = total * fade + tl.sum(p, 1)
        top = new
    tl.store(o_ptr + q_at, acc / total[:, None], mask=m[:, None] < T)

def launch(q, k, v):
    heads, T, D = q.shape
    o = torch.zeros_like(q)
    grid = (triton.cdiv(T, 16), heads)
    attention[grid](q, k, v, o, T, heads // len(k), D**-0.5, D, 16, 16)
    return o
"""


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    future = torch.ones(q.shape[1], q.shape[1], device=q.device).triu(1).bool()
    scores: Tensor = q @ k.mT * q.shape[2] ** -0.5
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


MATMUL = """
@triton.jit
def matmul(a_ptr, b_ptr, bias_ptr, c_ptr, M, N, K, a_stride, b_stride, c_stride, B: tl.constexpr):
    across = tl.cdiv(N, B)
    tile_m = tl.program_id(0) // across
    tile_n = tl.program_id(0) % across
    m = tile_m * B + tl.arange(0, B)
    n = tile_n * B + tl.arange(0, B)
    k = tl.arange(0, B)
    a_ptrs = a_ptr + m[:, None] * a_stride + k[None, :]
    b_ptrs = b_ptr + k[:, None] * b_stride + n[None, :]
    acc = tl.zeros((B, B), tl.float32)
    for start in range(0, K, B):
        a = tl.load(a_ptrs, mask=(m[:, None] < M) & (k[None, :] < K - start), other=0.0)
        b = tl.load(b_ptrs, mask=(k[:, None] < K - start) & (n[None, :] < N), other=0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
        a_ptrs += B
        b_ptrs += B * b_stride
    acc += tl.load(bias_ptr + n, mask=n < N, other=0.0)[None, :]
    inside = (m[:, None] < M) & (n[None, :] < N)
    tl.store(c_ptr + m[:, None] * c_stride + n[None, :], acc, mask=inside)

def launch(a, b, bias):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_zeros(M, N)
    grid = (triton.cdiv(M, 16) * triton.cdiv(N, 16),)
    matmul[grid](a, b, bias, c, M, N, K, a.stride(0), b.stride(0), c.stride(0), 16)
    return c
"""

NORM_BACKWARD = """
@triton.jit
def norm_backward(x_ptr, w_ptr, dy_ptr, dx_ptr, parts_ptr, R, N, B: tl.constexpr):
    c = tl.arange(0, B)
    inside = c < N
    w = tl.load(w_ptr + c, mask=inside, other=0.0)
    dw = tl.zeros((B,), tl.float32)
    for row in range(tl.program_id(0), R, tl.num_programs(0)):
        x = tl.load(x_ptr + row * N + c, mask=inside, other=0.0)
        dy = tl.load(dy_ptr + row * N + c, mask=inside, other=0.0)
        centred = tl.where(c < N, x - tl.sum(x) / N, 0.0)
        scale = tl.rsqrt(tl.sum(centred * centred) / N + 1e-5)
        unit = centred * scale
        g = dy * w
        dx = (g - tl.sum(g) / N - unit * tl.sum(g * unit) / N) * scale
        tl.store(dx_ptr + row * N + c, dx, mask=inside)
        dw += dy * unit
    tl.store(parts_ptr + tl.program_id(0) * N + c, dw, mask=inside)

def launch(x, w, dy):
    dx, parts = torch.zeros_like(x), x.new_zeros(3, x.shape[1])
    norm_backward[(3,)](x, w, dy, dx, parts, x.shape[0], x.shape[1], 32)
    return dx, parts.sum(0)
"""


def norm_backward(x: Tensor, w: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt()
    unit, g = (x - x.mean(1, keepdim=True)) * scale, dy * w
    dx = g - g.mean(1, keepdim=True) - unit * (g * unit).mean(1, keepdim=True)
    return dx * scale, (dy * unit).sum(0)


PAGED_GATHER = """
@triton.jit
def paged(cache_ptr, table_ptr, lengths_ptr, out_ptr, PAGES, T, PAGE: tl.constexpr,
          D: tl.constexpr):
    sequence = tl.program_id(0)
    length = tl.load(lengths_ptr + sequence)
    slot = tl.arange(0, PAGE)
    d = tl.arange(0, D)
    for p in range(0, tl.cdiv(length, PAGE)):
        page = tl.load(table_ptr + sequence * PAGES + p)
        token = p * PAGE + slot
        live = token[:, None] < length
        source = (page * PAGE + slot[:, None]) * D + d[None, :]
        rows = tl.load(cache_ptr + source, mask=live, other=0.0)
        target = (sequence * T + token[:, None]) * D + d[None, :]
        tl.store(out_ptr + target, rows, mask=live)

def launch(cache, table, lengths):
    (count, pages), (_, page, D) = table.shape, cache.shape
    out = cache.new_zeros(count, pages * page, D)
    paged[(count,)](cache, table, lengths, out, pages, pages * page, page, D)
    return out
"""


def paged_gather(cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    rows = cache[table].flatten(1, 2)
    return rows * (torch.arange(rows.shape[1], device=rows.device) < lengths[:, None])[..., None]


SOFTMAX = """
@triton.jit
def softmax(x_ptr, y_ptr, N, B: tl.constexpr):
    row = tl.program_id(0)
    top = float("-inf")
    total = 0.0
    for start in range(0, N, B):
        c = start + tl.arange(0, B)
        x = tl.load(x_ptr + row * N + c, mask=c < N, other=float("-inf"))
        new = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new) + tl.sum(tl.exp(x - new))
        top = new
    for start in range(0, N, B):
        c = start + tl.arange(0, B)
        x = tl.load(x_ptr + row * N + c, mask=c < N, other=0.0)
        tl.store(y_ptr + row * N + c, tl.exp(x - top) / total, mask=c < N)

def launch(x):
    y = torch.zeros_like(x)
    softmax[(x.shape[0],)](x, y, x.shape[1], 16)
    return y
"""

ROTARY = """
@triton.jit
def rotary(x_ptr, cos_ptr, sin_ptr, y_ptr, T, HEADS, HALF: tl.constexpr):
    token = tl.program_id(0)
    head = tl.program_id(1)
    position = token % T
    i = tl.arange(0, HALF)
    first = (token * HEADS + head) * 2 * HALF + i
    a = tl.load(x_ptr + first)
    b = tl.load(x_ptr + first + HALF)
    cos = tl.load(cos_ptr + position * HALF + i)
    sin = tl.load(sin_ptr + position * HALF + i)
    tl.store(y_ptr + first, a * cos - b * sin)
    tl.store(y_ptr + first + HALF, b * cos + a * sin)

def launch(x, cos, sin):
    batch, T, heads, D = x.shape
    y = torch.zeros_like(x)
    rotary[(batch * T, heads)](x, cos, sin, y, T, heads, D // 2)
    return y
"""


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[: x.shape[1], None], sin[: x.shape[1], None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


CROSS_ENTROPY = """
@triton.jit
def cross_entropy(logits_ptr, labels_ptr, loss_ptr, R, V, BR: tl.constexpr, BV: tl.constexpr):
    row = tl.program_id(0) * BR + tl.arange(0, BR)
    v = tl.arange(0, BV)
    inside = (row[:, None] < R) & (v[None, :] < V)
    x = tl.load(logits_ptr + row[:, None] * V + v[None, :], mask=inside, other=-1e4)
    label = tl.load(labels_ptr + row, mask=row < R, other=0)
    chosen = tl.load(logits_ptr + row * V + label, mask=row < R, other=0.0)
    top = tl.max(x, 1)
    loss = top + tl.log(tl.sum(tl.exp(x - top[:, None]), 1)) - chosen
    tl.store(loss_ptr + row, loss, mask=row < R)

def launch(logits, labels):
    R, V = logits.shape
    loss = logits.new_zeros(R)
    cross_entropy[(triton.cdiv(R, 4),)](logits, labels, loss, R, V, 4, 32)
    return loss
"""

TWO_PASS_SUMS = """
@triton.jit
def partial_sums(x_ptr, parts_ptr, R, N, ROWS: tl.constexpr, B: tl.constexpr):
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    c = tl.program_id(1) * B + tl.arange(0, B)
    inside = (r[:, None] < R) & (c[None, :] < N)
    x = tl.load(x_ptr + r[:, None] * N + c[None, :], mask=inside, other=0.0)
    tl.store(parts_ptr + tl.program_id(0) * N + c, tl.sum(x * x, 0), mask=c < N)

@triton.jit
def finish(parts_ptr, out_ptr, PARTS, N, B: tl.constexpr):
    c = tl.program_id(0) * B + tl.arange(0, B)
    total = tl.zeros((B,), tl.float32)
    for part in range(0, PARTS):
        total += tl.load(parts_ptr + part * N + c, mask=c < N, other=0.0)
    tl.store(out_ptr + c, tl.sqrt(total), mask=c < N)

def launch(x):
    R, N = x.shape
    parts, out = x.new_zeros(triton.cdiv(R, 8), N), x.new_zeros(N)
    partial_sums[(len(parts), triton.cdiv(N, 16))](x, parts, R, N, 8, 16)
    finish[(triton.cdiv(N, 16),)](parts, out, len(parts), N, 16)
    return out
"""

CONV2D = """
@triton.jit
def conv2d(x_ptr, w_ptr, y_ptr, H, W, K: tl.constexpr, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)[:, None]
    j = tl.program_id(1) * B + tl.arange(0, B)[None, :]
    acc = tl.zeros((B, B), tl.float32)
    for a in range(0, K):
        for b in range(0, K):
            row = i + a - K // 2
            column = j + b - K // 2
            inside = (row >= 0) & (row < H) & (column >= 0) & (column < W)
            x = tl.load(x_ptr + row * W + column, mask=inside, other=0.0)
            weight = tl.load(w_ptr + a * K + b)
            acc += x * weight
    tl.store(y_ptr + i * W + j, acc, mask=(i < H) & (j < W))

def launch(x, w):
    H, W = x.shape
    y = torch.zeros_like(x)
    conv2d[(triton.cdiv(H, 8), triton.cdiv(W, 8))](x, w, y, H, W, len(w), 8)
    return y
"""

SEGMENT_SUMS = """
@triton.jit
def segment_sums(x_ptr, starts_ptr, out_ptr, D, BD: tl.constexpr, BR: tl.constexpr):
    segment = tl.program_id(0)
    start = tl.load(starts_ptr + segment)
    end = tl.load(starts_ptr + segment + 1)
    d = tl.arange(0, BD)
    for first in range(start, end, BR):
        r = first + tl.arange(0, BR)
        inside = (r[:, None] < end) & (d[None, :] < D)
        rows = tl.load(x_ptr + r[:, None] * D + d[None, :], mask=inside, other=0.0)
        tl.atomic_add(out_ptr + segment * D + d, tl.sum(rows, 0), mask=d < D)

def launch(x, starts):
    out = x.new_zeros(len(starts) - 1, x.shape[1])
    segment_sums[(len(out),)](x, starts, out, x.shape[1], 8, 4)
    return out
"""


def segment_sums(x: Tensor, starts: Tensor) -> Tensor:
    rows = torch.arange(len(x), device=x.device)
    return ((rows >= starts[:-1, None]) & (rows < starts[1:, None])).to(x.dtype) @ x


RECURRENCE = """
@triton.jit
def recurrence(x_ptr, decay_ptr, y_ptr, T, N, B: tl.constexpr):
    batch = tl.program_id(0)
    c = tl.program_id(1) * B + tl.arange(0, B)
    decay = tl.load(decay_ptr + c, mask=c < N, other=0.0)
    state = tl.zeros((B,), tl.float32)
    for t in range(0, T):
        at = (batch * T + t) * N + c
        state = state * decay + tl.load(x_ptr + at, mask=c < N, other=0.0)
        tl.store(y_ptr + at, state, mask=c < N)

def launch(x, decay):
    batch, T, N = x.shape
    y = torch.zeros_like(x)
    recurrence[(batch, triton.cdiv(N, 8))](x, decay, y, T, N, 8)
    return y
"""


def recurrence(x: Tensor, decay: Tensor) -> Tensor:
    states = [x[:, 0]]
    for step in x.unbind(1)[1:]:
        states.append(states[-1] * decay + step)
    return torch.stack(states, 1)


CASES = {
    "attention": Case(ATTENTION, attention, lambda: (randn(4, 40, 16), *randn(2, 2, 40, 16))),
    "matmul": Case(
        MATMUL, lambda a, b, bias: a @ b + bias, lambda: (randn(37, 41), randn(41, 35), randn(35))
    ),
    "norm backward": Case(
        NORM_BACKWARD, norm_backward, lambda: (randn(8, 27), randn(27), randn(8, 27))
    ),
    "paged gather": Case(
        PAGED_GATHER,
        paged_gather,
        lambda: (randn(20, 4, 8), torch.randperm(12).view(4, 3), torch.tensor([9, 3, 11, 6])),
    ),
    "softmax": Case(SOFTMAX, lambda x: x.softmax(1), lambda: (randn(5, 43),)),
    "rotary": Case(ROTARY, rotary, lambda: (randn(2, 5, 3, 16), randn(12, 8), randn(12, 8))),
    "cross entropy": Case(
        CROSS_ENTROPY,
        lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"),
        lambda: (randn(10, 27), randint(27, (10,))),
    ),
    "two-pass sums": Case(TWO_PASS_SUMS, lambda x: x.norm(dim=0), lambda: (randn(29, 37),)),
    "conv2d": Case(
        CONV2D,
        lambda x, w: F.conv2d(x[None], w[None, None], padding="same")[0],
        lambda: (randn(13, 11), randn(3, 3)),
    ),
    "segment sums": Case(
        SEGMENT_SUMS, segment_sums, lambda: (randn(30, 6), torch.tensor([0, 7, 9, 20, 26]))
    ),
    "recurrence": Case(RECURRENCE, recurrence, lambda: (randn(2, 6, 13), torch.rand(13))),
}
