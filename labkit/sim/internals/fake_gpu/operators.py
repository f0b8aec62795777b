"""Operators from `torch.library`, whose bodies are Python that launches kernels."""

from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._library.utils import lookup_op
from torch._ops import OpOverload

from labkit.sim.internals.fake_gpu.placement import gpu_of
from labkit.sim.internals.patching import Replacements

__tracebackhide__ = True  # pytest is to show the program's own lines
_whole: dict[str, Any] = {}  # our own registrations, by the program's that called for each


def custom(function: Any) -> Any:
    """The overload that a call of `torch.ops.*` means, or None if it is one of PyTorch's own."""
    if not isinstance(function, OpOverload):
        if function.overloads() != ["default"]:
            return None
        function = function.default
    return None if function.namespace in ("aten", "prim", "prims", "profiler") else function


def call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Straight to the dispatcher, so that a mode sees the calls of the body and not this one."""
    casts = DispatchKey.AutocastCUDA  # the dispatcher would pass over it, for CPU tensors
    is_cast = torch.is_autocast_enabled("cuda") and operator.has_kernel_for_dispatch_key(casts)
    if is_cast and gpu_of(*args, *kwargs.values()) is not None:
        return operator.redispatch(torch._C.DispatchKeySet(casts), *args, **kwargs)
    return torch._C._dispatch_call_boxed(operator._handle, *args, **kwargs)


def python_body(operator: Any, on_gpu: bool) -> DispatchKey | None:
    """The dispatch key under which the program has registered a body for this call, if it has."""

    def has(key: str) -> bool:
        return f"{operator.name().replace('::', '/')}/{key}" in torch.library._impls

    if on_gpu and has("CUDA") and (custom(operator) or not _cuda_body_is_pytorchs(operator)):
        return DispatchKey.CUDA
    if custom(operator) and (has("CPU") or has("CompositeExplicitAutograd")):
        return DispatchKey.CPU
    return None


def _cuda_body_is_pytorchs(operator: Any) -> bool:
    """Newer PyTorch has Python bodies of its own, as for `bmm`, which call on to real CUDA code."""
    registrations = torch._C._dispatch_dump(operator.name())
    return f"\nCUDA: registered at {torch.__path__[0]}/_native/" in registrations


def keep_composites_whole() -> None:
    """Let the dispatch mode see each operator that is made of others, and has a body for CUDA.

    On the CPU, autograd would take such an operator apart before any mode saw it.
    """
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for key in {each for each in torch.library._impls if each.endswith("/CUDA")} - _whole.keys():
        namespace, name, _ = key.split("/")
        full = f"{namespace}::{name}"
        if not torch._C._dispatch_has_kernel(full) or not has(full, "CompositeImplicitAutograd"):
            continue
        if not any(has(full, each) for each in ("CPU", "Autograd", "AutogradCPU")):
            _whole[key] = torch._C._dispatch_library("IMPL", namespace, "")
            _whole[key].impl(name, "AutogradCPU", partial(_whole_on_a_gpu, lookup_op(full)), False)


def _whole_on_a_gpu(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if python_body(operator, gpu_of(*args, *kwargs.values()) is not None) != DispatchKey.CUDA:
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    with torch._C._AutoDispatchBelowAutograd():
        return call(operator, args, kwargs)


def forget() -> None:
    while _whole:
        _whole.popitem()[1].reset()


def _registering(register: Any, *args: Any, **kwargs: Any) -> None:
    register(*args, **kwargs)
    keep_composites_whole()


WRAPPERS: Replacements = {(torch.library.Library, "impl"): _registering}
