import random

import pytest
import torch

import labkit
from labkit import gather_rows, reference
from labkit.ops.rows import sorting


def test_the_gradient_of_a_sum_has_stride_zero(device):
    src = torch.randn(3, 4, device=device, requires_grad=True)
    gather_rows(src, [0, 2, 2]).sum().backward()
    assert src.grad.tolist() == [[1] * 4, [0] * 4, [2] * 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.sweep
@pytest.mark.broad
def test_repeated_rows_are_summed_in_float32(device, dtype):
    src = torch.zeros(2, 3, dtype=dtype, device=device, requires_grad=True)
    gather_rows(src, [1] * 4096).sum().backward()
    assert src.grad.tolist() == [[0] * 3, [4096] * 3]


@pytest.mark.parametrize("seed", range(10))
def test_runs_of_any_length_with_padding_and_bad_indices(device, seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 3 == 0:
        monkeypatch.setattr("labkit.ops.rows.backward._CHUNKS", [64])  # as for a larger gradient
    row = rng.choice([(), (5,), (3, 4), (300,)])
    rows = torch.tensor([int(12 * rng.random() ** 3) - 1 for _ in range(2 * rng.randint(1, 90))])
    rows = rows.view(2, -1).to(device, rng.choice([torch.int32, torch.int64]))
    src = torch.randn(9, *row, device=device, requires_grad=True)
    # Whole numbers, so that every order of summing gives the same bits.
    grad = torch.randint(-9, 9, (*rows.shape, *row)[::-1], device=device).float()
    grad = grad.permute(*range(grad.ndim)[::-1]) if seed % 2 else grad.view(*rows.shape, *row)
    ours, theirs = (
        torch.autograd.grad(gather(src, rows, pad=3, check=False), src, grad)[0]
        for gather in (gather_rows, reference.gather_rows)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("count", "length", "dtype"),
    [(1100, 700, torch.int64), (600, 1, torch.int32), (513, 2**31 - 1, torch.int64)],
)
@pytest.mark.sweep
def test_the_radix_sort_keeps_equal_indices_in_order(device, monkeypatch, count, length, dtype):
    monkeypatch.setattr(sorting, "_MOST_RANKED", 0)
    rows = (length * torch.rand(2 * count, dtype=torch.float64) ** 4).to(device, dtype)[::2]
    rows[::7], rows[5], rows[6] = -3, length, length - 1
    keys, order = sorting.sorted_keys(rows, length, 2)
    wanted = rows.masked_fill((rows < 0) | (rows >= length) | (rows == 2), -1).sort(stable=True)
    assert (keys.tolist(), order.tolist()) == (wanted.values.tolist(), wanted.indices.tolist())


@pytest.mark.parametrize("width", [3, 17])
@pytest.mark.sweep
def test_a_gradient_that_is_not_finite_stays_in_its_row(device, monkeypatch, width):
    monkeypatch.setattr(sorting, "_MOST_RANKED", 0)
    src = torch.zeros(5, width, device=device, requires_grad=True)
    rows, grad = torch.arange(150, device=device) % 5, torch.ones(150, width, device=device)
    grad[0], grad[2], grad[149] = torch.nan, torch.inf, -torch.inf
    gather_rows(src, rows, pad=0).backward(grad)
    assert src.grad.T.tolist() == [[0, 30, torch.inf, 30, -torch.inf]] * width


@pytest.mark.gpu
@pytest.mark.parametrize("count", [4097, 300_001, 2**20, 2**20 + 1])
@pytest.mark.parametrize(("length", "width"), [(3, 33), (50_257, 5), (2**19, 1)])
def test_each_way_of_sorting_at_its_real_size(count, length, width):
    src = torch.zeros(length, width, device="cuda", requires_grad=True)
    rows = (length * torch.rand(count, device="cuda") ** 4).long()
    grad = torch.randint(-9, 9, (count, width), device="cuda").float()
    gather_rows(src, rows).backward(grad)
    assert torch.equal(src.grad, torch.zeros_like(src).index_add_(0, rows, grad))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.sweep
def test_gradcheck_to_second_order(device, dtype):
    src = torch.randn(3, 2, dtype=dtype, device=device, requires_grad=True)

    def gather(src):
        return gather_rows(src, [2, -1, 0, 2], pad=-1)

    assert torch.autograd.gradcheck(gather, src)
    assert torch.autograd.gradgradcheck(gather, src, fast_mode=True)


def test_no_rows(device):
    src = torch.ones(2, 3, device=device, requires_grad=True)
    gather_rows(src, []).sum().backward()
    assert src.grad.tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_compiles(arch, dtype):
    src = torch.ones(4, 512, dtype=dtype, requires_grad=True)
    with labkit.simulate() as trace:
        gather_rows(src, [1, 1]).backward(torch.ones(2, 512, dtype=dtype))
    compiled = trace.launches[-1].compile(arch)
    assert compiled.spills == 0
    assert compiled.load_width == 16


@pytest.mark.gpu
def test_an_embedding_gives_the_same_bits_each_time_with_no_float32_table(gpu_memory):
    src = torch.randn(5000, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tokens = (5000 * torch.rand(8, 2048, device="cuda") ** 6).long()
    out = gather_rows(src, tokens)
    grad = torch.randn_like(out)
    gpu_memory.start()
    (first,) = torch.autograd.grad(out, src, grad, retain_graph=True)
    assert gpu_memory.peak() < 1.2 * src.nbytes
    assert torch.equal(first, torch.autograd.grad(out, src, grad)[0])
    exact = (
        torch.zeros_like(src).double().index_add_(0, tokens.flatten(), grad.flatten(0, 1).double())
    )
    torch.testing.assert_close(first.double(), exact, rtol=2**-8, atol=1e-3)


@pytest.mark.broad
def test_the_radix_sort_compiles(arch):
    with labkit.simulate() as trace:
        sorting.sorted_keys(torch.arange(4097) % 500, 500, None)
    assert [launch.compile(arch).spills for launch in trace.launches] == [0, 0]
