from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.lessons.limits import benchmarks, exercises, explorer, figures, steps, sweep
from labkit.lessons.limits.benchmarks import HALF_TOLERANCE, halves
from labkit.sim import relative_error, run_on
from labkit.ui import stopwatch
from labkit.ui.times import Times
from tests.lessons.notebook_cells import check_solution, kernel_in, same_kernel

NOTEBOOK = "07_what_limits_it"
LAUNCHERS = ["softmax", "online_softmax", "matmul", "attention"]


@triton.jit
def log_softmax(x, out, columns, BLOCK: tl.constexpr):
    c = tl.arange(0, BLOCK)
    live, at = c < columns, tl.program_id(0) * columns + c
    row = tl.load(x + at, live, 0)
    top = tl.max(tl.where(live, row, -1e30))
    tl.store(out + at, row - (top + tl.log(tl.sum(tl.where(live, tl.exp(row - top), 0)))), live)


@triton.jit
def logsumexp(x, out, columns, BLOCK: tl.constexpr):
    tops, totals = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        c = start + tl.arange(0, BLOCK)
        block = tl.load(x + tl.program_id(0) * columns + c, c < columns, float("-inf"))
        higher = tl.maximum(tops, block)
        tops, totals = higher, totals * tl.exp(tops - higher) + tl.exp(block - higher)
    top = tl.max(tops)
    tl.store(out + tl.program_id(0), top + tl.log(tl.sum(totals * tl.exp(tops - top))))


@triton.jit
def linear(x, w, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[:, None]
    total = tl.zeros([BM, BN], tl.float32)
    for trip in range(tl.cdiv(K, BK)):
        k = trip * BK + tl.arange(0, BK)[None, :]
        left = tl.load(x + m * K + k, (m < M) & (k < K), 0)
        total = tl.dot(left, tl.trans(tl.load(w + n * K + k, (n < N) & (k < K), 0)), total)
    tl.store(out + m * N + n.T, total.to(tl.float16), (m < M) & (n.T < N))


@triton.jit
def banded(q, k, v, out, T, scale, back, ahead, D, BQ, BK):
    """Each query sees `back` keys before its own, and `ahead` after it."""
    first = tl.program_id(0) * BQ
    i, d = first + tl.arange(0, BQ)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + i * D + d, i < T, 0)
    top, total = tl.full([BQ, 1], float("-inf"), tl.float32), tl.zeros([BQ, 1], tl.float32)
    mix = tl.zeros([BQ, D], tl.float32)
    for start in range(max(first - back, 0) // BK * BK, min(first + BQ + ahead, T), BK):
        j = start + tl.arange(0, BK)[:, None]
        scores = tl.dot(queries, tl.load(k + j * D + d, j < T, 0).T) * scale
        seen = (j.T < T) & (i - back <= j.T) & (i + ahead >= j.T)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(higher == float("-inf"), 0, higher)
        weights, shrink = tl.exp(scores - shift), tl.exp(top - shift)
        mix = tl.dot(weights.to(tl.float16), tl.load(v + j * D + d, j < T, 0), mix * shrink)
        top, total = higher, total * shrink + tl.sum(weights, 1, keep_dims=True)
    tl.store(out + i * D + d, mix * (1 / total), i < T)


@triton.jit
def attend(q, k, v, out, T, scale, D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    banded(q, k, v, out, T, scale, T, T, D, BQ, BK)


@triton.jit
def windowed(q, k, v, out, T, window, scale, D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    banded(q, k, v, out, T, scale, window - 1, 0, D, BQ, BK)


def measured(case, method):
    return figures.recorded(case, method).median_us


def swept(sweep, *values):
    return Times(sweep).record(dict(zip(sweep.choices, values, strict=True))).median_us


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_cell_holds_the_kernel_and_the_defaults_that_were_timed(name):
    assert same_kernel(NOTEBOOK, getattr(steps, f"{name}_kernel"))
    assert kernel_in(NOTEBOOK, name).__defaults__ == getattr(steps, name).__defaults__


@pytest.mark.parametrize("shape", [(1, 1), (3, 77)])
@pytest.mark.parametrize("launcher", [steps.softmax, partial(steps.online_softmax, BLOCK=32)])
def test_softmax(device, launcher, shape):
    x = 50 * torch.randn(shape, device=device) - 300
    with run_on(x):
        torch.testing.assert_close(launcher(x), x.softmax(1))


@pytest.mark.parametrize(("M", "N", "K"), [(1, 1, 1), (19, 37, 33)])
def test_matmul(device, M, N, K):
    a, b = (torch.randint(-3, 4, shape, device=device).half() for shape in ((M, K), (K, N)))
    with run_on(a):
        assert torch.equal(steps.matmul(a, b, 16, 32, 16, 4), benchmarks.exact_matmul(a, b))


@pytest.mark.parametrize(("T", "blocks"), [(1, (16, 16)), (49, (32, 16)), (49, (16, 32))])
def test_attention(device, T, blocks):
    q, k, v = halves(device, *[(2, 2, T, 16)] * 3)
    with run_on(q):
        fused = steps.attention(q, k, v, *blocks)
    assert relative_error(fused, benchmarks.exact_attention(q, k, v)) <= HALF_TOLERANCE


def test_the_picture_shows_only_the_tiles_that_are_not_all_in_the_future():
    with labkit.simulate() as trace:
        steps.attention(*halves("cpu", *[(1, 2, 64, 16)] * 3), 16, 16)
    assert "10 of the 16 tiles" in figures.score_tiles(trace.launches[0]).title


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("small_blocks_limit", "waiting"),
        ("softmax_limit", "memory"),
        ("matmul_limit", "tensor cores"),
        ("attention_limit", "instructions"),
        ("thin_limit", "memory"),
    ],
)
def test_a_prediction_has_the_limit_that_its_reason_gives(name, limit):
    verdict = getattr(exercises, name).judge(limit.title())
    assert verdict.passed and limit in verdict.picture.title, verdict


@pytest.mark.broad
def test_a_limit_is_shown_only_once_one_has_been_named():
    task = exercises.softmax_limit
    assert (task.judge(None).cause, task.judge(None).picture) == ("unsolved", None)
    assert {task.judge(guess).cause for guess in (94, "bytes", "", ["memory"])} == {"signature"}
    wrong = task.judge("tensor_cores")
    assert wrong.cause == "wrong" and wrong.picture and task.solution().text in wrong.message


def test_a_tile_does_the_flops_for_a_byte_that_the_reason_gives():
    assert exercises.tile_intensity.judge(32).passed


@pytest.mark.sweep
@pytest.mark.broad
@pytest.mark.parametrize(
    "answer", [log_softmax, logsumexp, linear, attend, windowed], ids=lambda each: each.__name__
)
def test_an_answer_of_another_build_passes(answer):
    verdict = getattr(exercises, answer.__name__).judge(answer)
    assert verdict.passed, verdict


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("logsumexp", "total * tl.exp(top - new_top)", "total", "wrong"),
        ("logsumexp", 'total = float("-inf")', "total = 0.0", "wrong"),
        ("logsumexp", "tl.maximum(top, tl.max(x))", "tl.max(x)", "wrong"),
        ("logsumexp", "tl.maximum(top, tl.max(x))", "tl.where(start > 0, top, tl.max(x))", "wrong"),
        ("logsumexp", "range(0, columns,", "range(0, 32 * BLOCK,", "wrong"),
        ("log_softmax", 'float("-inf")', "-1e9", "wrong"),
        ("log_softmax", "arange(0, BLOCK)", "arange(0, 1024)", "unwritten"),
        ("log_softmax", "x -= tl.max(x)", "pass", "wrong"),
        ("log_softmax", "x - tl.log(tl.sum(tl.exp(x)))", "tl.log(tl.softmax(x))", "wrong"),
        ("linear", "n * K + k[:, None]", "k[:, None] * N + n", "wrong"),
        ("linear", "tl.dot(x, w)", "tl.dot(x, w).to(tl.float16)", "wrong"),
        ("linear", "range(0, K,", "range(0, 32 * BLOCK_K,", "wrong"),
        ("linear", "(1) * BLOCK_N", "(1) * BLOCK_M", "unwritten"),
        ("attend", "mix * shrink[:, None]", "mix", "wrong"),
        ("attend", "mix * shrink", "mix.to(tl.float16) * shrink", "wrong"),
        ("attend", "* scale", "* 0.125", "wrong"),
        ("attend", "range(0, T,", "range(0, 4 * BLOCK_K,", "wrong"),
        ("attend", "tl.maximum(top, tl.max(scores, axis=1))", "tl.max(scores, 1)", "wrong"),
        ("attend", "tl.maximum(top, tl.max(", "tl.where(start > 0, top, tl.max(", "wrong"),
        ("attend", "total * shrink", "total", "wrong"),
        ("attend", "scores - new_top[:, None]", "scores - new_top", "compile"),
        ("attend", "tl.maximum(top, tl.max(scores, axis=1))", "tl.zeros_like(top)", "wrong"),
        ("windowed", "-1e30", 'float("-inf")', "wrong"),
        ("windowed", "-1e30", "0.0", "wrong"),
        ("windowed", "first - window + 1", "first - 64", "wrong"),
        ("windowed", "first - window + 1", "first - 512", "wrong"),
        ("windowed", "age < window", "age < tl.maximum(window, 2)", "wrong"),
        ("windowed", "tl.maximum(first - window + 1, 0)", "first - window + 1", "out of bounds"),
        ("windowed", "tl.maximum(first - window + 1, 0)", "0", "passed"),
    ],
)
def test_a_likely_mistake_fails_or_is_slow(name, old, new, cause):
    verdict = check_solution(exercises, name, old, new)
    assert verdict.cause == cause and not verdict.efficient, verdict


@pytest.mark.broad
def test_a_slow_answer_is_told_what_its_own_code_lacks():
    verdict = check_solution(
        exercises, "linear", "range(0, K, BLOCK_K)", "tl.range(0, K, BLOCK_K, num_stages=1)"
    )
    assert verdict.passed and not verdict.efficient and "Nothing loads ahead" in verdict.message


def test_the_recordings_say_what_the_text_says():
    bandwidth, _ = figures.top_speeds()
    assert measured("softmax", "row in a block") < 1.05 * measured("softmax", "plain copy")
    assert 0.7 < measured("matmul", "cuBLAS") / measured("matmul", "tiled") < 1
    assert 0.7 < measured("attention", "PyTorch's attention") / measured("attention", "fused") < 1
    assert measured("matmul-small", "tiled") > 2 * measured("matmul-small", "cuBLAS")
    for method in ("tiled", "cuBLAS"):
        assert measured("matmul-odd", method) > 3 * measured("matmul", method)

    softmax, floor = partial(swept, sweep.SOFTMAX), 12 * 2**25 / bandwidth
    assert softmax(256, 4, 1, 256) > 1.3 * softmax(256, 4, 3, 256) > 3 * floor
    assert softmax(8192, 4, 1, 4096) < floor < softmax(256, 4, 1, 4096) < 1.3 * floor
    matmul = partial(swept, sweep.MATMUL)
    path = [(64, 64, 4, 1), (64, 64, 4, 3), (128, 128, 4, 3), (128, 256, 8, 3)]
    times = [matmul(*setting, "square") for setting in path]
    assert times == sorted(times, reverse=True) and matmul(128, 256, 4, 3, "square") > times[0]
    assert matmul(128, 256, 8, 1, "square") > 1.5 * times[-1]
    attention = partial(swept, sweep.ATTENTION)
    best = attention(64, 64, 4, 3, 64)
    assert best < attention(64, 32, 4, 1, 64) < 1.5 * best < attention(64, 64, 8, 3, 64)
    assert attention(128, 64, 8, 3, 64) < 1.2 * best < attention(64, 64, 4, 3, 128) < 1.7 * best


def test_the_estimate_fits_a_cold_cache_and_not_a_warm_one():
    x = torch.empty(1024, 2048)
    estimate = labkit.estimate(lambda: steps.softmax(x)).microseconds
    cold, warm = (measured(f"softmax-{cache}", "row in a block") for cache in ("cold", "warm"))
    assert estimate == pytest.approx(cold, rel=0.25) and estimate > 2 * warm
    # No memory could have moved the bytes that quickly, so they came from the cache.
    assert 2 * x.nbytes / warm > 1.3 * figures.top_speeds()[0]


@pytest.mark.broad
@pytest.mark.parametrize(
    ("explore", "path"),
    [
        (
            explorer.explore_softmax,
            [
                ({}, "waiting"),
                ({"BLOCK": 4096}, "memory"),
                ({"BLOCK": 256, "rows": 4096}, "memory"),
            ],
        ),
        (
            explorer.explore_matmul,
            [
                ({"num_stages": 3}, "L2 cache"),
                ({"BLOCK_M": 128, "BLOCK_N": 256}, "spills"),
                ({"num_warps": 8}, "tensor cores"),
            ],
        ),
        (explorer.explore_attention, [({"num_stages": 3, "BLOCK_K": 64}, "instructions")]),
    ],
)
def test_the_things_to_try_meet_the_limits_that_they_say(monkeypatch, explore, path):
    monkeypatch.setattr(stopwatch, "gpu", lambda: None)
    shown = explore()
    for values, limit in path:
        with shown._together():
            for name, value in values.items():
                shown.controls[name].value = value
        shown.redraw()
        shown._timing.estimator.step()
        assert shown.error is None and shown.estimate.limited_by == limit, values
        assert "× PyTorch&#x27;s time" in shown.still()[0]
