"""Operators from `torch.library`, whose bodies are Python that launches kernels."""

from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload

from labkit.sim.internals.fake_gpu.calls import place_new
from labkit.sim.internals.fake_gpu.placement import gpu_of, storage_of
from labkit.sim.internals.fake_gpu.state import unseen
from labkit.sim.internals.tensors import tensors_in

_lent: dict[str, torch.library.Library] = {}  # CUDA bodies that are registered for the CPU too


def custom(function: Any) -> Any:
    """The overload that a call of `torch.ops.*` means, or None if it is one of PyTorch's own."""
    if not isinstance(function, OpOverload):
        if function.overloads() != ["default"]:
            return None
        function = function.default
    return None if function.namespace in ("aten", "prim", "prims", "profiler") else function


def call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Straight to the dispatcher, so that a mode sees the calls of the body and not this one."""
    __tracebackhide__ = True
    tensors = list(tensors_in((*args, *kwargs.values())))
    gpu = next((gpu for gpu in map(gpu_of, tensors) if gpu is not None), None)
    casts = torch._C.DispatchKey.AutocastCUDA  # the dispatcher would pass over it, for CPU tensors
    if (
        gpu is not None
        and torch.is_autocast_enabled("cuda")
        and operator.has_kernel_for_dispatch_key(casts)
    ):
        return operator.redispatch(torch._C.DispatchKeySet(casts), *args, **kwargs)
    if gpu is not None:
        _lend_cuda_body(operator.name())
    result = torch._C._dispatch_call_boxed(operator._handle, *args, **kwargs)
    if gpu is not None and operator.name() not in OPDEFS:  # it may be C++, which no mode sees
        with unseen():
            place_new(result, gpu, [storage_of(tensor) for tensor in tensors])
    return result


def _lend_cuda_body(name: str) -> None:
    bodies = OPDEFS[name]._backend_fns if name in OPDEFS else {}
    if "cuda" in bodies and "cpu" not in bodies and name not in _lent:
        _lent[name] = torch.library.Library(name.partition("::")[0], "FRAGMENT")
        _lent[name].impl(name, bodies["cuda"], "CPU")


def forget() -> None:
    for library in _lent.values():
        library._destroy()
    _lent.clear()
