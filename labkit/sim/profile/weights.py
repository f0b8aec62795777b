"""How much of a whole launch each part of a record stands for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from labkit.sim.access import Access
from labkit.sim.internals.interpreter.contract import Place, Trips
from labkit.sim.record import LaunchRecord

LoopRun = tuple[int, Place | None, Trips]  # a program, a loop, and the trips of the loops around it


@dataclass
class Weights:
    """By default the record is that of the whole launch, and everything stands for itself."""

    # For a sample: how many programs each typical one stands for. Others ran only to show what
    # neighbours share, and are not counted.
    programs: dict[int, float] | None = None
    # For a loop that was cut short: how many trips each one after its first stands for.
    later_trips: dict[LoopRun, float] = field(default_factory=dict)
    # A sample also has runs of neighbours along each grid axis, and a few programs that are spread
    # over a window: so many programs in a row that their data fills the L2 cache.
    neighbours: list[list[int]] = field(default_factory=list)
    window: list[int] = field(default_factory=list)
    is_flat: bool = False  # whether the grid has only one axis

    def of_program(self, program: int) -> float:
        return 1.0 if self.programs is None else self.programs.get(program, 0.0)

    def of_trips(self, program: int, trips: Trips) -> float:
        return math.prod(growth for _, growth in self.cut_loops(program, trips))

    def of_access(self, access: Access) -> float:
        return self.of_program(access.program) * self.of_trips(access.program, access.trips)

    def uncut_bytes(self, accesses: Iterable[Access]) -> float:
        """What these accesses would come to in their own programs, had no loop been cut short."""
        return sum(each.bytes * self.of_trips(each.program, each.trips) for each in accesses)

    def cut_loops(self, program: int, trips: Trips) -> Iterator[tuple[LoopRun, float]]:
        """Those that a point in a program lies in, past their first trips, the innermost first."""
        for depth in reversed(range(len(trips) if self.later_trips else 0)):
            if (run := (program, trips[depth][0], trips[:depth])) in self.later_trips:
                yield run, self.later_trips[run]

    def longest(self, launch: LaunchRecord) -> float:
        """How many times as many accesses the longest program makes as an average one."""
        steps: dict[int, float] = defaultdict(float)
        for access in launch.accesses:
            steps[access.program] += self.of_trips(access.program, access.trips)
        total = sum(count * self.of_program(program) for program, count in steps.items())
        return max(steps.values()) * math.prod(launch.grid) / total if total else 1

    def turns(self, launch: LaunchRecord) -> dict[Place | None, float]:
        """In the whole launch: how often each branch is taken, and the trips of each loop."""
        totals: dict[Place | None, float] = defaultdict(float)
        for program, route in launch.routes.items():
            for (place, trips), count in route.turns.items() if self.of_program(program) else ():
                growth = self.later_trips.get((program, place, trips), 1)
                times = self.of_program(program) * self.of_trips(program, trips)
                totals[place] += times * (count and 1 + (count - 1) * growth)
        return totals
