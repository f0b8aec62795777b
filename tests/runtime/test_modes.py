"""Autocast, inference mode and torch.compile's CUDA graphs treat an operation as PyTorch's own."""

from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import labkit
from labkit import cumsum, reference

NARROW = [torch.float16, torch.bfloat16]
CUMSUMS = {
    "eager": cumsum,
    "reference": reference.cumsum,
    "operator": lambda x: torch.ops.labkit.cumsum(x, False, [0, 0]),
}


@pytest.fixture(params=["this device", "fake GPU"])
def place(request, device):
    """The test's own device, or "cuda" inside `labkit.check`."""
    with labkit.check() if request.param == "fake GPU" else nullcontext():
        yield "cuda" if request.param == "fake GPU" else device.type


@pytest.mark.parametrize("dtype", [*NARROW, torch.float64, torch.int16])
@pytest.mark.parametrize("route", CUMSUMS)
def test_cumsum_follows_autocast(place, route, dtype):
    x = torch.full((50,), 1024, dtype=dtype, device=place, requires_grad=dtype.is_floating_point)
    for cast in (place, "cpu"):
        with torch.autocast(cast):
            ours, theirs = CUMSUMS[route](x), x.cumsum(-1)
        assert_close(ours, theirs)
        assert ours.device == theirs.device
        if x.requires_grad:
            assert_close(*(torch.autograd.grad(y[-1], x) for y in (ours, theirs)))
    with torch.autocast(place):
        widens = place == "cuda" and dtype in NARROW
        assert (CUMSUMS[route](x).dtype == torch.float32) == widens
        assert not widens or CUMSUMS[route](x.repeat(2))[-1] == 102_400  # past float16's range


@pytest.mark.parametrize("route", ["repeated", "compiled", "compiled operator"])
def test_cumsum_notices_autocast_being_switched(device, route, launches):
    function = CUMSUMS["operator"] if route == "compiled operator" else cumsum
    if route != "repeated":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    x = torch.full((50,), 1024, dtype=torch.half, device=device)
    for enabled in (False, False, True, True, False):
        with torch.autocast(device.type, enabled=enabled):
            assert_close(function(x), x.cumsum(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("module", [labkit, reference])
def test_autocast_changes_no_other_operation(call, device, module, dtype):
    if call.name == "cumsum" and dtype in NARROW:
        dtype = torch.float64

    def run():
        return call(
            *(t.to(dtype) if t.is_floating_point() else t for t in call.fresh()), module=module
        )

    plain = run()
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(run(), plain, rtol=0, atol=0)


@pytest.mark.parametrize("route", ["first call", "repeat", "dispatcher"])
def test_an_inference_tensor_is_written_only_in_inference_mode(call, route, launches, device):
    if route == "repeat":
        call(*call.fresh()), call(*call.fresh())
    with torch.inference_mode():
        tensors = call.fresh()
    with torch.device(device) if route == "dispatcher" else nullcontext():
        if call.writes:
            with pytest.raises(RuntimeError, match=f"^{call.writes} is an inference tensor"):
                call(*tensors)
            assert_close(tensors, call.fresh())
        with torch.inference_mode(bool(call.writes)):
            assert_close(call(*tensors), call.expected())


def test_host_indices_are_traced_to_an_operator_that_cuda_graphs_leave_out():
    def gather(src, rows):
        return labkit.gather_rows(src, rows)

    for where, left_out in (("cpu", True), ("cuda", False)):
        with torch._subclasses.FakeTensorMode():
            inputs = torch.empty(5, 3, device="cuda"), torch.empty(2, dtype=int, device=where)
            graph = make_fx(gather)(*inputs).graph
        (op,) = (node.target for node in graph.nodes if "gather_rows" in str(node.target))
        assert (torch.Tag.cudagraph_unsafe in op.tags) == left_out


@pytest.mark.gpu
def test_host_indices_under_reduce_overhead(call):
    if all(tensor.is_floating_point() for tensor in call.tensors.values()):
        pytest.skip("it takes no indices")

    def model(*tensors, module=labkit):
        return call(*(t * 2 if t.is_floating_point() else t for t in tensors), module=module) + 1

    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for step in range(5):  # a warm-up, a recording, and replays with other indices
        tensors = dict(zip(call.tensors, call.fresh(), strict=True))
        for name, tensor in tensors.items():
            if not tensor.is_floating_point():
                tensors[name] = tensor.cpu().roll(0 if name == "cu_seqlens" else step)
        wanted = [tensors[name].requires_grad_() for name in call.differentiable]
        results = compiled(*tensors.values()), model(*tensors.values(), module=reference)
        assert_close(*results)
        if wanted:
            assert_close(*(torch.autograd.grad(y.square().sum(), wanted) for y in results))
