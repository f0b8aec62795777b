"""The arrays that inline PTX declares in shared memory.

Each is one tensor with a row for each program, so it shows in traces like any other.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from labkit.sim.cards import WARP
from labkit.sim.compiled import STATIC_SHARED
from labkit.sim.internals.interpreter.contract import Array, Ints, Mask, Taint, Unsupported
from labkit.sim.internals.interpreter.functions import whereabouts
from labkit.sim.memory import Buffer
from labkit.sim.ptx.formats import storage

_BINS = "shared bins"  # the name of what `labkit.language.shared_bins` makes
_APART = 1 << 24  # bytes between the addresses of two arrays, so that an overrun hits neither
_DTYPES = {"int32": torch.int32, "fp32": torch.float32, "int64": torch.int64, "fp64": torch.float64}


class SharedArray:
    def __init__(self, machine: Any, buffer: Buffer, address: int, size: int) -> None:
        self._machine, self.buffer, self.address, self.size = machine, buffer, address, size
        self._written: dict[int, Mask] = defaultdict(lambda: np.zeros(size, bool))  # by program

    def pointers(self, addresses: Ints) -> Ints:
        row = self._machine.program * self.buffer.strides[0] * self.buffer.itemsize
        pointers: Ints = addresses + (self.buffer.pointer + row - self.address)
        return pointers

    def touch(self, addresses: Ints, on: Mask, width: int, reads: bool) -> Array | None:
        """Note a store. For a read, give marks if nothing has written some of it yet."""
        machine = self._machine
        if not machine.tracks_taint or self.buffer.is_bins:  # they clear themselves
            return None
        written, cells = self._written[machine.program], addresses[on] - self.address
        if not reads:
            written[cells[:, None] + np.arange(width)] = True
        if (unwritten := ~written[cells[:, None] + np.arange(width)].all(axis=1)).any():
            marks = np.zeros(on.shape, np.int32)
            details = f"byte {cells[unwritten][0]} of {self.buffer.name}"
            marks[on] = unwritten * machine.taints.mark(Taint.UNSET_SHARED, details)
            return marks
        return None

    def idle(self, addresses: Ints, values: Array) -> Mask:
        """With int32 bins, a thread with nothing to add adds 0 to a word of its own."""
        if not self.buffer.is_bins:
            return np.zeros((1, 1), bool)
        own_word = self.address + 4 * (np.arange(addresses.shape[1]) % WARP)
        idle: Mask = (addresses == own_word) & (values.reshape(addresses.shape) == 0)
        return idle


class SharedMemory:
    def __init__(self, machine: Any) -> None:
        self._machine = machine
        self._arrays: list[SharedArray] = []
        self._addresses: dict[object, int] = {}
        self._bins: tuple[torch.dtype, int] | None = None  # of the array about to be declared
        # PTX knows only bytes. These are called before the functions of `labkit.language` that they
        # are named for, so that traces and errors can speak of bins.
        self.watchers = {
            ("labkit.language.bins", "_allocate"): self._expect_bins,
            ("labkit.language.bins", "_reduce"): self._check_bins,
        }

    def declare(self, name: str, type: str, count: int) -> int:
        """The address of an array. As on a GPU, each place in the kernel has one of its own."""
        machine, size = self._machine, count * storage(type).itemsize
        bins, self._bins = self._bins, None
        if (key := (whereabouts(machine.route)[1], name)) not in self._addresses:
            if (total := size + sum(array.size for array in self._arrays)) > STATIC_SHARED:
                what = _BINS if bins else "shared arrays"
                raise machine.fault(
                    "invalid-code",
                    f"has made {math.ceil(total / 1024)} KiB of {what}, and "
                    f"{STATIC_SHARED // 1024} is the most. Make fewer, or smaller ones.",
                )
            dtype, copies = bins or (torch.int32, 1)
            name = _BINS if bins else f"shared {name.partition('@')[0]}"
            if namesakes := sum(array.buffer.name.startswith(name) for array in self._arrays):
                name += f" {namesakes + 1}"
            cells = -(-size // 32) * 32 // dtype.itemsize  # each row is aligned for any vector
            shape = (cells,) if copies == 1 else (cells // copies, copies)
            table = torch.empty((math.prod(machine.launch.grid), *shape), dtype=dtype)
            buffer = machine.space.add(name, table)
            buffer.on_chip, buffer.is_bins = True, bool(bins)
            self._addresses[key] = _APART * (len(self._arrays) + 1)
            self._arrays.append(SharedArray(machine, buffer, self._addresses[key], size))
        return self._addresses[key]

    def holds(self, address: int) -> bool:
        return 0 <= round(address / _APART) - 1 < len(self._arrays)

    def array_at(self, addresses: Ints, width: int) -> SharedArray:
        """The array that some accesses are meant for, if they are all inside it."""
        if not self._arrays:
            raise Unsupported("shared memory that no inline PTX has declared")
        first = int(addresses[0])
        array = min(self._arrays, key=lambda each: abs(each.address - first))
        offsets = addresses - array.address
        if (outside := offsets[(offsets < 0) | (offsets > array.size - width)]).size:
            raise self._machine.fault(
                "out-of-bounds",
                f"accesses byte {outside[0]:,} of its {array.buffer.name}, which has "
                f"{array.size:,} bytes.",
                "If the lane should take part, mend its address, which counts bytes, or the "
                "array's size. If not, switch it off with a predicate.",
                argument=array.buffer.name,
            )
        return array

    def _expect_bins(self, dtype: Any, copies: int, **_: Any) -> None:
        self._bins = _DTYPES[dtype.name], copies

    def _check_bins(self, base: Array, index: Array, mask: Array, COUNT: int, **_: Any) -> None:
        if (outside := index[mask.astype(bool) & ((index < 0) | (index >= COUNT))]).size:
            name, first = self.array_at(base, 1).buffer.name, int(outside[0])
            problem = f"adds to bin {first} of its {name}, but they run from 0 to {COUNT - 1}."
            cure = (
                "If the lane should count, mend its index or make more bins. If not, mask it off."
            )
            raise self._machine.fault("out-of-bounds", problem, cure, argument=name, index=(first,))
