"""Foresees what a launch would cost, and picks the programs to run of one that is too large.

The cost comes from a dry run, which writes nothing: a few programs run alone, with each loop cut
to one trip that counts for all of its trips.
"""

import io
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from labkit.sim.findings import Finding, Stop
from labkit.sim.internals import fake_gpu, launches
from labkit.sim.internals.interpreter.contract import Array, Ints, Mask, Order
from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.machine import wording
from labkit.sim.machine.machine import Machine, Sample
from labkit.sim.machine.scheduler import Scheduler
from labkit.sim.options import Options
from labkit.sim.record import LaunchRecord
from labkit.sim.values.host import HostMemory

_OPERATIONS_PER_STEP = 8  # arithmetic is not limited, but it takes time too
GOLDEN = (math.sqrt(5) - 1) / 2  # as a step, it falls in with no pattern in the grid
_SURELY_OVER = 1.2  # an estimate this many times the limit is not worth putting to the test
# A sample gets these shares of the limits, which take a few seconds.
_SAMPLES_STEPS, _SAMPLES_LANES = 1 / 64, 1 / 8
_MOST_SAMPLED = 256  # programs
# A benchmark launches one kernel at many sizes. Once those launches have taken the first share of
# the limits, each further one gets the second share of a sample.
_BENCHMARKS_WHOLE, _BENCHMARKS_SAMPLE = 1 / 8, 1 / 16


class Cost(NamedTuple):
    steps: float
    lanes: float

    def share_of_limits(self, options: Options) -> float:
        return max(self.steps / options.max_steps, self.lanes / options.max_lanes)


def cost_of(launch: LaunchRecord, options: Options, host: HostMemory | None = None) -> Cost:
    """About how many steps a launch would take, and how many elements it would access."""
    programs = math.prod(launch.grid)
    for start in (0.5, 0):  # the middle is typical, but the trips before it may have been needed
        for most in (8, 64):  # a close call gets more care
            if not (dry_run := _DryRun(launch, options, host, most, start)).execute():
                break
            cost = Cost(max(dry_run.steps, programs), dry_run.lanes)
            if most == 64 or not 0.3 < cost.share_of_limits(options) < 2:
                return cost
    return Cost(programs, 0)  # the real run will tell whether the error is real


def sample_for(launch: LaunchRecord, options: Options, host: HostMemory) -> Sample | None:
    """None if the whole launch is to run. Without `options.samples`, a larger one is stopped."""
    cost, programs = cost_of(launch, options, host), math.prod(launch.grid)
    times = cost.share_of_limits(options)
    share = 1.0
    if options.samples and fake_gpu.is_timing():
        share = _BENCHMARKS_SAMPLE if host.timed[launch.kernel.fn] > _BENCHMARKS_WHOLE else 1
        host.timed[launch.kernel.fn] += times
    if share == 1 and times <= (1 if options.samples else _SURELY_OVER):
        return None
    if not options.samples:
        option = "max_steps" if times == cost.steps / options.max_steps else "max_lanes"
        problem = (
            f"is too large to simulate, and was NOT checked. Its {programs:,} "
            f"program{'s' * (programs != 1)} would access about {cost.lanes:,.0f} elements in "
            f"{cost.steps:,.0f} steps, which is {times:,.1f} times"
        )
        raise Stop(wording.too_large(launch, problem, option, options, first_line(launch.kernel)))
    steps, lanes = options.max_steps * _SAMPLES_STEPS, options.max_lanes * _SAMPLES_LANES
    affordable = int(share * programs / max(cost.steps / steps, cost.lanes / lanes))
    if times <= 1 and max(affordable, 2) >= programs:
        return None
    count = min(max(affordable, 2), _MOST_SAMPLED, programs)
    chosen: set[int] = set()
    for program in _likeliest_at_fault(launch.grid, random.Random(options.seed)):
        if len(chosen) == count:
            break
        chosen.add(program)
    # Overruns come on a loop's last trip, so the first and last programs run whole if they can.
    if times * count / programs < 0.5:
        return Sample(sorted(chosen), options.max_steps / count, options.max_lanes / count)
    return Sample(sorted(chosen), max(steps / count, 1), lanes / count)


def _likeliest_at_fault(grid: tuple[int, ...], rng: random.Random) -> Iterator[int]:
    """The grid's corners; then, by turns, programs on an edge and anywhere, with a neighbour."""
    programs, strides = math.prod(grid), [math.prod(grid[:axis]) for axis in range(len(grid))]

    def number(position: Iterable[int]) -> int:
        return sum(i * stride for i, stride in zip(position, strides, strict=True))

    yield from (programs - 1, 0)
    yield from map(number, itertools.product(*((0, size - 1) for size in grid)))
    for stride in strides:
        yield from (stride % programs, (-1 - stride) % programs)
    for turn in itertools.count():
        position, axis = [rng.randrange(size) for size in grid], turn // 2 % len(grid)
        if turn % 2:
            position[axis] = grid[axis] - 1
        yield from (number(position), (number(position) + strides[axis]) % programs)
        yield (2 << turn % programs.bit_length()) % programs  # an index that wraps meets program 0


def share_of_limits(start: Callable[[], object], options: Options) -> float:
    """How many times the limits the launches of `start()` would need together. None runs."""
    with fake_gpu.unseen():
        calls = launches.recorded(start)
        costs = [cost_of(LaunchRecord(*call), options) for call in calls.launches]
    return Cost(sum(c.steps for c in costs), sum(c.lanes for c in costs)).share_of_limits(options)


def first_mistake(launch: LaunchRecord, options: Options) -> Finding | None:
    """What is invalid in the code that the first program runs, if anything is."""
    dry_run = _DryRun(launch, options, None, 1, 0)
    dry_run.execute()
    return next((each for each in dry_run.findings if each.kind == "invalid-code"), None)


class _DryRun(Machine):
    """Runs up to `most` programs, from the share `start` of the way through the grid and loops."""

    def __init__(
        self,
        launch: LaunchRecord,
        options: Options,
        host: HostMemory | None,
        most: int,
        start: float,
    ) -> None:
        untainted = replace(options, tracks_taint=False)
        super().__init__(launch.blank(), untainted, 1, random.Random(0), host)
        self._most, self._start = most, start
        self.steps = self.lanes = 0.0
        self._weight = 1.0  # how many times what is running now would really run

    def execute(self) -> bool:
        with redirect_stdout(io.StringIO()):  # the real run prints what the kernel prints
            return super().execute()

    def _schedule(self, count: int) -> Scheduler:
        sampled = min(count // 16 + 1, count, self._most)
        self._weight = count / max(sampled, 1)
        ids = {int(count * ((self._start + i * GOLDEN) % 1)) for i in range(sampled)}
        return Scheduler(iter(ids), 1, self._rng)

    def count(self, lanes: int) -> None:
        self.steps += self._weight
        self.lanes += self._weight * lanes

    def computed(self) -> None:
        self.steps += self._weight / _OPERATIONS_PER_STEP

    def store(self, pointers: Ints, mask: Mask | None, values: Array, order: Order | None) -> None:
        self.count(pointers.size)

    def atomic(
        self, op: str, pointers: Ints, mask: Any, values: Array, *_: Any, **__: Any
    ) -> Array:
        self.count(pointers.size)
        return np.zeros_like(values)

    def for_loop(self, values: Sequence[int]) -> Iterator[int]:
        if values:
            self._weight *= len(values)
            self.count(0)
            yield values[int(self._start * len(values))]
            self._weight /= len(values)

    def while_loop(self, same: Callable[[Any, Any], bool], trips: Any = None) -> "_OneTrip":
        count = trips() if trips else 0
        return _OneTrip(self.for_loop(range(count)) if count > 1 else iter([0]))


class _OneTrip:
    def __init__(self, one_trip: Iterator[int]) -> None:
        self._one_trip = one_trip

    def trip(self, state: object, has_timeout: bool = False) -> bool:
        return next(self._one_trip, None) is not None
