"""Which GPU a tensor claims to be on. Its storage is marked, so that all its views agree."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

from labkit.sim.internals.fake_gpu.state import DEVICES, gpu_index, unseen
from labkit.sim.internals.patching import Replacements
from labkit.sim.internals.tensors import tensors_in

PINNED = -1  # a place on the host
_GRANULE = 512  # bytes: PyTorch's allocator hands out multiples of it


class _Mark(NamedTuple):
    place: int
    size: int
    watch: weakref.ref[Any]


_marks: dict[int, _Mark] = {}  # by the storage's id
allocated = [0] * DEVICES
peak = [0] * DEVICES


def storage_of(tensor: torch.Tensor) -> object:
    """A sparse tensor, or one that wraps another, stands for its own storage."""
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        return tensor


def place_of(storage: object) -> int | None:
    found = _marks.get(id(storage))
    return None if found is None else found.place


def gpu_at(storage: object) -> int | None:
    return None if (place := place_of(storage)) == PINNED else place


def first_gpu(storages: Iterable[object]) -> int | None:
    return next((gpu for gpu in map(gpu_at, storages) if gpu is not None), None)


def gpu_of(*values: Any) -> int | None:
    """That of the first tensor among these values that is on a GPU."""
    with unseen():
        return first_gpu(map(storage_of, tensors_in(values)))


def place_new(result: Any, place: int, inputs: list[object]) -> None:
    """A view of an input, or an input that was written, stays where it is."""
    for tensor in tensors_in([result]):
        storage = storage_of(tensor)
        if place_of(storage) is None and tensor.is_cpu and all(storage is not s for s in inputs):
            mark(storage, place)


def put(tensor: object, place: int | None) -> None:
    """None is the CPU. Anything but a tensor is passed over."""
    if isinstance(tensor, torch.Tensor):
        with unseen():
            if tensor.is_cpu:
                mark(storage_of(tensor), place)


def mark(storage: object, place: int | None) -> None:
    key = id(storage)
    _unmark(key)
    if place is None:
        return
    size = 0
    if place != PINNED and isinstance(storage, torch.UntypedStorage):
        size = -(-storage.nbytes() // _GRANULE) * _GRANULE
        allocated[place] += size
        peak[place] = max(peak[place], allocated[place])
    _marks[key] = _Mark(place, size, weakref.ref(storage, lambda _: _unmark(key)))


def _unmark(key: int) -> None:
    if found := _marks.pop(key, None):
        allocated[found.place] -= found.size


def forget() -> None:
    _marks.clear()
    allocated[:] = peak[:] = [0] * DEVICES


def _saved_location(storage: object) -> str | None:
    place = place_of(storage)
    return None if place in (None, PINNED) else f"cuda:{place}"


def _loaded(storage: object, location: str) -> object:
    if not location.startswith("cuda"):
        return None
    mark(storage, gpu_index(location))
    return storage


def replacements() -> Replacements:
    """`torch.save` and `torch.load` keep the place."""
    registry = [(0, _saved_location, _loaded), *torch.serialization._package_registry]
    return {(torch.serialization, "_package_registry"): registry}
