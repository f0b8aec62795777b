"""Python that means something else in a kernel, and the messages for common slips."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.autotuner import Autotuner

import labkit
import labkit.language as ll
from labkit.sim import run_on
from labkit.sim.internals import launches
from labkit.sim.internals.compiler import always_compiling

x = torch.ones(4)


@triton.jit
def numbers(out, yes):
    a, b = -7, 2
    pair = [-7, 2]
    c: int = -7
    big, bigger = 65536, 65536
    tl.store(out, a // b)
    tl.store(out + 1, pair[0] // pair[1])
    tl.store(out + 2, c // 2)
    tl.store(out + 3, (-7 if yes > 0 else 7) // 2)
    tl.store(out + 4, big * bigger)
    tl.store(out + 5, big.to(tl.int64) * bigger)
    KEPT: tl.constexpr = -7
    tl.store(out + 6, KEPT // 2)


def test_every_kind_of_assignment_makes_a_run_time_number(device):
    out = torch.zeros(7, dtype=torch.int64, device=device)
    with run_on(out):
        numbers[(1,)](out, 2)
    assert out.tolist() == [-3, -3, -3, -3, 0, 2**32, -4]


@triton.jit
def counts_down(out):
    step = -2
    for _ in range(10, 0, step):
        tl.atomic_add(out, 1)
    for _ in range(10, 0, -2):
        tl.atomic_add(out + 1, 1)


def test_a_negative_step_must_be_a_constant():
    out = torch.zeros(2, dtype=torch.int32)
    with pytest.warns(labkit.KernelWarning, match="no trips"), labkit.simulate() as trace:
        counts_down[(2,)](out)
    assert out.tolist() == [0, 10] and [w.kind for w in trace.warnings] == ["negative-step"]


@triton.jit
def running(out):
    tl.store(out + tl.arange(0, 4096), tl.cumsum(tl.full([4096], 1, tl.float16)))


def test_a_running_sum_of_16_bit_floats_does_not_stall():
    out = torch.zeros(4096, dtype=torch.float16)
    with labkit.simulate():
        running[(1,)](out)
    assert out[-1] == 4096


@triton.jit
def rarities(out):
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    ones = tl.full([16, 16], 1, tl.float32)
    tl.store(out, tl.sum(tl.dot(ones, ones, input_precision="bf16x3")))


def test_rarer_calls_work_and_a_launch_returns_its_kernel():
    out = torch.zeros(1)
    with labkit.simulate() as trace:
        kernel = rarities[(1,)](out)
    assert out == 16**3 and kernel.n_regs == trace.launches[0].compile().registers


def test_a_debugger_stops_in_the_kernel(in_child, tmp_path):
    script = tmp_path / "debugged.py"
    script.write_text(
        "import io, sys, labkit, triton, triton.language as tl\n"
        "@triton.jit\n"
        "def kernel():\n"
        "    i = tl.arange(0, 4) + 5\n"
        "    breakpoint()\n"
        "    i += 1\n"
        "sys.stdin = io.StringIO('print(i)\\ncontinue\\n')\n"
        "with labkit.simulate():\n"
        "    kernel[(1,)]()\n"
    )
    result = in_child(f"import runpy; runpy.run_path({str(script)!r})")
    assert "[5 6 7 8]" in result.stdout and not result.returncode, result.stderr


@triton.jit
def slips(x_ptr, SLIP: tl.constexpr):
    i = tl.arange(0, 4)
    ring = (i, i + 1)
    if SLIP == "tensor":
        tl.load(x + i)
    elif SLIP == "torch":
        tl.load(x_ptr + torch.arange(4))
    elif SLIP == "for":
        for row in ring:
            tl.store(x_ptr + i, row)
    elif SLIP == "max":
        tl.store(x_ptr + i, max(ring))
    elif SLIP == "block":
        window = ll.make_block_ptr(x_ptr, (4,), (1,), (0,), (4,), (0,))
        tl.load(window)
    else:
        start = 0
        while start < 4:
            tl.load(x_ptr + start)


@pytest.mark.parametrize(
    ("slip", "line", "words"),
    [
        ("tensor", "x + i", "from outside the kernel.*Did you mean x_ptr"),
        ("torch", "torch.arange", "uses torch.arange, but a kernel cannot call torch"),
        ("for", "for row", r"tl.static_range\(len\(ring\)\)"),
        ("max", "max(ring)", "tuple of blocks.*tl.maximum"),
        ("block", "tl.load(window)", "needs ll.load"),
        ("while", "while start", "endless loop.*never assigns to start"),
    ],
)
def test_a_slip_is_named_at_its_line(slip, line, words):
    with pytest.raises(labkit.KernelError, match=words) as caught, labkit.simulate():
        slips[(1,)](x.clone(), slip)
    assert type(caught.value) is labkit.KernelError and line in caught.value.site.text


def test_a_worker_threads_launch_is_simulated():
    out = torch.zeros(7, dtype=torch.int64)
    with labkit.simulate() as trace, ThreadPoolExecutor(1) as worker:
        worker.submit(numbers[(1,)], out, 2).result()
    assert out[0] == -3 and len(trace.launches) == 1


@triton.constexpr_function
def dawdle():
    for _ in range(500_000):
        pass


@triton.jit
def slow_to_read(out):
    for i in tl.static_range(4):
        dawdle()
        tl.store(out + i, tl.load(out + i) + 1)


def test_one_thread_compiles_while_another_simulates():
    source, target = ASTSource(slow_to_read, {"out": "*fp32"}), GPUTarget("cuda", 90, 32)
    with always_compiling(), ThreadPoolExecutor(1) as worker:
        jobs = [
            worker.submit(triton.compile, source, target, {"enable_fp_fusion": True})
            for _ in range(3)
        ]
        while not jobs[-1].done():
            with labkit.simulate(arch=None):
                slow_to_read[(1,)](out := torch.zeros(4))
            assert out.tolist() == [1] * 4
            time.sleep(0.03)
    assert all("st.global" in job.result().asm["ptx"] for job in jobs)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_in_the_book_a_launch_outside_a_simulation_says_to_add_one():
    pytest.importorskip("labkit.ui")
    with pytest.raises(RuntimeError, match=r"inside `with labkit.simulate\(\):`") as caught:
        numbers[(1,)](torch.zeros(7), 2)
    assert len(caught.value._render_traceback_()) == 1


def test_an_interrupt_at_any_line_of_catching_launches_leaves_triton_as_it_was(monkeypatch):
    # A tracer, unlike a signal, can stop a `with` just before it unlocks.
    monkeypatch.setattr(launches, "language_lock", threading.RLock())
    before = triton.JITFunction.run, Autotuner.run, ASTSource.make_ir
    watched = {launches.intercepting.__wrapped__.__code__, launches._release.__code__}

    def interrupt_at(stop):
        lines = 0

        def tracer(frame, event, _):
            nonlocal lines
            if frame.f_code not in watched:
                return None
            lines += event == "line"
            if event == "line" and lines == stop:
                raise KeyboardInterrupt
            return tracer

        sys.settrace(tracer)
        try:
            with labkit.simulate():
                return lines
        except KeyboardInterrupt:
            return lines
        finally:
            sys.settrace(None)

    for stop in range(1, 40):
        interrupt_at(stop)
        assert (triton.JITFunction.run, Autotuner.run, ASTSource.make_ir) == before
        assert not launches.interceptor()
    assert interrupt_at(0) > 5
