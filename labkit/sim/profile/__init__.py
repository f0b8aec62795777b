"""What a profiler would count for a launch, from its addresses and the compiler's layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from labkit.sim.compiled import Compiled
from labkit.sim.profile import remarks, requests, tables
from labkit.sim.profile.occupancy import Occupancy, occupancy
from labkit.sim.profile.remarks import Remark
from labkit.sim.profile.requests import Line
from labkit.sim.threads.placement import Placement, explained
from labkit.sim.trace import Launch


@dataclass(frozen=True, repr=False)
class Profile:
    """A launch on one architecture. It holds counts, and no estimate of time."""

    kernel: str
    arch: str
    programs: int
    lines: Sequence[Line]  # global loads and stores, by source line and tensor
    atomics: Sequence[Line]  # global atomics
    bins: Sequence[Line]  # adds to shared bins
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

    def __repr__(self) -> str:
        return tables.as_text(self)

    def _repr_html_(self) -> str:
        return tables.as_html(self)


def profile(launch: Launch, arch: str) -> Profile:
    with explained(launch):
        placement = Placement(launch, arch, assemble=True)
        lines = requests.count(launch, placement)
    programs = math.prod(launch.grid)
    fit = occupancy(Compiled(placement.outline.kernel, arch), placement.outline.warps)
    return Profile(
        launch.kernel.__name__,
        arch,
        programs,
        [line for line in lines if line.kind in ("load", "store")],
        [line for line in lines if line.kind == "atomic"],
        [line for line in lines if line.kind == "shared add"],
        [line for line in lines if line.kind.startswith("TMA")],
        fit,
        [*remarks.on_lines(launch, lines), *remarks.on_resources(programs, fit)],
    )
