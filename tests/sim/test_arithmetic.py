"""The simulator against PyTorch and, with a GPU, the compiled kernels against the same values."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh

from labkit.sim import run_on

exp = tl.exp


def run(kernel, *args, **meta):
    with run_on(args[0]):
        kernel[(1,)](*args, **meta)
    return args[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_arithmetic_rounds_after_each_operation(device, dtype):
    @triton.jit
    def kernel(out_ptr, a_ptr, b_ptr):
        i = tl.arange(0, 256)
        a, b = tl.load(a_ptr + i), tl.load(b_ptr + i)
        tl.store(out_ptr + i, tl.where(a < b, a + b, -tl.abs(a) * b * 1.5))

    a, b = torch.randn(2, 256, device=device).to(dtype)
    out = run(kernel, torch.empty_like(a), a, b)
    assert torch.equal(out, torch.where(a < b, a + b, -a.abs() * b * 1.5))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.bfloat16),
        (torch.int32, torch.bfloat16),
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float64),
        (torch.bfloat16, torch.int32),
        (torch.float32, torch.float8_e5m2),
    ],
)
def test_casts_round_to_nearest_even(device, source, target):
    @triton.jit
    def kernel(out_ptr, x_ptr):
        i = tl.arange(0, 256)
        tl.store(out_ptr + i, tl.load(x_ptr + i).to(out_ptr.dtype.element_ty))

    x = torch.cat([torch.randn(252) * 300, torch.tensor([257.0, 259, 261, -259])]).to(
        device, source
    )
    out = run(kernel, torch.empty_like(x, dtype=target), x)
    assert torch.equal(out.double(), x.to(target).double())


def test_a_cast_towards_zero(device):
    @triton.jit
    def kernel(x_ptr):
        i = tl.arange(0, 2)
        tl.store(x_ptr + i, tl.load(x_ptr + i).to(tl.bfloat16, fp_downcast_rounding="rtz"))

    assert run(kernel, torch.tensor([259.9, -259.9], device=device)).tolist() == [258, -258]


def test_bfloat16_sums_dots_and_atomics(device):
    @triton.jit
    def kernel(out_ptr, x_ptr):
        i = tl.arange(0, 32)
        x = tl.load(x_ptr + i[:, None] * 32 + i[None, :])
        tl.store(out_ptr, x.sum())
        tl.store(out_ptr + 1, tl.max(tl.dot(x, x)))
        tl.atomic_add(out_ptr + 2 + i * 0, tl.full([32], 0.5, tl.bfloat16))

    ones = torch.ones(32, 32, dtype=torch.bfloat16, device=device)
    assert run(kernel, ones.new_zeros(3), ones).tolist() == [1024, 32, 16]


@pytest.mark.parametrize("cells", [1, 3, 40, 4000])
def test_atomic_lanes_take_turns(device, cells):
    @triton.jit
    def kernel(old_ptr, bins_ptr, top_ptr, index_ptr):
        i = tl.arange(0, 256)
        index = tl.load(index_ptr + i)
        tl.store(old_ptr + i, tl.atomic_add(bins_ptr + index, 1, mask=i < 250), mask=i < 250)
        tl.atomic_max(top_ptr + index, i - 100.0)

    index = torch.randint(cells, (256,), device=device)
    bins = torch.zeros(cells, dtype=torch.int32, device=device)
    top = torch.full((cells,), -500.0, device=device)
    expected = top.scatter_reduce(0, index, torch.arange(256.0, device=device) - 100, "amax")
    old = run(kernel, bins.new_zeros(250), bins, top, index)
    assert bins.tolist() == index[:250].bincount(minlength=cells).tolist()
    assert torch.equal(top, expected)
    for cell in index.unique():
        assert sorted(old[index[:250] == cell].tolist()) == list(range(bins[cell]))


def test_python_syntax_has_tritons_meaning(device):
    @triton.jit
    def kernel(out_ptr, scale, flag):
        i = tl.arange(0, 4)
        for t in range(-3, -2):
            tl.store(out_ptr + i, (t % 2).to(tl.float32) * scale.to(tl.float32))
        tl.store(out_ptr + 4 + i, max(i, 2))
        tl.store(out_ptr + 8 + i, ~((i > 1) & (scale > 0)) & (flag and not scale < 0))
        rows = [i + j for j in (1, 2)]
        rows = rows[1:] + (i,)
        tl.store(out_ptr + 12 + i, rows[0] * rows[1])

    out = run(kernel, torch.zeros(4, 4, device=device), 0.5, True)
    assert out.tolist() == [[-0.5] * 4, [2, 2, 2, 3], [1, 1, 0, 0], [0, 3, 8, 15]]


def test_libdevice_and_builtins_under_other_names(device):
    @triton.jit
    def kernel(x_ptr):
        i = tl.arange(0, 8)
        x = tl.load(x_ptr + i)
        tl.store(x_ptr + i, tanh(x) + exp(x) + libdevice.log1p(x * x) + libdevice.erf(x))

    x = torch.randn(8, device=device)
    expected = x.tanh() + x.exp() + (x * x).log1p() + x.erf()
    torch.testing.assert_close(run(kernel, x), expected)


def test_a_histogram_does_not_count_a_value_past_its_bins():
    @triton.jit
    def kernel(out_ptr, x_ptr):
        i = tl.arange(0, 4)
        tl.store(out_ptr + i, tl.histogram(tl.load(x_ptr + i), 4))

    x = torch.tensor([1, 1, 3, 4], dtype=torch.int32)
    assert run(kernel, torch.empty_like(x), x).tolist() == [0, 2, 0, 1]


def test_a_reduction_of_the_readers_own(device):
    @triton.jit
    def larger(a, b):
        return tl.where(tl.abs(a) > tl.abs(b), a, b)

    @triton.jit
    def kernel(x_ptr):
        i = tl.arange(0, 4)
        x = tl.load(x_ptr + i)
        tl.store(x_ptr + i, tl.associative_scan(x, 0, larger) + tl.reduce(x, 0, larger))

    x = torch.tensor([1.0, -3, 2, 4], device=device)
    assert run(kernel, x).tolist() == [5, 1, 1, 8]
