"""Triton's compiler, without a driver."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError
from triton.runtime.jit import KernelInterface, create_function_from_signature

from labkit.sim.internals import aborts
from labkit.sim.internals.launches import jit_function, language_lock, recorded


def specialise(function: Any, arguments: Mapping[str, Any], arch: int) -> tuple[Any, Any, Any]:
    """The source, target and options that a real launch with these arguments would compile."""
    target = GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(function.signature, function.params, backend)
    # These are the defaults. Triton 3.9 warns if the second is left for it to choose.
    fusion = knobs.language.default_fp_fusion
    arguments = {"debug": bool(function.debug), "enable_fp_fusion": fusion, **arguments}
    options, *source = function._pack_args(backend, arguments, *bind(**arguments))
    kind = ASTSource
    if function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as kind  # type: ignore[no-redef]
    return kind(function, *source), target, options


def compile_offline(kernel: Any, args: Sequence[Any], meta: dict[str, Any], arch: int) -> Any:
    """Compile as a real launch would, through any heuristics, and an autotuner's first choice."""
    jit_function(kernel)
    calls = recorded(lambda: kernel.run(*args, grid=None, warmup=True, **meta))
    while calls.tuned:
        calls = recorded(partial(calls.tuned[0].run, calls.tuned[0].configs[0]))
    function, _, arguments = calls.launches[0]
    with language_lock:
        source, target, options = specialise(function, arguments, arch)
        try:
            with aborts.guarded(source):
                return triton.compile(source, target=target, options=options.__dict__)
        except CompilationError as error:
            raise error.with_traceback(None)  # noqa: B904 (its own cause stays)


@contextmanager
def always_compiling() -> Iterator[None]:
    """Pass over Triton's cache of compiled kernels."""
    with knobs.compilation.scope():
        knobs.compilation.always_compile = True
        yield


@contextmanager
def as_now_defined(function: Any) -> Iterator[None]:
    """Compile a kernel, and those defined beside it or a launcher, with today's helpers.

    Triton hashes a kernel once, and so misses a helper that is redefined later.
    """
    scope = getattr(getattr(function, "fn", function), "__globals__", {})
    found = (each for each in (function, *scope.values()) if isinstance(each, KernelInterface))
    saved = [(each, each.hash, each.used_global_vals) for each in map(jit_function, found)]
    for kernel, *_ in saved:
        kernel.hash = None
    try:
        yield
    finally:
        for kernel, *state in saved:
            kernel.hash, kernel.used_global_vals = state


@cache
def _option_names() -> frozenset[str]:
    options = make_backend(GPUTarget("cuda", 90, 32)).parse_options({"enable_fp_fusion": True})
    return frozenset(vars(options))


def check_options(function: Any, arguments: dict[str, Any]) -> None:
    """Refuse the keywords that a launch on a GPU would refuse."""
    if unknown := sorted(arguments.keys() - function.arg_names - _option_names()):
        raise TypeError(f"{function.__name__} has no argument or launch option {unknown[0]!r}")
    warps = arguments.get("num_warps", 4)
    if warps not in (1, 2, 4, 8, 16, 32):
        raise ValueError(f"num_warps={warps!r} must be a power of two from 1 to 32")
