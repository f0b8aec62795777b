"""The record of one launch, which the machine writes and every analysis reads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from labkit.sim.access import Access, AccessKind
from labkit.sim.cards import SECTOR
from labkit.sim.compiled import Compiled, compile
from labkit.sim.findings import Finding
from labkit.sim.internals.interpreter.contract import Place, Route
from labkit.sim.memory import Buffer
from labkit.sim.source import Site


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
class LaunchRecord:
    """One `kernel[grid](...)`, and what its programs did."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]  # by name, options such as `num_warps` included
    arch: str = "sm_90"  # the GPU that it was simulated for
    undefined: float = 0.0  # what its masked loads with no `other` gave
    site: Site | None = None  # the line that launched it
    accesses: list[Access] = field(default_factory=list)  # in the order in which they happened
    buffers: list[Buffer] = field(default_factory=list)
    waits: list[tuple[int, int]] = field(default_factory=list)  # (program, from which step)
    routes: dict[int, Route] = field(default_factory=dict)  # by program
    pointer_kinds: dict[Place, str] = field(default_factory=dict)  # such as "block pointer"

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def blank(self) -> "LaunchRecord":
        """The same launch, before any of it has run."""
        return LaunchRecord(self.kernel, self.grid, self.arguments, self.arch)

    def compile(self, arch: str = "sm_90") -> Compiled:
        """Compile this very launch for a GPU, which need not be present."""
        return compile(self.kernel, arch=arch, **self.arguments)

    def select(self, argument: str | None = None, kind: AccessKind | None = None) -> list[Access]:
        """The accesses to one argument, of one kind, or both."""
        names = [buffer.name for buffer in self.buffers]
        if argument is not None and argument not in names:
            raise ValueError(f"argument={argument!r} is not one of this launch's tensors: {names}")
        if kind not in (None, "load", "store", "atomic"):
            raise ValueError(f"kind={kind!r} must be 'load', 'store' or 'atomic'")
        return [
            a for a in self.accesses if argument in (None, a.argument) and kind in (None, a.kind)
        ]

    def counts(self, argument: str | None = None) -> Counts:
        """Bytes, sectors and atomic conflicts, of one argument or of all global memory."""
        chosen = [a for a in self.select(argument) if argument or not a.buffer.on_chip]
        loads = [a for a in chosen if a.kind == "load"]
        stores = [a for a in chosen if a.kind != "load"]
        targets = [a.addresses for a in stores if a.kind == "atomic"]
        hits = np.unique(np.concatenate(targets or [np.zeros(0, np.int64)]), return_counts=True)[1]
        return Counts(
            bytes_loaded=sum(a.bytes for a in loads),
            bytes_stored=sum(a.bytes for a in stores),
            sectors_loaded=sum(a.pieces(SECTOR).size for a in loads),
            sectors_stored=sum(a.pieces(SECTOR).size for a in stores),
            atomics=int(hits.sum()),
            atomic_conflicts=int(hits.sum()) - hits.size,
            busiest_address=int(hits.max(initial=0)),
        )

    def program_id(self, program: int) -> str:
        """A program's number as its kernel knows it: ``3``, or ``(1, 2)`` on a 2-D grid."""
        if len(self.grid) == 1:
            return str(program)
        return str(tuple(int(i) for i in np.unravel_index(program, self.grid, order="F")))

    def name_programs(self, programs: Iterable[int]) -> str:
        """Such as "program 3", "programs 0 to 7" or "programs 1, 4 and 6"."""
        ids = sorted(programs)
        names = [self.program_id(p) for p in ids[:4]]
        if len(ids) == 1:
            return f"program {names[0]}"
        if len(ids) > 2 and ids[-1] - ids[0] == len(ids) - 1:
            return f"programs {names[0]} to {self.program_id(ids[-1])}"
        last = f"{len(ids) - 4} more" if len(ids) > 4 else names.pop()
        return f"programs {', '.join(names)} and {last}"

    def finding_at(
        self, kind: str, program: int, site: Site, problem: str, *more: str, **facts: Any
    ) -> Finding:
        """A finding about one program's line. The `problem` reads on from "program 3"."""
        text = "\n".join([f"{self.name_programs([program])} {problem}", str(site), *more])
        return Finding(kind, text, site, programs=(program,), **facts)
