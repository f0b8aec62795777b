"""Runs a few programs of a launch, with their long loops cut short, and writes nothing."""

import io
import itertools
import math
import random
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from labkit.sim.access import Access
from labkit.sim.estimating.programs import choose
from labkit.sim.findings import Stop
from labkit.sim.internals.interpreter.contract import Array, Ints, Mask, Order, Place, Taint
from labkit.sim.machine.loops import Loop
from labkit.sim.machine.machine import Machine, Sample
from labkit.sim.options import MAX_LANES, MAX_STEPS, Options
from labkit.sim.profile.weights import Weights
from labkit.sim.record import LaunchRecord
from labkit.sim.values.host import HostMemory

# What a sample may cost, in operations on small blocks. It takes about half a second.
_BUDGET = 8_000
_LANES_PER_OPERATION = 400  # an access to so many lanes takes as long as one of those
_TRIPS = 16, 8, 4, 3  # that a long loop may be cut to
_FEW = 0.1  # of the sampled trips
_UNEVEN = 1.5  # from this ratio of the longest program's work to the mean
_MOST_TYPICAL, _MOST_WHOLE = 256, 256  # programs, and trips of a loop that is not cut
_RACE = "what an atomic finds depends on the other programs"


class Unknowable(Exception):
    """A launch has no estimate. The message reads on from "because"."""


class _Cuts(NamedTuple):
    """Which trips of its long loops a sample makes."""

    trips: int
    are_spread: bool = False  # over the whole of a loop, in place of its first ones
    whole: frozenset[Place] = frozenset()  # the loops that make them all


def take(launch: LaunchRecord, options: Options, host: HostMemory, resident: int) -> Weights:
    """Record a sample in `launch`. So many of its programs are `resident` at once."""
    count = math.prod(launch.grid)
    # One program shows what a sample costs, and whether unknown values steer the work.
    middle = np.ravel_multi_index([size // 2 for size in launch.grid], launch.grid, order="F")
    watching = replace(options, tracks_taint=True)
    probe = _Sampler(launch, watching, host, Weights({int(middle): 1}), _Cuts(_TRIPS[-1])).taken()
    run = partial(_Sampler, launch, replace(options, tracks_taint=False), host)
    # Long loops get more trips, as long as that leaves enough for a dozen programs.
    costs = {n: probe.cost * (n / _TRIPS[-1]) ** probe.depth for n in _TRIPS}
    trips = next((n for n in _TRIPS if costs[n] * min(count, 12) < _BUDGET), _TRIPS[-1])
    share = int(min(max(_BUDGET / costs[trips] / (2 + len(launch.grid)), 2), 16))
    typical = max(share, 8 if costs[trips] < _BUDGET / 3 else 2)
    sample = run(choose(probe.launch, typical, share, resident), _Cuts(trips)).taken()

    # If the trips or the programs differ among themselves, a larger sample takes its place.
    cuts, cost = _truer_cuts(sample, run) or (sample.cuts, sample.cost_of_one)
    more = int(min(_BUDGET / cost * 2, _MOST_TYPICAL))
    is_uneven = count > typical + 2 and sample.weights.longest(sample.launch) > _UNEVEN
    if cuts != sample.cuts or (is_uneven and more > 1.5 * typical):
        typical = max(more if is_uneven else min(more, typical), 3)
        share = max(min(share, more // 8), 2)
        sample = run(choose(probe.launch, typical, share, resident), cuts).taken()
    if cuts.are_spread and sample.is_mostly_idle:
        raise Unknowable(
            f"a loop of {launch.name} touches memory on so few of its trips that a sample "
            "misses them. Give the loop bounds that leave out the idle trips."
        )
    vars(launch).update(vars(sample.launch))
    return sample.weights


def _truer_cuts(sample: "_Sampler", run: Callable[..., "_Sampler"]) -> tuple[_Cuts, float] | None:
    """Other trips, if a loop's first do not stand for the rest, and what a program then costs."""
    launch, weights, trips = sample.launch, sample.weights, sample.cuts.trips
    if not weights.later_trips:
        return None
    typical = sorted(weights.programs or ())
    few = dict.fromkeys(typical[len(typical) // 4 :: len(typical) // 2 + 1], 1.0)
    turns = [(p, *each) for p, route in launch.routes.items() for each in route.turns.items()]
    # A loop that reads the sizes of the loops in it, as over groups, has no typical trip.
    reading = {a.trips[-1][0] for a in launch.accesses if a.trips and a.is_integer_read}
    outer = {loop for _, (_, at), turn in turns if type(turn) is int for loop, _ in at}
    if whole := frozenset(reading & outer & {loop for _, loop, _ in weights.later_trips}):
        with suppress(Stop, Unknowable):
            other = run(Weights({min(few): 1}), _Cuts(_TRIPS[-1], True, whole), _BUDGET // 10)
            return other.cuts, other.taken().cost_of_one
    with suppress(Stop, Unknowable):  # skipping trips may upset what a loop carries
        other = run(Weights(few), _Cuts(min(trips, 4), True)).taken()
        ways = {
            (where, turn)
            for program, where, turn in turns
            if isinstance(turn, bool) and any(weights.cut_loops(program, where[1]))
        }
        goes_both_ways = any((where, not turn) in ways for where, turn in ways)
        skips = goes_both_ways or (ways and sample.is_mostly_idle)
        if skips or not math.isclose(other.bytes_of(few), sample.bytes_of(few), rel_tol=0.1):
            growth = (trips / other.cuts.trips) ** other.depth
            return _Cuts(trips, True), other.cost_of_one * growth
    return None


class _Sampler(Machine):
    """What an atomic finds, and what has never been written, count as unknown values."""

    def __init__(
        self,
        launch: LaunchRecord,
        options: Options,
        host: HostMemory,
        weights: Weights,
        cuts: _Cuts,
        most_steps: int = 2 * _BUDGET,  # of one program
    ) -> None:
        assert weights.programs
        chosen = {*weights.programs, *weights.window, *itertools.chain(*weights.neighbours)}
        sample = Sample(sorted(chosen), most_steps)
        options = replace(options, max_steps=MAX_STEPS, max_lanes=MAX_LANES)
        super().__init__(launch.blank(), options, 1, random.Random(0), host, sample)
        self.weights, self.cuts, self._programs = weights, cuts, len(chosen)
        self.cost, self._largest = 10.0, 0
        self.depth = 0  # how many of the loops that were cut lie one in another
        self._after_atomic = False

    @property
    def cost_of_one(self) -> float:
        return self.cost / self._programs

    @property
    def is_mostly_idle(self) -> bool:
        """Whether hardly any of the trips after a loop's first touch memory."""
        accesses = (each for each in self.launch.accesses if each.trips and each.bytes)
        working = {(each.program, each.trips) for each in accesses}
        return len(working) < _FEW * self.cuts.trips * len(self.weights.later_trips)

    def bytes_of(self, programs: Container[int]) -> float:
        return self.weights.uncut_bytes(a for a in self.launch.accesses if a.program in programs)

    def taken(self) -> Self:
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
        return self

    def count(self, lanes: int) -> None:
        self.cost += 2 + lanes / _LANES_PER_OPERATION
        self._largest = max(self._largest, lanes)
        super().count(lanes)

    def computed(self) -> None:
        self.cost += 1 + self._largest / _LANES_PER_OPERATION / 10

    def _marks_if_unwritten(self, access: Access, dtype: Any, taint: Taint) -> Array | None:
        marks = super()._marks_if_unwritten(access, dtype, Taint.UNKNOWN)
        if marks is not None and (dtype.kind not in "fV" or not self.unknown_cause):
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
        trips = self.cuts.trips
        if length <= trips + 1:
            return length
        run = self.program, *next(reversed(self.route.turns))
        if run[1] in self.cuts.whole and length <= _MOST_WHOLE:
            return length
        self.weights.later_trips[run] = (length - 1) / (trips - 1)
        self.depth = max(self.depth, 1 + len([*self.weights.cut_loops(self.program, run[2])]))
        return trips

    def for_loop(self, values: Sequence[int]) -> Iterator[int]:
        trips = self._cut(len(values))
        if not self.cuts.are_spread or trips == len(values):
            return super().for_loop(values[:trips])
        # Each trip after the first is from the middle of the stretch that it stands for. In a long
        # stretch it keeps its remainder by 4, so that it falls in with no short period.
        stretch = (len(values) - 1) / (trips - 1)
        middles = [math.ceil((i + 0.5) * stretch) for i in range(trips - 1)]
        picks = [at + ((i - at + 2) % 4 - 2) * (stretch > 12) for i, at in enumerate(middles, 1)]
        return super().for_loop([values[at] for at in (0, *picks)])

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
