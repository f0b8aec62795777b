"""Foresees, in a moment and without writing anything, whether a launch is too large to simulate.

A few programs run alone, with each loop cut to one trip that counts for all of its trips.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from labkit._triton import launches
from labkit._triton.interpreter.contract import Array, Ints, Mask, Order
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
    rehearsal = _Rehearsal(Launch(launch.kernel, launch.grid, launch.arguments), settings, 8)
    rehearsal.execute()
    return rehearsal.steps, rehearsal.lanes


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
    def __init__(self, launch: Launch, settings: Settings, programs: int) -> None:
        unchecked = replace(settings, follows_values=False, unwritten=None)
        super().__init__(launch, unchecked, random.Random(0))
        self._most_sampled = programs
        self.steps = self.lanes = 0.0
        self._weight = 1.0  # how many times what is running now would really run

    def _schedule(self, count: int) -> Scheduler:
        sampled = min(count // 16 + 1, count, self._most_sampled)
        self._weight = count / max(sampled, 1)
        ids = {int(count * (i * _GOLDEN % 1)) for i in range(sampled)}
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
            yield values[0]
            self._weight /= len(values)

    def while_loop(self, same: Callable[[Any, Any], bool]) -> "_Once":
        return _Once()


class _Once:
    def __init__(self) -> None:
        self._trips = 0

    def trip(self, state: object, has_timeout: bool = False) -> bool:
        self._trips += 1
        return self._trips == 1
