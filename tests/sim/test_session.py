"""The one way in: every preset gives a kernel the same verdict, and nested uses report outwards."""

import gc
import weakref
from contextlib import suppress

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit import sim
from labkit.sim.findings import KINDS
from labkit.sim.internals.fake_gpu import lifetime, mode, self_test
from labkit.sim.internals.patching import Patch

pytestmark = pytest.mark.filterwarnings("ignore::labkit.KernelWarning")


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


def doubled(x, n=None):
    out = torch.empty_like(x)
    double[(triton.cdiv(x.numel(), 16),)](x, out, n or x.numel(), 16)
    return out


def kinds(trace):
    return [finding.kind for finding in trace.all_findings]


def test_run_gives_the_result_and_never_raises():
    trace = sim.run(lambda: doubled(torch.ones(10, device="cuda")))
    assert trace.result.eq(2).all() and trace.exception is None and not trace.all_findings

    trace = sim.run(lambda: doubled(torch.ones(10, device="cuda"), 11))
    (found,) = trace.all_findings
    assert (found.kind, found.severity, found.kernel) == ("out-of-bounds", "error", "double")
    assert (found.argument, found.index, found.programs) == ("x", (10,), (0,))
    assert trace.exception.finding is found and "tl.load" in found.site.text

    assert isinstance(sim.run(lambda: 1 / 0).exception, ZeroDivisionError)


@pytest.mark.parametrize("inner", [labkit.simulate, labkit.check])
def test_a_nested_use_reports_to_the_outer_one_even_if_its_error_is_caught(inner):
    def program():
        with suppress(labkit.KernelError), inner() as own:
            doubled(torch.ones(10, device="cuda"))
            doubled(torch.ones(10, device="cuda"), 11)
        return own

    trace = sim.run(program)
    assert kinds(trace) == kinds(trace.result) == ["out-of-bounds"] and len(trace.launches) == 2


def test_simulate_inside_a_check_checks_no_less():
    def program():
        with labkit.simulate():
            doubled(torch.empty(10, device="cuda"))

    assert kinds(sim.run(program)) == ["unwritten-read"]


def test_labkits_own_calls_report_to_the_session_around_them():
    trace = sim.run(lambda: labkit.transpose(torch.ones(3, 5)))
    assert len(trace.launches) == 1 and trace.result.shape == (5, 3)


@triton.jit
def leaves_early(out, HOW: tl.constexpr):
    for i in range(4):
        if HOW == "break":
            break
        if HOW == "continue":
            continue
        if HOW == "return":
            return
        tl.store(out + i, 1.0)


@pytest.mark.parametrize("how", ["break", "continue", "return"])
@pytest.mark.parametrize("preset", [labkit.simulate, labkit.check])
def test_what_the_compiler_refuses_is_refused_by_every_preset(preset, how):
    with preset():
        leaves_early[(1,)](torch.ones(4), "never")
        with pytest.raises(triton.CompilationError) as error:
            leaves_early[(1,)](torch.ones(4), how)
    assert error.value.finding.kind == "compile"
    assert error.value.site.text == ("for i in range(4):" if how == "return" else how)


def test_a_check_lets_go_of_old_launches_and_their_tensors():
    with labkit.check(max_record=2**16) as trace:
        alive = weakref.WeakSet()
        for _ in range(40):
            alive.add((x := torch.ones(1024, device="cuda")).untyped_storage())
            double[(1,)](x, x, 1024, 1024)
        gc.collect()
        assert len(trace.launches) == 40 and 2 <= len(alive) <= 4
    assert trace.launches[-1].accesses and trace.launches[0].grid == (1,)
    with pytest.raises(AttributeError, match="max_record=None"):
        trace.launches[0].accesses  # noqa: B018


class GpuOnly(torch.autograd.Function):
    """As real libraries do, it has a path for the CPU. Only its backward kernel overruns."""

    @staticmethod
    def forward(_, x):
        return x * 2, x * 3

    @staticmethod
    def backward(_, first, second):
        if not (first.is_cuda and second.is_cuda):
            return first * 2 + second * 3
        return doubled(first.contiguous(), 11)


BOUND_EARLY = GpuOnly.apply
BACKWARDS = {
    "backward": lambda x: GpuOnly.apply(x)[0].sum().backward(),
    "bound early": lambda x: (BOUND_EARLY(x)[0] * 2).mean().backward(),
    "grad": lambda x: torch.autograd.grad(GpuOnly.apply(x)[1].sum(), x),
    "through the CPU": lambda x: GpuOnly.apply(x)[0].cpu().sum().backward(),
}


@pytest.mark.parametrize("how", BACKWARDS)
def test_a_backward_pass_takes_the_gpus_path(how):
    trace = sim.run(lambda: BACKWARDS[how](torch.ones(10, device="cuda", requires_grad=True)))
    assert kinds(trace) == ["out-of-bounds"]


def test_a_private_name_that_is_gone_is_an_error_at_once(monkeypatch):
    with pytest.raises(RuntimeError, match=r"does not work with PyTorch.*has no _gone"):
        Patch({(torch.autograd, "_gone"): None})
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    with pytest.raises(RuntimeError, match="has no _engine_run_backward"), labkit.check():
        pass
    assert not torch.cuda.is_available() or torch.version.cuda


def test_a_hook_that_no_longer_acts_is_an_error_at_once(monkeypatch):
    monkeypatch.delitem(mode.WRAPPERS, (torch.autograd, "_engine_run_backward"))
    with pytest.raises(RuntimeError, match="does not reach into a backward pass"):
        self_test.run_once.__wrapped__(lifetime._opened)


def test_the_manual_has_every_kind_of_finding_with_its_severity(request):
    manual = (request.config.rootpath / "docs/check.md").read_text()
    for kind, severity in KINDS.items():
        assert f"| `{kind}` | {severity.replace('unchecked', 'not checked')}" in manual
