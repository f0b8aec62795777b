"""Catches `kernel[grid](...)` on its way to the GPU driver."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from triton.compiler import ASTSource
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, KernelInterface

from labkit._triton.tuning import TunedCall

# Called with the kernel, its grid (None if it is only to be compiled) and its arguments by name.
Handler = Callable[[Any, Any, dict[str, Any]], Any]

# Interpreting rewires `triton.language` for the whole process, and widgets have a thread of
# their own. Whoever interprets or compiles holds this.
language_lock = threading.RLock()

_handlers: dict[int, list[Handler]] = {}  # by thread, innermost last
_open_to_all: list[Handler] = []
_originals: dict[Any, Any] = {}


def intercept(handler: Handler, other_threads: bool = False) -> None:
    """Send this thread's launches to `handler` until `release`.

    With `other_threads`, it also takes launches on CPU tensors from threads that have no handler.
    """
    try:
        with language_lock:
            _handlers.setdefault(threading.get_ident(), []).append(handler)
            _open_to_all.extend([handler] * other_threads)
            if not _originals:
                for (owner, name), replacement in _REPLACEMENTS.items():
                    _originals[owner, name] = getattr(owner, name)
                    setattr(owner, name, replacement)
                _await_compiles_under_way()
    except KeyboardInterrupt:
        release(handler)
        raise


def _await_compiles_under_way() -> None:
    """One that another thread began before `_make_ir` was in place holds no lock."""
    reading = _originals[ASTSource, "make_ir"].__code__
    while any(
        frame.f_code is reading
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(top)
    ):
        time.sleep(0.005)


def release(handler: Handler) -> None:
    try:
        _release(handler)
    except KeyboardInterrupt:
        _release(handler)
        raise


def _release(handler: Handler) -> None:
    """It can be stopped anywhere, and called again."""
    with language_lock:
        for stack in (_handlers.get(threading.get_ident(), []), _open_to_all):
            if handler in stack:
                stack.remove(handler)
        if not _handlers.get(threading.get_ident()):
            _handlers.pop(threading.get_ident(), None)
        if not _handlers:
            for (owner, name), original in _originals.items():
                setattr(owner, name, original)
            _originals.clear()


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    intercept(handler)
    try:
        yield
    finally:
        release(handler)


def interceptor() -> Handler | None:
    stack = _handlers and _handlers.get(threading.get_ident())
    return stack[-1] if stack else None


def _handler_for(args: Sequence[Any], kwargs: dict[str, Any]) -> Handler | None:
    if own := interceptor():
        return own
    tensors = [getattr(value, "base", value) for value in (*args, *kwargs.values())]
    with torch._C.DisableTorchFunction():  # a stand-in GPU's tensors claim to be elsewhere
        on_cpu = {tensor.is_cpu for tensor in tensors if hasattr(tensor, "is_cpu")}
    return next(reversed(_open_to_all), None) if on_cpu == {True} else None


def jit_function(kernel: Any) -> Any:
    """The `@triton.jit` function under any `@triton.autotune` and `@triton.heuristics`."""
    inner = kernel
    while isinstance(inner, KernelInterface) and not isinstance(inner, JITFunction):
        inner = inner.fn
    if not isinstance(inner, JITFunction):
        raise TypeError(
            f"kernel={kernel!r} must be a function decorated with @triton.jit "
            "(and TRITON_INTERPRET must not be set)"
        )
    return inner


def _original(owner: Any, name: str) -> Any:
    """Another thread may have put it back since this one looked it up."""
    with language_lock:
        return _originals.get((owner, name), getattr(owner, name))


def _run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    handler = _handler_for(args, kwargs)
    if handler is None:
        with language_lock:
            return _original(JITFunction, "run")(self, *args, grid=grid, warmup=warmup, **kwargs)
    for hook in self.pre_run_hooks:
        hook(*args, **kwargs)
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in self.arg_names}
    try:
        bound = self.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{self.__name__}({', '.join(self.arg_names)}): {error}") from None
    bound.apply_defaults()
    if warmup:
        grid = None
    elif callable(grid):
        grid = grid(dict(bound.arguments))
    try:
        return handler(self, grid, bound.arguments | options)
    except Exception as error:
        if hasattr(error, "site"):  # it names the kernel's own line, and our frames would hide that
            raise error.with_traceback(None) from None
        raise


def _run_tuned(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Unless the handler can `tune`, take the first configuration that survives pruning."""
    __tracebackhide__ = True
    handler = _handler_for(args, kwargs)
    if handler is None:
        return _original(Autotuner, "run")(self, *args, **kwargs)
    call = TunedCall(self, args, kwargs)
    return handler.tune(call) if hasattr(handler, "tune") else call.run(call.configs[0])


def _make_ir(self: Any, *args: Any, **kwargs: Any) -> Any:
    """The compiler reads a kernel through `triton.language`, so no launch may be interpreting."""
    with language_lock:
        return _original(ASTSource, "make_ir")(self, *args, **kwargs)


_REPLACEMENTS = {
    (JITFunction, "run"): _run,
    (Autotuner, "run"): _run_tuned,
    (ASTSource, "make_ir"): _make_ir,
}
