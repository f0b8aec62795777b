"""A float32 sum of same-signed values stays within 1e-4, however many there are.

A float32 total of 2**24 ignores a 1. So after that value, every 1 that is added singly is lost.
"""

import pytest
import torch

import labkit
from labkit import bincount, cumsum, diagonal_sums, gather_rows, reference
from labkit.ops.bincount import fixed_point
from tests.caches import forget

HUGE = 2.0**24


def assert_close(got, exact, within=1e-4):
    torch.testing.assert_close(got.double(), exact.double(), rtol=within, atol=0)


def ones_after_a_huge_value(*shape, device, dtype=torch.float32):
    values = torch.ones(shape, device=device, dtype=dtype)
    values.view(-1)[0] = HUGE
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("method", "bins"), [("global", 9), ("replicated", 9), ("shared", 9), ("shared", 5000)]
)
def test_one_programs_bins(device, method, bins, dtype):
    index = torch.arange(2**13, device=device) % 2 * (bins - 1)
    weights = ones_after_a_huge_value(2**13, device=device, dtype=dtype)
    options = {"bins": bins, "method": method, "config": {"PROGRAMS": 1, "COPIES": 1}}
    assert_close(bincount(index, weights, **options), reference.bincount(index, weights, bins=bins))


@pytest.mark.parametrize("bins", [2, 256])
def test_bins_with_a_copy_for_each_thread(device, bins):
    index = torch.arange(2**17, device=device) % 2
    weights = torch.full((2**17,), 3.9, device=device)  # under half the last place of 4 * HUGE
    weights[:128] = HUGE  # four for each copy
    got = bincount(index, weights, bins=bins, config={"PROGRAMS": 1})
    assert_close(got, reference.bincount(index, weights, bins=bins))


@pytest.mark.parametrize("config", [None, {"BLOCK": 8, "PROGRAMS": 2}, {"num_warps": 32}])
@pytest.mark.parametrize("bins", [3, 5000])
def test_weights_of_every_size_in_any_order(device, bins, config):
    index = torch.randint(3, (6000,), device=device) * (bins // 3)
    weights = -(6 * torch.randn(6000, device=device)).exp()
    for order in (weights, weights.sort().values):
        got = bincount(index, order, bins=bins, method="shared", config=config)
        assert_close(got, reference.bincount(index, order, bins=bins), within=1e-5)


def test_a_sum_that_overflows_is_infinite(device):
    weights = torch.full((4096,), 3e38, device=device)
    assert bincount([0] * 4096, weights, bins=1).item() == torch.inf


@pytest.mark.parametrize("method", ["global", "replicated"])
def test_busy_bins_that_share_a_slot(device, method, monkeypatch):
    monkeypatch.setattr("labkit.ops.bincount._choose", lambda *_: method)  # as if many more
    monkeypatch.setattr("labkit.ops.bincount._WORTH_CACHING", 5000)
    forget()
    index = torch.arange(2**13, device=device) % 2 * 21 * 2**12
    weights = ones_after_a_huge_value(2**13, device=device)
    weights[1] = HUGE
    exact = reference.bincount(index, weights, bins=10**5)
    assert_close(bincount(index, weights, bins=10**5), exact, within=1e-6)
    forget()


@pytest.mark.parametrize("count", [1, 2**23 - 1, 2**23, 2**28, 2**36])
def test_a_deterministic_sum_cuts_off_too_little_to_add_up(count):
    bits, digits = fixed_point.digits(count, torch.float32)
    assert count * 2.0 ** (1 - bits * digits) <= 2**-15
    assert count * 2**bits < 2**63


@pytest.mark.parametrize("method", ["global", "replicated", "shared"])
def test_sums_too_small_for_a_float32_atomic(device, method):
    tiny = torch.full((4, 4), 2.0**-140, device=device)
    assert bincount([0] * 4, tiny[0], bins=1, method=method).item() == 2.0**-138
    assert diagonal_sums(tiny)[3].item() == 2.0**-138
    many = torch.full((8, 40, 40), -(2.0**-140), device=device)  # so that programs compete
    assert torch.equal(diagonal_sums(many, config={"TILES": 1}), reference.diagonal_sums(many))


@pytest.mark.parametrize("way", ["one program", "many programs", "folded"])
def test_a_deep_batch_of_diagonals(device, way, monkeypatch):
    monkeypatch.setattr("labkit.ops.diagonals._FOLDERS", 1)  # as if each item were large
    forget()
    config = {"one program": {"TILES": 1024}, "many programs": {"TILES": 4}, "folded": None}[way]
    grad = ones_after_a_huge_value(600, 1, 1, device=device) / 4
    grad[0] = HUGE
    assert_close(diagonal_sums(grad, config=config), reference.diagonal_sums(grad), within=1e-6)
    forget()


def test_a_running_sum_that_one_program_walks(device, monkeypatch):
    monkeypatch.setattr("labkit._runtime.rounding.LONGEST_CHAIN", 4)  # as if the rows were long
    forget()
    x = torch.ones(5, 1024, device=device).T
    x[:, 0] = HUGE
    assert (cumsum(x, config={"BLOCK": 1})[:, -1] >= HUGE + 4).all()
    forget()


@pytest.mark.parametrize("module", [labkit, reference])
def test_the_gradient_of_a_row_that_is_taken_many_times(device, module):
    src = torch.zeros(2, 1, device=device, requires_grad=True)
    grad = ones_after_a_huge_value(5000, 1, device=device)
    module.gather_rows(src, [1] * 5000).backward(grad)
    assert_close(src.grad[1], grad.double().sum(0))


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("bins", [1, 128, 256, 4096, 16_384, 300_000, 2**22])
    @pytest.mark.parametrize("order", ["busy late", "three busy", "sorted"])
    def test_bins(self, bins, order):
        n = 2**26
        index = torch.randint(bins, (n,), device="cuda", dtype=torch.int32)
        busy = torch.rand(n, device="cuda") < 0.8
        if order == "three busy":
            index = torch.where(busy, index % 3 * (bins // 3), index)
        else:
            index[n // 4 :].masked_fill_(busy[n // 4 :], bins - 1)
        index = index.sort().values if order == "sorted" else index
        counts, first = bincount(index, bins=bins).double(), slice(2**20)
        for dtype in (torch.float32, torch.bfloat16):
            weights = torch.full((n,), 0.1, device="cuda", dtype=dtype)
            small = weights[0].item()
            assert_close(bincount(index, weights, bins=bins), counts * small)
            weights[first] = 2**21  # in every program, a total that ignores 0.1 comes first
            exact = counts * small + bincount(index[first], bins=bins).double() * (2**21 - small)
            assert_close(bincount(index, weights, bins=bins), exact)

    @pytest.mark.parametrize("deterministic", [False, True])
    def test_2_to_the_28_values_after_a_huge_one(self, deterministic):
        index = torch.arange(2**28, device="cuda", dtype=torch.int32) % 2
        weights = torch.full((2**28,), 0.9, device="cuda")
        weights[0] = 2**33
        got = bincount(index, weights, bins=2, deterministic=deterministic)
        assert_close(got, weights.view(-1, 2).sum(0, dtype=torch.float64))

    @pytest.mark.parametrize("shape", [(2**26, 1, 1), (2**20, 2, 4), (2**14, 64, 64)])
    @pytest.mark.parametrize("layout", ["dense", "sliced"])
    @pytest.mark.parametrize("deterministic", [False, True])
    def test_diagonals(self, shape, layout, deterministic):
        grad = torch.full((*shape, 2 if layout == "sliced" else 1), 0.1, device="cuda")[..., 0]
        for first in (0.1, 2**21):
            grad[0] = first
            exact = reference.diagonal_sums(grad)
            assert_close(diagonal_sums(grad, deterministic=deterministic), exact)

    @pytest.mark.parametrize("shape", [(1, 2**26), (1024, 2**20)])
    def test_running_sums_and_their_gradient(self, shape):
        x = torch.full(shape[::-1], 0.1, device="cuda").T
        x[:, 0] = x[:, -1] = 2**29 if len(x) > 1 else 2**21
        row = x[0].double()
        y = cumsum(x.requires_grad_())
        assert_close(y[-1], row.cumsum(0))
        assert_close(torch.autograd.grad(y, x, x)[0][-1], row.flip(0).cumsum(0).flip(0))

    @pytest.mark.parametrize("first", [0.1, 2**21])
    def test_a_row_that_is_taken_millions_of_times(self, first):
        src = torch.zeros(3, 4, device="cuda", requires_grad=True)
        grad = torch.full((2**24, 4), 0.1, device="cuda")
        grad[0] = first
        gather_rows(src, torch.ones(2**24, dtype=torch.int32, device="cuda")).backward(grad)
        assert_close(src.grad[1], grad.sum(0, dtype=torch.float64))
