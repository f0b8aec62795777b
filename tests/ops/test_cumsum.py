import numpy as np
import pytest
import torch

import labkit
from labkit import cumsum, reference

SMALL = {"BLOCK": 8, "num_warps": 1}


def whole(*shape, device="cpu"):
    return torch.randint(-9, 10, shape, device=device)


def check(x, **options):
    """On whole numbers, so that the sums are exact."""
    torch.testing.assert_close(cumsum(x, **options), reference.cumsum(x), rtol=0, atol=0)


FLOATS = [torch.float32, torch.half, torch.bfloat16, torch.float64, torch.complex64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("config", [None, SMALL], ids=["one tile", "many"])
def test_the_dtypes_are_torchs(device, dtype, config):
    x = whole(2, 45, device=device).to(dtype)
    assert cumsum(x[:, :1]).dtype == x.cumsum(-1).dtype
    check(x, config=config)


def test_sums_are_wide(device):
    ones = torch.ones(1024, dtype=torch.bfloat16, device=device)
    assert cumsum(ones, config={"BLOCK": 128})[-1] == 1024
    check(whole(70, device=device) * (2**40 + 1), config=SMALL)
    check(whole(70, device=device).double() * (1 + 2**-40), config=SMALL)


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_strides(device, seed):
    rng = np.random.default_rng(seed)
    shape, order = [*rng.integers(1, 4, 2), rng.choice([1, 7, 16, 40])], rng.permutation(3)
    x = whole(*(shape[axis] + 1 for axis in order), device=device).float()[1:, 1:, 1:]
    check(x.permute(*order.argsort()), config=SMALL if seed % 2 else None)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 0), (0, 3), (300, 1)])
def test_empty_inputs_and_sizes_of_one(device, shape):
    check(whole(*shape, device=device).float())


@pytest.mark.broad
@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.int32, torch.float64])
@pytest.mark.parametrize(("length", "config"), [(67, None), (127, None), (70, {"BLOCK": 32})])
@pytest.mark.sweep
def test_rows_that_start_within_a_vector(device, dtype, length, config):
    x = whole(5, length + 3, device=device).to(dtype)
    check(x[:, :length].contiguous(), config=config)
    check(x[:, 1 : length + 1], config=config)


def test_a_nan_stays_out_of_the_rows_that_share_its_vector(device):
    x = whole(5, 67, device=device).float().requires_grad_()
    poisoned = torch.where(torch.arange(5, device=device)[:, None] % 2 == 1, torch.nan, x)
    sums = cumsum(poisoned)
    assert torch.equal(sums[::2], x[::2].cumsum(-1))
    (grad,) = torch.autograd.grad(sums, poisoned, poisoned)
    assert torch.equal(grad[::2], x[::2].flip(-1).cumsum(-1).flip(-1))


def test_a_transposed_matrix_is_walked(device):
    check(whole(21, 1030, device=device).float().T, config={"BLOCK": 8})


@pytest.mark.sweep
@pytest.mark.broad
def test_three_levels_of_groups(device):
    check(whole(1100, device=device).float(), config={"BLOCK": 1, "num_warps": 1})


def test_any_order_and_residency_gives_the_same_bits():
    x, results = torch.randn(600), set()
    for seed, resident in enumerate([1, 2, 7, 132]):
        with labkit.simulate(seed, resident, shuffle=True):
            results.add(tuple(cumsum(x, config=SMALL).tolist()))
    assert len(results) == 1
    torch.testing.assert_close(torch.tensor(results.pop()), reference.cumsum(x))


def test_infinities_and_nans_reach_only_what_follows(device):
    x = torch.ones(40, device=device)
    x[10], x[30] = torch.inf, -torch.inf
    torch.testing.assert_close(cumsum(x, config=SMALL), x.cumsum(0), equal_nan=True)


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)])
def test_offsets_past_32_bits(device, strides):
    x = torch.empty(2**31 + 3, dtype=torch.int8, device=device).as_strided((3, 3), strides)
    check(x.copy_(whole(3, 3)))


@pytest.mark.parametrize("config", [None, SMALL])
def test_the_gradient(device, config):
    x = torch.zeros(3, 21, device=device, requires_grad=True)
    (grad,) = torch.autograd.grad(cumsum(x, config=config).sum(), x)
    assert grad.tolist() == [list(range(21, 0, -1))] * 3
    wide = torch.randn(11, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: cumsum(x, config=config), wide, fast_mode=True)
    assert torch.autograd.gradcheck(lambda x: cumsum(x, config=config), wide, fast_mode=True)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        ([1.0], TypeError, "x must be a torch.Tensor"),
        (torch.ones(3).to(torch.float8_e5m2), TypeError, "x is torch.float8_e5m2"),
        (torch.ones(3, dtype=torch.complex64).conj(), ValueError, "lazy view"),
        (torch.ones(1).expand(2**31), ValueError, "reference.cumsum"),
    ],
)
def test_bad_arguments(x, error, words):
    with pytest.raises(error, match=words):
        cumsum(x)


def test_torch_compile_and_opcheck(device):
    x = whole(3, 20, device=device).float().requires_grad_()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    model = torch.compile(lambda x: cumsum(2 * x, config=SMALL), fullgraph=True, backend=backend)
    results = [(y, *torch.autograd.grad(y.sum(), x)) for y in (model(x), (2 * x).cumsum(-1))]
    torch.testing.assert_close(*results)
    report = torch.library.opcheck(torch.ops.labkit.cumsum, (x, False, [8, 1]))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_compiles_to_wide_loads_for_any_length(arch, dtype):
    with labkit.simulate() as trace:
        cumsum(torch.ones(20_001, dtype=dtype))
        cumsum(torch.ones(64, 64, dtype=dtype))
    for launch in trace.launches:
        compiled = launch.compile(arch)
        assert "LDG.E.128" in compiled.sass and not compiled.spills


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("warps", [1, 4, 16])
    @pytest.mark.parametrize("shape", [(2**24 + 1,), (37, 100_003), (70_000, 5)])
    def test_large_inputs_forwards_and_backwards(self, shape, warps):
        x = whole(*shape, device="cuda")
        check(x, config={"num_warps": warps, "BLOCK": 256})
        x = x.float().requires_grad_()
        y = cumsum(x, config={"num_warps": warps, "BLOCK": 1024})
        assert torch.equal(y, x.cumsum(-1))
        assert torch.equal(torch.autograd.grad(y, x, x)[0], x.flip(-1).cumsum(-1).flip(-1))

    def test_more_than_2_to_the_31_elements(self):
        y = cumsum(torch.ones(1, dtype=torch.bool, device="cuda").expand(2**31 + 5))
        assert y[2**31 - 2 :].tolist() == list(range(2**31 - 1, 2**31 + 6))

    def test_little_scratch_and_the_same_bits_on_any_stream_or_replay(self, gpu_memory):
        x = torch.randn(2**24, device="cuda")
        gpu_memory.start()
        first = cumsum(x)
        assert gpu_memory.scratch() < x.nbytes / 100
        torch.testing.assert_close(first, reference.cumsum(x), rtol=0, atol=0.01)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = cumsum(x)
        for _ in range(20):
            replayed.zero_()
            graph.replay()
            assert torch.equal(replayed, first) and torch.equal(cumsum(x), first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("length", [6, 24, 33, 59, 1030, 4099])
def test_each_way_of_loading_a_row_forward_and_backward(device, monkeypatch, length, dtype):
    monkeypatch.setattr("labkit.ops.cumsum._MANY_ROWS", 3)  # so that the long rows are walked
    x = torch.randint(-1, 2, (3, length), device=device, dtype=dtype, requires_grad=True)
    check(x.detach())
    cumsum(x).backward(x.detach())
    assert torch.equal(x.grad, reference.cumsum(x.detach().flip(1)).flip(1))


def test_a_few_long_transposed_rows_are_turned_first(device, monkeypatch):
    monkeypatch.setattr("labkit.ops.cumsum._LARGE", 0)
    for x in (whole(70, 3, device=device).T, whole(70, 6, device=device).float()[:, :3].T):
        check(x)
