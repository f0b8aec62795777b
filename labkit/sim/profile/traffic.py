"""How far a launch's data travels: what the L1 caches serve, what L2 serves, and the rest.

A cache keeps what was used last. So it serves a repeat if the data that goes through it between
the two uses would fit in it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import CACHE_LINE, SECTOR
from labkit.sim.internals.interpreter.contract import Array, Place
from labkit.sim.memory import Buffer
from labkit.sim.profile.footprint import Footprint
from labkit.sim.profile.occupancy import Occupancy
from labkit.sim.profile.requests import Requests, busiest_share
from labkit.sim.profile.weights import LoopRun, Weights
from labkit.sim.rates import rates_of
from labkit.sim.record import LaunchRecord

_FETCH = 64  # bytes: what a miss of L2 reads from memory
_SLICE = 512  # bytes in a row belong to one slice of L2


class Stream(NamedTuple):
    """The loads from one tensor and any that overlap it, or the writes to those."""

    start: int
    writes: bool


@dataclass
class Reach:
    """How far the accesses from one place go, in bytes of sectors over the whole launch."""

    touched: float = 0  # by each access, added up
    lines: float = 0  # the cache lines that those lie in, as a count
    partial: float = 0  # for stores: a count of the sectors that they leave incomplete
    new: float = 0  # to the program that touches them
    past_l1: float = 0
    again: float = 0  # those that one program fetches from memory a second time
    distinct: float = 0  # new to the whole launch
    memory_read: float = 0  # these two include what is moved to no purpose
    memory_written: float = 0
    queueing: float = 0  # for atomics: the cycles that each adds to the longest queue, on average
    from_memory: float = 0  # the share of what goes past L1 that L2 does not have either


def _starts(buffers: list[Buffer]) -> dict[Buffer, int]:
    """For each tensor, the lowest address of those that it overlaps, directly or through others."""
    starts, start, end = {}, 0, 0
    for buffer in sorted(buffers, key=lambda each: each.address):
        starts[buffer] = start = buffer.address if buffer.address >= end else start
        end = max(end, buffer.address + buffer.nbytes)
    return starts


def _incomplete(access: Access) -> int:
    if access.kind != "store":
        return 0
    lanes = np.unique(access.gpu_addresses // SECTOR, return_counts=True)[1]
    return int(np.count_nonzero(lanes * access.width < SECTOR))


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
        self._requests, self._count = requests, math.prod(launch.grid)
        self._on_one_sm = max(min(fit.programs_per_sm, -(-self._count // fit.card.sms)), 1)
        self._l1 = max(1024 * fit.card.l1_kib - self._on_one_sm * (fit.shared + 1024), 2**14)
        self._l2 = self._rates.l2_bytes
        self._sectors = cache(lambda access: access.pieces(SECTOR))
        self._starts = _starts(launch.buffers)
        self._parts: dict[Stream, dict[Place, Reach]] = defaultdict(lambda: defaultdict(Reach))
        by_program, by_stream = defaultdict(list), defaultdict(list)
        for access in launch.accesses:
            if access.place in requests and access.byte_offsets.size and not access.buffer.on_chip:
                by_program[access.program].append(access)
                by_stream[self._stream(access)].append(access)
        for program, accesses in by_program.items():
            if weights.of_program(program):
                self._within_program(accesses)
        footprints = {stream: self._footprint(stream, by_stream[stream]) for stream in self._parts}
        lines = {stream: each.moved(CACHE_LINE) for stream, each in footprints.items()}
        # However much a program reads again, no more goes through L2 meanwhile than all the data
        # of the programs that run beside it.
        self._together = min(self._on_one_sm * self._card.sms / max(self._count, 1), 1)
        beside = self._together * sum(lines.values())
        self._most_lost = 1 - float(_served(np.array(beside), self._l2))
        for stream, footprint in footprints.items():
            self._between_programs(stream, by_stream[stream], footprint, lines[stream])

    def _stream(self, access: Access) -> Stream:
        return Stream(self._starts[access.buffer], access.kind != "load")

    def _queueing(self, accesses: list[Access]) -> float:
        """Atomics take turns at each slice of L2, and longer ones if they add floats."""
        typical = [each for each in accesses if self._weights.of_program(each.program)]
        on_one_slice = busiest_share(typical, _SLICE, self._weights) * self._rates.slice_cycles
        if not accesses[0].buffer.tensor.is_floating_point():
            return on_one_slice
        on_one_sector = busiest_share(typical, SECTOR, self._weights) * self._rates.float_add_cycles
        return max(on_one_slice, on_one_sector)

    def _within_program(self, accesses: list[Access]) -> None:
        """Finds each sector that a program touches again, and how far apart the two uses are."""
        sectors = [self._sectors(each) for each in accesses]
        streams = [self._stream(each) for each in accesses]
        # Loads and writes are kept apart by the lowest bit of a sector's name.
        names = np.concatenate([2 * s + k.writes for s, k in zip(sectors, streams, strict=True)])
        owner = np.repeat(np.arange(len(accesses)), [each.size for each in sectors])
        order = np.argsort(names, kind="stable")
        repeats = np.diff(names[order]) == 0
        later, earlier = owner[order[1:]][repeats], owner[order[:-1]][repeats]
        lines = [1 + int(np.count_nonzero(np.diff(s * SECTOR // CACHE_LINE))) for s in sectors]
        clock = self._clock(accesses, lines)
        distance = (clock[later] - clock[earlier]) * self._on_one_sm
        sms = min(self._count / self._on_one_sm, self._card.sms)

        def total(shares: Array | None) -> Array:
            return SECTOR * np.bincount(later, shares, len(accesses))

        repeated, in_l1 = total(None), total(_served(distance, self._l1))
        in_l2 = total(_served(distance * sms, self._l2))
        for i, access in enumerate(accesses):
            weight = self._weights.of_access(access)
            size, served = (
                SECTOR * sectors[i].size,
                in_l1[i] * self._requests[access.place].is_cached,
            )
            part = self._parts[streams[i]][access.place]
            part.touched += weight * size
            part.lines += weight * lines[i]
            part.partial += weight * _incomplete(access)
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

    def _footprint(self, stream: Stream, accesses: list[Access]) -> Footprint:
        new = sum(part.new for part in self._parts[stream].values())
        is_gathered = any(self._requests[place].is_gathered for place in self._parts[stream])
        return Footprint(accesses, self._sectors, self._weights, new, is_gathered, self._l2)

    def _between_programs(
        self, stream: Stream, accesses: list[Access], footprint: Footprint, lines: float
    ) -> None:
        """`lines` is the bytes of the cache lines that the stream moves."""
        parts, new = self._parts[stream], footprint.new
        most_lost = self._most_lost * (footprint.size > self._l2)
        for part in parts.values():
            part.again = min(part.again, most_lost * (part.touched - part.new))
        again = sum(part.again for part in parts.values())
        sectors, halves = footprint.moved(SECTOR), footprint.moved(_FETCH)
        # A cache line of which half is read takes more than half the time, and a written one all.
        read = halves + (lines - halves) * (self._rates.half_line_bytes / _FETCH - 1) + again
        atomics = [each for each in accesses if each.kind == "atomic"]
        if stream.writes and not atomics:
            touched = sum(part.touched for part in parts.values())
            # L1 joins the stores that follow each other at once, if they complete their sectors.
            are_single = all(self._requests[place].is_single for place in parts)
            are_joined = are_single and touched > 1.5 * new
            for part in parts.values():
                part.partial *= not are_joined
            # L2 reads a sector from memory only if the first store to it leaves it incomplete.
            first = sum(part.partial for part in parts.values()) * sectors / touched
            read = min(read, first * self._rates.half_line_bytes)
        # A small tensor that all programs read stays in each SM's L1.
        kept = min(self._l1 / 2 / footprint.size, 1)
        kept *= max(1 - self._card.sms * footprint.size / new, 0)
        # Programs that run together and share data all wait for the one fetch.
        together = 0 if footprint.is_gathered else self._together
        for place, part in parts.items():
            share = (part.new + part.again) / (new + again)
            part.past_l1 -= kept * part.new * self._requests[place].is_cached
            part.distinct = min(sectors, footprint.size) * part.new / new
            part.memory_read = share * read
            part.memory_written = share * (lines + again) * stream.writes
            whole = self.by_place[place]  # which may reach several tensors
            for name, amount in vars(part).items():
                setattr(whole, name, getattr(whole, name) + amount)
            whole.queueing = self._queueing(atomics) if atomics else 0
            fetched = share * (halves + again) / max(part.past_l1, 1)
            whole.from_memory = min(max(fetched, together), 1)
