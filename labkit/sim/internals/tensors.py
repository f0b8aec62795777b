"""What the simulator needs to know about tensors, and PyTorch does not offer in public."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

ByIdentity = WeakIdKeyDictionary  # a dict that tells storages by identity, and lets them be freed


def is_plain(value: Any) -> bool:
    """Whether it is an ordinary dense CPU tensor, with a storage of its own."""
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.is_cpu and value.layout == torch.strided and torch._C._has_storage(value)


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among these values, and in any lists, tuples and dicts among them."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from tensors_in(value.values() if isinstance(value, dict) else value)


def tensors_among(arguments: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors among a launch's arguments, by name."""
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from tensors_among({f"{name}[{i}]": item for i, item in enumerate(value)})
        elif (tensor := tensor_behind(value)) is not None:
            yield name, tensor


def tensor_behind(argument: Any) -> torch.Tensor | None:
    """The tensor that an argument points into. Triton takes any object that has a `data_ptr`."""
    if isinstance(tensor := getattr(argument, "base", argument), torch.Tensor):
        return tensor  # a descriptor has its tensor as `base`
    if hasattr(argument, "data_ptr"):
        with torch._C.DisableTorchFunction():
            for tensor in tensors_in(getattr(argument, "__dict__", {}).values()):
                storage = tensor.untyped_storage()
                if 0 <= argument.data_ptr() - storage.data_ptr() <= storage.nbytes():
                    return tensor
    return None


def whole_storage(storage: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(storage)
