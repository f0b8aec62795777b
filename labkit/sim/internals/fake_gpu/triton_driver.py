"""Triton's side of the fake GPU: a driver that asks `torch.cuda`, and timers that give NaN."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.testing
from triton import knobs, runtime
from triton._C.libtriton import nvidia
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import ASTSource

from labkit.sim.internals.fake_gpu import devices, streams
from labkit.sim.internals.fake_gpu.state import index_or_current, report, selected, timed
from labkit.sim.internals.patching import Patch, Replacements, wrapped

__tracebackhide__ = True  # pytest is to show the program's own lines


class _Utils:
    def get_device_properties(self, device: int) -> dict[str, int]:
        card: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": card.regs_per_multiprocessor,
            "multiprocessor_count": card.multi_processor_count,
            "warpSize": card.warp_size,
            "sm_clock_rate": card.clock_rate,
            "mem_clock_rate": card.memory_clock_rate,
            "mem_bus_width": card.memory_bus_width,
        }

    def set_printf_fifo_size(self, size: int) -> None:
        """The simulator prints at once."""


class _Cublas:
    """Triton's binding of cuBLAS, which its tutorials compare with. `b` comes transposed."""

    def __init__(self, workspace: torch.Tensor) -> None:
        pass

    def matmul(self, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> None:
        c.copy_(a.float() @ b.float().T)


def _refuse_direct_launch() -> None:
    report(
        "unsupported",
        "A compiled kernel is launched directly, as Inductor's code does, and the simulator "
        "follows only `kernel[grid](...)`.",
        "Launch its @triton.jit function that way, with its block sizes as arguments.",
    )


def _unless_for_inductor(initialise: Any, *args: Any, **kwargs: Any) -> None:
    """Inductor compiles its kernels itself, and has a launcher of its own."""
    if sys._getframe(2).f_globals["__name__"].startswith("torch._inductor"):
        _refuse_direct_launch()
    initialise(*args, **kwargs)


def _timing(work: Any, *args: Any, **kwargs: Any) -> Any:
    with Patch({(selected, "is_timing"): True}):
        return work(*args, **kwargs)


class _Driver(CudaDriver):
    utils = _Utils()
    get_device_capability = staticmethod(torch.cuda.get_device_capability)
    get_current_device = staticmethod(index_or_current)
    set_current_device = staticmethod(devices.set_device)

    def __init__(self) -> None:
        """Triton's own driver would load the CUDA library here."""

    @property
    def launcher_cls(self) -> Any:
        _refuse_direct_launch()

    def get_current_stream(self, device: int | None = None) -> int:
        # A real launch asks this first. If it went on, its kernel would remember our target.
        if sys._getframe(1).f_globals["__name__"] == "triton.runtime.jit":
            raise RuntimeError("a fake GPU can launch a kernel only inside a simulation")
        return int(torch.cuda.current_stream(device).cuda_stream)

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.int32, device="cuda")

    def run_once(
        self,
        name: str,
        work: Callable[[], object],
        grad_to_none: Sequence[torch.Tensor] | None,
        quantiles: Sequence[float] | None,
        return_mode: str,
    ) -> float | list[float]:
        """NaN, in the shape that the timer would have given its times."""
        for tensor in () if grad_to_none is None else grad_to_none:
            tensor.grad = None
        timed(name)
        streams.synchronize()
        _timing(work)
        streams.synchronize()
        if quantiles is not None:
            return math.nan if len(quantiles) == 1 else [math.nan] * len(quantiles)
        return [math.nan] if return_mode == "all" else math.nan


# Programs import the timers by name, so it is their code that is replaced. It then runs with the
# defaults and the globals of `triton.testing`, which has `runtime` too.
def _do_bench(
    fn: Any, warmup: int, rep: int, grad_to_none: Any, quantiles: Any, return_mode: str
) -> Any:
    return runtime.driver.active.run_once("do_bench", fn, grad_to_none, quantiles, return_mode)


def _do_bench_cudagraph(
    fn: Any, rep: int, grad_to_none: Any, quantiles: Any, return_mode: str
) -> Any:
    driver = runtime.driver.active
    return driver.run_once("do_bench_cudagraph", fn, grad_to_none, quantiles, return_mode)


def replacements() -> Replacements:
    driver = _Driver()
    never = property(lambda _: False, lambda _, value: None, lambda _: None)
    found = {
        (runtime.driver, "_active"): driver,
        (runtime.driver, "_default"): driver,
        (type(knobs.runtime), "interpret"): never,
        **wrapped({(ASTSource, "__init__"): _unless_for_inductor}),
        **wrapped({(triton.testing.Mark, "run"): _timing}),  # that of perf_report
        (nvidia.cublas, "CublasLt"): _Cublas,
    }
    for ours in (_do_bench, _do_bench_cudagraph):
        for name in (ours.__name__[1:], ours.__name__[1:] + "_proton"):
            if timer := getattr(triton.testing, name, None):
                found[timer, "__code__"] = ours.__code__
    return found
