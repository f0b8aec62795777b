"""One torch call, run on the CPU, with its results placed where a GPU would have left them."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from labkit.sim.internals.fake_gpu import cpu_gaps
from labkit.sim.internals.fake_gpu.placement import (
    PINNED,
    first_gpu,
    gpu_at,
    gpu_of,
    place_new,
    place_of,
    put,
    storage_of,
)
from labkit.sim.internals.fake_gpu.state import (
    Call,
    as_device,
    gpu_index,
    index_or_current,
    selected,
    unseen,
)
from labkit.sim.internals.fake_gpu.streams import current_stream
from labkit.sim.internals.patching import Patch
from labkit.sim.internals.tensors import tensors_in

_CONVERTERS = {torch.tensor, torch.as_tensor, torch.asarray}
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_AFTER_THE_DEVICE = re.compile(r",\s+(size|dtype|grad_fn|requires_grad)=|\)$")
_COPY = "A copy between the CPU and the GPU"


def making(call: Call | None) -> Patch:
    return Patch({(selected, "call"): call})


def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    if special := _SPECIAL.get(function):
        with making(Call()):
            return special(*args, **kwargs)
    device = kwargs.get("device")
    constructs = function in _device_constructors()
    if constructs and device is None:
        device = _default_device()
    with unseen():
        tensors = [*tensors_in((*args, *kwargs.values()))]
        inputs = [storage_of(tensor) for tensor in tensors]
        on_host = [storage_of(t) for t in tensors if gpu_at(storage_of(t)) is None and t.ndim]
    if device is not None:
        place = gpu_index(device)
        kwargs = kwargs if place is None else kwargs | {"device": "cpu"}
    elif constructs and not (function in _CONVERTERS and args and torch.is_tensor(args[0])):
        place = None
    else:
        place = first_gpu(inputs)
    on_gpu = place is not None
    if on_gpu and function in _CONVERTERS and len(on_host) == len(inputs):
        current_stream(place).synchronize(_COPY)
    if kwargs.get("pin_memory"):
        kwargs, place = kwargs | {"pin_memory": False}, PINNED
    with making(Call(None if place == PINNED else place, (*on_host,))):
        result = cpu_gaps.call(function, args, kwargs) if on_gpu else function(*args, **kwargs)
        if device is not None and function in (torch.as_tensor, torch.asarray):
            # They share the memory of a tensor or an array wherever they can.
            borrowed = not inputs and not result.untyped_storage().resizable()
            if borrowed or storage_of(result) in inputs:
                result = _moved(result, lambda: result, place)
    with unseen():
        if place is not None and function not in _BACKWARDS:
            place_new(result, place, inputs)
        if device is not None and isinstance(result, Tensor) and storage_of(result) not in inputs:
            put(result, place)  # the operators have placed it with their inputs
    return result


def _default_device() -> torch.device | None:
    modes = _get_current_function_mode_stack()
    return next((mode.device for mode in modes[::-1] if isinstance(mode, DeviceContext)), None)


def _gradient_goes_back(copy: Tensor, gpu: int | None) -> None:
    """The gradient of a copy between devices is copied in turn, to the `gpu` of its source."""

    def copy_back(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Any, ...]:
        with torch._C.DisableTorchFunction():
            copies = tuple(None if each is None else each.clone() for each in gradients)
        for each in copies:
            put(each, gpu)
        selected.gradients_gpu = gpu
        return copies

    if copy.grad_fn:
        copy.grad_fn.register_hook(copy_back)


def _moved(
    source: Tensor, convert: Callable[[], Tensor], gpu: int | None, non_blocking: bool = False
) -> Tensor:
    """The result of `convert()`, on `gpu`. It is a copy if the source is on another device."""
    with making(Call(gpu)):
        converted, start = convert(), gpu_of(source)
        if start != gpu:
            converted = source.clone() if converted is source else converted
            _gradient_goes_back(converted, start)
    if start != gpu and None in (start, gpu) and not non_blocking:
        current_stream(gpu if start is None else start).synchronize(_COPY)
    if converted is not source:
        put(converted, gpu)
    return converted


def _to(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    target = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
    if isinstance(target, Tensor):
        gpu = gpu_of(target)
    elif target is None or isinstance(target, torch.dtype | type):
        gpu = gpu_of(tensor)
    elif (gpu := gpu_index(target)) is not None:
        args, kwargs = (("cpu", *args[1:]), kwargs) if args else ((), kwargs | {"device": "cpu"})
    non_blocking = kwargs.get("non_blocking") or any(arg is True for arg in args[1:3])
    return _moved(tensor, partial(tensor.to, *args, **kwargs), gpu, non_blocking)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **layout: Any) -> Tensor:
    return _to(tensor, index_or_current(device), non_blocking=non_blocking, **layout)


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor | str:
    gpu = gpu_of(tensor)
    if dtype is None:
        return tensor.type() if gpu is None else tensor.type().replace("torch.", "torch.cuda.")
    if not isinstance(dtype, torch.dtype):
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        gpu = index_or_current(gpu) if ".cuda." in name else None
        dtype = name.replace(".cuda.", ".")
    return _moved(tensor, lambda: tensor.type(dtype), gpu, non_blocking)


def _device(tensor: Tensor) -> torch.device:
    return tensor.device if (gpu := gpu_of(tensor)) is None else as_device(gpu)


def _grad(tensor: Tensor) -> Tensor | None:
    put(gradient := tensor.grad, gpu_of(tensor))
    return gradient


def _is_pinned(tensor: Tensor, device: object = None) -> bool:
    return place_of(storage_of(tensor)) == PINNED


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    put(pinned := tensor if _is_pinned(tensor) else tensor.clone(), PINNED)
    return pinned


def _fetched(tensor: Tensor) -> Tensor:
    """A tensor whose values the host is about to read, which waits for them as a copy does."""
    if (gpu := gpu_of(tensor)) is not None:
        current_stream(gpu).synchronize(_COPY)
    return tensor


def _to_numpy(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (gpu := gpu_of(tensor)) is not None and not kwargs.get("force"):
        raise TypeError(
            f"can't convert cuda:{gpu} device type tensor to numpy. Use Tensor.cpu() to copy "
            "the tensor to host memory first."
        )
    return function(_to(tensor, "cpu"), *args, **kwargs)


def _repr(tensor: Tensor, **options: Any) -> str:
    text = Tensor.__repr__(_fetched(tensor), **options)
    if (gpu := gpu_of(tensor)) is None:
        return str(text)
    return _AFTER_THE_DEVICE.sub(rf", device='cuda:{gpu}'\g<0>", text, count=1)


def _format(tensor: Tensor, spec: str) -> str:
    return _repr(tensor) if tensor.ndim and not spec else format(tensor, spec)


def _naming_a_gpu(function: Any, *args: Any, **kwargs: Any) -> Any:
    """For a function that takes a bare number to mean the machine's own accelerator."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return function(*args, **kwargs)


def _getter(name: str) -> object:
    return getattr(Tensor, name).__get__


_SPECIAL: dict[object, Callable[..., Any]] = {
    _getter("device"): _device,
    _getter("is_cuda"): lambda tensor: gpu_of(tensor) is not None or tensor.is_cuda,
    _getter("is_cpu"): lambda tensor: gpu_of(tensor) is None and tensor.is_cpu,
    _getter("grad"): _grad,
    **dict.fromkeys(
        (Tensor.get_device, torch.get_device),
        lambda tensor: tensor.get_device() if (gpu := gpu_of(tensor)) is None else gpu,
    ),
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **layout: _to(tensor, "cpu", **layout),
    Tensor.type: _type,
    Tensor.type_as: lambda tensor, other: _to(tensor, other),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: _is_pinned,
    Tensor.tolist: lambda tensor: _fetched(tensor).tolist(),
    **{each: partial(_to_numpy, each) for each in (Tensor.numpy, Tensor.__array__)},
    Tensor.__repr__: _repr,
    Tensor.__format__: _format,
    **{each: partial(_naming_a_gpu, each) for each in (torch.device, torch._C._nn._parse_to)},
}
