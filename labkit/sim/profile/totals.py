"""The figures of a profile, apart from how they are worked out and shown."""

from collections.abc import Sequence
from dataclasses import dataclass

from labkit.sim.profile.occupancy import Occupancy
from labkit.sim.profile.remarks import Remark
from labkit.sim.profile.requests import Line


@dataclass(frozen=True, repr=False)
class Totals:
    kernel: str
    arch: str
    programs: int
    lines: Sequence[Line]  # global loads and stores, by source line and tensor
    atomics: Sequence[Line]  # global atomics
    bins: Sequence[Line]  # adds to shared bins, and inline PTX's own accesses to shared memory
    apart: Sequence[Line]  # through the TMA, which makes no requests
    occupancy: Occupancy
    remarks: Sequence[Remark]

    @property
    def load_requests(self) -> int:
        return sum(line.load_requests for line in self.lines)

    @property
    def load_sectors(self) -> int:
        return sum(line.load_sectors for line in self.lines)

    @property
    def store_requests(self) -> int:
        return sum(line.store_requests for line in self.lines)

    @property
    def store_sectors(self) -> int:
        return sum(line.store_sectors for line in self.lines)
