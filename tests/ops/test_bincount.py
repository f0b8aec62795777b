import math

import numpy as np
import pytest
import torch

import labkit
from labkit import bincount, reference
from tests.caches import forget

METHODS = ["auto", "global", "replicated", "shared"]
each_method = pytest.mark.parametrize("method", METHODS)
both_ways = pytest.mark.parametrize("deterministic", [False, True])


def check(index, weights=None, **options):
    got, wanted = bincount(index, weights, **options), reference.bincount(index, weights, **options)
    tolerance = {torch.int64: 0, torch.float32: 1e-5, torch.float64: 1e-13}[wanted.dtype]
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=10 * tolerance, equal_nan=True)
    return got


def test_the_reference_is_torchs_bincount():
    index, weights = torch.randint(9, (99,)), torch.randn(99, dtype=torch.float64)
    assert torch.equal(reference.bincount(index, bins=12), torch.bincount(index, minlength=12))
    torch.testing.assert_close(reference.bincount(index, weights, bins=9), index.bincount(weights))


@each_method
@pytest.mark.parametrize("dtype", [None, torch.float32, torch.half, torch.bfloat16, torch.float64])
def test_every_dtype(device, method, dtype):
    index = torch.randint(37, (5003,), device=device, dtype=torch.int32)
    weights = dtype and torch.randn(5003, device=device).to(dtype)
    check(index, weights, bins=40, method=method)


@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_strides_and_configs(device, seed):
    rng = np.random.default_rng(seed)
    n, bins = int(rng.integers(1, 3000)), int(rng.choice([1, 3, 129, 5000, 20_000]))
    index = torch.randint(-1, bins, (n, 2), device=device)[:, 1]
    weights = torch.randn(3 * n, device=device)[::3] if seed % 3 else torch.ones(1, device=device)
    config = {"BLOCK": 2 ** int(rng.integers(5, 11)), "PROGRAMS": int(rng.integers(1, 6))}
    options = {"method": METHODS[seed % 4], "deterministic": seed > 5, "config": config}
    check(index, weights.expand(n), bins=bins, pad=-1, **options)


@each_method
@pytest.mark.parametrize(
    ("dtype", "deterministic"), [(None, False), (torch.float32, False), (torch.float32, True)]
)
@pytest.mark.sweep
def test_sorted_indices_are_merged_but_not_across_a_pad(device, method, dtype, deterministic):
    index = torch.randint(5, (2500,), device=device).sort().values
    index[[300, 301, 1024, 2499]] = -1
    index[700] = 4
    weights = dtype and torch.randint(-9, 10, (2500,), device=device).to(dtype)
    check(index, weights, bins=5, pad=-1, method=method, deterministic=deterministic)


@pytest.mark.parametrize("pad", [None, 7])
def test_a_bin_that_takes_half_the_values(device, pad):
    index = torch.randint(300, (9601,), device=device)
    index[torch.rand(9601, device=device) < 0.5] = 7
    weights = torch.randint(-9, 10, (9601,), device=device).float()
    check(index, weights, bins=300, pad=pad)
    with labkit.simulate() as trace:
        for method in ("auto", "shared"):  # chapter 4 shows what skew costs the second
            bincount(index[:9600].cpu(), weights[:9600].cpu(), bins=300, method=method)
    assert [launch.arguments["BUSIEST"] for launch in trace.launches] == [True, False]


def zipf(count, bins, device):
    ranks = (bins ** torch.rand(count, device=device)).long() - 1
    return torch.randperm(bins, device=device)[ranks]


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("method", ["replicated", "global"])
def test_hot_bins_are_kept_in_shared_memory(device, dtype, method, monkeypatch):
    monkeypatch.setattr("labkit.ops.bincount._choose", lambda *_: method)  # as if many more
    monkeypatch.setattr("labkit.ops.bincount._WORTH_CACHING", 5000)
    forget()
    index = zipf(5001, 70_001, device)
    index[::7] = -1
    weights = dtype and torch.randint(-9, 10, (5001,), device=device).to(dtype)
    check(index, weights, bins=70_001, pad=-1)
    with labkit.simulate() as trace:
        bincount(index.cpu(), bins=70_001, pad=-1)
    compiled = trace.launches[0].compile()
    assert "ATOMS" in compiled.sass
    assert compiled.shared <= 48 * 1024
    forget()


@pytest.mark.gpu
@pytest.mark.parametrize("bins", [5, 4096, 50_257, 2**20, 2**22 + 1])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_many_skewed_or_sorted_indices(bins, dtype):
    index = zipf(2**25 + 3, bins, "cuda").to(dtype)
    weights = torch.randint(-1, 2, index.shape, device="cuda").float()
    for order in (index, index.sort().values):
        assert torch.equal(bincount(order, bins=bins), torch.bincount(order, minlength=bins))
        assert torch.equal(bincount(order, weights, bins=bins), order.bincount(weights, bins))
    index[[5, -1]] = torch.tensor([2**31 - 1, -4097], dtype=dtype, device="cuda")
    assert bincount(index, bins=bins, check=False).sum() == len(index) - 2
    with pytest.raises(IndexError):
        bincount(index, bins=bins)


@pytest.mark.gpu
def test_hot_bins_that_are_too_far_apart_for_their_tags():
    hot = torch.tensor([7, 2**28 + 7, 2**28 + 8], device="cuda")
    sums = bincount(hot.repeat(2**20), torch.ones(3 * 2**20, device="cuda"), bins=2**28 + 9)
    assert sums.nonzero().flatten().tolist() == hot.tolist()
    assert sums[hot].tolist() == [2**20] * 3


@each_method
def test_masked_lanes_empty_inputs_and_sizes_of_one(device, method):
    def counts(values, bins):
        index = torch.tensor(values, dtype=torch.int64, device=device)
        return bincount(index, bins=bins, method=method, config={"BLOCK": 8}).tolist()

    assert counts([1, 1, 3], 4) == [0, 2, 0, 1]
    assert counts([], 2) == [0, 0]
    assert counts([], 0) == []
    assert counts([0], 1) == [1]
    with pytest.raises(IndexError, match="bins=0"):
        counts([0], 0)


@each_method
@both_ways
def test_16_bit_weights_are_summed_in_32(device, method, deterministic):
    ones = torch.ones(1024, dtype=torch.bfloat16, device=device)
    got = bincount([0] * 1024, ones, bins=1, method=method, deterministic=deterministic)
    assert (got.dtype, got.device, got.item()) == (torch.float32, ones.device, 1024)


@pytest.mark.parametrize("index", [[2, 0], range(2, -1, -2), np.array([2, 0], np.uint8)])
def test_indices_from_the_host(device, index):
    assert bincount(index, bins=3).tolist() == [1, 0, 1]
    weights = torch.tensor([5.0, 7.0], device=device)
    assert bincount(index, weights, bins=np.int64(3)).tolist() == [7, 0, 5]


@each_method
def test_bad_indices_raise_or_are_skipped(device, method):
    index = torch.tensor([0, 3, 2, -1, 2**32, 2], device=device)
    with pytest.raises(IndexError, match=r"index\[1\] is 3, but bins=3"):
        bincount(index, bins=3, method=method)
    with pytest.raises(IndexError, match="pass pad=-1"):
        bincount(index[:4], bins=4, method=method)
    assert bincount(index, bins=3, method=method, check=False).tolist() == [1, 0, 2]
    assert bincount(index[:3], bins=4, method=method, pad=2).tolist() == [1, 0, 0, 1]


def test_offsets_past_32_bits(device):
    weights = torch.empty(2**31 + 1, dtype=torch.half, device=device)[:: 2**30]
    assert bincount([1, 0, 1], weights.copy_(torch.arange(1, 4)), bins=2).tolist() == [2, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_deterministic_sums_depend_on_no_order_method_or_config(device, dtype):
    index = torch.randint(5, (2000,), device=device)
    scales = torch.tensor([1e-30, 1e-8, 1, 1e9, 1e30], dtype=dtype, device=device)
    weights = torch.randn(2000, dtype=dtype, device=device).exp() * scales[index]
    first = check(index, weights, bins=5, deterministic=True)
    exact = [math.fsum(weights[index == b].tolist()) for b in range(5)]
    assert first.tolist() == pytest.approx(exact, rel=2 * torch.finfo(dtype).eps, abs=0)
    for method in METHODS[1:]:
        order = torch.randperm(2000, device=device)
        options = {"method": method, "deterministic": True, "config": {"BLOCK": 128}}
        assert torch.equal(bincount(index[order], weights[order], bins=5, **options), first)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_nans_and_extremes_stay_in_their_bins(device, deterministic, dtype):
    inf, info = math.inf, torch.finfo(dtype)
    bins = [
        [inf, 1],
        [-inf, 1],
        [inf, -inf],
        [math.nan, 1],
        [info.max, 0],
        [info.tiny] * 2,
        [-3, 1],
    ]
    weights = torch.tensor(bins, dtype=dtype, device=device)
    index = torch.arange(14, device=device) // 2
    got = bincount(index, weights.flatten(), bins=7, deterministic=deterministic)
    torch.testing.assert_close(got, weights.sum(1), rtol=0, atol=0, equal_nan=True)


def test_torchs_switch_makes_every_schedule_agree():
    index, weights = torch.randint(2, (1024,)), torch.randn(1024, dtype=torch.float64)

    def results():
        for seed in range(4):
            with labkit.simulate(seed):
                out = bincount(index, weights, bins=2, method="global", config={"BLOCK": 64})
            yield tuple(out.tolist())

    assert len(set(results())) > 1
    torch.use_deterministic_algorithms(True)
    try:
        assert len(set(results())) == 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_gradient_is_a_gather(device):
    index = torch.tensor([2, -1, 0, 2], device=device)
    weights = torch.randn(4, dtype=torch.half, device=device, requires_grad=True)
    out = bincount(index, weights, bins=3, pad=-1)
    assert torch.autograd.grad(out.sum(), weights)[0].tolist() == [1, 0, 1, 1]
    wide = weights.detach().double().requires_grad_()
    assert torch.autograd.gradcheck(lambda w: bincount(index, w, bins=3, pad=-1), wide)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"index": torch.zeros(3)}, TypeError, "index holds torch.float32"),
        ({"index": [[0, 1, 2]]}, ValueError, r"index has shape \(1, 3\)"),
        ({"weights": torch.ones(3).int()}, TypeError, "weights is torch.int32"),
        ({"weights": torch.ones(2)}, ValueError, "each index needs one weight"),
        ({"weights": [1.0, 2.0, 3.0]}, TypeError, "weights must be a torch.Tensor"),
        ({"weights": torch.ones(3).cfloat().conj().imag}, ValueError, "lazy view"),
        ({"bins": 3.0}, TypeError, "bins=3.0"),
        ({"bins": -1}, ValueError, "bins=-1"),
        ({"method": "local"}, ValueError, "method='local' must be one of .*'shared'"),
        ({"method": "shared", "bins": 10**6}, ValueError, "at most 131,072 bins"),
        ({"pad": "x"}, TypeError, "pad='x'"),
        ({"config": {"BLOCK": 3}}, ValueError, "power of two"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        bincount(**{"index": [0, 1, 2], "weights": torch.ones(3), "bins": 3} | change)


def test_size_means_the_values_and_not_the_bins():
    with pytest.raises(ValueError, match=r"labkit\.reference\.bincount"):
        bincount(torch.zeros(1, dtype=torch.int32).expand(2**31), bins=4)
    assert bincount([5], bins=2**24)[5] == 1


def test_torch_compile_and_opcheck(device):
    index = torch.randint(4, (50,), device=device)
    weights = torch.randn(50, device=device, requires_grad=True)

    def model(index, weights):
        return bincount(index, weights * 2, bins=4) / bincount(index, bins=4)

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend=backend)):
        out = function(index, weights)
        results.append((out, *torch.autograd.grad(out.sum(), weights)))
    torch.testing.assert_close(*results)
    arguments = index, weights, 4, "auto", True, None, "none", [0] * 4
    assert set(torch.library.opcheck(torch.ops.labkit.bincount, arguments).values()) == {"SUCCESS"}


@each_method
def test_compiles_to_wide_loads_for_any_length(arch, method):
    index = torch.zeros(8191, dtype=torch.int32)
    with labkit.simulate() as trace:
        bincount(index, index.float(), bins=128, method=method)
        bincount(index[:9], index[:9].float(), bins=128, method=method, deterministic=True)
    plain, *exact = (launch.compile(arch) for launch in trace.launches)
    assert "LDG.E.128" in plain.sass
    assert {compiled.spills for compiled in (plain, *exact)} == {0}


@pytest.mark.parametrize(("dtype", "bins"), [(torch.float32, 8192), (torch.float64, 4096)])
def test_the_largest_config_leaves_room_for_tritons_own_shared_memory(dtype, bins):
    config = {"BLOCK": 8192, "num_warps": 32}
    with labkit.simulate() as trace:
        bincount(
            [0] * 8192, torch.ones(8192, dtype=dtype), bins=bins, method="shared", config=config
        )
    assert trace.launches[0].compile().shared <= 48 * 1024


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("bins", [1, 128, 4096, 20_000, 100_000, 3_000_000])
    def test_millions_of_values_and_the_same_bits_each_time(self, bins):
        index = (bins * torch.rand(2**22 + 1, device="cuda") ** 2).int().clamp_(max=bins - 1)
        weights = torch.randn(2**22 + 1, device="cuda")
        assert torch.equal(bincount(index, bins=bins), torch.bincount(index, minlength=bins))
        wanted = weights.new_zeros(bins).double().index_add_(0, index, weights.double()).float()
        torch.testing.assert_close(bincount(index, weights, bins=bins), wanted, rtol=0, atol=0.02)
        runs = [bincount(index, weights, bins=bins, deterministic=True) for _ in range(5)]
        assert all(torch.equal(run, runs[0]) for run in runs)
        torch.testing.assert_close(runs[0], wanted, rtol=1e-6, atol=1e-5)

    def test_more_than_2_to_the_32_values(self):
        index = torch.ones(1, dtype=torch.int32, device="cuda").expand(2**32 + 5)
        assert bincount(index, bins=2).tolist() == [0, 2**32 + 5]

    @each_method
    @both_ways
    def test_scratch_does_not_grow_with_the_values(self, method, deterministic, gpu_memory):
        peaks = []
        for n in (2**23, 2**25):
            index = torch.randint(999, (n,), device="cuda")
            weights = torch.ones(n, device="cuda")
            gpu_memory.start()
            bincount(index, weights, bins=999, method=method, deterministic=deterministic)
            peaks.append(gpu_memory.scratch())
        assert peaks[1] <= peaks[0]

    def test_check_false_never_synchronises(self):
        weights = torch.ones(3, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            outs = [
                bincount([0, 1, 1], weights, bins=2, check=False, deterministic=d) for d in (0, 1)
            ]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert [out.tolist() for out in outs] == [[1, 2]] * 2

    @both_ways
    def test_a_graph_replays_with_new_indices(self, deterministic):
        index, weights = torch.zeros(9999, device="cuda").int(), torch.ones(9999, device="cuda")
        bincount(index, weights, bins=7, deterministic=deterministic)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = bincount(index, weights, bins=7, deterministic=deterministic)
        for _ in range(2):
            index.random_(7)
            graph.replay()
            assert torch.equal(out.long(), torch.bincount(index))
