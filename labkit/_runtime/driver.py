"""Triton's driver: compiling, launching again, waiting, and how many programs fit."""

import contextvars
import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton import knobs

Launcher = Callable[[Sequence[int | None]], None]  # takes the addresses of the tensors


class _Compilers(ThreadPoolExecutor):
    """Also builds each kernel's launcher, which takes Triton 3.6 a run of the C compiler."""

    def submit(self, compile_kernel: Any, /, *_: Any, **__: Any) -> Future[Any]:
        def build() -> Any:
            kernel = compile_kernel()
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(build)


def compile_together(warmups: Sequence[Callable[[], None]]) -> None:
    """Call each kernel's `warmup`, with a thread for each that has to be compiled."""

    def run() -> None:
        with _Compilers() as pool, triton.AsyncCompileMode(pool):
            for warmup in warmups:
                warmup()

    contextvars.Context().run(run)  # the mode cannot be nested, and the caller may be in one


def direct_launcher(compiled: Any, programs: int, device: int, tail: Sequence[Any]) -> Launcher:
    """Launch `compiled` again on the current stream, given only its leading arguments."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    stream = triton.runtime.driver.active.get_current_stream
    runtime = knobs.runtime

    def launch(head: Sequence[int | None]) -> None:
        if getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook):
            compiled[programs, 1, 1](*head, *tail)  # a profiler is listening
        else:
            run(programs, 1, 1, stream(device), function, metadata, None, None, None, *head, *tail)

    return launch


@functools.cache
def _cuda() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


class Waiter:
    """Waits for a GPU's current stream as PyTorch would, in a fraction of the host's time."""

    def __init__(self, device: int) -> None:
        self._stream, self._event = torch.cuda.current_stream(device), torch.cuda.Event()
        self._event.record(self._stream)  # which creates it
        self._raw_stream = ctypes.c_void_p(self._stream.cuda_stream)
        self._raw_event = ctypes.c_void_p(self._event.cuda_event)
        self._device, self._marked = device, False

    def mark(self) -> None:
        """Make the next wait end here, whatever is queued in between."""
        if self._elsewhere() or _cuda().cuEventRecord(self._raw_event, self._raw_stream):
            self._event.record(self._stream)  # PyTorch changes GPU, or names the error
        self._marked = True

    def wait(self) -> None:
        marked, self._marked = self._marked, False
        if marked:
            if _cuda().cuEventSynchronize(self._raw_event):
                self._event.synchronize()
        elif self._elsewhere() or _cuda().cuStreamSynchronize(self._raw_stream):
            self._stream.synchronize()

    def _elsewhere(self) -> bool:
        return self._device != torch._C._cuda_getDevice()


def programs_per_sm(compiled: Any) -> int:
    """How many programs of a compiled kernel the driver would keep on one SM of the current GPU."""
    compiled._init_handles()
    count, metadata = ctypes.c_int(), compiled.metadata
    error = _cuda().cuOccupancyMaxActiveBlocksPerMultiprocessor(
        ctypes.byref(count),
        ctypes.c_void_p(compiled.function),
        32 * metadata.num_warps,
        ctypes.c_size_t(metadata.shared),
    )
    if error:
        raise RuntimeError(f"the CUDA driver cannot say how many programs fit (error {error})")
    return count.value
