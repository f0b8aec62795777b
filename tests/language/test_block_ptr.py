import random
import re

import pytest
import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import ui
from labkit.lessons.tiles import native, steps
from labkit.sim import run_on
from tools.cells import edited

pytestmark = pytest.mark.filterwarnings("ignore:.*make_block_ptr is deprecated")
needs_native = pytest.mark.skipif(not native.AVAILABLE, reason="this Triton has no block pointers")


def both_versions(kernel):
    return [kernel, native.native(kernel)] if native.AVAILABLE else [kernel]


def launch(kernel, *args, **meta):
    """Runs one program. Where that means simulating it, it is compiled as well."""
    with run_on(args[0]):
        kernel[(1,)](*args, **meta)
    if not args[0].is_cuda:
        labkit.compile(kernel, *args, **meta)


@triton.jit
def window(
    out_ptr, x_ptr, shape, strides, start, step,
    BLOCK: tl.constexpr, ORDER: tl.constexpr, SIZE: tl.constexpr,
    CHECK: tl.constexpr, PAD: tl.constexpr,
):  # fmt: skip
    """Saves the block that is one step from `start`, and adds 100 to it where it lies."""
    p = ll.advance(ll.make_block_ptr(x_ptr, shape, strides, start, BLOCK, ORDER), step)
    block = ll.load(p, boundary_check=CHECK, padding_option=PAD)
    ll.store(out_ptr + tl.arange(0, SIZE), tl.reshape(block, [SIZE]))
    tl.debug_barrier()  # several threads may hold an element, and all must have loaded it
    ll.store(p, block + 100, boundary_check=CHECK)


@pytest.mark.parametrize("seed", range(15))
def test_any_window_of_any_view_matches_slicing_and_tritons_own(device, seed):
    rng, rank = random.Random(seed), seed % 5 + 1
    block = tuple(rng.choice([1, 2, 4]) for _ in range(rank))
    checked = tuple(axis for axis in rng.sample(range(rank), rank) if rng.random() < 0.7)
    shape = [rng.randint(1, 5) if a in checked else rng.randint(4, 5) for a in range(rank)]
    at = [
        rng.randint(1 - block[a], shape[a] - 1) if a in checked else rng.randint(0, shape[a] - side)
        for a, side in enumerate(block)
    ]
    step = tuple(rng.randint(-9, 9) for _ in range(rank))
    start = tuple(a - s for a, s in zip(at, step, strict=True))
    order, pad = tuple(rng.sample(range(rank), rank)), rng.choice(["zero", "nan"])

    # The view sits in the middle of a larger tensor, whose border must stay as it is.
    whole = torch.randn([n + 8 for n in shape[::-1]]).permute(*range(rank)[::-1]).to(device)
    view = tuple(slice(4, 4 + n) for n in shape)
    seen = tuple(slice(4 + a, 4 + a + side) for a, side in zip(at, block, strict=True))
    padded = torch.full_like(whole, 0 if pad == "zero" else torch.nan)
    padded[view] = whole[view]
    expected, bumped = whole.clone(), whole.clone()
    bumped[seen] += 100
    expected[view] = bumped[view]

    for kernel in both_versions(window):
        after, out = whole.clone(), torch.empty(block, device=device)
        x = after[view]
        sizes = tuple(shape), x.stride(), start, step, block, order, out.numel()
        # Triton's own fail if they are given padding and no axis to check.
        launch(kernel, out, x, *sizes, checked, pad if checked or kernel is window else "")
        torch.testing.assert_close(out, padded[seen], rtol=0, atol=0, equal_nan=True)
        assert torch.equal(after, expected)


@triton.jit
def moved(p, n):
    return p.advance([n])


@triton.jit
def old_habits(y_ptr, x_ptr, n, skip):
    x = ll.make_block_ptr(
        base=x_ptr, shape=[n], strides=[1], offsets=[0], block_shape=[4], order=[0]
    )
    y = ll.make_block_ptr(y_ptr, 4, 1, 0, 4, 0)
    if skip > 0:
        x = moved(x, skip)
    total = tl.zeros([4], tl.float32)
    at = skip + 0
    while at < n:
        total += ll.load(x, None, None, [0], "zero", ".cg")
        x = x.advance((4,))
        at += 4
    total += ll.load(x_ptr) + ll.load(x_ptr + tl.arange(0, 4), tl.arange(0, 4) < 1, 0.5)
    ll.store(y, total.to(y.dtype.element_ty), eviction_policy="evict_first")
    y.advance(4).store(total.to(y.type.element_ty))
    ll.store(y.advance(8), 7.0)
    ll.store(y_ptr + 12, 8.0, mask=n > 0)


def test_the_ways_in_which_old_kernels_are_written(device):
    x, y = torch.arange(1.0, 11, device=device), torch.zeros(13, device=device).half()
    launch(old_habits, y, x, 10, 3)
    sums = [4 + 8 + 2, 5 + 9 + 1.5, 6 + 10 + 1.5, 7 + 1.5]
    assert y.tolist() == sums * 2 + [7] * 4 + [8]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float64])
def test_dtypes(device, dtype):
    @triton.jit
    def pad(y_ptr, x_ptr):
        x = ll.make_block_ptr(x_ptr, (3,), (1,), (-2,), (8,), (0,))
        y = ll.make_block_ptr(y_ptr, (8,), (1,), (0,), (8,), (0,))
        ll.store(y, ll.load(x, boundary_check=(0,), padding_option="zero"))

    y = torch.ones(8, dtype=dtype, device=device)
    launch(pad, y, torch.ones(3, dtype=dtype, device=device))
    assert y.tolist() == [0, 0, 1, 1, 1, 0, 0, 0]


def test_addresses_and_offsets_past_32_bits(device):
    storage = torch.empty(2**31 + 8, dtype=torch.int8, device=device)
    out = torch.empty(4, dtype=torch.int8, device=device)
    storage[-4:] = torch.tensor([1, 2, 3, 4])
    rows = (3, 8), (2**30, 1), (1, 4), (1, 0), (1, 4), (1, 0)
    launch(window, out, storage, *rows, 4, (0, 1), "zero")
    assert out.tolist() == [1, 2, 3, 4]
    line = (len(storage),), (1,), (2**31 - 1,), (7,), (4,), (0,)
    launch(window, out, storage, *line, 4, (0,), "zero")
    assert out.tolist() == [103, 104, 0, 0]


@triton.jit
def good(x_ptr, n):
    p = ll.make_block_ptr(x_ptr, (4, n), (n, 1), (0, 0), (2, 4), (1, 0))
    p = ll.advance(p, (2, 0))
    ll.store(p, ll.load(p), None)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("(2, 4)", "(2, 3)", r"block_shape=\(2, 3\) must hold powers of two"),
        ("(2, 4)", "(2, n)", "block_shape must hold integers that are known at compile time"),
        ("(n, 1)", "(1,)", r"their lengths are \(2, 1, 2\)"),
        ("(1, 0)", "(1, 1)", "must name each axis from 0 to 1 once"),
        ("(0, 0)", "(0, 0.5)", "one integer for each axis"),
        ("(0, 0)", "(0, tl.arange(0, 4))", "one integer for each axis"),
        ("ptr(x_ptr", "ptr(x_ptr + tl.arange(0, 4)", "it must be a single pointer"),
        ("(2, 0)", "(2,)", "advance needs one offset for each axis"),
        ("load(p", "load(p, n > 0", "not mask and other"),
        ("None", "n > 0", "not mask"),
        ("load(p", "load(p, boundary_check=(2,)", "different axes from 0 to 1"),
        ("load(p", "load(p, boundary_check=(0, 0)", "different axes from 0 to 1"),
        ("load(p", "load(p, padding_option='one'", "must be 'zero', 'nan' or ''"),
        ("load(p", "load(p, padding_option='nan'", "needs floats, not int32"),
        ("load(p", "load(x_ptr, boundary_check=(0,)", "need a block pointer"),
        ("p = ll.advance", "ll.advance", "result of ll.advance.* so assign it"),
        ("p = ll.advance(p, ", "p.advance(", "result of p.advance.* so assign it"),
        ("advance(p", "advance(x_ptr", "advance takes a block pointer"),
        ("ll.load(p)", "tl.arange(0, 4)", r"has shape \(2, 4\), and the value \(4,\)"),
        ("ll.load(p)", "tl.arange(0, 2)[:, None]", r"and the value \(2, 1\)"),
        ("ll.load(p)", "ll.load(p) * 0.5", "holds int32, and the value is fp32"),
        ("ll.load(p)", "n.to(tl.int64)", "holds int32, and the value is int64"),
        ("ll.load(p)", "0.5", "holds int32, and the value is 0.5"),
    ],
)
def test_a_mistake_is_named_by_the_compiler_and_by_the_simulator(old, new, words):
    kernel, x = edited(good, old, new), torch.zeros(4, 4, dtype=torch.int32)
    with pytest.raises(labkit.KernelError, match=words), labkit.simulate():
        kernel[(1,)](x, 4)
    if new == "p.advance(" and triton.__version__.startswith("3.6."):
        pytest.xfail("Triton 3.6's compiler overlooks must_use_result on a method")
    with pytest.raises(triton.CompilationError) as refusal:
        labkit.compile(kernel, x, 4)
    assert re.search(words, ui.text.describe(refusal.value))


def test_an_unchecked_edge_is_reported_at_the_readers_line():
    with (
        pytest.raises(labkit.OutOfBoundsError, match=r"ll\.load.*\n.*boundary_check="),
        labkit.simulate(),
    ):
        good[(1,)](torch.zeros(3, 4), 4)


def test_cache_hints_reach_the_ptx():
    hinted = edited(good, "ll.load(p), None", "ll.load(p, cache_modifier='.cg'), None, (), '.cs'")
    ptx = labkit.compile(hinted, torch.zeros(4, 4), 4).ptx
    assert "ld.global.cg" in ptx and "st.global.cs" in ptx
    hinted = edited(good, "load(p", "load(p, eviction_policy='evict_last'")
    assert "evict_last" in labkit.compile(hinted, torch.zeros(4, 4), 4).ptx
    hinted = edited(good, "load(p", "load(p, volatile=True")
    assert "ld.volatile" in labkit.compile(hinted, torch.zeros(4, 4), 4).ptx


@triton.jit
def walk(dst_ptr, src_ptr, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    src = ll.make_block_ptr(src_ptr, (M, N), (N, 1), (0, 0), (BLOCK_M, BLOCK_N), (1, 0))
    dst = ll.make_block_ptr(dst_ptr, (M, N), (N, 1), (0, 0), (BLOCK_M, BLOCK_N), (1, 0))
    for _ in range(0, M, BLOCK_M):
        ll.store(dst, ll.load(src, boundary_check=(0, 1)), boundary_check=(0, 1))
        src = ll.advance(src, (BLOCK_M, 0))
        dst = ll.advance(dst, (BLOCK_M, 0))


def test_a_loop_of_advances_keeps_its_wide_loads(arch):
    x = torch.zeros(64, 64)
    compiled = labkit.compile(walk, x, x, 64, 64, 16, 64, arch=arch)
    assert (compiled.load_width, compiled.spills, compiled.shared) == (16, 0, 0)


@needs_native
def test_a_matmul_compiles_to_the_loop_that_tritons_own_does():
    x = torch.zeros(64, 64).half()
    ours, theirs = (
        labkit.compile(kernel, x, x, x, 64, 64, 64, 128, 128, 64)
        for kernel in both_versions(steps.matmul_kernel)
    )
    assert "block_ptr.py" in ours.ptx and "block_ptr.py" not in theirs.ptx
    assert ours.opcodes(loop=True) == theirs.opcodes(loop=True)
    assert ours.shared == theirs.shared
