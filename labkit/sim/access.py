"""The record of one load, store or atomic operation.

A lane is one position in a block: `tl.load` on a block of 128 pointers has 128 lanes. Which thread
holds a lane is for the compiler to decide, and `placement.py` asks it.
"""

from dataclasses import dataclass
from typing import Literal

from labkit.sim.internals.interpreter.contract import Array, Ints, Mask, Order, Place, Spread, Trips
from labkit.sim.memory import Buffer, distinct
from labkit.sim.source import Site

AccessKind = Literal["load", "store", "atomic"]
VERBS = {"load": "loads", "store": "stores to", "atomic": "atomically updates"}


@dataclass(slots=True, eq=False, repr=False)
class Access:
    """One load, store or atomic operation of one program on one tensor."""

    step: int  # its position in the launch's order of events
    program: int
    kind: AccessKind
    site: Site
    width: int  # bytes per lane
    order: Order | None  # None for a plain load or store
    buffer: Buffer
    byte_offsets: Ints  # from the start of the tensor, of the lanes that are switched on
    block: Ints | None  # if some lanes are off: every lane's byte offset, in the block's shape
    mask: Mask | None  # if some lanes are off: which are on
    start: int  # the lanes that are on lie from this byte offset up to `end`, which is excluded
    end: int
    place: Place
    trips: Trips
    barriers: int  # how many calls of `tl.debug_barrier()` its program had passed
    by_descriptor: bool  # whether it writes through a descriptor, which no barrier waits for
    spread: Spread | None = None  # if inline PTX made it
    values: Array | None = None  # what a store wrote
    found: Array | None = None  # what a load or an atomic read, with the option `keeps_values`
    swapped: Mask | None = None  # the lanes of a compare-and-swap that succeeded
    changed_nothing: bool = False  # whether it is an atomic that left memory as it was, as polls do

    @property
    def argument(self) -> str:
        return self.buffer.name

    @property
    def offsets(self) -> Ints:
        """Where the unmasked lanes point, in elements from the start of the tensor."""
        return self.byte_offsets // self.buffer.itemsize

    @property
    def addresses(self) -> Ints:
        """Where the unmasked lanes point, as `tensor.data_ptr()` counts."""
        return self.byte_offsets + self.buffer.address

    def cells(self, written: bool = False) -> set[int]:
        """The different addresses. `written` leaves out a compare-and-swap's lanes that failed."""
        addresses = self.addresses
        if written and self.swapped is not None:
            addresses = addresses[self.swapped]
        return set(addresses.tolist())

    @property
    def masked(self) -> int:
        """How many lanes were switched off."""
        return 0 if self.mask is None else self.mask.size - self.byte_offsets.size

    @property
    def is_integer_read(self) -> bool:
        """Whether it loads one integer, such as a length or an offset."""
        is_integer = not self.buffer.tensor.is_floating_point()
        return self.kind == "load" and self.byte_offsets.size == 1 and is_integer

    @property
    def indices(self) -> Ints:
        """The elements touched, in the tensor's shape: one row per axis, one column per lane."""
        return self.buffer.locate(self.offsets)[0]

    @property
    def bytes(self) -> int:
        return self.byte_offsets.size * self.width

    @property
    def gpu_addresses(self) -> Ints:
        """As `addresses`, but falling in sectors and cache lines as they would on a GPU."""
        return self.byte_offsets + self.buffer.gpu_address

    def pieces(self, size: int) -> Ints:
        """The different pieces of `size` bytes that the lanes fall in, such as sectors."""
        return distinct(self.gpu_addresses // size)

    def __repr__(self) -> str:
        return f"<{self.kind} of {self.bytes} bytes of {self.argument} by program {self.program}>"


class RelativeAccess(Access):
    """An access that stores its offsets from `start`, so that all of one shape share an array."""

    __slots__ = ("_block_from_start", "_offsets_from_start")

    @property
    def byte_offsets(self) -> Ints:
        return self._offsets_from_start + self.start

    @byte_offsets.setter
    def byte_offsets(self, offsets: Ints) -> None:
        self._offsets_from_start = offsets

    @property
    def block(self) -> Ints | None:
        return None if self._block_from_start is None else self._block_from_start + self.start

    @block.setter
    def block(self, block: Ints | None) -> None:
        self._block_from_start = block
