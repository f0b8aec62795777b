"""Runs a launch's programs as greenlets, in a seeded random interleaving."""

import random
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet
from numpy.typing import NDArray

from labkit.sim.access import Access
from labkit.sim.internals.interpreter.contract import Ints, Route


class Reading(NamedTuple):
    """What one access saw: `memory[cells]` held `values`."""

    access: Access
    memory: NDArray[Any]
    cells: Ints
    values: NDArray[Any]

    def outdated(self) -> bool:
        return self.memory[self.cells].tobytes() != self.values.tobytes()


@dataclass(eq=False)
class Program:
    id: int
    fiber: greenlet
    route: Route = field(default_factory=Route)
    readings: list[Reading] | None = None  # kept from the program's first `while` loop on
    changes: int = 0  # how many of its writes changed memory, from then on too
    has_timeout: bool = False
    timed_out: bool = False
    time_checks: int = 0  # how often it has read its clock
    steps: int = 0  # this and `lanes` are counted only in a sample
    lanes: int = 0
    clock: int = 10**9  # in nanoseconds
    clock_on_time: int = 0  # what that showed before its latest wait made it jump
    is_late: bool = False  # whether it has jumped since the program last read it
    late_at: int = -1  # if it had, how many accesses of the launch came before that reading
    waited_for: list[Reading] | None = None  # the last time that it was parked


@dataclass(eq=False)
class Queue:
    """Programs that wait for the same readings to change."""

    key: Hashable
    readings: list[Reading]
    programs: list[Program] = field(default_factory=list)

    def __post_init__(self) -> None:
        spans = [(r.access.buffer.address, r.access.start, r.access.end) for r in self.readings]
        self.low = min(start + low for start, low, _ in spans)
        self.high = max(start + high for start, _, high in spans)


class Scheduler:
    """At most `resident` programs are alive at once, and each holds its place until it ends.

    A program that spins is parked until the memory that it polls changes. So waiting costs
    nothing, and a deadlock is simply the moment when no program is left to pick.
    """

    def __init__(self, ids: Iterator[int], resident: int, rng: random.Random) -> None:
        self.unstarted = ids
        self.queues: dict[Hashable, Queue] = {}
        self.current: Program
        self._resident = resident
        self._rng = rng
        self._alive: dict[int, Program] = {}
        self._runnable: list[Program] = []
        self._ready: list[Queue] = []  # queues whose readings have changed

    def run(self, body: Callable[[], object], may_time_out: Callable[[], bool]) -> bool:
        """Run `body` once per program. False means deadlock: see `queues` and `unstarted`."""
        self._home = getcurrent()
        try:
            while True:
                self._admit(body)
                program = self._pick() or (self._time_out() if may_time_out() else None)
                if program is None:
                    return not self._alive
                self.current = program
                program.fiber.switch()
                if program.fiber.dead:
                    del self._alive[program.id]
        finally:
            for program in self._alive.values():
                if program.fiber:
                    program.fiber.throw()

    def pause(self) -> None:
        """Called by a program: let any other have a turn."""
        self._runnable.append(self.current)
        self._home.switch()

    def park(self, readings: list[Reading]) -> None:
        """Called by a program: sleep until one of `readings` is out of date."""
        key = tuple(
            (r.access.site, r.access.argument, r.cells.tobytes(), r.values.tobytes())
            for r in readings
        )
        if key not in self.queues:
            self.queues[key] = Queue(key, readings)
        self.queues[key].programs.append(self.current)
        self.current.waited_for = readings
        self._home.switch()

    def written(self, low: int, high: int) -> None:
        """These addresses were written: see who that wakes, or puts back to sleep."""
        for queue in self.queues.values():
            if queue.low < high and low < queue.high:
                if queue in self._ready:
                    self._ready.remove(queue)
                if any(reading.outdated() for reading in queue.readings):
                    self._ready.append(queue)

    def _admit(self, body: Callable[[], object]) -> None:
        while len(self._alive) < self._resident and (id := next(self.unstarted, None)) is not None:
            program = self._alive[id] = Program(id, greenlet(body))
            program.fiber.gr_context = self._home.gr_context  # NumPy keeps its error state there
            self._runnable.append(program)

    def _pick(self) -> Program | None:
        choices = len(self._runnable) + sum(len(queue.programs) for queue in self._ready)
        if not choices:
            return None
        choice = int(self._rng.random() * choices)
        for queue in self._ready:
            if choice < len(queue.programs):
                return self._unpark(queue, choice)
            choice -= len(queue.programs)
        return self._runnable.pop(choice)

    def _time_out(self) -> Program | None:
        """Simulated time runs out only when nothing else can happen."""
        for queue in self.queues.values():
            for position, program in enumerate(queue.programs):
                if program.has_timeout:
                    program.timed_out = True
                    return self._unpark(queue, position)
        return None

    def _unpark(self, queue: Queue, position: int) -> Program:
        program = queue.programs.pop(position)
        if not queue.programs:
            del self.queues[queue.key]
            if queue in self._ready:
                self._ready.remove(queue)
        return program
