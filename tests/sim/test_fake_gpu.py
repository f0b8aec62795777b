"""The fake GPU answers as a card would, and leaves nothing behind."""

import copy
import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint
from triton._C.libtriton import nvidia
from triton.runtime import JITFunction, driver
from triton.testing import do_bench, do_bench_cudagraph

import labkit
from labkit.sim.internals.fake_gpu import Observer, opened, unseen


class Log(Observer):
    def __init__(self):
        self.calls, self.findings = [], []

    def called(self, function, args, kwargs, result):
        assert not (torch.is_tensor(result) and result.is_cuda)
        self.calls.append(function)

    def report(self, findings):
        self.findings += findings


@pytest.fixture
def log():
    with opened("sm_90", log := Log()):
        yield log


def where(tensor):
    assert tensor.is_cuda != tensor.is_cpu
    assert tensor.get_device() == (tensor.device.index if tensor.is_cuda else -1)
    return str(tensor.device)


def reloaded(tensor, **options):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def on_one():
    return torch.ones(2, 3, device="cuda:1")


PLACES = {
    "cuda:0": [
        lambda: torch.zeros(3, device="cuda"),
        lambda: torch.empty(0, device="cuda"),
        lambda: torch.ones(3).cuda(),
        lambda: on_one().cuda(),
        lambda: torch.ones(3).type("torch.cuda.HalfTensor"),
        lambda: torch.rand(3, device="cuda", generator=torch.Generator(device="cuda")),
    ],
    "cuda:1": [
        lambda: torch.arange(3, device=1),
        lambda: torch.tensor([1.0], device=torch.device(1)),
        lambda: torch.as_tensor(np.ones(3), device="cuda:1"),
        lambda: torch.ones(3).to("cuda:1", torch.float16),
        lambda: torch.ones(3).to(on_one()),
        lambda: torch.ones(3).type_as(on_one()),
        lambda: torch.empty_like(on_one()),
        lambda: on_one().new_zeros(4).to(torch.int32),
        lambda: (torch.tensor(2.0) * on_one()).T[1:].max(0).indices,
        lambda: torch.cat([on_one(), on_one()]),
        lambda: on_one().to_sparse().to_dense(),
        lambda: on_one().copy_(torch.ones(3)),
        lambda: torch.vmap(torch.sum)(on_one()),
        lambda: copy.deepcopy(on_one()),
        lambda: reloaded(on_one()),
        lambda: reloaded(torch.ones(3), map_location="cuda:1"),
        lambda: torch.nn.Linear(2, 2).to(1).weight.data,
        lambda: torch.nn.BatchNorm1d(2).cuda(1).running_mean,
    ],
    "cpu": [
        lambda: torch.ones(3) + 1,
        lambda: on_one().cpu(),
        lambda: torch.empty_like(on_one(), device="cpu"),
        lambda: torch.ones(2, 3).copy_(on_one()),
        lambda: torch.arange(on_one().sum()),
        lambda: torch.ones(3).pin_memory(),
        lambda: reloaded(on_one(), map_location="cpu"),
    ],
}


@pytest.mark.parametrize(("place", "make"), [(p, m) for p, ms in PLACES.items() for m in ms])
def test_a_tensor_is_where_a_gpu_would_have_it(log, place, make):
    tensor = make()
    assert where(tensor) == place and type(tensor) is torch.Tensor
    with unseen():
        assert where(tensor) == "cpu"


def test_a_move_copies_and_staying_does_not(log):
    host, array = torch.zeros(3), np.zeros(3)
    x = host.cuda()
    for moved in (
        x.cpu(),
        x.to(1),
        torch.as_tensor(host, device=0),
        torch.asarray(array, device=0),
    ):
        moved += 1
    assert not host.any() and not x.any() and not array.any() and where(host) == "cpu"
    assert x.cuda() is x and x.to("cuda:0") is x and host.cpu() is host
    assert torch.empty(3, pin_memory=True).is_pinned() and not host.is_pinned()
    assert f"{x.half()}" == "tensor([0., 0., 0.], device='cuda:0', dtype=torch.float16)"
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        x.to("cuda:99")


def test_the_current_and_the_default_device(log):
    with torch.cuda.device(2):
        assert where(torch.ones(1, device="cuda")) == "cuda:2"
        assert driver.active.get_active_torch_device() == torch.device("cuda:2")
    with torch.cuda.device_of(on_one()):
        assert torch.accelerator.current_device_index() == 1
    with torch.device("cuda:3"):
        assert where(torch.nn.Linear(2, 2).weight) == "cuda:3"
        assert where(torch.ones(1, device="cpu")) == "cpu"
    torch.set_default_device("cuda")
    assert where(torch.ones(1)) == str(torch.get_default_device()) == "cuda:0"


def test_the_innermost_card_answers(log):
    def card():
        limits = driver.active.utils.get_device_properties(0)
        sms = torch.cuda.get_device_properties("cuda").multi_processor_count
        assert limits["multiprocessor_count"] == sms
        return driver.active.get_current_target().arch, sms, limits["max_shared_mem"]

    x = on_one()
    with opened("sm_75", inner := Log()):
        log.calls.clear()
        assert card() == (75, 40, 65_536) and not tl.target_info.cuda_capability_geq(8)
        assert where(x.sum()) == "cuda:1"
        assert inner.calls.count(torch.Tensor.sum) == 1 and not log.calls
    assert card() == (90, 132, 232_448) and torch.cuda.get_device_capability() == (9, 0)
    assert where(x) == "cuda:1"


class Doubling(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x, seen):
        ctx.seen = seen
        ctx.save_for_backward(x)
        return 2 * x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        ctx.seen += [where(grad), where(*ctx.saved_tensors), where(torch.empty(1, device="cuda"))]
        return 2 * grad, None


doubled = Doubling.apply


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_passes(log, reentrant):
    x, seen = on_one().requires_grad_(), []
    x.register_hook(lambda grad: seen.append(where(grad)))
    y = (
        doubled(x, seen)
        if reentrant is None
        else checkpoint(doubled, x, seen, use_reentrant=reentrant)
    )
    y.cpu().backward(given := torch.ones(2, 3))
    assert seen == ["cuda:1"] * 4 and torch.empty in log.calls and where(given) == "cpu"
    torch.testing.assert_close(x.grad, 2 * on_one())
    assert where(*torch.autograd.grad(doubled(x, []).sum(), x)) == "cuda:1"


def test_autocast_and_an_optimiser(log):
    model, x = torch.nn.Linear(3, 3).cuda(1), on_one()
    optimiser, before = torch.optim.Adam(model.parameters()), model.weight.clone()
    with torch.autocast("cuda"):
        y = model(x)
        assert y.dtype == torch.float16
        assert y.softmax(0).dtype == doubled(y, []).dtype == torch.float32
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
    y.sum().backward()
    optimiser.step()
    assert where(optimiser.state[model.weight]["exp_avg"]) == "cuda:1"
    torch.testing.assert_close(model.weight, before - 1e-3)


def test_the_body_of_a_custom_operator(log):
    @torch.library.custom_op("fake_gpu_test::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return torch.empty(x.shape, device=x.device).copy_(2 * x)

    twice.register_autograd(lambda ctx, grad: twice(grad))
    x = on_one().requires_grad_()
    torch.ops.fake_gpu_test.twice(x).sum().backward()
    assert log.calls.count(torch.empty) == 2 and x.grad.sum() == 12


def test_threads():
    seen = []

    def work():
        seen.append(where(torch.ones(1, device="cuda") + 1))

    with ThreadPoolExecutor(1) as pool:
        with opened("sm_90", log := Log()), torch.cuda.device(1):
            (thread := threading.Thread(target=work)).start()
            thread.join()
            pool.submit(work).result()
        assert pool.submit(torch._C._len_torch_function_stack).result() == 0
    assert seen == ["cuda:0"] * 2 and log.calls.count(torch.ones) == 2


def test_timers_run_the_work_once_and_give_no_time(log):
    runs = []
    assert math.isnan(do_bench(lambda: runs.append(1)))
    times = do_bench_cudagraph(lambda: runs.append(2), quantiles=[0.5, 0.2, 0.8])
    assert len(times) == 3 and all(map(math.isnan, times))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        runs.append(torch.cuda.is_current_stream_capturing())
    start.record()
    graph.replay()
    end.record()
    torch.cuda.synchronize()
    assert math.isnan(start.elapsed_time(end)) and runs == [1, 2, True]
    assert [finding.kind for finding in log.findings] == ["untimed"] * 3


def test_streams_memory_and_seeds(log):
    with torch.cuda.stream(side := torch.cuda.Stream()), torch.cuda.nvtx.range("side"):
        assert torch.cuda.current_stream() == side and isinstance(side, torch.cuda.Stream)
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != side
    x = torch.empty(1024, device="cuda")
    x + 1
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4096, 8192)
    torch.cuda.manual_seed(1)
    with torch.random.fork_rng([0]):
        first = torch.rand_like(x)
    assert torch.equal(first, torch.rand_like(x))
    assert isinstance(torch.default_generator, torch.Generator)
    torch.cuda.manual_seed_all(5)
    states, first = torch.cuda.get_rng_state_all(), torch.rand_like(x)
    torch.cuda.set_rng_state_all(states)
    assert torch.equal(first, torch.rand_like(x)) and torch.cuda.initial_seed() == 5
    assert torch.accelerator.memory_reserved() == torch.cuda.memory_allocated() > 0


def test_a_kernel_is_neither_interpreted_nor_really_launched(log, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    @triton.jit
    def kernel(x_ptr):
        tl.store(x_ptr, 1.0)

    assert type(kernel) is JITFunction
    with pytest.raises(RuntimeError, match="only inside a simulation"):
        kernel[(1,)](on_one())
    assert not kernel.device_caches


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_our_own_operations(log, in_a_thread):
    x = torch.randn(9, 5, device="cuda:1", requires_grad=True)
    w, rows = torch.randn(5, 3, device="cuda:1"), torch.tensor([3, 0, 3], device="cuda:1")

    def results(ops):
        y = ops.causal_conv1d(x, w)
        return [
            y,
            *torch.autograd.grad(y.sum(), x),
            ops.gather_rows(x, rows),
            ops.copy_rows(torch.zeros_like(x), [1, 2, 4], x.detach(), rows),
            ops.bincount(rows, bins=4),
            ops.cumsum(rows),
            ops.transpose(w),
        ]

    def with_a_resident_launch():
        source = torch.rand(8, 8, device="cuda")
        arguments = (copied := torch.zeros_like(source)), source, 8, 8, (8, 1), (8, 1), 8, 8
        labkit.launch_resident(labkit.ops.tiles.pointers_kernel, (1,), *arguments)
        assert torch.equal(copied, source)
        return results(labkit)

    with labkit.simulate() as trace, ThreadPoolExecutor(1) as pool:
        work = with_a_resident_launch
        ours = pool.submit(work).result() if in_a_thread else work()
    assert len(trace.launches) >= 7 and {where(each) for each in ours} == {"cuda:1"}
    torch.testing.assert_close(ours, results(labkit.reference))


def test_tritons_cublas(log):
    a, c = on_one(), torch.empty(2, 2, device="cuda:1")
    nvidia.cublas.CublasLt(torch.empty(8, device="cuda:1")).matmul(a, a, c)
    assert c.tolist() == [[3, 3], [3, 3]]


def snapshot():
    owners = [torch.cuda, torch.cuda.memory, torch.accelerator, torch.version, torch.serialization]
    owners += [
        *torch.autograd.Function.__mro__,
        threading.Thread,
        driver,
        type(triton.knobs.runtime),
    ]
    modes = torch.overrides._get_current_function_mode_stack()
    others = torch.Generator, torch.compile, do_bench.__code__, torch.get_default_device()
    return [dict(vars(owner)) for owner in owners], modes, others


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_is_left_behind(error):
    before, really_available = snapshot(), torch.cuda.is_available()
    with pytest.raises(error), opened("sm_80", Log()):
        torch.set_default_device("cuda")
        torch.cuda.set_device(2)
        x, kept = torch.ones(3), torch.cuda.is_available
        raise error
    assert snapshot() == before
    assert where(x) == where(torch.ones(1)) == "cpu" and kept() == really_available
    with opened("sm_80", Log()):
        assert where(x) == "cpu" and torch.cuda.current_device() == 0
