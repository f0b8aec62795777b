"""Devices, streams, graphs and autograd. On a GPU, the same programs confirm each verdict."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import labkit
from labkit import sim

pytestmark = pytest.mark.filterwarnings("ignore::labkit.KernelWarning")


def kinds(trace):
    """It also holds that the program raised nothing of its own."""
    if not isinstance(trace.exception, labkit.KernelError | None):
        raise trace.exception
    return [finding.kind for finding in trace.all_findings if finding.severity != "note"]


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


@triton.jit
def add_one(x, out, N: tl.constexpr = 32, STRIDE: tl.constexpr = 1):
    i = tl.arange(0, N) * STRIDE
    tl.store(out + i, tl.load(x + i) + 1)


REFUSED = {
    "output on the CPU": lambda: add_one[(1,)](ones(32), torch.empty(32)),
    "add": lambda: ones(3) + torch.ones(3),
    "GPU scalar": lambda: torch.ones(3) + ones(()),
    "cat": lambda: torch.cat([ones(3), torch.ones(3)]),
    "module": lambda: torch.nn.Linear(3, 3)(ones(2, 3)),
    "GPU indices": lambda: torch.ones(3)[ones(1, dtype=torch.long)],
    "index_select": lambda: ones(3).index_select(0, torch.tensor([0])),
    "in place": lambda: ones(3).mul_(torch.ones(3)),
}
ALLOWED = {
    "CPU scalar": lambda: ones(3) * torch.tensor(2.0),
    "where": lambda: torch.where(ones(3) > 0, torch.tensor(1.0), ones(3)),
    "CPU indices": lambda: ones(3)[torch.tensor([0, 1])][[0]],
    "CPU mask": lambda: ones(3)[torch.tensor([True, False, True])],
    "assign": lambda: ones(3).__setitem__(slice(2), torch.ones(2)),
    "copy": lambda: torch.ones(3).copy_(ones(3).copy_(torch.ones(3))),
    "like": lambda: ones(3).view_as(torch.ones(3)) + torch.ones_like(torch.ones(3), device="cuda"),
    "like, to the CPU": lambda: torch.ones_like(ones(3), device="cpu") + torch.ones(3),
    "pinned": lambda: add_one[(1,)](ones(32), torch.empty(32, pin_memory=True)),
    "numpy": lambda: (ones(3).cpu().numpy(), ones(3).numpy(force=True)),
    "gradient of a slice": lambda: (
        torch.autograd.grad((x := ones(4, requires_grad=True))[[1, 2]][1:].sum(), x)[0] + ones(4)
    ),
    "record_stream": lambda: ones(3).record_stream(torch.cuda.Stream()),
    "histc": lambda: torch.histc(ones(3, dtype=torch.int32), 2, 0, 2).is_floating_point(),
    "out_dtype": lambda: torch.mm(x := ones(2, 2).half(), x, out_dtype=torch.float32).dtype,
    "bmm": lambda: ones(2, 3, 4) @ ones(2, 4, 3) + torch.bmm(ones(2, 3, 1), ones(2, 1, 3)),
    "half fft": lambda: torch.fft.irfft(torch.fft.rfft(ones(8).half())).dtype,
}


@pytest.mark.parametrize("name", REFUSED)
def test_mixing_devices_is_refused(name):
    trace = sim.run(REFUSED[name])
    assert kinds(trace) == ["device"] and isinstance(trace.exception, RuntimeError)


@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows_runs(name):
    assert kinds(sim.run(ALLOWED[name])) == []


@pytest.mark.gpu
def test_a_gpu_refuses_and_allows_the_same():
    for program in REFUSED.values():
        with pytest.raises((RuntimeError, ValueError), match=r"device|cpu tensor"):
            program()
    for program in ALLOWED.values():
        if isinstance(result := program(), bool | torch.dtype):
            assert result == sim.run(program).result


def test_a_launch_needs_its_tensors_on_the_current_device():
    def program(current):
        with torch.cuda.device(current):
            add_one[(1,)](x := torch.ones(32, device="cuda:1"), x)

    assert kinds(sim.run(lambda: program(1))) == []
    assert sim.run(lambda: program(0)).all_findings[0].argument == "x"
    assert kinds(sim.run(lambda: ones(3) + torch.ones(3, device="cuda:1"))) == ["device"]
    assert isinstance(sim.run(lambda: ones(3).numpy()).exception, TypeError)


def test_a_launch_on_cpu_tensors_alone_is_allowed_by_default():
    launch = lambda: add_one[(1,)](torch.ones(32), torch.ones(32))  # noqa: E731
    assert kinds(sim.run(launch)) == [] and kinds(sim.run(launch, allows_cpu=False)) == ["device"]
    assert kinds(sim.run(lambda: labkit.transpose(torch.ones(3, 5)), allows_cpu=False)) == []


@pytest.mark.parametrize("is_default", [True, False])
def test_a_generators_state_is_a_seed_and_an_offset(is_default):
    def program():
        own = None if is_default else torch.Generator("cuda")
        generator = (own or torch.cuda.default_generators[0]).manual_seed(7)
        draw = lambda: torch.rand(4, device="cuda", generator=own).tolist()  # noqa: E731
        start, first = generator.get_state(), draw()
        seed, offset = (state := generator.get_state()).view(torch.int64).tolist()
        state.view(torch.int64)[1] += 8
        generator.set_state(state)
        assert (seed, generator.initial_seed(), generator.get_offset()) == (7, 7, offset + 8)
        assert draw() != first
        generator.set_state(start)
        assert draw() == first

    assert kinds(sim.run(program)) == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_on_the_gpu_with_the_same_random_numbers(reentrant):
    def gradient(call):
        torch.manual_seed(0)
        call(torch.nn.functional.dropout, x := ones(64, requires_grad=True)).sum().backward()
        return x.grad.tolist()

    trace = sim.run(lambda: gradient(partial(checkpoint, use_reentrant=reentrant)))
    assert kinds(trace) == []
    assert trace.result == sim.run(lambda: gradient(lambda function, x: function(x))).result


def test_a_fake_tensor_keeps_its_device():
    def program():
        with torch._subclasses.FakeTensorMode():
            return str((torch.empty(3, device="cuda") + 1).device)

    assert sim.run(program).result == "cuda:0"


def handed_over(order, reader):
    """A side stream makes `x`, late, and the default stream reads it."""
    x, out, side = ones(32), ones(32), torch.cuda.Stream()
    reader(x, out), add_one[(1,)](x, out), torch.cuda._sleep(1), torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        add_one[(1,)](x, x)
        order(side)
    reader(x, out)
    torch.cuda.synchronize()
    return out[0].item()


ORDERS = {
    "wait_stream": lambda side: torch.cuda.default_stream().wait_stream(side),
    "event": lambda side: side.record_event().wait(torch.cuda.default_stream()),
    "event.synchronize": lambda side: side.record_event().synchronize(),
    "stream.synchronize": lambda side: side.synchronize(),
    "synchronize": lambda side: torch.cuda.synchronize(),
    "item": lambda side: torch.empty((), device="cuda").item(),
    "cpu": lambda side: torch.empty((), device="cuda").cpu(),
}
NO_ORDERS = {
    "nothing": lambda side: None,
    "the wrong way": lambda side: side.wait_stream(torch.cuda.default_stream()),
    "the wrong stream": lambda side: torch.cuda.default_stream().synchronize(),
}
READERS = [lambda x, out: add_one[(1,)](x, out), lambda x, out: torch.add(x, 1, out=out)]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ORDERS | NO_ORDERS)
def test_streams_order_only_what_cuda_orders(name, reader):
    def program():
        return handed_over((ORDERS | NO_ORDERS)[name], reader)

    assert kinds(sim.run(program)) == ([] if name in ORDERS else ["stream-race"])
    if torch.cuda.is_available():
        assert program() == (3 if name in ORDERS else 2)


def test_streams_may_share_a_tensor_if_they_only_read_it_or_write_different_parts():
    def program():
        x, out = ones(64), ones(64)
        torch.cuda.synchronize()
        for start in range(2):
            with torch.cuda.stream(torch.cuda.Stream()):
                add_one[(1,)](x, out[start:], STRIDE=2)
                out[start::2] *= x[:32]

    assert kinds(sim.run(program)) == []


def counted_by_a_graph():
    x, total, side = ones(32), ones(32), torch.cuda.Stream()
    add_one[(1,)](x, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add_one[(1,)](x, x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total += (doubled := x * 2)
        torch.cuda.current_stream().wait_stream(side)
    seen = [x[0].item(), total[0].item()]
    for _ in range(3):
        graph.replay()
    return [*seen, x[0].item(), doubled[0].item(), total[0].item()]


def test_a_capture_runs_nothing_and_each_replay_runs_it_all():
    trace = sim.run(counted_by_a_graph)
    assert kinds(trace) == [] and trace.result == [2, 1, 5, 10, 25]
    if torch.cuda.is_available():
        assert counted_by_a_graph() == trace.result


@triton.jit
def pick(x, index, out):
    tl.store(out, tl.load(x + tl.load(index)))


def test_a_replay_is_checked():
    def program():
        x, index = ones(4), ones(1, dtype=torch.int32)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            pick[(1,)](x, index + 1, ones(1))
        graph.replay()
        index.fill_(3)
        graph.replay()

    trace = sim.run(program)
    assert kinds(trace) == ["out-of-bounds"] and len(trace.launches) == 2


def tuned(x):
    configs = [triton.Config({"N": n}) for n in (16, 32)]
    triton.autotune(configs, key=[])(add_one)[(1,)](x, torch.empty_like(x))


NOT_IN_A_CAPTURE = {
    "item": "x[0].item()",
    "cpu": "x.cpu()",
    "from the CPU": "torch.tensor([1.0], device='cuda')",
    "mask": "x[x > 0]",
    "synchronize": "torch.cuda.synchronize()",
    "autotune": "tuned(x)",
}


def captured(code):
    x = ones(32)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        eval(code, globals(), {"x": x})


@pytest.mark.parametrize("name", NOT_IN_A_CAPTURE)
def test_a_capture_refuses_to_wait_for_the_gpu(name, in_child):
    assert kinds(sim.run(lambda: captured(NOT_IN_A_CAPTURE[name]))) == ["capture"]
    if torch.cuda.is_available():
        code = f"from tests.sim.test_as_on_a_gpu import *; captured({NOT_IN_A_CAPTURE[name]!r})"
        assert "captur" in in_child(code).stderr.partition("Error")[2].lower()


def test_a_capture_allows_what_only_the_cpu_would_wait_for():
    def program():
        x, classes, graph = ones(4, requires_grad=True), ones(2).long(), torch.cuda.CUDAGraph()
        x.grad = ones(4)
        with torch.cuda.graph(graph):
            hot = torch.nn.functional.one_hot(classes, 3)
            torch.nn.utils.clip_grad_norm_([x], 1.0)
        graph.replay()
        return hot.tolist(), x.grad.tolist()

    trace = sim.run(program)
    assert kinds(trace) == [] and trace.result == ([[0, 1, 0]] * 2, pytest.approx([0.5] * 4))


def test_a_kernel_registered_for_cuda_runs():
    def negated(x):
        add_one[(1,)](x, out := torch.empty_like(x))
        return out

    def program():
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("neg", negated, "CUDA")
            library.impl("square", negated, "CUDA")  # PyTorch makes this one of other operators
            library.impl("zeros", lambda size, device, **_: torch.ones(size, device=device), "CUDA")
            (x := torch.ones(32, requires_grad=True)).square().sum().backward()
            results = [-ones(32), -x, ones(32).square(), x.grad, torch.zeros(3, device="cuda")]
        return [(each[0].item(), each.is_cuda) for each in (*results, ones(32).square())]

    trace = sim.run(program)
    assert kinds(trace) == [] and len(trace.launches) == 2
    assert trace.result == [(2, True), (-1, False), (2, True), (2, False), (1, True), (1, True)]
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::square", "AutogradCPU")


def test_a_registered_kernel_may_write_the_result_that_autograd_saves():
    def exp(x):
        add_one[(1,)](x, out := torch.empty_like(x))
        return out

    def program(loss):
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("exp", exp, "CUDA")
            loss(ones(32, requires_grad=True)).backward()

    assert kinds(sim.run(lambda: program(lambda x: x.exp().sum()))) == []
    assert kinds(sim.run(lambda: program(overwritten_later))) == ["saved-tensor"]


def test_filling_a_copy_reads_nothing_of_an_unwritten_tensor():
    def program():
        add_one[(1,)](ones(32), out := torch.empty(64, device="cuda"))
        torch.fill(out, 1)
        return out[:32].sum()

    assert kinds(sim.run(program)) == []


class Pointer:
    def __init__(self, tensor, offset):
        self.held, self.dtype = tensor, tensor.dtype
        self.data_ptr = lambda: tensor.data_ptr() + offset * tensor.itemsize


def test_any_object_with_an_address_is_a_pointer_into_its_tensor():
    def program(offset):
        x = torch.arange(32.0, device="cuda")
        add_one[(1,)](Pointer(x, offset), Pointer(out := ones(32), 31), STRIDE=-1)
        return out.tolist()

    assert sim.run(lambda: program(31)).result == list(range(1, 33))
    assert kinds(sim.run(lambda: program(30))) == ["out-of-bounds"]


def test_a_stride_set_to_zero_by_hand_leaves_its_axis_to_the_kernel():
    def run(view):
        return kinds(sim.run(lambda: add_one[(1,)](view(), ones(32))))

    assert run(lambda: ones(40)[8:].as_strided((4, 8), (0, 1))) == []
    assert run(lambda: ones(40)[9:].as_strided((4, 8), (0, 1))) == ["out-of-bounds"]
    assert run(lambda: ones(40)[:8].expand(4, 8)) == ["out-of-bounds"]


def test_a_launch_through_tritons_launcher_is_checked():
    def program(size):
        kernel, out = add_one[(1,)](ones(32), ones(32)), ones(size)
        handles = torch._C._cuda_getCurrentRawStream(0), kernel.function, kernel.packed_metadata
        kernel.run(1, 1, 1, *handles, None, None, None, ones(32), out, 32, 1)
        return out.sum().item()

    assert sim.run(lambda: program(32)).result == 64
    assert kinds(sim.run(lambda: program(31))) == ["out-of-bounds"]


class PlusOne(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        ctx.save_for_backward(out := x.detach() if in_place else torch.empty_like(x))
        add_one[(1,)](x, out)
        return out.sum()

    @staticmethod
    def backward(ctx, gradient):
        (out,) = ctx.saved_tensors
        add_one[(1,)](out, torch.empty_like(out))
        return gradient.expand(32), None


def overwritten_later(x):
    loss = (y := x.exp()).sum()
    add_one[(1,)](y, y)
    return loss


def written_beside(x):
    weights = ones(64)
    loss = (x * weights[:32]).sum()
    add_one[(1,)](weights, weights[32:])
    return loss


@pytest.mark.parametrize(
    ("loss", "is_wrong"),
    [
        (lambda x: PlusOne.apply(x.exp(), True), True),
        (overwritten_later, True),
        (lambda x: PlusOne.apply(x.exp(), False), False),
        (lambda x: PlusOne.apply(x.exp() + 0, True), False),
        (lambda x: PlusOne.apply(x.exp(), False) + 0 * written_beside(x), False),
    ],
)
def test_overwriting_what_a_backward_pass_reads_is_an_error(loss, is_wrong):
    def gradient():
        return torch.autograd.grad(loss(x := (ones(32) * 0).requires_grad_()), x)[0][0].item()

    assert kinds(sim.run(gradient)) == ["saved-tensor"] * is_wrong
    if torch.cuda.is_available():
        assert gradient() == (2 if is_wrong else 1)


def test_a_constant_that_keeps_changing_gets_a_remark():
    @triton.jit
    def batched(x, BATCH: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(x, BATCH + BLOCK)

    trace = sim.run(lambda: [batched[(1,)](ones(1), n, 2**n) for n in (3, 5, 6, 7, 9, 10)])
    (remark,) = trace.all_findings
    assert (remark.kind, remark.argument) == ("recompiles", "BATCH")


@pytest.mark.parametrize(
    ("name", "model", "sms"),
    [("l4", "L4", 58), ("NVIDIA GeForce RTX 4090", "RTX 4090", 128), ("sm_89", "RTX 4090", 128)],
)
def test_a_card_is_named_as_people_name_it(name, model, sms):
    card = sim.run(lambda: torch.cuda.get_device_properties(), arch=name).result
    assert model in card.name and (card.major, card.minor, card.multi_processor_count) == (
        8,
        9,
        sms,
    )
