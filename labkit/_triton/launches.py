"""Catches `kernel[grid](...)` on its way to the GPU driver."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, KernelInterface

# Called with the kernel, its grid (None if it is only to be compiled) and its arguments by name.
Handler = Callable[[Any, Any, dict[str, Any]], Any]

# Interpreting rewires `triton.language` for the whole process, and widgets have a thread of
# their own. Whoever interprets or compiles holds this.
language_lock = threading.RLock()

_handlers: dict[int, list[Handler]] = {}  # by thread, innermost last
_originals: dict[Any, Any] = {}


def intercept(handler: Handler) -> None:
    """Send this thread's launches to `handler` until `release`."""
    with language_lock:
        if not _handlers:
            for owner, run in ((JITFunction, _run), (Autotuner, _run_untuned)):
                _originals[owner], owner.run = owner.run, run
        _handlers.setdefault(threading.get_ident(), []).append(handler)


def release() -> None:
    with language_lock:
        stack = _handlers[threading.get_ident()]
        stack.pop()
        if not stack:
            del _handlers[threading.get_ident()]
        if not _handlers:
            for owner, run in _originals.items():
                owner.run = run


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    intercept(handler)
    try:
        yield
    finally:
        release()


def interceptor() -> Handler | None:
    stack = _handlers and _handlers.get(threading.get_ident())
    return stack[-1] if stack else None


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


def _run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    handler = interceptor()
    if handler is None:
        with language_lock:
            return _originals[JITFunction](self, *args, grid=grid, warmup=warmup, **kwargs)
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


def _run_untuned(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Take the first configuration that survives pruning. Nothing is timed or remembered."""
    __tracebackhide__ = True
    if interceptor() is None:
        return _originals[Autotuner](self, *args, **kwargs)
    self.nargs = dict(zip(self.arg_names, args, strict=False))
    try:
        config = (self.prune_configs(kwargs) if len(self.configs) > 1 else self.configs)[0]
        if config.pre_hook is not None:
            config.pre_hook(self.nargs | kwargs | config.all_kwargs())
        self.best_config = config
        return self.fn.run(*args, **kwargs, **config.all_kwargs())
    finally:
        self.nargs = None
