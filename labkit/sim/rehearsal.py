"""Foresees, in a moment and without writing anything, whether a launch is too large to simulate.

A few programs run alone, with each loop cut to one trip that counts for all of its trips.
"""

import io
import math
import random
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from labkit._triton import launches
from labkit._triton.interpreter.contract import Array, Ints, Mask, Order
from labkit.sim.errors import KernelError
from labkit.sim.machine import Machine, Settings
from labkit.sim.scheduler import Scheduler
from labkit.sim.trace import Launch

_OPERATIONS_PER_STEP = 8  # arithmetic is not limited, but it takes time too
_GOLDEN = (math.sqrt(5) - 1) / 2  # as a step, it falls in with no pattern in the grid


def share_of_limits(start: Callable[[], object], settings: Settings) -> float:
    """About how many times `settings` allows, the launches that `start()` makes would need."""
    share = _sample(start, settings, 8)
    return _sample(start, settings, 64) if 0.3 < share < 2 else share  # a close one gets more care


def estimate(launch: Launch, settings: Settings) -> tuple[float, float]:
    """About how many steps a launch would take, and how many elements it would access."""
    for start in (0.5, 0):  # the middle is typical, but the trips before it may have been needed
        fresh = Launch(launch.kernel, launch.grid, launch.arguments)
        rehearsal = _Rehearsal(fresh, settings, 8, start)
        # The run itself will tell whether an error is real, and print what the kernel prints.
        with suppress(KernelError), redirect_stdout(io.StringIO()):
            rehearsal.execute()
            return rehearsal.steps, rehearsal.lanes
    return 0, 0


def _sample(start: Callable[[], object], settings: Settings, programs: int) -> float:
    rehearsals = []

    def rehearse(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        rehearsals.append(_Rehearsal(Launch(kernel, grid, arguments), settings, programs))
        rehearsals[-1].execute()

    with launches.intercepting(rehearse):
        start()
    steps = sum(rehearsal.steps for rehearsal in rehearsals)
    lanes = sum(rehearsal.lanes for rehearsal in rehearsals)
    return max(steps / settings.max_steps, lanes / settings.max_lanes)


class _Rehearsal(Machine):
    def __init__(self, launch: Launch, settings: Settings, programs: int, start: float = 0) -> None:
        unchecked = replace(settings, follows_values=False, unwritten=None)
        super().__init__(launch, unchecked, random.Random(0))
        self._most_sampled = programs
        self._start = start  # how far through the grid, and through each loop, to take a sample
        self.steps = self.lanes = 0.0
        self._weight = 1.0  # how many times what is running now would really run

    def _schedule(self, count: int) -> Scheduler:
        sampled = min(count // 16 + 1, count, self._most_sampled)
        self._weight = count / max(sampled, 1)
        ids = {int(count * ((self._start + i * _GOLDEN) % 1)) for i in range(sampled)}
        return Scheduler(iter(ids), 1, self._rng)

    def _count(self, lanes: int) -> None:
        self.steps += self._weight
        self.lanes += self._weight * lanes

    def computed(self) -> None:
        self.steps += self._weight / _OPERATIONS_PER_STEP

    def store(self, pointers: Ints, mask: Mask | None, values: Array, order: Order | None) -> None:
        self._count(pointers.size)

    def atomic(
        self, op: str, pointers: Ints, mask: Any, values: Array, *_: Any, **__: Any
    ) -> Array:
        self._count(pointers.size)
        return np.zeros_like(values)

    def for_loop(self, values: range) -> Iterator[int]:
        if values:
            self._weight *= len(values)
            self._count(0)
            yield values[int(self._start * len(values))]
            self._weight /= len(values)

    def while_loop(self, same: Callable[[Any, Any], bool], trips: Any = None) -> "_Once":
        count = trips() if trips else 0
        return _Once(self.for_loop(range(count)) if count > 1 else iter([0]))


class _Once:
    def __init__(self, one_trip: Iterator[int]) -> None:
        self._one_trip = one_trip

    def trip(self, state: object, has_timeout: bool = False) -> bool:
        return next(self._one_trip, None) is not None
