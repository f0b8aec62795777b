"""One torch call, run on the CPU, with its results placed where a GPU would have left them."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from labkit.sim.internals.fake_gpu import autocast
from labkit.sim.internals.fake_gpu.placement import PINNED, gpu_of, mark, place_of, put, storage_of
from labkit.sim.internals.fake_gpu.state import as_device, gpu_index, index_or_current, unseen
from labkit.sim.internals.tensors import tensors_in

_CONVERTERS = {torch.tensor, torch.as_tensor, torch.asarray}
_AFTER_THE_DEVICE = re.compile(r",\s+(size|dtype|grad_fn|requires_grad)=|\)$")


def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    if special := _SPECIAL.get(function):
        return special(*args, **kwargs)
    device = kwargs.get("device")
    constructs = function in _device_constructors()
    if constructs and device is None:
        device = _default_device()
    with unseen():
        inputs = [storage_of(tensor) for tensor in tensors_in((*args, *kwargs.values()))]
    if device is not None:
        place = gpu_index(device)
        kwargs = kwargs if place is None else kwargs | {"device": "cpu"}
    elif constructs and not (function in _CONVERTERS and args and torch.is_tensor(args[0])):
        place = None
    else:
        place = next((p for p in map(place_of, inputs) if p not in (None, PINNED)), None)
    casts = place is not None and torch.is_autocast_enabled("cuda")
    if kwargs.get("pin_memory"):
        kwargs, place = kwargs | {"pin_memory": False}, PINNED
    if casts:
        args = autocast.widened(function, args)
    with autocast.on_the_cpu() if casts else nullcontext():
        result = function(*args, **kwargs)
    with unseen():
        if device is not None and function in (torch.as_tensor, torch.asarray):
            # They share the memory of a tensor or an array wherever they can.
            borrowed = not inputs and not result.untyped_storage().resizable()
            if borrowed or storage_of(result) in inputs:
                result = _moved(result, result, place)
        if place is not None:
            place_new(result, place, inputs)
    return result


def place_new(result: Any, place: int, inputs: list[object]) -> None:
    """A view of an input, or an input that was written, stays where it is."""
    for tensor in tensors_in([result]):
        storage = storage_of(tensor)
        if place_of(storage) is None and tensor.is_cpu and all(storage is not s for s in inputs):
            mark(storage, place)


def _default_device() -> torch.device | None:
    modes = _get_current_function_mode_stack()
    return next((mode.device for mode in modes[::-1] if isinstance(mode, DeviceContext)), None)


def _gradient_goes_back(copy: Tensor, gpu: int | None) -> None:
    """The gradient of a copy between devices is copied in turn, to the `gpu` of its source."""

    def copy_back(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Any, ...]:
        with unseen():
            copies = tuple(None if each is None else each.clone() for each in gradients)
        for each in copies:
            put(each, gpu)
        return copies

    if copy.grad_fn:
        copy.grad_fn.register_hook(copy_back)


def _moved(source: Tensor, converted: Tensor, gpu: int | None) -> Tensor:
    with unseen():
        if gpu_of(source) != gpu:
            converted = source.clone() if converted is source else converted
            _gradient_goes_back(converted, gpu_of(source))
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
    return _moved(tensor, tensor.to(*args, **kwargs), gpu)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **layout: Any) -> Tensor:
    return _to(tensor, index_or_current(device), **layout)


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor | str:
    gpu = gpu_of(tensor)
    if dtype is None:
        return tensor.type() if gpu is None else tensor.type().replace("torch.", "torch.cuda.")
    if not isinstance(dtype, torch.dtype):
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        gpu = index_or_current(gpu) if ".cuda." in name else None
        dtype = name.replace(".cuda.", ".")
    return _moved(tensor, tensor.type(dtype), gpu)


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


def _repr(tensor: Tensor, **options: Any) -> str:
    text = Tensor.__repr__(tensor, **options)
    if (gpu := gpu_of(tensor)) is None:
        return str(text)
    return _AFTER_THE_DEVICE.sub(rf", device='cuda:{gpu}'\g<0>", text, count=1)


def _format(tensor: Tensor, spec: str) -> str:
    return _repr(tensor) if tensor.ndim and not spec else format(tensor, spec)


def _naming_a_gpu(function: Any) -> Callable[..., Any]:
    """For a function that takes a bare number to mean the machine's own accelerator."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is int:
            args = (f"cuda:{args[0]}", *args[1:])
        if type(kwargs.get("device")) is int:
            kwargs["device"] = f"cuda:{kwargs['device']}"
        return function(*args, **kwargs)

    return call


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
    Tensor.record_stream: lambda tensor, stream: None,
    Tensor.__repr__: _repr,
    Tensor.__format__: _format,
    torch.device: _naming_a_gpu(torch.device),
    torch._C._nn._parse_to: _naming_a_gpu(torch._C._nn._parse_to),
}
