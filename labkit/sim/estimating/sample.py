"""Runs a few programs of a launch, with their long loops cut short, and writes nothing."""

import io
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import card_of
from labkit.sim.internals.interpreter.contract import Array, Ints, Mask, Order, Taint
from labkit.sim.internals.tensors import tensors_among
from labkit.sim.machine.loops import Loop
from labkit.sim.machine.machine import Machine, Sample
from labkit.sim.options import MAX_LANES, MAX_STEPS, Options
from labkit.sim.profile.weights import Weights
from labkit.sim.rates import rates_of
from labkit.sim.record import LaunchRecord
from labkit.sim.sampling import GOLDEN
from labkit.sim.values.host import HostMemory

# What a sample may cost, in operations on small blocks. It takes about half a second.
_BUDGET = 8_000
_LANES_PER_OPERATION = 400  # an access to so many lanes takes as long as one of those
_TRIPS = 16, 8, 4, 3  # that a long loop may be cut to
_FEW = 0.1  # of the sampled trips
_RACE = "what an atomic finds depends on the other programs"


class Unknowable(Exception):
    """A launch has no estimate. The message reads on from "because"."""


def take(launch: LaunchRecord, options: Options, host: HostMemory, resident: int) -> Weights:
    """Record a sample in `launch`. So many of its programs are `resident` at once."""
    count = math.prod(launch.grid)
    # One program shows what a sample costs, and whether unknown values steer the work.
    middle = np.ravel_multi_index([size // 2 for size in launch.grid], launch.grid, order="F")
    watching = replace(options, tracks_taint=True)
    probe = _Sampler(launch.blank(), watching, host, Weights({int(middle): 1}), _TRIPS[-1])
    probe.run_sample()
    # Long loops get more trips, as long as that leaves enough for a dozen programs.
    costs = {n: probe.cost * (n / _TRIPS[-1]) ** probe.depth for n in _TRIPS}
    trips = next((n for n in _TRIPS if costs[n] * min(count, 12) < _BUDGET), _TRIPS[-1])
    share = int(min(max(_BUDGET / costs[trips] / (2 + len(launch.grid)), 2), 16))
    typical = max(share, 8 if costs[trips] < _BUDGET / 3 else 2)
    weights = _choose(launch, typical, share, resident)
    options = replace(options, tracks_taint=False)
    _Sampler(launch, options, host, weights, trips).run_sample()
    ways = {
        (where, turn)
        for program, route in launch.routes.items()
        for where, turn in route.turns.items()
        if isinstance(turn, bool) and any(weights.cut_loops(program, where[1]))
    }

    def is_mostly_idle() -> bool:
        working = {(each.program, each.trips) for each in launch.accesses if each.trips}
        return len(working) < _FEW * trips * len(weights.later_trips)

    # A loop's first trips do not stand for the rest if a branch in it skips some programs' work.
    if ways and (is_mostly_idle() or any((where, not turn) in ways for where, turn in ways)):
        vars(launch).update(vars(launch.blank()))
        _Sampler(launch, options, host, weights, trips, spreads_trips=True).run_sample()
        if is_mostly_idle():
            raise Unknowable(
                f"a loop of {launch.name} touches memory on so few of its trips that a sample "
                "misses them. Give the loop bounds that leave out the idle trips."
            )
    return weights


def _choose(launch: LaunchRecord, typical: int, share: int, resident: int) -> Weights:
    """So many `typical` programs, and about `share` for each other purpose."""
    if (count := math.prod(launch.grid)) <= max(2 * share, typical + 2):
        everyone = list(range(count))
        return Weights(dict.fromkeys(everyone, 1.0), neighbours=[everyone], window=everyone)
    data = sum(tensor.nbytes for _, tensor in tensors_among(launch.arguments))
    fitting = count * rates_of(card_of(launch.arch)).l2_bytes / max(data, 1)
    length = int(min(max(fitting, resident, 2), count))
    first = (count - length) // 2
    window = {first + int(length * (i * GOLDEN % 1)) for i in range(share)} | {first + length - 1}
    # The first and the last program are often special, so each stands only for itself.
    spread = Counter(min(max(n, 1), count - 2) for n in _spread(launch.grid, typical))
    others = {program: (count - 2) * n / typical for program, n in spread.items()}
    return Weights(
        {0: 1.0, **others, count - 1: 1.0},
        neighbours=[*_neighbours(launch.grid, count // 2, 1 << share.bit_length() - 1, length)],
        window=sorted(window),
        is_flat=max(launch.grid) == count,
    )


def _spread(grid: tuple[int, ...], count: int) -> list[int]:
    """Each axis is cut into `count` equal parts, and each part gets one of these programs.

    On a long axis their places within the parts differ, as it may be several axes flattened.
    """
    rng, positions = random.Random(0), []
    for size in grid:
        parts = np.array(rng.sample(range(count), count))
        within = (0.5 + parts * GOLDEN * (size > 16 * count)) % 1
        positions.append((size * (parts + within) / count).astype(np.int64))
    return list(np.ravel_multi_index(positions, grid, order="F").tolist())


def _neighbours(grid: tuple[int, ...], program: int, most: int, window: int) -> Iterator[list[int]]:
    """For each axis whose neighbours run within one window: a run of them that holds `program`."""
    for axis, size in enumerate(grid):
        if size > 1 and (stride := math.prod(grid[:axis])) < window:
            length, position = min(most, size, max(window // stride, 2)), program // stride % size
            start = min(position // length * length, size - length)
            yield [program + (start + i - position) * stride for i in range(length)]


class _Sampler(Machine):
    """What an atomic finds, and what has never been written, count as unknown values."""

    def __init__(
        self,
        launch: LaunchRecord,
        options: Options,
        host: HostMemory,
        weights: Weights,
        trips: int,
        spreads_trips: bool = False,  # over the whole of a loop, in place of its first ones
    ) -> None:
        assert weights.programs
        chosen = {*weights.programs, *weights.window, *itertools.chain(*weights.neighbours)}
        sample = Sample(sorted(chosen), max_steps=2 * _BUDGET)
        options = replace(options, max_steps=MAX_STEPS, max_lanes=MAX_LANES)
        super().__init__(launch, options, 1, random.Random(0), host, sample)
        self.weights, self._trips, self._programs = weights, trips, len(chosen)
        self.cost, self._largest = 10.0, 0
        self.depth = 0  # how many of the loops that were cut lie one in another
        self._spreads_trips, self._after_atomic = spreads_trips, False

    def run_sample(self) -> None:
        with redirect_stdout(io.StringIO()):
            self._interpret()
        name = self.launch.name
        if self.launch.waits or (self.met_unknown and self.unknown_cause == _RACE):
            raise Unknowable(
                f"the programs of {name} wait for each other, or go by what an atomic finds, and "
                "how long that takes depends on their timing."
            )
        if site := self.met_unknown:
            raise Unknowable(
                f"the work of {name} depends on values that are unknown ({self.unknown_cause}). "
                f"Give it real ones:\n{site}"
            )
        if self.finished < self._programs:
            raise Unknowable(f"a program of {name} has too many trips that cannot be foreseen.")

    def count(self, lanes: int) -> None:
        self.cost += 2 + lanes / _LANES_PER_OPERATION
        self._largest = max(self._largest, lanes)
        super().count(lanes)

    def computed(self) -> None:
        self.cost += 1 + self._largest / _LANES_PER_OPERATION / 10

    def _marks_if_unwritten(self, access: Access, dtype: Any, taint: Taint) -> Array | None:
        marks = super()._marks_if_unwritten(access, dtype, Taint.UNKNOWN)
        if marks is not None and dtype.kind not in "fV":
            self.unknown_cause = f"nothing has written {access.argument}"
        return marks

    def mark_if_unknown(self, pointers: Ints) -> int:
        if not self._after_atomic:
            return super().mark_if_unknown(pointers)
        self._after_atomic, self.unknown_cause = False, _RACE
        return self.taints.mark(Taint.UNKNOWN)

    def store(self, pointers: Ints, mask: Mask | None, values: Array, order: Order | None) -> None:
        if self._is_on_chip(pointers):
            super().store(pointers, mask, values, order)
        else:
            self._check("store", pointers, mask, values.itemsize, order)

    def atomic(
        self, op: str, pointers: Ints, mask: Any, values: Array, order: Order, compare: Any = None
    ) -> Array:
        if self._is_on_chip(pointers):
            return super().atomic(op, pointers, mask, values, order, compare)
        self._check("atomic", pointers, mask, values.itemsize, order)
        self._after_atomic = self.tracks_taint and not (
            self.route.spread or self.route.in_descriptor
        )
        return np.zeros_like(values)

    def _is_on_chip(self, pointers: Ints) -> bool:
        buffer = self.space.owner(int(pointers.max()))
        return bool(buffer and buffer.on_chip)

    def _cut(self, length: int) -> int:
        """How many trips to make of the loop that is starting, which the route has just noted."""
        if length <= self._trips + 1:
            return length
        run = self.program, *next(reversed(self.route.turns))
        self.weights.later_trips[run] = (length - 1) / (self._trips - 1)
        self.depth = max(self.depth, 1 + len([*self.weights.cut_loops(self.program, run[2])]))
        return self._trips

    def for_loop(self, values: range) -> Iterator[int]:
        trips = self._cut(len(values))
        step = len(values) // trips if self._spreads_trips and trips else 1
        yield from super().for_loop(values[step // 2 :: step][:trips])

    def while_loop(self, same: Callable[[Any, Any], bool], trips: Any = None) -> Any:
        return _CutLoop(self, same, trips() if trips else 0)


class _CutLoop(Loop):
    def __init__(self, sampler: _Sampler, same: Callable[[Any, Any], bool], length: int) -> None:
        super().__init__(sampler, same)
        self._sampler, self._length, self._left = sampler, length, math.inf

    def trip(self, state: object, has_timeout: bool = False) -> bool:
        if self._length and (cut := self._sampler._cut(self._length)) < self._length:
            self._left = cut
        self._length, self._left = 0, self._left - 1
        return self._left >= 0 and super().trip(state, has_timeout)
