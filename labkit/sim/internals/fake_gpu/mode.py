"""The function mode, which sees the program's torch calls, and the places that it is carried into.

PyTorch keeps modes by thread, and sets one aside while it handles a call. So a new thread, a
backward pass and the body of a custom operator would each run without it.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import thread as pools
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from labkit.sim.internals.fake_gpu import calls, dispatch, operators, streams
from labkit.sim.internals.fake_gpu.devices import Device
from labkit.sim.internals.fake_gpu.placement import gpu_of, put
from labkit.sim.internals.fake_gpu.state import gpus, selected, unseen
from labkit.sim.internals.patching import Replacements, despite_interrupt
from labkit.sim.internals.tensors import tensors_in

__tracebackhide__ = True  # pytest is to show the program's own lines


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not gpus or dispatch.is_tracing():  # a thread may outlive the fake GPU
            return function(*args, **kwargs)
        observer = gpus[-1].observer
        with unseen():
            if (result := observer.answer(function, args)) is not NotImplemented:
                return result
        custom = isinstance(function, OpOverload | OpOverloadPacket) and operators.custom(function)
        if custom:
            with watching():
                result = operators.call(custom, args, kwargs)
        else:
            result = calls.run(function, args, kwargs)
        with unseen():
            observer.called(function, args, kwargs, result)
        return result


@contextmanager
def watching() -> Iterator[None]:
    """Put this thread on the fake GPU, and afterwards bring back its modes as they were."""
    modes, was_on = _get_current_function_mode_stack(), selected.on_fake_gpu
    adds_dispatch = not was_on and _DISPATCH not in _get_current_dispatch_mode_stack()

    def restore() -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)
        while adds_dispatch and _DISPATCH in _get_current_dispatch_mode_stack():
            torch._C._pop_torch_dispatch_stack(None)
        selected.on_fake_gpu = was_on

    try:
        selected.on_fake_gpu = True
        if _MODE not in modes:
            torch._C._push_on_torch_function_stack(_MODE)
        if adds_dispatch:
            torch._C._push_on_torch_dispatch_stack(_DISPATCH)
        yield
    finally:
        despite_interrupt(restore)


_MODE, _DISPATCH = _Mode(), dispatch.Mode(watching)


def _watched(function: Any, *args: Any, **kwargs: Any) -> Any:
    with watching():
        return function(*args, **kwargs)


def _watched_unless_in_a_pool(start: Any, thread: Any) -> Any:
    """A pool's thread may serve for longer than the fake GPU, so it is watched job by job."""
    in_a_pool = getattr(thread, "_target", None) is pools._worker
    return start(thread) if in_a_pool else _watched(start, thread)


def _with_watched_hooks(push: Any, pack: Any, unpack: Any) -> None:
    """Hooks for saved tensors, such as a checkpoint's, run in the middle of another call."""
    push(partial(_watched, pack), partial(_watched, unpack))


def _placing_gradients(run: Any, outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    for output, gradient in zip(outputs, gradients, strict=False):
        if (gpu := gpu_of(output)) is not None:
            put(gradient, gpu)
            streams.await_every_stream(gpu)
        selected.gradients_gpu = gpu
    with watching(), calls.making(None):
        return run(outputs, gradients, *args, **kwargs)


def _on_the_gradients_gpu(backward: Any, node: Any, *gradients: Any) -> Any:
    """The zeros that autograd makes for an unused output go where the other gradients are."""
    if (gpu := gpu_of(gradients)) is not None:
        for gradient in tensors_in(gradients):
            if gpu_of(gradient) is None:
                put(gradient, gpu)
    with Device(gpu):
        return backward(node, *gradients)


def _never_a_real_gpu(
    handle: Any, context: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """A default device's mode may lie under ours, which has then acted on it already."""
    if context.device.type == "cuda" and _MODE not in _get_current_function_mode_stack():
        return function(*args, **kwargs or {})
    return handle(context, function, types, args, kwargs)


WRAPPERS: Replacements = {
    (threading.Thread, "_bootstrap_inner"): _watched_unless_in_a_pool,
    (pools._WorkItem, "run"): _watched,
    (torch.autograd, "_engine_run_backward"): _placing_gradients,
    (torch._C._autograd, "_push_saved_tensors_default_hooks"): _with_watched_hooks,
    (BackwardCFunction, "apply"): _on_the_gradients_gpu,
    (DeviceContext, "__torch_function__"): _never_a_real_gpu,
}
if hasattr(BackwardCFunction, "apply_boxed"):  # from PyTorch 2.12
    WRAPPERS[BackwardCFunction, "apply_boxed"] = _on_the_gradients_gpu
