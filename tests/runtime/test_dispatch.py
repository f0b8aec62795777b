"""Inside PyTorch, every operation gives the answer or refuses by name."""

import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint

import labkit
import labkit.dropin.varlen  # it registers an operator
import labkit.language as ll
from labkit import doctor
from labkit._runtime import indices

HAS_JIT_TRACE = hasattr(torch.jit, "trace")  # PyTorch 2.16 has removed it


def leaves(call):
    tensors = dict(zip(call.tensors, call.fresh(), strict=True))
    return tensors.values(), [tensors[name].requires_grad_() for name in call.differentiable]


def first_float(tensors):
    position = next(i for i, tensor in enumerate(tensors) if tensor.is_floating_point())
    return position, lambda value: [*tensors[:position], value, *tensors[position + 1 :]]


def test_a_lazy_zero_gradient(differentiable_call):
    tensors, wanted = leaves(differentiable_call)
    for grad in torch.autograd.grad(differentiable_call(*tensors).sgn().sum(), wanted):
        assert not grad.any()


def test_a_lazily_negated_or_batched_gradient(differentiable_call):
    tensors, wanted = leaves(differentiable_call)
    ours, theirs = differentiable_call(*tensors), differentiable_call.expected(*tensors)
    seeds = torch.randn(2, *ours.shape, device=ours.device)
    for seed, batched in ((torch._neg_view(seeds[0]), False), (seeds, True)):
        options = {"retain_graph": True, "is_grads_batched": batched}
        assert_close(*(torch.autograd.grad(y, wanted, seed, **options) for y in (ours, theirs)))


def test_a_lazy_zero_as_any_argument_that_is_read(call):
    for position, (name, tensor) in enumerate(call.tensors.items()):
        if tensor.is_floating_point() and name != call.writes:
            lazy, real = call.fresh(), call.fresh()
            lazy[position] = torch._efficientzerotensor(tensor.shape, device=tensor.device)
            real[position].zero_()
            assert_close(call(*lazy), call.expected(*real))


@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, lambda t: TwoTensor(t, t.clone())])
def test_a_wrapper_as_any_argument(call, wrap, monkeypatch):
    monkeypatch.setattr(AsyncCollectiveTensor, "trigger_wait", lambda self: self.elem)
    for position, name in enumerate(call.tensors):
        tensors, expected = call.fresh(), call.fresh()
        wrapped = [*tensors[:position], wrap(tensors[position]), *tensors[position + 1 :]]
        result = call(*wrapped)
        if call.writes == "ring" != name and isinstance(result, TwoTensor):
            result, tensors[1] = result.a, expected[1]  # its second half took a second step
        inner = getattr(result, "a", getattr(result, "elem", result))
        assert_close((inner, tensors), (call.expected(*expected), expected))


@pytest.mark.parametrize("options", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}])
def test_a_traced_graph_has_the_kernel(call, options):
    graph = make_fx(lambda *tensors: call(*tensors), **options)(*call.fresh())
    assert f"labkit.{call.name}" in graph.code
    tensors = [t + 1 if t.is_floating_point() else t for t in call.fresh()]
    copies = [tensor.clone() for tensor in tensors]
    assert_close((graph(*tensors), tensors), (call.expected(*copies), copies))


def test_a_function_mode_sees_the_operator(call):
    class Listener(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            heard.append(str(function))
            return function(*args, **kwargs or {})

    heard, tensors = [], call.fresh()
    with Listener():
        result = call(*tensors)
    assert f"labkit.{call.name}.default" in heard
    assert_close(result, call.expected())


@pytest.mark.parametrize("policy", ["MUST_SAVE", "MUST_RECOMPUTE"])
def test_selective_checkpointing(differentiable_call, policy):
    def contexts():
        chosen = getattr(checkpoint.CheckpointPolicy, policy)
        return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: chosen)

    def block(*tensors):
        return differentiable_call(*tensors).square()

    tensors, wanted = leaves(differentiable_call)
    ours = checkpoint.checkpoint(block, *tensors, use_reentrant=False, context_fn=contexts)
    theirs = differentiable_call.expected(*tensors).square()
    assert_close(*((y, torch.autograd.grad(y.sum(), wanted)) for y in (ours, theirs)))


@pytest.mark.parametrize("bytes_left", [0, 4])
def test_a_freed_storage_as_any_argument(call, bytes_left):
    for position, name in enumerate(call.tensors):
        tensors = call.fresh()
        tensors[position].untyped_storage().resize_(bytes_left)
        with pytest.raises(ValueError, match=f"^{name} has shape .* freed"):
            call(*tensors)


def test_a_storage_freed_before_the_backward(device):
    x = torch.ones(5, 4, device=device)
    y = labkit.causal_conv1d(x, torch.ones(2, device=device, requires_grad=True))
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"x has shape .* freed"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_transforms_are_refused_by_name(call):
    tensors = call.fresh()
    position, replacing = first_float(tensors)
    x = tensors[position]

    def function(value):
        return call(*replacing(value)).sum()

    def forward_mode():
        with forward_ad.dual_level():
            function(forward_ad.make_dual(x, x.clone()))

    for attempt, words in [
        (lambda: torch.vmap(function)(torch.stack([x, x])), "vmap"),
        (lambda: torch.func.grad(function)(x), "torch.func|no backward"),
        (lambda: torch.func.jvp(function, (x,), (x.clone(),)), "torch.func"),
        (lambda: torch.func.functionalize(function)(x), "torch.func"),
        (forward_mode, "forward-mode"),
        *([(lambda: torch.jit.trace(function, x), "torch.jit.trace")] if HAS_JIT_TRACE else []),
    ]:
        with pytest.raises(
            (NotImplementedError, ValueError), match=f"labkit.{call.name} .*({words})"
        ):
            attempt()
    assert_close(tensors, call.fresh())


def test_a_transform_may_surround_a_call_that_it_does_not_touch(device):
    x = torch.ones(3, device=device)
    assert torch.vmap(lambda v: v * labkit.cumsum(x))(x.expand(2, 3)).tolist() == [[1, 2, 3]] * 2
    assert torch.func.grad(lambda v: v @ labkit.cumsum(x))(x).tolist() == [1, 2, 3]


def test_opcheck_of_the_backward_operators(device):
    """Each of the other thirteen is checked with its operation."""
    x, weight, rows = (torch.randn(shape, device=device) for shape in ((5, 4), (4, 3), (3, 4)))
    state, index = torch.randn(2, 4, device=device), torch.tensor([1, 1, 0], device=device)
    for op, arguments in [
        (torch.ops.labkit.sum_rows, (rows.requires_grad_(), index, None, 4)),
        (torch.ops.labkit.causal_conv1d_backward, (x, weight, None, state, None, x, state, True)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("labkit::")}
    assert len(names) == 15


def test_graphs_share_their_pinned_indices_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(indices, "_pinned", torch.clone)
    monkeypatch.setattr(indices, "_captured", {})
    monkeypatch.setattr(indices, "_MOST_CAPTURED", 64)
    kept = [indices._pinned_for_graphs(torch.arange(4)) for _ in range(10)]
    assert all(tensor is kept[0] for tensor in kept)
    assert indices._pinned_for_graphs(torch.arange(1, 5)).tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="in a CUDA tensor"):
        indices._pinned_for_graphs(torch.arange(1))


def test_rocm_gets_one_refusal(call, launches, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match="need an NVIDIA GPU") as refusal:
        call(*call.fresh())
    assert not launches and doctor._gpu().fix == str(refusal.value)


@triton.jit
def waits(flag_ptr):
    ll.wait(flag_ptr, acquire=False)


@triton.jit
def counts(out_ptr):
    tl.store(out_ptr + tl.arange(0, 4), ll.shared_bins(4, tl.int32).read())


@pytest.mark.parametrize("kernel", [waits, counts])
def test_inline_ptx_is_refused_before_amds_compiler_sees_it(kernel):
    source = triton.compiler.ASTSource(kernel, {kernel.arg_names[0]: "*i32"})
    with pytest.raises(triton.CompilationError) as error:
        triton.compile(source, triton.backends.compiler.GPUTarget("hip", "gfx942", 64))
    cause = error.value
    while cause.__cause__:
        cause = cause.__cause__
    assert "NVIDIA GPUs only" in str(cause)


@pytest.mark.gpu
def test_ten_graphs_pin_their_host_indices_once():
    src, graphs = torch.randn(9, 4, device="cuda"), [torch.cuda.CUDAGraph() for _ in range(10)]
    labkit.gather_rows(src, [8, 2, 7])
    before = len(indices._captured)
    for graph in graphs:
        with torch.cuda.graph(graph):
            out = labkit.gather_rows(src, [8, 2, 7])
    del graphs[:-1]
    graph.replay()
    assert torch.equal(out, src[[8, 2, 7]]) and len(indices._captured) == before + 1


@pytest.mark.gpu
def test_as_a_threads_first_cuda_call(in_child):
    result = in_child(
        """
        import torch, labkit
        from concurrent.futures import ThreadPoolExecutor
        from labkit.ops.tiles import pointers_kernel

        x, y = torch.randn(2, 64, 64, device="cuda")
        arguments = y, x, 64, 64, (64, 1), (64, 1), 64, 64
        for work in (
            lambda: labkit.copy_tiles(y, x, addressing="descriptor"),
            lambda: labkit.resident_programs(pointers_kernel, *arguments),
            lambda: labkit.launch_resident(pointers_kernel, (1,), *arguments),
            lambda: labkit.copy_tiles(y, x),
        ):
            for _ in range(3):
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(work).result()
        print(torch.equal(x, y))
        """
    )
    assert result.stdout.strip() == "True", result.stderr
