"""State, packed sequences and gradients, in both layouts."""

import itertools
import random
from unittest.mock import patch

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode

import labkit
from labkit import causal_conv1d, reference
from labkit._runtime.launch import Plan
from labkit.ops.conv1d import backward

layouts = pytest.mark.parametrize("by_time", [False, True], ids=["channels", "time"])


def data(*shape, by_time=False, device="cpu", dtype=torch.float32):
    x = torch.randn(shape, device=device).to(dtype)
    return x.mT.contiguous().mT if by_time else x


def everything(function, tensors, seeds, **options):
    """The output, the new state, and the gradient of each input."""
    given = {name: t.detach().requires_grad_() for name, t in tensors.items() if t is not None}
    outputs = function(**given, **options, return_state=True)
    seeds = [seed.to(output.dtype) for seed, output in zip(seeds, outputs, strict=True)]
    return (*outputs, *torch.autograd.grad(outputs, list(given.values()), seeds))


def check(x, weight, bias=None, state=None, **options):
    tensors = {"x": x, "weight": weight, "bias": bias, "state": state}
    outputs = reference.causal_conv1d(**tensors, **options, return_state=True)
    seeds = [torch.randn_like(x), torch.randn_like(outputs[1])]
    got = everything(causal_conv1d, tensors, seeds, **options)
    wide = {name: t if t is None else t.double() for name, t in tensors.items()}
    exact = everything(reference.causal_conv1d, wide, seeds, **options)
    like = [*outputs, *(t for t in tensors.values() if t is not None)]
    for found, wanted, model in zip(got, exact, like, strict=True):
        assert (found.dtype, found.shape) == (model.dtype, model.shape)
        # One rounding to the result's type, and the error of a sum in float32 (or float64).
        scale = max(wanted.abs().max().item(), 1) if wanted.numel() else 1
        summing = (1e-13 if x.dtype == torch.float64 else 1e-5) * scale
        rounding = torch.finfo(found.dtype).eps
        torch.testing.assert_close(found.double(), wanted, rtol=rounding, atol=summing)
    return got


def column(*values, device):
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None]


def test_a_chunk_shorter_than_the_history(device):
    x, state, weight = column(4, device=device), column(1, 2, 3, device=device), torch.ones(4)
    y, new = causal_conv1d(x, weight.to(device), state=state, return_state=True)
    assert (y.item(), new.flatten().tolist()) == (10, [2, 3, 4])


@pytest.mark.parametrize("leak", [100, torch.nan])
def test_packed_sequences_do_not_leak(device, leak):
    x = column(leak, leak, 1, 2, device=device).requires_grad_()
    y = causal_conv1d(x, torch.ones(3, device=device), cu_seqlens=[0, 2, 4])
    torch.testing.assert_close(y, column(leak, 2 * leak, 1, 3, device=device), equal_nan=True)
    (grad,) = torch.autograd.grad(y, x, column(1, 2, leak, leak, device=device))
    assert grad[:2].flatten().tolist() == [3, 2]


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16, torch.float64])
def test_dtypes(device, by_time, dtype):
    x = data(2, 24, 6, by_time=by_time, device=device, dtype=dtype)
    rest = (data(*shape, device=device, dtype=dtype) for shape in [(6, 4), (6,), (2, 3, 6)])
    y, _, dx, *_ = check(x, *rest, activation="silu")
    assert y.stride() == dx.stride() == x.stride()


@layouts
@pytest.mark.parametrize(
    ("width", "silu"), [(1, True), (2, False), (7, True), (16, False), (33, False)]
)
def test_widths(device, by_time, width, silu):
    x, state = data(40, 3, by_time=by_time, device=device), data(width - 1, 3, device=device)
    check(x, data(width, device=device), None, state, activation="silu" if silu else None)


@layouts
@pytest.mark.parametrize("seed", range(6))
def test_random_packings_and_shares(device, by_time, seed):
    rng = random.Random(seed)
    lengths = [
        rng.choice([0, 1, 2, 9, 40, 130 if seed < 2 else 3]) for _ in range(rng.randint(1, 6))
    ]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    width, channels = rng.randint(2, 5), rng.choice([2, 5])
    x = data(sum(lengths), channels, by_time=by_time, device=device)
    weight = data(*(channels, width)[seed % 2 :], device=device)
    bias = data(*(channels,)[seed % 3 == 1 :], device=device) if seed % 3 else None
    state = data(len(lengths), channels, width - 1, device=device).mT if seed != 3 else None
    cu_seqlens = offsets.int() if seed % 2 else offsets.repeat_interleave(2)[::2]
    check(x, weight, bias, state, cu_seqlens=cu_seqlens, activation="silu")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.sweep
def test_mambas_own_case(device, packed):
    shapes, options = [(250, 520), (520, 4), (520,)], {"activation": "silu"}
    inputs = [data(*s, device=device, dtype=torch.bfloat16).requires_grad_() for s in shapes]
    options["cu_seqlens"] = [0, 29, 31, 250] if packed else None
    found = torch.autograd.grad(causal_conv1d(*inputs, **options), inputs, inputs[0])
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    exact = torch.autograd.grad(reference.causal_conv1d(*wide, **options), wide, wide[0])
    torch.testing.assert_close(found, exact, rtol=2**-8, atol=1e-4, check_dtype=False)


@layouts
@pytest.mark.sweep
@pytest.mark.broad
def test_several_time_blocks_and_a_wider_state(device, by_time):
    x = data(2, 700, 2, by_time=by_time, device=device, dtype=torch.bfloat16)
    check(x, data(2, 3, device=device), None, data(2, 2, 2, device=device))


@layouts
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 3, 4), (2, 0, 4), (1, 1), (1, 1, 7)])
def test_empty_inputs_and_sizes_of_one(device, by_time, shape):
    x, state = data(*shape, by_time=by_time, device=device), data(*shape[:-2], 2, shape[-1])
    check(x, data(shape[-1], 3, device=device), data(shape[-1], device=device), state.to(device))


@pytest.mark.parametrize(
    ("dtype", "shape", "width"),
    [
        (torch.bfloat16, (2, 13, 8), 4),
        (torch.float32, (2, 131, 4), 3),
        (torch.half, (1, 3, 8), 9),
        (torch.float32, (3, 7, 3), 2),
        (torch.float64, (1, 67, 2), 16),
        (torch.float32, (2, 45, 4), 17),
    ],
)
@pytest.mark.sweep
def test_odd_lengths_with_time_contiguous(device, dtype, shape, width):
    x, (batch, _, channels) = data(*shape, by_time=True, device=device, dtype=dtype), shape
    shapes = (channels, width), (channels,), (batch, width - 1, channels)
    weight, bias, state = (data(*each, device=device, dtype=dtype) for each in shapes)
    check(x, weight, bias, activation="silu")
    check(x, weight, state=state)


@layouts
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_many_sequences_in_a_block_and_rows_of_any_alignment(device, by_time, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.half, torch.bfloat16, torch.float32])
    batch, steps, width = rng.randint(3, 24), rng.randint(1, 70), rng.randint(2, 8)
    channels = rng.choice([6, 12, 33, 70])
    shape = batch, steps + rng.choice([0, 0, 8]), channels + rng.choice([0, 1, 2, 8])
    x = data(*shape, by_time=by_time, device=device, dtype=dtype)[:, :steps, :channels]
    shapes = (channels, width), (channels,), (batch, width - 1, channels)
    weight, bias, state = (data(*each, device=device, dtype=dtype) for each in shapes)
    check(x, weight, bias, state if seed % 2 else None, activation="silu" if seed % 3 else None)


def test_a_nan_stays_out_of_the_channels_that_share_its_vector(device):
    x, dy = (data(2, 13, 8, by_time=True, device=device, dtype=torch.half) for _ in range(2))
    weight = data(8, 4, device=device, dtype=torch.half).requires_grad_()

    def even_channels():
        leaf = x.detach().requires_grad_()
        y = causal_conv1d(leaf, weight, activation="silu")
        dx, dw = torch.autograd.grad(y, [leaf, weight], dy)
        return y[..., ::2], dx[..., ::2], dw[::2]

    clean = even_channels()
    x[..., 1::2] = dy[..., 1::2] = torch.nan
    torch.testing.assert_close(even_channels(), clean, rtol=0, atol=0)


@layouts
@pytest.mark.parametrize("seed", range(6))
def test_infinities_and_nans_reach_only_what_they_reach_in_pytorch(device, by_time, seed):
    """Each channel has one, in another place of x, of the state or of the result's gradient."""
    steps, width = [(5, 4), (16, 3), (0, 3), (13, 4), (1, 4), (7, 2)][seed]
    places = 2 * steps + width - 1
    rows = data(places, 2 * places, device=device)
    rows[:, :places].fill_diagonal_(torch.inf)
    rows[:, places:].fill_diagonal_(torch.nan)
    state, x, dy = (
        part.T.contiguous().T if by_time else part for part in rows.split([width - 1, steps, steps])
    )
    tensors = {"x": x, "weight": data(2 * places, width, device=device), "state": state}
    tensors["bias"], seeds = data(2 * places, device=device), [dy, torch.randn_like(state)]
    options = {"activation": "silu" if seed >= 2 else None}
    found, wanted = (
        everything(function, tensors, seeds, **options)
        for function in (causal_conv1d, reference.causal_conv1d)
    )
    torch.testing.assert_close(found, wanted, equal_nan=True, rtol=1e-4, atol=1e-5)


@layouts
@pytest.mark.parametrize("width", [4, 16, 31, 64])
@pytest.mark.parametrize("shape", [(64, 2**14, 8192), (66, 10**5, 512), (1, 2**28, 2)])
def test_no_float32_sum_of_the_backward_is_long_enough_to_drift(by_time, width, shape):
    with FakeTensorMode():
        x = data(*shape, by_time=by_time, dtype=torch.bfloat16)
        tensors = x, x.new_empty(shape[2], width), None, None, None, x, None
        plan = backward._plan.__wrapped__(*tensors, x.stride(), False, True)[0].arguments
    terms = -(-plan["blocks"] // plan["shares"]) * (plan.get("RUN") or plan["run_t"])
    assert terms * 2**-24 < 1e-4


def compiles(shapes, by_time):
    """How many kernels Triton builds for training steps of these shapes."""
    built = set()

    def note(plan, *tensors):
        kernel, given = plan._kernel, dict(plan.arguments)
        given |= zip(kernel.arg_names, tensors, strict=False)
        built.add((kernel.__name__, specialisation(kernel, given)))

    with patch.object(Plan, "__call__", note):
        for batch, steps, channels in shapes:
            x = torch.empty(batch, *(channels, steps)[:: 1 if by_time else -1], dtype=torch.half)
            x, weight = x.mT if by_time else x, x.new_empty(channels, 4).requires_grad_()
            y = causal_conv1d(x, weight, activation="silu")
            y.backward(torch.empty_like(y))
    return built


def specialisation(kernel, given):
    """A constexpr counts by value, and an integer by whether it is 1 or a multiple of 16."""

    def kind(value):
        if isinstance(value, tuple):
            return tuple(map(kind, value))
        return (value == 1, value % 16 == 0) if isinstance(value, int) else type(value)

    ignored = {p.name for p in kernel.params if p.do_not_specialize}
    variables = {p.name for p in kernel.params if not p.is_constexpr}
    return tuple(
        (name, kind(value) if name in variables else value)
        for name, value in given.items()
        if name not in ignored
    )


@layouts
def test_new_lengths_and_channel_counts_seldom_compile(by_time):
    lengths = random.Random(0).sample(range(100, 2100), 60)
    steps_that_pause, built = 0, set()
    for length in lengths:
        needed = compiles([(2, length, 768)], by_time)
        steps_that_pause += bool(needed - built)
        built |= needed
    assert steps_that_pause <= 4
    widths = [(2, 1024, channels) for channels in (768, 1024, 1536, 1792, 2560, 5376)]
    assert compiles(widths, by_time) == compiles(widths[:1], by_time)


def test_no_sequences(device):
    y = causal_conv1d(data(0, 3, device=device), data(2, device=device), cu_seqlens=[0])
    assert y.shape == (0, 3)


@layouts
def test_a_gradient_with_no_strides_and_one_through_the_state_alone(device, by_time):
    x = data(5, 2, by_time=by_time, device=device).requires_grad_()
    y, state = causal_conv1d(x, torch.ones(3, device=device), return_state=True)
    assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0][:, 0].tolist() == [3, 3, 3, 2, 1]
    assert torch.autograd.grad(state.sum(), x)[0][:, 0].tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("strides", [(2**30, 2, 1), (2, 2**30, 1), (3, 1, 2**30)])
def test_offsets_past_32_bits(device, strides):
    x = torch.empty(2**31 + 16, dtype=torch.half, device=device).as_strided((3, 3, 3), strides)
    x.copy_(data(3, 3, 3))
    tensors, seeds = {"x": x, "weight": data(4, device=device), "state": x}, [x, x]
    found = everything(causal_conv1d, tensors, seeds)
    compact = {name: tensor.contiguous() for name, tensor in tensors.items()}
    torch.testing.assert_close(found, everything(causal_conv1d, compact, [x.contiguous()] * 2))


@layouts
@pytest.mark.sweep
def test_gradcheck(device, by_time):
    shapes = [(7, 2), (2, 3), (2,), (3, 2, 2)]
    inputs = [data(*s, device=device, dtype=torch.float64) for s in shapes]
    inputs[0] = data(7, 2, by_time=by_time, device=device, dtype=torch.float64)

    def function(x, weight, bias, state):
        options = {"cu_seqlens": [0, 1, 1, 7], "activation": "silu", "return_state": True}
        return causal_conv1d(x, weight, bias, state=state, **options)

    assert torch.autograd.gradcheck(function, [t.requires_grad_() for t in inputs], fast_mode=True)


def test_it_saves_only_its_inputs_and_has_no_second_derivative(device):
    x, weight = data(6, 2, device=device).requires_grad_(), data(3, device=device)
    y = causal_conv1d(x, weight, activation="silu")
    saved = {t.data_ptr() for t in y.grad_fn.saved_tensors if t is not None}
    assert saved == {x.data_ptr(), weight.data_ptr()}
    (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad.sum().backward()


def test_training_in_chunks_needs_no_detach_if_the_inputs_need_no_gradient(device):
    weight, state = data(3, 4, device=device).requires_grad_(), None
    for _ in range(2):
        y, state = causal_conv1d(data(6, 3, device=device), weight, state=state, return_state=True)
        y.sum().backward()
    assert not state.requires_grad


def test_a_tangent_is_refused_and_not_dropped(device):
    x, weight = data(6, 3, device=device), data(2, device=device)
    causal_conv1d(x, weight)
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward"),
    ):
        causal_conv1d(torch.autograd.forward_ad.make_dual(x, x), weight)


@layouts
def test_a_zero_keeps_its_sign(device, by_time):
    x = data(6, 3, by_time=by_time, device=device).zero_()
    assert causal_conv1d(x, -torch.ones(3, 2, device=device)).signbit().all()


def test_offsets_from_the_host_whatever_the_default_device(device):
    with device:
        y = causal_conv1d(torch.ones(4, 1), torch.ones(2), cu_seqlens=[0, 2, 4])
    assert y.flatten().tolist() == [1, 2, 1, 2]


def test_autocast(device):
    linear, conv = torch.nn.Linear(4, 4).to(device), torch.nn.Conv1d(4, 4, 3, groups=4).to(device)
    x, results = data(2, 9, 4, device=device), []
    for function in (causal_conv1d, reference.causal_conv1d):
        with torch.autocast(device.type, torch.bfloat16):
            y = function(linear(x), conv.weight[:, 0], conv.bias, activation="silu")
            results.append((y, *torch.autograd.grad(y.sum(), [linear.weight, *conv.parameters()])))
    assert [t.dtype for t in results[0]] == [torch.bfloat16, *[torch.float32] * 3]
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"cu_seqlens": [0, 3]}, ValueError, "runs from 0 to 3; it must run from 0 to 4"),
        ({"cu_seqlens": [1, 4]}, ValueError, "runs from 1 to 4"),
        ({"cu_seqlens": [0, 9, 4]}, ValueError, r"cu_seqlens\[1\] is 9 and the next is 4"),
        ({"cu_seqlens": [0, -2, 4]}, ValueError, "must never fall"),
        ({"cu_seqlens": [4]}, ValueError, r"cu_seqlens has shape \(1,\)"),
        ({"cu_seqlens": [[0, 4]]}, ValueError, "must be 1-D"),
        ({"cu_seqlens": [0.0, 4.0]}, TypeError, "cu_seqlens holds torch.float32"),
        ({"cu_seqlens": [0, 4], "x": [[[1.0]] * 4]}, ValueError, r"it must be \(T, N\)"),
        ({"state": [[1.0]]}, ValueError, r"state has shape \(1, 1\); it must be \(2, 1\)"),
        ({"state": [[1.0]] * 2, "cu_seqlens": [0, 1, 4]}, ValueError, r"must be \(2, 2, 1\)"),
        ({"state": [[1], [2]]}, TypeError, "state is torch.int64"),
    ],
)
def test_bad_arguments(device, change, error, words):
    arguments = {"x": [[1.0]] * 4, "weight": [1.0] * 3} | change
    with pytest.raises(error, match=words):
        causal_conv1d(**{name: torch.tensor(v, device=device) for name, v in arguments.items()})


@layouts
@pytest.mark.parametrize("offsets", [[0, 99, 6], [-5, 2, 6], [0, 2, 2**40], [6, 3, 0]])
def test_unchecked_bad_offsets_stay_in_bounds(by_time, offsets):
    x = data(6, 2, by_time=by_time).requires_grad_()
    with labkit.simulate(strict=False) as trace:  # an access out of bounds would still raise
        y, state = causal_conv1d(x, data(3), cu_seqlens=offsets, check=False, return_state=True)
        (y.sum() + state.sum()).backward()
    assert len(trace.launches) == 5


def test_torch_compile_and_opcheck(device):
    tensors = {"x": data(9, 4, by_time=True), "weight": data(4, 3), "state": data(2, 2, 4)}
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    offsets, seeds = torch.tensor([0, 4, 9], device=device), [tensors["x"], tensors["state"]]
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda **k: causal_conv1d(**k), fullgraph=True, backend=backend)
    results = [everything(f, tensors, seeds, cu_seqlens=offsets) for f in (causal_conv1d, compiled)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    x, weight, state = (tensor.requires_grad_() for tensor in tensors.values())
    for rest in [(state, offsets, True), (None, None, False)]:
        arguments = x, weight, None, *rest, True, "none", [0] * 4
        report = torch.library.opcheck(torch.ops.labkit.causal_conv1d, arguments)
        assert set(report.values()) == {"SUCCESS"}


@layouts
def test_the_windows_stay_in_registers(arch, by_time):
    x = data(1, 520, 8 if by_time else 256, by_time=by_time, dtype=torch.bfloat16)[
        :, : 520 if by_time else 32
    ]
    weight = data(x.shape[-1], 4, dtype=torch.bfloat16).requires_grad_()
    with labkit.simulate() as trace:
        causal_conv1d(x, weight, weight[:, 0], activation="silu").backward(x)
    forward, backward, shares = (launch.compile(arch) for launch in trace.launches)
    assert forward.spills == backward.spills == shares.spills == 0
    # The forward kernel's `load_width` may be that of its weights, which Triton 3.6 loads twice.
    lines = trace.launches[0].profile(arch).lines
    of_x = max((line for line in lines if line.argument == "x_ptr"), key=lambda line: line.bytes)
    assert (of_x.vector_bytes, backward.load_width) == ((16, 16) if by_time else (8, 4))
    assert not backward.opcodes(loop=True).keys() & {"LDS", "STS", "BAR", "SHFL"}
    assert not by_time or not forward.opcodes().keys() & {"LDS", "STS", "BAR", "SHFL"}


@pytest.mark.parametrize(
    ("shape", "gap", "width"), [((9, 64), 8, 4), ((9, 66), 0, 4), ((9, 67), 0, 2)]
)
@pytest.mark.sweep
def test_rows_move_in_the_widest_vectors_that_their_strides_allow(shape, gap, width):
    x = data(shape[0], shape[1] + gap, dtype=torch.half)[:, : shape[1]]
    weight = data(shape[1], 7, dtype=torch.half).requires_grad_()
    with labkit.simulate() as trace:
        causal_conv1d(x, weight).backward(x)
    forward, backward = (launch.compile() for launch in trace.launches[:2])
    assert min(forward.load_width, backward.load_width) >= width
    between_threads = {"LDS", "STS", "BAR", "SHFL"}
    assert not forward.opcodes(loop=True).keys() & between_threads
    if width == 4 and triton.__version__.startswith("3.6."):
        pytest.xfail("Triton 3.6 changes six layouts through shared memory in the backward's loop")
    assert not backward.opcodes(loop=True).keys() & between_threads


def test_short_sequences_with_time_contiguous_fill_every_warp_and_sector():
    x = data(8, 48, 32, by_time=True)
    with labkit.simulate() as trace:
        causal_conv1d(x, data(32, 4))
    profile = trace.launches[0].profile()
    assert (profile.store_requests, profile.store_sectors) == (x.nbytes / 512, x.nbytes / 32)


@pytest.mark.parametrize(
    ("dtype", "width", "with_state"),
    [
        (torch.bfloat16, 4, False),
        (torch.bfloat16, 3, False),
        (torch.half, 7, False),
        (torch.half, 3, True),
        (torch.float32, 7, True),
        (torch.float64, 2, False),
        (torch.float64, 5, False),
        (torch.float64, 4, True),
    ],
)
@pytest.mark.sweep
def test_the_cap_on_the_backwards_registers_spills_no_ring(dtype, width, with_state):
    x, weight = data(1, 8, 64, dtype=dtype), data(64, width, dtype=dtype).requires_grad_()
    options = {"state": x[:, : width - 1] if with_state else None, "activation": "silu"}
    with labkit.simulate() as trace:
        causal_conv1d(x, weight, weight[:, 0], **options).backward(x)
    assert trace.launches[1].compile("sm_90").spills <= 32, "the cap may cost a few registers"


@layouts
def test_every_option_compiles(by_time):
    with labkit.simulate() as trace:
        x, state = data(5, 3, by_time=by_time), data(1, 2, 3)
        check(x, data(3, 3), data(3), state, cu_seqlens=[0, 5], activation="silu")
        check(data(1, 2, 2, by_time=by_time)[:, :, :1], data(1), data())
    assert all(launch.compile().spills == 0 for launch in trace.launches)


@pytest.mark.gpu
@layouts
class TestOnTheGpu:
    @pytest.mark.parametrize("shape", [(65_536, 3, 4), (3, 1001, 200), (2, 2056, 512)])
    def test_large_batches_and_odd_lengths(self, by_time, shape):
        x = data(*shape, by_time=by_time, device="cuda", dtype=torch.bfloat16)
        rest = [(shape[2], 4), shape[2:], (shape[0], 3, shape[2])]
        check(x, *(data(*s, device="cuda") for s in rest), activation="silu")

    def test_many_packed_sequences(self, by_time):
        offsets = torch.cat([torch.tensor([0]), torch.randint(300, (300,)).cumsum(0)]).cuda()
        x, weight = data(int(offsets[-1]), 64, by_time=by_time, device="cuda"), data(64, 4).cuda()
        check(x, weight, None, data(300, 3, 64, device="cuda"), cu_seqlens=offsets)

    def test_the_same_bits_in_little_memory(self, by_time, gpu_memory):
        x = data(4, 2048, 1024, by_time=by_time, device="cuda", dtype=torch.bfloat16)
        inputs = [t.requires_grad_() for t in (x, data(1024, 4).cuda(), data(1024).cuda())]
        y = causal_conv1d(*inputs, activation="silu")
        gpu_memory.start()
        first = torch.autograd.grad(y, inputs, y, retain_graph=True)
        assert gpu_memory.scratch() < x.nbytes / 10
        for _ in range(20):
            assert all(
                map(torch.equal, first, torch.autograd.grad(y, inputs, y, retain_graph=True))
            )

    def test_more_than_2_to_the_31_elements(self, by_time):
        shape = (2**12, 2**19 + 8) if by_time else (2**19 + 8, 2**12)
        x = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
        x, weight = (x.T if by_time else x).requires_grad_(), torch.ones(2**12, 2).cuda()
        y = causal_conv1d(x, weight.requires_grad_())
        dx, dw = torch.autograd.grad(y, [x, weight], x)
        assert (y[-2:] == 2).all() and dx[-2:, -1].tolist() == [2, 1]
        assert dw.unique(dim=0).tolist() == [[2**19 + 7, 2**19 + 8]]

    @pytest.mark.parametrize(
        ("shape", "taps", "dtype"),
        [
            ((32, 4096, 8192), (8192, 4), torch.half),
            ((1, 2**25, 8), (8, 4), torch.float32),
            ((66, 2**15, 256), (17,), torch.float32),
        ],
    )
    def test_the_sums_of_a_long_input_do_not_drift(self, by_time, shape, taps, dtype):
        batch, steps, channels = shape
        x = torch.full(shape, 0.1, dtype=dtype, device="cuda")
        x = x.view(batch, channels, steps).mT if by_time else x
        leaves = [data(*size, device="cuda").requires_grad_() for size in (taps, taps[:-1])]
        dw, dbias = torch.autograd.grad(causal_conv1d(x, *leaves), leaves, x)
        value, rows = x[0, 0, 0].item(), batch * (channels if len(taps) == 1 else 1)
        products = rows * (steps - torch.arange(taps[-1], device="cuda").flip(0).double())
        assert (dw / (products * value**2) - 1).abs().max() < 1e-4
        assert (dbias / (rows * steps * value) - 1).abs().max() < 1e-4

    def test_a_graph_replays_with_new_offsets(self, by_time):
        tensors = {"x": data(50, 8, by_time=by_time, device="cuda"), "weight": data(8, 3).cuda()}
        offsets, seeds = torch.tensor([0, 7, 50]).cuda(), [data(50, 8).cuda(), data(2, 2, 8).cuda()]
        everything(causal_conv1d, tensors, seeds, cu_seqlens=offsets)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = everything(causal_conv1d, tensors, seeds, cu_seqlens=offsets)
        offsets[1] = 49
        graph.replay()
        expected = everything(reference.causal_conv1d, tensors, seeds, cu_seqlens=offsets)
        torch.testing.assert_close(replayed, expected, rtol=1e-5, atol=1e-4)
