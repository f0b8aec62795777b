"""Knows which memory from `torch.empty` has not been written yet.

It is filled with a pattern that reads as NaN in every float of 16 bits or more. Any write, by a
kernel or by PyTorch, replaces the pattern, so no write has to be watched.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from labkit.sim.access import Access
from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.internals.tensors import ByIdentity
from labkit.sim.memory import Buffer, Ints, Mask, element

_PATTERN = b"\xf5\x7f"
_LARGEST = 2**28  # bytes: filling more would take memory that the program may never touch
_WORD = 4  # bytes: a narrower integer could hold the pattern by chance, so its whole word must


@dataclass(eq=False)
class Allocation:
    origin: str  # such as "torch.empty at train.py:12"
    is_filled: bool = True  # if it is too large for the pattern, nothing is known of its gaps
    is_workspace: bool = False  # whether a kernel has loaded from it


class Unwritten:
    def __init__(self) -> None:
        self._allocations: Any = ByIdentity()  # by storage

    def allocated(self, tensor: torch.Tensor, origin: str) -> None:
        size = tensor.untyped_storage().nbytes()
        if 0 < size <= _LARGEST:
            memory = _memory(tensor)
            memory[: size // 2 * 2].view(np.uint16).fill(int.from_bytes(_PATTERN, "little"))
            memory[size // 2 * 2 :] = _PATTERN[0]
        if size:
            self.watch(tensor, Allocation(origin, is_filled=size <= _LARGEST))

    def overwritten(self, tensor: torch.Tensor) -> None:
        """PyTorch has written to it. An allocation with no pattern is then done with, if whole."""
        if tensor.nbytes > _LARGEST and tensor.nbytes == tensor.untyped_storage().nbytes():
            self.forget(tensor)

    def forget(self, tensor: torch.Tensor) -> Allocation | None:
        found: Allocation | None = self._allocations.pop(tensor.untyped_storage(), None)
        return found

    def watch(self, tensor: torch.Tensor, allocation: Allocation) -> None:
        self._allocations[tensor.untyped_storage()] = allocation

    def copied(self, source: torch.Tensor, copy: torch.Tensor, allocation: Allocation) -> bool:
        """Watch a copy as well, unless it is of a type that cannot carry the gaps."""
        if copy.dtype != source.dtype:
            width = copy.element_size()
            if not copy.is_floating_point() or width < 2 or copy.shape != source.shape:
                return False
            if (missing := gaps(source)) is not None:
                integers = copy.detach().view(getattr(torch, f"int{8 * width}")).numpy()
                integers[missing] = int.from_bytes(_PATTERN * (width // 2), "little")
        self.watch(copy, allocation)
        return True

    def allocation(self, tensor: torch.Tensor) -> Allocation | None:
        found: Allocation | None = self._allocations.get(tensor.untyped_storage())
        return found

    def find(self, access: Access, dtype: np.dtype[Any]) -> tuple[Mask, str] | None:
        """The lanes of an access that are at unwritten memory, if any are, and the first's name."""
        buffer = access.buffer
        if not (allocation := self.allocation(buffer.tensor)) or not allocation.is_filled:
            return None
        offsets = access.byte_offsets
        lanes = _still_filled(buffer.tensor, offsets, dtype.itemsize, dtype.kind in "fV")
        if not lanes.any():
            return None
        first = element(buffer.name, buffer.index_of(int(offsets[lanes][0])))
        return lanes, f"{first}, from {allocation.origin}"


def gaps(tensor: torch.Tensor) -> Mask | None:
    """Which elements of a watched tensor are unwritten, if any are."""
    buffer = Buffer("", tensor, 0)
    start = tensor.storage_offset() * buffer.itemsize
    if not (_memory(tensor)[start : start + buffer.nbytes] == _PATTERN[0]).any():
        return None
    found = np.zeros(buffer.nbytes // buffer.itemsize, bool)
    for first in range(0, found.size, 2**20):
        part = found[first : first + 2**20]
        offsets = np.arange(first, first + part.size) * buffer.itemsize
        part[:] = _still_filled(tensor, offsets, buffer.itemsize, tensor.is_floating_point())
    found = np.lib.stride_tricks.as_strided(found, buffer.shape, buffer.strides)
    return found if found.any() else None


def _memory(tensor: torch.Tensor) -> Array:
    storage = tensor.untyped_storage()
    raw = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(memoryview(raw), np.uint8)


def _still_filled(tensor: torch.Tensor, offsets: Ints, width: int, is_float: bool) -> Mask:
    """`offsets` are in bytes, from the tensor's first element."""
    memory = _memory(tensor)
    offsets = offsets + int(tensor.storage_offset()) * tensor.element_size()
    if tensor.dtype == torch.bool:
        return np.isin(memory[offsets], list(_PATTERN))
    unit = 2 if is_float and width == 2 else _WORD
    units = memory[: memory.size // unit * unit].view(f"u{unit}")
    if not units.size:
        return np.zeros(offsets.size, bool)
    numbers = offsets // unit
    pattern = int.from_bytes(_PATTERN * (unit // 2), "little")
    filled: Mask = (units.take(numbers, mode="clip") == pattern) & (numbers < units.size)
    return filled
