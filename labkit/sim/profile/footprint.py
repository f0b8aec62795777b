"""How much of one tensor a whole launch moves to or from memory, judged from some programs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import SECTOR
from labkit.sim.memory import Ints, distinct
from labkit.sim.profile.weights import Weights


class Footprint:
    """`new` is the bytes of sectors that all programs would move if none shared any.

    `cache` is how many bytes L2 keeps.
    """

    def __init__(
        self,
        accesses: list[Access],
        sectors: Callable[[Access], Ints],
        weights: Weights,
        new: float,
        is_gathered: bool,
        cache: float,
    ) -> None:
        self._sectors, self._weights, self._cache, self.new = sectors, weights, cache, new
        self.is_gathered, self._width = is_gathered, accesses[0].width
        self._by_program: dict[int, list[Access]] = defaultdict(list)
        for access in accesses:
            self._by_program[access.program].append(access)
        self._typical = [*filter(weights.of_program, self._by_program)]
        self.size = self._span(self._by_program)  # of the part of the tensor that is used
        if is_gathered and weights.programs is not None:
            # If the sampled programs often pick the same sectors, there are few to pick from.
            apart, seen = self._apart(self._typical, SECTOR), self._touched(self._typical, SECTOR)
            if apart > 1.2 * seen:
                self.size = min(self.size, seen * apart / (apart - seen))

    def moved(self, piece: int) -> float:
        """The bytes, if they move in pieces of that size."""
        weights, typical, cache = self._weights, self._typical, self._cache
        if weights.programs is None:
            return self._touched(typical, piece)
        total = self.new * self._apart(typical, piece) / self._apart(typical, SECTOR)
        for run in weights.neighbours:
            if apart := self._apart(run, piece):
                total *= self._touched(run, piece) / apart
        if self.size <= cache:
            return min(total, self.size)
        if self.is_gathered:  # L2 holds a part of the table, and so serves that share of repeats
            total = min(total, self.size + (total - self.size) * (1 - cache / self.size))
            if self._span(weights.window) > self.size / 2:  # or else the indices come in order
                return total
        elif weights.is_flat and piece > self._width:
            # A flattened grid hides which programs are neighbours. Those that share a piece are
            # taken to run close together, as they do where tiles cover a tensor.
            total = min(total, max(self.size, self.moved(self._width)))
        count = sum(weights.programs.values())
        sizes = [
            (weights.uncut_bytes(self._accesses([program])), weight)
            for program, weight in weights.programs.items()
        ]
        mean = sum(size * weight for size, weight in sizes) / count
        if sum(weight for size, weight in sizes if size < mean / 4) > count / 2:
            return total  # a few programs do most of the work, and the window may miss them
        # Within a window each byte is moved once, and so no more than the window spans.
        windows = count / (weights.window[-1] - weights.window[0] + 1)
        return min(total, windows * (self._span(weights.window) or self.size))

    def _accesses(self, programs: Iterable[int]) -> list[Access]:
        return [each for program in programs for each in self._by_program.get(program, ())]

    def _touched(self, programs: Iterable[int], piece: int) -> int:
        found = [
            self._sectors(each) * SECTOR // piece if piece >= SECTOR else each.pieces(piece)
            for each in self._accesses(programs)
        ]
        return piece * distinct(np.concatenate(found)).size if found else 0

    def _apart(self, programs: Iterable[int], piece: int) -> int:
        return sum(self._touched([program], piece) for program in programs)

    def _span(self, programs: Iterable[int]) -> float:
        """The bytes from the first address to the last, had no loop been cut short."""
        ends, firsts = [], dict[object, Access]()
        for access in self._accesses(programs):
            first = firsts.setdefault((access.program, access.place), access)
            growth = self._weights.of_trips(access.program, access.trips)
            last = min(max(first.end + (access.end - first.end) * growth, 0), access.buffer.nbytes)
            start = access.buffer.tensor.storage_offset() * access.buffer.itemsize
            ends += [(start + end) / SECTOR for end in (access.start, access.end, last)]
        return SECTOR * (math.ceil(max(ends, default=0)) - math.floor(min(ends, default=0)))
