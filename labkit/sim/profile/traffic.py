"""How far a launch's data travels: what the L1 caches serve, what L2 serves, and the rest.

A cache keeps what was used last. So it serves a repeat if the data that goes through it between
the two uses would fit in it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import CACHE_LINE, SECTOR
from labkit.sim.internals.interpreter.contract import Array, Ints, Place
from labkit.sim.profile.occupancy import Occupancy
from labkit.sim.profile.requests import Requests, busiest_share
from labkit.sim.profile.weights import LoopRun, Weights
from labkit.sim.rates import rates_of
from labkit.sim.record import LaunchRecord

_FETCH = 64  # bytes: what a miss of L2 reads from memory
_SLICE = 512  # bytes in a row belong to one slice of L2

Stream = tuple[int, bool]  # a tensor's storage, and whether these are its writes or its loads


@dataclass
class Reach:
    """How far the accesses from one place go, in bytes of sectors over the whole launch."""

    touched: float = 0  # by each access, added up
    lines: float = 0  # the cache lines that those lie in, as a count
    new: float = 0  # to the program that touches them
    past_l1: float = 0
    again: float = 0  # those that one program fetches from memory a second time
    distinct: float = 0  # new to the whole launch
    memory_read: float = 0  # these two include what is moved to no purpose
    memory_written: float = 0
    queueing: float = 0  # for atomics: the cycles that each adds to the longest queue, on average
    from_memory: float = 0  # the share of what goes past L1 that L2 does not have either


def _stream(access: Access) -> Stream:
    return access.buffer.tensor.untyped_storage().data_ptr(), access.kind != "load"


def _served(distance: Array, capacity: float) -> Array:
    """The share of repeats that a cache serves, if so many bytes went through it meanwhile."""
    return np.clip(1.5 - distance / capacity * 0.75, 0, 1)


class Traffic:
    def __init__(
        self,
        launch: LaunchRecord,
        weights: Weights,
        fit: Occupancy,
        requests: Mapping[Place, Requests],
    ) -> None:
        self.by_place: dict[Place, Reach] = defaultdict(Reach)
        self._weights, self._card, self._rates = weights, fit.card, rates_of(fit.card)
        self._cached = {place for place, made in requests.items() if made.is_cached}
        self._gathered = {place for place, made in requests.items() if made.is_gathered}
        self._count = math.prod(launch.grid)
        self._on_one_sm = max(min(fit.programs_per_sm, -(-self._count // fit.card.sms)), 1)
        self._l1 = max(1024 * fit.card.l1_kib - self._on_one_sm * (fit.shared + 1024), 2**14)
        self._l2 = self._rates.l2_bytes
        self._sectors = cache(lambda access: access.pieces(SECTOR))
        self._accesses = [
            a
            for a in launch.accesses
            if a.place in requests and a.byte_offsets.size and not a.buffer.on_chip
        ]
        self._parts: dict[Stream, dict[Place, Reach]] = defaultdict(lambda: defaultdict(Reach))
        by_program, by_stream = defaultdict(list), defaultdict(list)
        for access in self._accesses:
            by_program[access.program].append(access)
            by_stream[_stream(access)].append(access)
        for program, accesses in by_program.items():
            if weights.of_program(program):
                self._within_program(accesses)
        for stream in self._parts:
            self._between_programs(stream, by_stream[stream])

    def _queueing(self, accesses: list[Access]) -> float:
        """Atomics take turns at each slice of L2, and longer ones if they add floats."""
        typical = [each for each in accesses if self._weights.of_program(each.program)]

        on_one_slice = busiest_share(typical, _SLICE, self._weights) * self._rates.slice_cycles
        if not accesses[0].buffer.tensor.is_floating_point():
            return on_one_slice
        on_one_sector = busiest_share(typical, SECTOR, self._weights) * self._rates.float_add_cycles
        return max(on_one_slice, on_one_sector)

    def _within_program(self, accesses: list[Access]) -> None:
        program, sectors = accesses[0].program, [self._sectors(each) for each in accesses]
        streams = [_stream(each) for each in accesses]
        numbers = {stream: number << 44 for number, stream in enumerate(set(streams))}
        names = np.concatenate([s + numbers[k] for s, k in zip(sectors, streams, strict=True)])
        owner = np.repeat(np.arange(len(accesses)), [each.size for each in sectors])
        order = np.argsort(names, kind="stable")
        repeats = np.diff(names[order]) == 0
        later, earlier = owner[order[1:]][repeats], owner[order[:-1]][repeats]
        lines = [1 + np.count_nonzero(np.diff(s * SECTOR // CACHE_LINE)) for s in sectors]
        clock = self._clock(accesses, lines)
        distance = (clock[later] - clock[earlier]) * self._on_one_sm
        sms = min(self._count / self._on_one_sm, self._card.sms)

        def total(shares: Array | None) -> Array:
            return SECTOR * np.bincount(later, shares, len(accesses))

        repeated, in_l1 = total(None), total(_served(distance, self._l1))
        in_l2 = total(_served(distance * sms, self._l2))
        for i, access in enumerate(accesses):
            weight = self._weights.of_program(program) * self._weights.of_trips(
                program, access.trips
            )
            size, served = SECTOR * sectors[i].size, in_l1[i] * (access.place in self._cached)
            part = self._parts[streams[i]][access.place]
            part.touched += weight * size
            part.lines += weight * lines[i]
            part.new += weight * (size - repeated[i])
            part.past_l1 += weight * (size - served)
            part.again += weight * (repeated[i] - max(in_l2[i], served))

    def _clock(self, accesses: list[Access], lines: list[int]) -> Array:
        """The bytes of cache lines that a program has touched, before each of its accesses.

        The trips that a sample left out of a loop are counted where that loop ends.
        """
        steps = CACHE_LINE * np.array(lines, float)
        left_out: dict[LoopRun, tuple[int, float]] = {}
        for i, access in enumerate(accesses):
            size = steps[i]
            for run, growth in self._weights.cut_loops(access.program, access.trips):
                left_out[run] = i, left_out.get(run, (0, 0))[1] + size * (growth - 1)
                size *= growth
        for last, size in left_out.values():
            steps[last] += size
        return np.concatenate([[0], np.cumsum(steps)])

    def _between_programs(self, stream: Stream, accesses: list[Access]) -> None:
        parts, weights, rates = self._parts[stream], self._weights, self._rates
        new, whole = sum(part.new for part in parts.values()), self._span(accesses)
        again = sum(part.again for part in parts.values()) * (whole > self._l2)
        by_program = defaultdict(list)
        for access in accesses:
            by_program[access.program].append(access)
        typical = [*filter(weights.of_program, by_program)]
        is_gathered = any(place in self._gathered for place in parts)

        @cache
        def touched(programs: tuple[int, ...], size: int) -> int:
            found = [
                self._sectors(each) * SECTOR // size if size >= SECTOR else each.pieces(size)
                for program in programs
                for each in by_program.get(program, ())
            ]
            return size * np.unique(np.concatenate(found)).size if found else 0

        def apart(programs: Iterable[int], size: int) -> int:
            return sum(touched((program,), size) for program in programs)

        def moved(size: int) -> float:
            """The bytes that the launch moves, if it moves them in pieces of this size."""
            if weights.programs is None:
                return touched(tuple(typical), size)
            total = new * apart(typical, size) / apart(typical, SECTOR)
            for run in weights.neighbours:
                total *= touched(tuple(run), size) / (apart(run, size) or math.inf) or 1
            if whole <= self._l2:
                return min(total, whole)
            if is_gathered:  # L2 holds a part of the table, and so serves that share of repeats
                return min(total, whole + (total - whole) * (1 - self._l2 / whole))
            windows = self._count / (weights.window[-1] - weights.window[0] + 1)
            span = self._span([a for a in accesses if a.program in weights.window] or accesses)
            return min(total, windows * span)

        if is_gathered and weights.programs is not None:
            # If the sampled programs often pick the same sectors, there are few to pick from.
            own = [touched((program,), SECTOR) for program in typical]
            if (repeats := sum(own) - (seen := touched(tuple(typical), SECTOR))) > 0.2 * seen:
                whole = min(whole, seen * sum(own) / repeats)
        distinct = min(moved(SECTOR), whole)
        lines, halves = moved(CACHE_LINE), moved(_FETCH)
        # A cache line of which half is read takes more than half the time, and a written one all.
        read = halves + (lines - halves) * (rates.half_line_bytes / _FETCH - 1) + again
        written, queueing = 0.0, 0.0
        if stream[1]:
            written = lines + again
            # L2 must read a sector to update it, or to complete one that is written in part.
            if atomics := [each for each in accesses if each.kind == "atomic"]:
                queueing = self._queueing(atomics)
            elif moved(min(accesses[0].width, SECTOR)) > 0.6 * moved(SECTOR):
                read = 0
        # A small tensor that all programs read stays in each SM's L1.
        shared = min(self._l1 / 2 / whole, 1) * max(1 - self._card.sms * whole / new, 0)
        for place, part in parts.items():
            part.past_l1 -= shared * part.new * (place in self._cached)
        for place, part in parts.items():
            reach, again_here = self.by_place[place], part.again * bool(again)
            share = (part.new + again_here) / (new + again)
            reach.touched += part.touched
            reach.lines += part.lines
            reach.past_l1 += part.past_l1
            reach.distinct += distinct * part.new / new
            reach.memory_read += share * read
            reach.memory_written += share * written
            reach.queueing = queueing
            reach.from_memory = min(share * (halves + again) / max(part.past_l1, 1), 1)

    def _span(self, accesses: list[Access]) -> float:
        """The bytes from the first address to the last, had no loop been cut short."""
        ends, firsts = [], dict[object, Access]()
        for access in accesses:
            first = firsts.setdefault((access.program, access.place), access)
            growth = self._weights.of_trips(access.program, access.trips)
            reach = min(max(first.end + (access.end - first.end) * growth, 0), access.buffer.nbytes)
            ends += [access.buffer.address + end for end in (access.start, access.end, reach)]
        return SECTOR * math.ceil((max(ends) - min(ends)) / SECTOR)
