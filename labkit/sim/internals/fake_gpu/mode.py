"""The mode that sees the program's torch calls, and the places that it has to be carried into.

PyTorch keeps modes by thread, and sets one aside while it handles a call. So a new thread, a
backward pass and the body of a custom operator would each run without it.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import thread as pools
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.sim.internals.fake_gpu import calls, operators
from labkit.sim.internals.fake_gpu.devices import Device
from labkit.sim.internals.fake_gpu.placement import gpu_of, put, storage_of
from labkit.sim.internals.fake_gpu.state import Replacements, gpus, selected, unseen
from labkit.sim.internals.tensors import tensors_in


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if not gpus:  # this thread has outlived the fake GPU
            return function(*args, **kwargs)
        custom = isinstance(function, OpOverload | OpOverloadPacket) and operators.custom(function)
        if custom:
            with watching():
                result = operators.call(custom, args, kwargs)
        else:
            result = calls.run(function, args, kwargs)
        with unseen():
            for gpu in gpus[-1:]:
                gpu.observer.called(function, args, kwargs, result)
        return result


_MODE = _Mode()


def stack() -> list[Any]:
    return list(_get_current_function_mode_stack())


def set_stack(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def watch() -> None:
    selected.on_fake_gpu = True
    if _MODE not in stack():
        torch._C._push_on_torch_function_stack(_MODE)


@contextmanager
def watching() -> Iterator[None]:
    before, was_on = stack(), selected.on_fake_gpu
    try:
        watch()
        yield
    finally:
        set_stack(before)
        selected.on_fake_gpu = was_on


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with watching():
            return function(*args, **kwargs)

    return call


def _watched_unless_in_a_pool(start: Callable[[Any], None]) -> Callable[[Any], None]:
    """A pool's thread may serve for longer than the fake GPU, so it is watched job by job."""

    def call(thread: Any) -> None:
        in_a_pool = getattr(thread, "_target", None) is pools._worker
        (start if in_a_pool else _watched(start))(thread)

    return call


class _PlacingGradients(TorchDispatchMode):
    """Autograd computes gradients in C++, where only a dispatch mode sees them being made."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the whole of torch.compile

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        # While `_Mode` handles a call it is off the stack, and it then places the results itself.
        if _MODE not in stack() or (
            isinstance(operator, OpOverload) and operators.custom(operator)
        ):
            return operator(*args, **kwargs)
        with unseen():
            result = operator(*args, **kwargs)
            inputs = list(tensors_in((*args, *kwargs.values())))
            if (gpu := _first_gpu(inputs)) is not None:
                calls.place_new(result, gpu, [storage_of(tensor) for tensor in inputs])
        return result


def _first_gpu(values: Any) -> int | None:
    return next((gpu for gpu in map(gpu_of, tensors_in(values)) if gpu is not None), None)


def _placing_gradients(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def call(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for output, gradient in zip(outputs, gradients, strict=False):
            if (gpu := _first_gpu([output])) is not None:
                put(gradient, gpu)
        with watching(), _PlacingGradients():
            return run_backward(outputs, gradients, *args, **kwargs)

    return call


def _on_the_gradients_gpu(backward: Callable[..., Any]) -> Callable[..., Any]:
    """The zeros that autograd makes for an unused output go where the other gradients are."""

    def call(node: Any, *gradients: Any) -> Any:
        __tracebackhide__ = True
        if (gpu := _first_gpu(gradients)) is not None:
            for gradient in tensors_in(gradients):
                if gpu_of(gradient) is None:
                    put(gradient, gpu)
        with Device(gpu):
            return backward(node, *gradients)

    return call


def _never_a_real_gpu(handle: Callable[..., Any]) -> Callable[..., Any]:
    """A default device's mode may lie under ours, which has then acted on it already."""

    def call(context: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if context.device.type == "cuda" and _MODE not in stack():
            return function(*args, **kwargs or {})
        return handle(context, function, types, args, kwargs)

    return call


def replacements() -> Replacements:
    wrappers: Replacements = {
        (threading.Thread, "_bootstrap_inner"): _watched_unless_in_a_pool,
        (pools._WorkItem, "run"): _watched,
        (torch.autograd, "_engine_run_backward"): _placing_gradients,
        (BackwardCFunction, "apply"): _on_the_gradients_gpu,
        (DeviceContext, "__torch_function__"): _never_a_real_gpu,
    }
    if hasattr(BackwardCFunction, "apply_boxed"):  # from PyTorch 2.12
        wrappers[BackwardCFunction, "apply_boxed"] = _on_the_gradients_gpu
    # For a name that is gone, the patch raises an error that says so.
    return {where: wrap(getattr(*where, None)) for where, wrap in wrappers.items()}
