"""The tensors that a launch may touch, and which of them a pointer came from.

Inside the simulator a pointer is its real address plus a tag in the top bits that names its
tensor. The tag survives any arithmetic, broadcast or `tl.where`, so a pointer that runs off the
end of one tensor is caught even when it lands in another.
"""

import ctypes
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from labkit.sim.internals.interpreter.contract import Ints as Ints
from labkit.sim.internals.interpreter.contract import Mask as Mask

Index = tuple[int, ...]

TAG_SHIFT = 51
_MIDDLE = 1 << (TAG_SHIFT - 1)  # leaves room for wild offsets of either sign below the tag
_REACH = 1 << 42  # further than this from every tensor, a pointer is an integer that was cast
_MAX_BUFFERS = (1 << (63 - TAG_SHIFT)) - 1
_GPU_ALIGNMENT = 512  # bytes: PyTorch starts each storage on a GPU at a multiple of this

# Finds the tensor that holds an address, and a name for it, among those that are no argument.
Lookup = Callable[[int], tuple[str, torch.Tensor] | None]


def element(argument: str, index: Index) -> str:
    """Spell an element as a reader would index it: ``x_ptr[2, 5]``."""
    return f"{argument}[{', '.join(map(str, index or (0,)))}]"


def addresses_of(tensor: torch.Tensor) -> Ints:
    """Each element's address, in the tensor's shape."""
    steps = [np.arange(n) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    offsets = sum(np.ix_(*steps), np.zeros((), np.int64))
    return np.asarray(tensor.data_ptr() + offsets * tensor.element_size())


def distinct(values: Ints) -> Ints:
    """The different values, in order. On runs of addresses, `np.unique` is far slower."""
    values = np.sort(values, kind="stable")
    return values.compress(np.diff(values, prepend=values[:1] - 1) != 0)


def along(chosen: Mask, axis: int) -> Mask:
    """For each position on one axis, whether any element there is chosen."""
    return np.asarray(np.moveaxis(chosen, axis, 0).reshape(chosen.shape[axis], -1).any(1))


def box(chosen: Mask) -> tuple[str, bool]:
    """The slices around some elements, such as ``[2, 0:64]``, and whether those fill them."""
    chosen, spans, boxed = np.atleast_1d(chosen), [], 1
    for axis, size in enumerate(chosen.shape):
        hit = np.flatnonzero(along(chosen, axis))
        steps = set(np.diff(hit).tolist())
        step = steps.pop() if len(steps) == 1 and hit.size > 2 else 1
        span = range(hit[0], hit[-1] + 1, step)
        whole = f"{span.start}:{span.stop}" + (f":{step}" if step > 1 else "")
        spans.append(str(hit[0]) if hit.size == 1 else ":" if hit.size == size else whole)
        boxed *= len(span)
    return f"[{', '.join(spans)}]", boxed == chosen.sum()


def region(name: str, chosen: Mask) -> str:
    """Such as ``x[2, 0:64]``, or if the elements fill no box, ``9 elements in x[2, 0:64]``."""
    where, is_full = box(chosen)
    return f"{name}{where}" if is_full else f"{chosen.sum():,} elements in {name}{where}"


class Buffer:
    """One tensor, seen as the set of its own elements. Offsets count from its first element."""

    def __init__(self, name: str, tensor: torch.Tensor, tag: int) -> None:
        self.name = name
        self.tensor = tensor
        self.on_chip = False  # whether it stands for shared memory
        self.is_bins = False  # whether `labkit.language.shared_bins` made that
        self.shape = tuple(tensor.shape)
        self.strides = tuple(tensor.stride())
        self.itemsize = tensor.element_size()
        self.address = tensor.data_ptr()
        self.pointer = (tag << TAG_SHIFT) + _MIDDLE + self.address
        # The CPU aligns a storage less widely than a GPU does. Multiplying its address gives a
        # made-up one that is aligned as on a GPU, and still overlaps no other storage.
        offset = int(tensor.storage_offset()) * self.itemsize
        self.gpu_address = (self.address - offset) * _GPU_ALIGNMENT + offset
        # The axes that move through memory, widest stride first.
        moving = [a for a, n in enumerate(self.shape) if n > 1 and self.strides[a]]
        self._axes = sorted(moving, key=lambda a: -self.strides[a])
        span, self._dense, self._nested = 1, True, True
        for axis in reversed(self._axes):
            self._dense &= self.strides[axis] <= span
            self._nested &= self.strides[axis] >= span
            span += (self.shape[axis] - 1) * self.strides[axis]
        self.nbytes = span * self.itemsize if tensor.numel() else 0
        # Whether it fills its memory, but in another order than row by row, as a transpose does.
        self.permuted = span == tensor.numel() and self._nested and self._axes != moving
        self._views: dict[np.dtype[Any], NDArray[Any]] = {}

    def cells(self, offsets: Ints, dtype: np.dtype[Any]) -> tuple[NDArray[Any], Ints]:
        """The memory as an array of `dtype`, and where these byte offsets are in it."""
        lead = self.address % dtype.itemsize
        if dtype not in self._views:
            size = (lead + self.nbytes) // dtype.itemsize * dtype.itemsize
            raw = (ctypes.c_char * size).from_address(self.address - lead)
            self._views[dtype] = np.frombuffer(memoryview(raw), np.uint8).view(dtype)
        shift = dtype.itemsize.bit_length() - 1
        return self._views[dtype], (offsets + lead if lead else offsets) >> shift

    def surely_holds(self, low: int, high: int) -> bool:
        """Whether bytes `low` to `high` (excluded) are all the tensor's, by a check of the ends."""
        return self._dense and low >= 0 and high <= self.nbytes

    def holds(self, offsets: Ints, width: int) -> Mask:
        """For each byte offset, whether all `width` bytes from there are the tensor's own."""
        inside = (offsets >= 0) & (offsets + width <= self.nbytes)
        if not self._dense:
            for part in range(0, width, self.itemsize):
                inside &= self.locate((offsets + part) // self.itemsize)[1]
        return inside

    def locate(self, elements: Ints) -> tuple[Ints, Mask]:
        """Turn element offsets into indices, one row per axis, and say which ones exist."""
        index = np.zeros((len(self.shape), elements.size), np.int64)
        rest = elements
        for axis in self._axes:
            index[axis] = np.clip(rest // self.strides[axis], 0, self.shape[axis] - 1)
            rest = rest - index[axis] * self.strides[axis]
        found = (rest == 0) & (self.nbytes > 0)
        if not self._nested and self.nbytes and not found.all():
            offsets, first = self._every_offset
            at = np.searchsorted(offsets, elements).clip(max=offsets.size - 1)
            found = offsets[at] == elements
            index = np.array(np.unravel_index(first[at], self.shape))
        return index, found

    @cached_property
    def _every_offset(self) -> tuple[Ints, Ints]:
        """Only for views whose axes interleave, where division cannot find an index."""
        steps = (np.arange(n) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return np.unique(sum(np.ix_(*steps), np.zeros((), np.int64)), return_index=True)

    def index_of(self, offset: int) -> Index:
        """The index that a byte offset stands for, or would if the tensor went on that far."""
        rest = offset // self.itemsize
        located, found = self.locate(np.array([rest]))
        if found[0]:
            return tuple(located[:, 0].tolist())
        index = [0] * max(len(self.shape), 1)
        for axis in self._axes:
            index[axis], rest = divmod(rest, self.strides[axis])
        if rest:
            spare = [a for a, n in enumerate(self.shape) if n <= 1 and self.strides[a] == 1]
            if self._axes and not spare:
                return ()  # between two elements of a view that has gaps
            index[spare[-1] if spare else -1] = rest
        return tuple(index)


class AddressSpace:
    """Hands out tagged pointers and maps them back."""

    def __init__(self, lookup: Lookup | None = None) -> None:
        self.buffers: list[Buffer] = []
        self._lookup = lookup

    def add(self, name: str, tensor: torch.Tensor) -> Buffer:
        if tensor.is_meta:
            raise ValueError(f"{name} is on meta, and so has no memory. Make it with torch.empty.")
        if tensor.device.type != "cpu":
            raise ValueError(
                f"{name} is on {tensor.device}, but the simulator runs CPU tensors. "
                "Pass tensor.cpu(), or launch outside `with labkit.simulate()` to use the GPU."
            )
        if len(self.buffers) == _MAX_BUFFERS:
            raise ValueError(f"a simulated launch can reach at most {_MAX_BUFFERS} tensors")
        try:
            buffer, storage = Buffer(name, tensor, len(self.buffers) + 1), tensor.untyped_storage()
            room = storage.data_ptr() and storage.data_ptr() + storage.nbytes() - buffer.address
        except RuntimeError:  # it is a lazy zero, or only wraps another tensor
            room = -1
        if room < 0 or room < buffer.nbytes:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but no memory that holds all its "
                "elements. Was its storage freed or resized, as FSDP does between uses?"
            )
        self.buffers.append(buffer)
        return buffer

    def owner(self, pointer: int) -> Buffer | None:
        tag = pointer >> TAG_SHIFT
        return self.buffers[tag - 1] if 0 < tag <= len(self.buffers) else None

    def to_addresses(self, pointers: Ints) -> Ints:
        """A pointer cast to an integer is the real address, as `tensor.data_ptr()` gives it."""
        addresses = pointers
        for buffer in self.buffers:
            offsets = pointers - buffer.pointer
            addresses = np.where(abs(offsets) < _REACH, offsets + buffer.address, addresses)
        return addresses

    def to_pointers(self, addresses: Ints) -> Ints:
        """An integer cast to a pointer belongs to the tensor that holds that address, if any."""
        pointers = addresses.ravel().copy()
        # Views of one storage can overlap: a tensor that starts at the address has first claim.
        for at_start in (True, False):
            for buffer in self.buffers:
                offsets = pointers - buffer.address
                mine = offsets == 0 if at_start else buffer.holds(offsets, 1)
                pointers[mine] = offsets[mine] + buffer.pointer
        for address in np.unique(pointers[pointers >> TAG_SHIFT == 0]).tolist():
            if self._lookup and (found := self._lookup(address)):
                self.add(*found)
                return self.to_pointers(addresses)
        return pointers.reshape(addresses.shape)
