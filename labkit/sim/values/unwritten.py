"""Tells which memory from `torch.empty` has not been written yet.

It is filled with a pattern that reads as NaN in every float of 16 bits or more. Any write, by a
kernel or by PyTorch, replaces the pattern, so no write has to be watched.
"""

import ctypes

import numpy as np
import torch

from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.memory import Buffer, Ints, Mask

_PATTERN = b"\xf5\x7f"
_WORD = 4  # bytes: a narrower integer could hold the pattern by chance, so its whole word must


def fill(tensor: torch.Tensor) -> None:
    """Put the pattern all over a tensor's storage."""
    memory = _memory(tensor)
    memory[: memory.size // 2 * 2].view(np.uint16).fill(int.from_bytes(_PATTERN, "little"))
    memory[memory.size // 2 * 2 :] = _PATTERN[0]


def carry_over(source: torch.Tensor, copy: torch.Tensor) -> bool:
    """Give a copy its source's gaps. False if it is of a type that cannot hold them."""
    if copy.dtype != source.dtype:
        width = copy.element_size()
        if not copy.is_floating_point() or width < 2 or copy.shape != source.shape:
            return False
        if (missing := gaps(source)) is not None:
            integers = copy.detach().view(getattr(torch, f"int{8 * width}")).numpy()
            integers[missing] = int.from_bytes(_PATTERN * (width // 2), "little")
    return True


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
        part[:] = still_filled(tensor, offsets, buffer.itemsize, tensor.is_floating_point())
    found = np.lib.stride_tricks.as_strided(found, buffer.shape, buffer.strides)
    return found if found.any() else None


def _memory(tensor: torch.Tensor) -> Array:
    storage = tensor.untyped_storage()
    raw = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(memoryview(raw), np.uint8)


def still_filled(tensor: torch.Tensor, offsets: Ints, width: int, is_float: bool) -> Mask:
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
