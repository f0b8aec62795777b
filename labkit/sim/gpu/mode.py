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
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from labkit.sim.gpu import calls, operators
from labkit.sim.gpu.devices import Device
from labkit.sim.gpu.placement import gpu_of, put
from labkit.sim.gpu.state import Replacements, opened, unseen

_OUTPUTS = "labkit.outputs"  # in a graph node's metadata: the GPU of each


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if not opened:  # this thread has outlived the stand-in
            return function(*args, **kwargs)
        custom = isinstance(function, OpOverload | OpOverloadPacket) and operators.custom(function)
        if custom:
            with watching():
                result = operators.call(custom, args, kwargs)
        else:
            result = calls.run(function, args, kwargs)
        with unseen():
            for stand_in in opened[-1:]:
                stand_in.observer.called(function, args, kwargs, result)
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
    if _MODE not in stack():
        torch._C._push_on_torch_function_stack(_MODE)


@contextmanager
def watching() -> Iterator[None]:
    before = stack()
    try:
        watch()
        yield
    finally:
        set_stack(before)


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with watching():
            return function(*args, **kwargs)

    return call


def _watched_unless_in_a_pool(start: Callable[[Any], None]) -> Callable[[Any], None]:
    """A pool's thread may serve for longer than the stand-in, so it is watched job by job."""

    def call(thread: Any) -> None:
        in_a_pool = getattr(thread, "_target", None) is pools._worker
        (start if in_a_pool else _watched(start))(thread)

    return call


def _forward(cls: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result = super(_SingleLevelFunction, cls).apply(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    with unseen():
        gpus = [gpu_of(output) if torch.is_tensor(output) else None for output in outputs]
        for output in outputs:
            if isinstance(node := getattr(output, "grad_fn", None), cls._backward_cls):
                node.metadata.setdefault(_OUTPUTS, gpus)
    return result


def _with_gradients_placed(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd computes gradients where no mode sees. Each belongs with its forward output."""

    def call(node: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        gpus = node.metadata.get(_OUTPUTS, ())
        gradients = args[0] if args and isinstance(args[0], list) else args
        for gradient, gpu in zip(gradients, gpus, strict=False):
            if gpu is not None:
                put(gradient, gpu)
        with Device(next((gpu for gpu in gpus if gpu is not None), None)):
            return backward(node, *args)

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
        (torch.autograd, "_engine_run_backward"): _watched,
        (BackwardCFunction, "apply"): _with_gradients_placed,
        (BackwardCFunction, "apply_boxed"): _with_gradients_placed,
        (DeviceContext, "__torch_function__"): _never_a_real_gpu,
    }
    found = {where: wrap(getattr(*where)) for where, wrap in wrappers.items() if hasattr(*where)}
    return found | {(_SingleLevelFunction, "apply"): classmethod(_forward)}
