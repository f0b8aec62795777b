"""The record of a simulated run: launches, their memory accesses, and what was found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from labkit._runtime.layout import SECTOR as SECTOR
from labkit._triton.interpreter.contract import Order as Order
from labkit._triton.interpreter.contract import Place, Route, Trips
from labkit.sim.compiled import Compiled, compile
from labkit.sim.errors import Index, KernelError, KernelWarning, Site
from labkit.sim.memory import Buffer, Ints, Mask

if TYPE_CHECKING:
    from labkit.sim.profile import Profile

_NOWHERE = Place((), ())

Kind = Literal["load", "store", "atomic"]


@dataclass(slots=True, eq=False, repr=False)
class Access:
    """One load, store or atomic operation of one program on one tensor."""

    step: int  # its place in the launch's order of events
    program: int
    kind: Kind
    site: Site
    width: int  # bytes per lane
    order: Order | None  # None for a plain load or store
    _buffer: Buffer
    _offsets: Ints  # in bytes, of the lanes that are switched on
    _block: Ints | None  # the same for every lane, in the block's shape, if some are off
    _on: Mask | None  # which of those are on
    _low: int  # the lanes that are on lie in these bytes, `_high` excluded
    _high: int
    _values: NDArray[Any] | None = None  # what a store wrote
    _swapped: Mask | None = None  # the lanes of a compare-and-swap that succeeded
    _place: Place = _NOWHERE
    _trips: Trips = ()
    _barriers: int = 0  # how many calls of `tl.debug_barrier()` its program had passed
    _lingers: bool = False  # whether it writes through a descriptor, which no barrier waits for
    _idle: bool = False  # whether it is an atomic that changed nothing, as a poll is

    @property
    def argument(self) -> str:
        return self._buffer.name

    @property
    def offsets(self) -> Ints:
        """Where the unmasked lanes point, in elements from the start of the tensor."""
        return self._offsets // self._buffer.itemsize

    @property
    def masked(self) -> int:
        """How many lanes were switched off."""
        return 0 if self._block is None else self._block.size - self._offsets.size

    @property
    def indices(self) -> Ints:
        """The elements touched, in the tensor's shape: one row per axis, one column per lane."""
        return self._buffer.locate(self.offsets)[0]

    @property
    def bytes(self) -> int:
        return self._offsets.size * self.width

    @property
    def sectors(self) -> int:
        """How many different 32-byte sectors the lanes fall in."""
        return np.unique((self._offsets + self._buffer.address) // SECTOR).size

    def __repr__(self) -> str:
        return f"<{self.kind} of {self.bytes} bytes of {self.argument} by program {self.program}>"


class RelativeAccess(Access):
    """Is given its offsets from `_low`, so that accesses of one shape can share those arrays."""

    __slots__ = ("_block_from_low", "_offsets_from_low")

    @property
    def _offsets(self) -> Ints:
        return self._offsets_from_low + self._low

    @_offsets.setter
    def _offsets(self, offsets: Ints) -> None:
        self._offsets_from_low = offsets

    @property
    def _block(self) -> Ints | None:
        return None if self._block_from_low is None else self._block_from_low + self._low

    @_block.setter
    def _block(self, block: Ints | None) -> None:
        self._block_from_low = block


@dataclass(frozen=True)
class Finding:
    """A conflict between accesses. Only ``"same-value"`` is harmless."""

    kind: Literal["race", "lanes", "same-value"]
    message: str = field(repr=False)
    argument: str
    index: Index
    programs: tuple[int, ...]
    accesses: tuple[Access, ...] = field(repr=False, compare=False)
    warps: tuple[int, ...] = ()  # for a race within a program: a warp of each access

    def __str__(self) -> str:
        return self.message


class Counts(NamedTuple):
    """What a launch asked of memory. Each access counts alone, as if there were no cache."""

    bytes_loaded: int
    bytes_stored: int
    sectors_loaded: int
    sectors_stored: int
    atomics: int  # lanes of atomic operations; their bytes and sectors count as stored
    atomic_conflicts: int  # those that hit an address which an earlier one had hit
    busiest_address: int  # the most atomics on any one address


@dataclass(eq=False, repr=False)
class Launch:
    """One simulated `kernel[grid](...)`."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]  # by name, options such as `num_warps` included
    accesses: list[Access] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[KernelWarning] = field(default_factory=list, kw_only=True)
    _buffers: list[Buffer] = field(default_factory=list)
    _waits: list[tuple[int, int]] = field(default_factory=list)  # (program, from which step)
    _routes: dict[int, Route] = field(default_factory=dict)  # by program
    _arch: str = "sm_90"  # that of its simulation
    _ways: dict[Place, str] = field(default_factory=dict)  # such as "block pointer"

    def compile(self, arch: str = "sm_90") -> Compiled:
        """Compile this very launch for a GPU, which need not be present."""
        return compile(self.kernel, arch=arch, **self.arguments)

    def profile(self, arch: str | None = None) -> "Profile":
        """What a profiler would count for this launch on a GPU: by default, the simulation's."""
        from labkit.sim.profile import profile  # which reads launches, and so imports this file

        return profile(self, self._arch if arch is None else arch)

    def select(self, argument: str | None = None, kind: Kind | None = None) -> list[Access]:
        """The accesses to one argument, of one kind, or both."""
        names = [buffer.name for buffer in self._buffers]
        if argument is not None and argument not in names:
            raise ValueError(f"argument={argument!r} is not one of this launch's tensors: {names}")
        if kind not in (None, "load", "store", "atomic"):
            raise ValueError(f"kind={kind!r} must be 'load', 'store' or 'atomic'")
        return [
            a for a in self.accesses if argument in (None, a.argument) and kind in (None, a.kind)
        ]

    def counts(self, argument: str | None = None) -> Counts:
        """Bytes, sectors and atomic conflicts, of one argument or of all global memory."""
        chosen = [a for a in self.select(argument) if argument or not a._buffer.on_chip]
        loads = [a for a in chosen if a.kind == "load"]
        stores = [a for a in chosen if a.kind != "load"]
        atomics = [a for a in stores if a.kind == "atomic"]
        targets = [a._offsets + a._buffer.address for a in atomics]
        hits = np.unique(np.concatenate(targets or [np.zeros(0, np.int64)]), return_counts=True)[1]
        return Counts(
            bytes_loaded=sum(a.bytes for a in loads),
            bytes_stored=sum(a.bytes for a in stores),
            sectors_loaded=sum(a.sectors for a in loads),
            sectors_stored=sum(a.sectors for a in stores),
            atomics=int(hits.sum()),
            atomic_conflicts=int(hits.sum()) - hits.size,
            busiest_address=int(hits.max(initial=0)),
        )

    def program_id(self, program: int) -> str:
        """A program's number as its kernel knows it: ``3``, or ``(1, 2)`` on a 2-D grid."""
        if len(self.grid) == 1:
            return str(program)
        return str(tuple(int(i) for i in np.unravel_index(program, self.grid, order="F")))

    def _warn(self, kind: str, site: Site, message: str) -> None:
        if not any((each.kind, each.site) == (kind, site) for each in self.warnings):
            self.warnings.append(KernelWarning(message, kind, site))

    def _name_programs(self, programs: Iterable[int]) -> str:
        ids = sorted(programs)
        names = [self.program_id(p) for p in ids[:4]]
        if len(ids) == 1:
            return f"program {names[0]}"
        if len(ids) > 2 and ids[-1] - ids[0] == len(ids) - 1:
            return f"programs {names[0]} to {self.program_id(ids[-1])}"
        last = f"{len(ids) - 4} more" if len(ids) > 4 else names.pop()
        return f"programs {', '.join(names)} and {last}"

    def __repr__(self) -> str:
        return (
            f"<launch of {self.kernel.__name__}, grid {self.grid}, {len(self.accesses)} accesses>"
        )


@dataclass
class Trace:
    """Everything that happened inside one `with labkit.simulate()` or `labkit.check()`."""

    launches: list[Launch] = field(default_factory=list)
    errors: list[KernelError] = field(default_factory=list, kw_only=True)  # even if caught

    @property
    def findings(self) -> list[Finding]:
        return [finding for launch in self.launches for finding in launch.findings]

    @property
    def warnings(self) -> list[KernelWarning]:
        """Probable mistakes, and anything that could not be checked: one for each kind and line."""
        first: dict[object, KernelWarning] = {}
        for launch in self.launches:
            for warning in launch.warnings:
                first.setdefault((warning.kind, warning.site), warning)
        return list(first.values())
