"""Catches `kernel[grid](...)` on its way to the GPU driver."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial, partialmethod
from types import CodeType
from typing import Any

import torch
from triton.compiler import ASTSource
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, KernelInterface

from labkit.sim.internals.autotuner import TunedCall
from labkit.sim.internals.patching import Patch, Replacements, despite_interrupt

__tracebackhide__ = True  # pytest is to show the program's own lines
# Interpreting rewires `triton.language` for the whole process, and widgets have a thread of
# their own. Whoever interprets or compiles holds this.
language_lock = threading.RLock()

Handler = Any  # it has the two methods that `Calls` has
_handlers: dict[int, list[Handler]] = {}  # by thread, innermost last
_open_to_all: list[Handler] = []
_patches: list[Patch] = []  # the one that is in place, while there is any handler


class PlainError(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through Triton, which would only hide it."""
        return f"\x1b[31m{type(self).__name__}\x1b[0m: {self}".splitlines()


class LaunchError(PlainError, TypeError):
    """The grid or the arguments of `kernel[grid](...)` are mistyped."""


@contextmanager
def intercepting(handler: Handler, other_threads: bool = False) -> Iterator[None]:
    """Send this thread's launches to `handler`.

    With `other_threads`, it also takes launches on CPU tensors from threads that have no handler.
    """
    thread = threading.get_ident()
    try:
        with language_lock:
            _handlers.setdefault(thread, []).append(handler)
            _open_to_all.extend([handler] * other_threads)
            if not _patches:
                reading = ASTSource.make_ir.__code__
                methods = {at: partialmethod(each, getattr(*at)) for at, each in _WRAPPERS.items()}
                _patches.append(Patch(methods))
                _patches[0].apply()
                _await_compiles_under_way(reading)
        yield
        _release(handler, thread)  # if Ctrl-C comes before the `finally`, this has been done
    finally:
        despite_interrupt(partial(_release, handler, thread))


def _await_compiles_under_way(reading: CodeType) -> None:
    """Wait for any compile that another thread began before the patch, and so without the lock."""
    while any(
        frame.f_code is reading
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(top)
    ):
        time.sleep(0.005)


def _release(handler: Handler, thread: int) -> None:
    with language_lock:
        for stack in (_handlers.get(thread, []), _open_to_all):
            stack[:] = [each for each in stack if each is not handler]
        if not _handlers.get(thread):
            _handlers.pop(thread, None)
        if not _handlers:
            for patch in _patches:
                patch.restore()
            _patches.clear()


class Calls:
    """A handler that runs nothing, and lists what it was asked to."""

    def __init__(self) -> None:
        self.launches: list[tuple[Any, tuple[int, ...], dict[str, Any]]] = []
        self.tuned: list[TunedCall] = []

    def launch(self, kernel: Any, grid: Any, arguments: dict[str, Any]) -> None:
        """The arguments come by name. The grid is None if the kernel is only to be compiled."""
        self.launches.append((kernel, grid, arguments))

    def tune(self, call: TunedCall) -> None:
        """Called in place of `launch` for a `@triton.autotune` kernel."""
        self.tuned.append(call)


def recorded(function: Callable[[], object]) -> Calls:
    """The launches that `function` asks for. None of them runs."""
    with intercepting(calls := Calls()):
        function()
    return calls


def interceptor() -> Handler | None:
    stack = _handlers and _handlers.get(threading.get_ident())
    return stack[-1] if stack else None


def open_to_all() -> Handler | None:
    """The handler that takes launches on CPU tensors from threads that have none."""
    return next(reversed(_open_to_all), None)


def _handler_for(args: Sequence[Any], kwargs: dict[str, Any]) -> Handler | None:
    if own := interceptor():
        return own
    tensors = [getattr(value, "base", value) for value in (*args, *kwargs.values())]
    with torch._C.DisableTorchFunction():  # a fake GPU's tensors claim to be elsewhere
        on_cpu = {tensor.is_cpu for tensor in tensors if hasattr(tensor, "is_cpu")}
    return open_to_all() if on_cpu == {True} else None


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


def _run(self: Any, original: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    handler = _handler_for(args, kwargs)
    if handler is None:
        with language_lock:
            return original(self, *args, grid=grid, warmup=warmup, **kwargs)
    for hook in self.pre_run_hooks:
        hook(*args, **kwargs)
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in self.arg_names}
    try:
        bound = self.signature.bind(*args, **kwargs)
    except TypeError as error:
        missing = [name for name in self.arg_names[len(args) :] if name not in kwargs]
        slips = [(n, meant) for n in options for meant in get_close_matches(n, missing, 1)]
        hint = "".join(f". Did you mean {meant} for {name}?" for name, meant in slips[:1])
        call = f"{self.__name__}({', '.join(self.arg_names)})"
        raise LaunchError(f"{call}: {error}{hint}") from None
    bound.apply_defaults()
    if warmup:
        grid = None
    elif callable(grid):
        grid = grid(dict(bound.arguments))
    try:
        return handler.launch(self, grid, bound.arguments | options)
    except Exception as error:
        raise _without_our_frames(error) from error.__cause__


def _run_tuned(self: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    handler = _handler_for(args, kwargs)
    if handler is None:
        return original(self, *args, **kwargs)
    try:
        if slip := (call := TunedCall(self, args, kwargs)).slip():
            raise LaunchError(slip)
        return handler.tune(call)
    except Exception as error:
        raise _without_our_frames(error) from error.__cause__


def _without_our_frames(error: Exception) -> Exception:
    """An error that names the kernel's own line needs no traceback, which would only hide that."""
    return error.with_traceback(None) if hasattr(error, "site") else error


def _make_ir(self: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The compiler reads a kernel through `triton.language`, so no launch may be interpreting."""
    with language_lock:
        return original(self, *args, **kwargs)


def _call(self: Any, original: Any, /, *_: Any, **__: Any) -> None:
    raise RuntimeError(f"a kernel is launched with a grid, as in {self.__name__}[(4,)](...)")


# They are bound with `partialmethod`, which adds no frame to the user's traceback.
_WRAPPERS: Replacements = {
    (JITFunction, "__call__"): _call,
    (JITFunction, "run"): _run,
    (Autotuner, "run"): _run_tuned,
    (ASTSource, "make_ir"): _make_ir,
}
