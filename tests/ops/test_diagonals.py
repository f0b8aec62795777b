import numpy as np
import pytest
import torch

import labkit
from labkit import diagonal_sums, reference
from tests.caches import forget

both_ways = pytest.mark.parametrize("deterministic", [False, True])


def check(grad, **options):
    """On whole numbers, so that the sums are exact."""
    got, wanted = diagonal_sums(grad, **options), reference.diagonal_sums(grad)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def whole(*shape, device="cpu", dtype=torch.float32):
    return torch.randint(-9, 10, shape, device=device, dtype=dtype)


@pytest.mark.parametrize("shape", [(5, 3), (2, 4, 7), (2, 3, 6, 6)])
def test_it_is_the_gradient_of_a_position_bias(device, shape):
    rows, columns = shape[-2:]
    bias = torch.zeros(*shape[1:-2], rows + columns - 1, device=device, requires_grad=True)
    index = torch.arange(columns) - torch.arange(rows)[:, None] + rows - 1
    grad = whole(*shape, device=device)
    bias[..., index].expand(shape).backward(grad)
    assert torch.equal(diagonal_sums(grad), bias.grad)
    assert torch.equal(reference.diagonal_sums(grad), bias.grad)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float64])
@pytest.mark.sweep
@pytest.mark.broad
def test_sums_are_kept_in_32_bits_or_more(device, dtype):
    ones = torch.ones(1, dtype=dtype, device=device).expand(3, 700, 700)[:, :, :33]
    check(ones)
    deep = ones[:1, :1].expand(2049, 1, 33)  # past 16 bits' precision: between programs, and in one
    assert diagonal_sums(deep).tolist() == [2049] * 33
    assert diagonal_sums(deep, config={"TILES": 4096}).tolist() == [2049] * 33


@both_ways
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sweep
def test_random_shapes_strides_and_configs(device, deterministic, seed):
    rng = np.random.default_rng(seed)
    shape = [*rng.integers(1, 4, 2), *rng.choice([1, 2, 7, 16, 33, 50], 2)]
    order = rng.permutation(4)
    grad = whole(*(shape[axis] + 1 for axis in order), device=device)[1:, 1:, 1:, 1:]
    block_m = 2 ** int(rng.integers(4))
    block_n, tiles = block_m << int(rng.integers(1, 4)), int(rng.integers(1, 9))
    config = {"BLOCK_M": block_m, "BLOCK_N": block_n, "TILES": tiles} if seed % 3 else None
    check(grad.permute(*order.argsort()), deterministic=deterministic, config=config)


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 300), (300, 1), (0, 0), (0, 4), (4, 0), (0, 3, 3), (2, 0, 3, 3)]
)
def test_empty_inputs_and_sizes_of_one(device, shape):
    check(whole(*shape, device=device))


@both_ways
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((130, 5, 7), torch.float32), ((17, 4, 3, 6), torch.half), ((5, 2, 9, 9), torch.float64)],
)
@pytest.mark.sweep
def test_a_deep_batch_of_odd_matrices_is_folded_first(device, deterministic, shape, dtype):
    grad = whole(*shape, device=device, dtype=dtype)
    for view in (grad, grad[1:], grad.mT):
        check(view, deterministic=deterministic)
    with labkit.simulate() as trace:
        diagonal_sums(grad.cpu())
    assert [each.kernel.__name__ for each in trace.launches] == ["fold_kernel", "diagonals_kernel"]


@pytest.mark.parametrize("narrow", [40, 2, 5, 17])
@pytest.mark.sweep
def test_thin_matrices_that_lie_either_way(device, narrow, monkeypatch):
    monkeypatch.setattr("labkit.ops.diagonals._LONG", 200)
    forget()
    for grad in (whole(2, 203, narrow, device=device), whole(2, narrow, 203, device=device)):
        check(grad)
        check(grad.mT, deterministic=True)
    forget()


def test_a_large_batch_of_odd_rows(device, monkeypatch):
    monkeypatch.setattr("labkit.ops.diagonals._LARGE", 0)
    forget()
    check(whole(2, 67, 131, device=device))
    forget()


def test_a_very_deep_batch_is_folded_twice(device, monkeypatch):
    monkeypatch.setattr("labkit.ops.diagonals._FEW_SHARES", 4)
    grad = whole(300, 3, 5, device=device)
    check(grad)
    with labkit.simulate() as trace:
        diagonal_sums(grad.cpu())
    assert [each.kernel.__name__ for each in trace.launches][:2] == ["fold_kernel"] * 2


@pytest.mark.parametrize("dtype", [torch.half, torch.float32, torch.float64])
@pytest.mark.parametrize(("columns", "stride"), [(40, 40), (36, 40), (40, 44), (38, 42)])
@pytest.mark.sweep
def test_rows_of_whole_vectors(device, dtype, columns, stride):
    grad = whole(3, 2, 35, stride, device=device, dtype=dtype)
    for view in (grad[..., :columns], grad[..., -columns:], grad[..., :columns].mT):
        check(view)
        check(view, config={"BLOCK_N": 64, "TILES": 8})


def test_a_wide_tile_is_made_flat_enough(device):
    check(whole(64, 600, device=device), config={"BLOCK_N": 512})


def test_a_nan_stays_on_its_diagonal(device):
    grad = torch.ones(20, 20, device=device)
    grad[3, 5] = torch.nan
    assert diagonal_sums(grad).isnan().nonzero().tolist() == [[21]]


@pytest.mark.parametrize("strides", [(2**30, 3, 1), (3, 2**30, 1), (1, 3, 2**30)])
def test_offsets_past_32_bits(device, strides):
    grad = torch.empty(2**31 + 9, dtype=torch.half, device=device).as_strided((3, 3, 3), strides)
    check(grad.copy_(whole(3, 3, 3)))


@pytest.mark.sweep
@pytest.mark.broad
def test_deterministic_sums_agree_on_every_schedule():
    # Programs add in float64, so rounding to float32 would hide the order of their adds.
    grad = torch.randn(6, 16, 16, dtype=torch.float64)
    config = {"BLOCK_M": 4, "BLOCK_N": 4, "TILES": 2}

    def results(**options):
        for seed in range(4):
            with labkit.simulate(seed, shuffle=True):
                out = diagonal_sums(grad, config=config, **options)
            yield tuple(out.tolist())

    assert len(set(results())) > 1
    assert len(set(results(deterministic=True))) == 1
    torch.use_deterministic_algorithms(True)
    try:
        assert len(set(results())) == 1
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("grad", "config", "error", "words"),
    [
        ([[1.0]], None, TypeError, "grad must be a torch.Tensor"),
        (torch.ones(3), None, ValueError, r"grad has shape \(3,\)"),
        (torch.ones(3, 3).int(), None, TypeError, "grad is torch.int32"),
        (torch.ones(3, 3, requires_grad=True), None, ValueError, "has no backward"),
        (torch.ones(3, 3), {"BLOCK_M": 8, "BLOCK_N": 4}, ValueError, "at most BLOCK_N"),
        (torch.ones(1).expand(2**14, 2**14), None, ValueError, "reference.diagonal_sums"),
    ],
)
def test_bad_arguments(grad, config, error, words):
    with pytest.raises(error, match=words):
        diagonal_sums(grad, config=config)


def test_torch_compile_and_opcheck(device):
    grad = whole(2, 3, 5, 4, device=device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    function = torch.compile(lambda g: diagonal_sums(g.mT * 2), fullgraph=True, backend=backend)
    assert torch.equal(function(grad), reference.diagonal_sums(grad.mT * 2))
    report = torch.library.opcheck(torch.ops.labkit.diagonal_sums, (grad, False, [0] * 4))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "grad",
    [torch.ones(2, 32, 512), torch.ones(2, 33, 300), torch.ones(2, 33, 776).half()[..., :384]],
    ids=["round", "of 4 floats", "sliced"],
)
@pytest.mark.parametrize("config", [None, {"BLOCK_N": 128, "TILES": 8}], ids=["small", "large"])
def test_compiles_to_wide_loads(arch, grad, config):
    with labkit.simulate() as trace:
        diagonal_sums(grad, config=config)
    compiled = trace.launches[0].compile(arch)
    assert (compiled.load_width, compiled.spills) == (16, 0)


@pytest.mark.gpu
@both_ways
class TestOnTheGpu:
    @pytest.mark.parametrize("shape", [(70_000, 8, 8), (2, 70_000, 3, 5), (3000, 2001), (9, 10**6)])
    def test_large_and_lopsided_inputs(self, deterministic, shape):
        check(whole(*shape, device="cuda"), deterministic=deterministic)
        check(whole(*shape, device="cuda").mT.contiguous(), deterministic=deterministic)

    def test_more_than_2_to_the_31_elements_in_bounded_scratch(self, deterministic, gpu_memory):
        grad = torch.ones(2**9 + 1, 2048, 2048, dtype=torch.half, device="cuda")
        gpu_memory.start()
        out = diagonal_sums(grad, deterministic=deterministic)
        scratch = gpu_memory.scratch()
        assert scratch <= (20 * 2**20 if deterministic else 8 * out.numel())  # the float64 sums
        assert out.tolist() == [513 * (2048 - abs(d)) for d in range(-2047, 2048)]

    def test_a_graph_on_another_stream(self, deterministic):
        grad = torch.randn(40, 300, 300, device="cuda")
        diagonal_sums(grad, deterministic=deterministic)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = diagonal_sums(grad, deterministic=deterministic)
        for _ in range(3):
            grad.normal_()
            graph.replay()
            torch.testing.assert_close(out, reference.diagonal_sums(grad), rtol=0, atol=1e-3)
            assert not deterministic or torch.equal(out, diagonal_sums(grad, deterministic=True))


@both_ways
@pytest.mark.parametrize("shape", [(300, 3), (3, 2, 70, 7), (2, 19, 90)])
def test_thin_matrices_however_they_are_stored(device, shape, deterministic):
    grad = whole(*shape, device=device)
    for each in (grad, grad.mT):
        check(each, deterministic=deterministic)
