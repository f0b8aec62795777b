import random

import pytest
import torch
import torch.nn.functional as F

import labkit
from labkit import causal_conv1d, reference

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def check(x, weight, bias=None, **options):
    y = causal_conv1d(x, weight, bias, **options)
    exact = reference.causal_conv1d(x.double(), weight, bias, **options)
    assert y.dtype == x.dtype
    # One rounding to the output's type, and the error of a sum in float32 (or float64).
    summing = 1e-13 if x.dtype == torch.float64 else 2e-5
    torch.testing.assert_close(y.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=summing)
    return y


def test_the_reference_is_a_padded_depthwise_convolution():
    x, weight, bias = torch.randn(2, 9, 5), torch.randn(5, 3), torch.randn(5)
    expected = F.silu(F.conv1d(F.pad(x.mT, (2, 0)), weight[:, None], bias, groups=5)).mT
    actual = reference.causal_conv1d(x, weight, bias, activation="silu")
    torch.testing.assert_close(actual, expected)


def test_the_last_tap_meets_the_newest_input(device):
    x = torch.tensor([[1.0], [2.0], [3.0]], device=device)
    y = causal_conv1d(x, torch.tensor([10.0, 1.0], device=device))
    assert y.flatten().tolist() == [1, 12, 23]


def test_five_ones_on_six_ones(device):
    y = causal_conv1d(torch.ones(6, 1, device=device), torch.ones(5, device=device))
    assert y.flatten().tolist() == [1, 2, 3, 4, 5, 5]


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 17, 32, 63, 64])
@pytest.mark.parametrize("shared", [True, False])
def test_widths(device, width, shared):
    weight = torch.randn((width,) if shared else (5, width), device=device)
    check(torch.randn(70, 5, device=device), weight)


def test_every_width_in_the_simulator():
    for width in range(1, 65):
        y = causal_conv1d(torch.ones(3, 1), torch.arange(1.0, width + 1).flip(0))
        assert y.flatten().tolist() == [sum(range(1, min(t, width) + 1)) for t in (1, 2, 3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_dtypes(device, dtype, activation):
    x, weight, bias = (torch.randn(s, device=device).to(dtype) for s in ((2, 19, 48), (48, 4), 48))
    check(x, weight, bias, activation=activation)


def test_weights_may_be_wider_than_the_input(device):
    x = torch.randn(9, 8, device=device).bfloat16()
    check(x, torch.randn(8, 3, device=device), torch.tensor(0.5, device=device).double())


def test_sums_are_kept_in_float32(device):
    x = torch.tensor([256.0] + [1.0] * 8, device=device).bfloat16()[:, None]
    assert causal_conv1d(x, torch.ones(9, device=device).bfloat16())[-1].item() == 264


@pytest.mark.parametrize("dtype", DTYPES)
def test_silu_far_from_zero(device, dtype):
    values = [-6e4, -200.0, -88.0, -20.0, -1e-3, 0.0, 20.0, 200.0, 6e4, torch.inf, torch.nan]
    x = torch.tensor([values], device=device, dtype=dtype)
    y = causal_conv1d(x, torch.ones(1, device=device), activation="silu")
    torch.testing.assert_close(y, F.silu(x), equal_nan=True)


def test_a_nan_reaches_only_its_own_window(device):
    x = torch.ones(12, 2, device=device)
    x[4, 0] = torch.nan
    y = causal_conv1d(x, torch.ones(3, device=device), config={"BLOCK_T": 5})
    assert y.isnan().nonzero().tolist() == [[4, 0], [5, 0], [6, 0]]


@pytest.mark.parametrize("seed", range(12))
def test_any_strides_and_block_sizes(device, seed):
    rng = random.Random(seed)

    def view(*shape):
        order = rng.sample(range(len(shape)), len(shape))
        steps = [rng.choice([1, 1, 2, 3]) for _ in shape]
        base = torch.randn([shape[a] * steps[a] + 1 for a in order], device=device)
        base = base.permute([order.index(a) for a in range(len(shape))])
        tensor = base[tuple(slice(1, None, step) for step in steps)]
        return tensor[:1].expand(shape) if rng.random() < 0.2 else tensor

    batch, steps, channels, width = (rng.randint(1, n) for n in (3, 24, 40, 7))
    x = view(batch, steps, channels) if seed % 3 else view(steps, channels)
    weight = view(channels, width) if seed % 2 else view(width)
    config = {
        "BLOCK_T": rng.randint(3, 20),
        "BLOCK_N": rng.choice([16, 32, 128]),
        "UNROLL": rng.randint(1, 9),
        "num_warps": rng.choice([1, 2, 4]),
    }
    check(x, weight, view(channels), config=config)


def test_the_output_keeps_time_contiguous(device):
    x = torch.randn(2, 6, 10, device=device).mT
    assert check(x, torch.randn(6, 3, device=device)).stride() == x.stride()
    check(x, torch.randn(3, device=device), config={"BLOCK_T": 2**20, "BLOCK_N": 4096})
    assert check(x.contiguous()[:, ::2], torch.randn(3, device=device)).is_contiguous()


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 3, 4), (2, 0, 4), (1, 1), (1, 1, 7)])
def test_empty_inputs_and_sizes_of_one(device, shape):
    x = torch.randn(shape, device=device)
    assert check(x, torch.randn(shape[-1], 3, device=device)).shape == shape


def test_offsets_past_32_bits(device):
    storage = torch.empty(2**31 + 8, dtype=torch.float16, device=device)
    weight = torch.tensor([1.0, 2.0], device=device)
    for shape, strides in [((3, 2, 2), (2**30, 2, 1)), ((3, 8), (2**30, 1)), ((8, 3), (1, 2**30))]:
        x = storage.as_strided(shape, strides).copy_(torch.randn(shape))
        check(x, weight, config={"BLOCK_T": 2})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": [[1.0]]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.ones(4, 3, dtype=torch.int32)}, TypeError, "x is torch.int32"),
        ({"x": torch.ones(4)}, ValueError, r"x has shape \(4,\)"),
        ({"x": torch.ones(4, 3, device="meta")}, ValueError, "x is .* on meta"),
        ({"weight": torch.ones(2, 3)}, ValueError, r"\(K,\) or \(3, K\)"),
        ({"weight": torch.ones(4, 2)}, ValueError, r"pass x\.mT"),
        ({"weight": torch.ones(3, 1, 2)}, ValueError, r"conv\.weight\[:, 0\]"),
        ({"weight": torch.ones(65)}, ValueError, "65 taps; it must have 1 to 64"),
        ({"weight": torch.ones(0)}, ValueError, "0 taps"),
        ({"bias": torch.ones(2)}, ValueError, r"bias has shape \(2,\)"),
        ({"bias": 1.0}, TypeError, "bias must be a torch.Tensor"),
        ({"activation": "relu"}, ValueError, "'relu' must be None or 'silu'"),
        ({"config": {"BLOCK_N": 48}}, ValueError, "48 must be a power of two"),
        ({"config": {"BLOCK_T": 0}}, ValueError, "0 must be an integer from 1"),
        ({"config": {"BLOCK": 4}}, ValueError, "the keys are"),
        ({"config": {"UNROLL": 2.0}}, TypeError, "must be an integer"),
        ({"config": 64}, TypeError, "must be a dict"),
        ({"x": torch.ones(4, 3).cfloat().conj().imag}, ValueError, "x is a lazy view"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        causal_conv1d(**{"x": torch.ones(4, 3), "weight": torch.ones(2), **change})


def test_parameters_work_without_gradients(device):
    with torch.no_grad():
        check(torch.randn(4, 3, device=device), torch.nn.Parameter(torch.randn(2, device=device)))


def test_a_large_cpu_call_is_refused_before_it_allocates():
    with pytest.raises(ValueError, match=r"labkit\.reference\.causal_conv1d"):
        causal_conv1d(torch.ones(1, 1).expand(2**20, 2**20), torch.ones(4))


def test_torch_compile_sees_one_operation(device):
    def model(x, weight):
        return causal_conv1d(x + 1, weight, activation="silu", config={"BLOCK_T": 4}) * 2

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for steps in (5, 9):
        x, weight = torch.randn(2, 8, steps, device=device).mT, torch.randn(8, 3, device=device)
        torch.testing.assert_close(compiled(x, weight), model(x, weight))


@pytest.mark.parametrize(
    ("dtype", "weight", "activation"),
    [
        (torch.float32, (8,), None),
        (torch.bfloat16, (512, 4), "silu"),
        (torch.float64, (1,), "silu"),
    ],
)
def test_the_ring_stays_in_registers(arch, dtype, weight, activation):
    x, weight = torch.ones(16, 512, dtype=dtype), torch.ones(weight, dtype=dtype)
    with labkit.simulate() as trace:
        causal_conv1d(x, weight, x[0], activation=activation, config={"BLOCK_T": 64})
    compiled = trace.launches[0].compile(arch)
    loop = compiled.opcodes(loop=True)
    assert compiled.spills == 0
    assert loop["LDG"] == loop["STG"] >= 8, "one load and one store per step"
    assert not loop.keys() & {"LDS", "STS", "BAR", "SHFL"}, "the ring never leaves its thread"
    assert compiled.load_width >= 8


@pytest.mark.gpu
class TestOnTheGpu:
    def test_a_batch_past_the_limit_of_grid_axis_1(self):
        check(torch.randn(65_536, 3, 4, device="cuda"), torch.randn(4, 2, device="cuda"))

    @pytest.mark.parametrize("shape", [(2**19 + 8, 4096), (2**31 + 8, 1), (1, 2**31 + 16)])
    def test_more_than_2_to_the_31_elements(self, shape):
        x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        weight = torch.tensor([1.0, 2.0], device="cuda")
        y = causal_conv1d(x, weight)
        expected = reference.causal_conv1d(x[-9:, -64:], weight)
        assert torch.equal(y[-8:, -64:], expected[-8:])

    def test_allocates_only_its_output(self, gpu_memory):
        x = torch.randn(2, 512, 1024, device="cuda").mT
        weight = torch.randn(512, 4, device="cuda")
        gpu_memory.start()
        y = causal_conv1d(x, weight)
        assert gpu_memory.peak() == y.nbytes

    def test_a_cached_plan_tells_alignments_and_dtypes_apart(self):
        storage = torch.randn(64 * 512 + 1, device="cuda")
        weight = torch.randn(4, device="cuda")
        for _ in range(2):
            check(storage[:-1].view(64, 512), weight)
            check(storage[1:].view(64, 512), weight)
            check(storage[:-1].view(64, 512), weight.half())
            check(storage[:-1].view(64, 512), weight, weight[0])

    def test_a_graph_on_another_stream(self):
        x, weight = torch.randn(100, 64, device="cuda"), torch.randn(4, device="cuda")
        causal_conv1d(x, weight)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = causal_conv1d(x, weight)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, reference.causal_conv1d(x, weight))

    def test_tensors_on_two_devices_are_refused(self):
        with pytest.raises(ValueError, match="weight is on cpu"):
            causal_conv1d(torch.ones(4, 3, device="cuda"), torch.ones(2))
