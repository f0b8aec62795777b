"""Operators from `torch.library`, whose bodies are Python that launches kernels."""

from functools import lru_cache
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from labkit.sim.internals.fake_gpu.state import report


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
    return torch._C._dispatch_call_boxed(operator._handle, *args, **kwargs)


def python_body(operator: Any, on_gpu: bool) -> DispatchKey | None:
    """The dispatch key under which the program has registered a body for this call, if it has."""

    def has(key: str) -> bool:
        return f"{operator.name().replace('::', '/')}/{key}" in torch.library._impls

    if on_gpu and has("CUDA"):
        return DispatchKey.CUDA
    if custom(operator) and (has("CPU") or has("CompositeExplicitAutograd")):
        return DispatchKey.CPU
    return None


def report_if_passed_over(function: Any) -> None:
    """Say so if a call has a CUDA body that the fake GPU cannot reach."""
    name = getattr(function, "__name__", "").strip("_")
    if name in _composites_with_cuda_bodies(len(torch.library._impls)):
        report(
            "not-run",
            f"The kernel that is registered for aten::{name} on CUDA was not run. On the CPU, "
            "PyTorch takes that operator apart into others before the fake GPU sees it.",
            "To check it, call the function that was registered.",
        )


@lru_cache(1)
def _composites_with_cuda_bodies(registrations: int) -> frozenset[str]:
    """It is worked out again whenever the number of `registrations` changes."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return frozenset(
        name.partition(".")[0].strip("_")
        for namespace, name, key in (each.split("/") for each in torch.library._impls)
        if (namespace, key) == ("aten", "CUDA")
        and torch._C._dispatch_has_kernel(f"aten::{name}")
        and has(f"aten::{name}", "CompositeImplicitAutograd")
    )
