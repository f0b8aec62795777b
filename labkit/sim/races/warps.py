"""Races between the threads of one program, and hand-overs that leave some of its threads out."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, takewhile
from operator import attrgetter

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import WARP
from labkit.sim.findings import Finding
from labkit.sim.internals.ir import ThreadsUnknown
from labkit.sim.memory import Ints
from labkit.sim.placement import Issue, Placement, lanes_of
from labkit.sim.races import pairs, proxies, warp_wording
from labkit.sim.races.ordering import Ordering, acquires_from, releases_until
from labkit.sim.races.programs import HandOver
from labkit.sim.races.warp_wording import Hazard, Kind
from labkit.sim.record import LaunchRecord

_STEP = attrgetter("step")


def find(launch: LaunchRecord, hand_overs: list[HandOver]) -> list[Finding]:
    """Races between warps, lesser hazards, and a finding if the threads could not be worked out."""
    search = _Search(launch)
    gravest: dict[object, Hazard] = {}  # the first for each pair of lines, or the first error
    for hazard in chain(search.hazards(hand_overs), proxies.hazards(launch)):
        key = hazard.first.site, hazard.second.site
        if key not in gravest or hazard.is_error > gravest[key].is_error:
            gravest.pop(key, None)
            gravest[key] = hazard
    errors_first = sorted(gravest.values(), key=lambda hazard: not hazard.is_error)
    findings = [warp_wording.finding(launch, hazard) for hazard in errors_first]
    return findings + [warp_wording.unchecked(launch, *each) for each in search.unknown[:1]]


class _Search:
    def __init__(self, launch: LaunchRecord) -> None:
        self._launch = launch
        self.unknown: list[tuple[Access, str]] = []  # the accesses left unchecked, and why

    @cached_property
    def _placement(self) -> Placement:
        return Placement(self._launch)

    def hazards(self, hand_overs: list[HandOver]) -> Iterator[Hazard]:
        for pair in pairs.within_programs(self._launch):
            try:
                yield from self._within(pair)
            except ThreadsUnknown as error:
                self.unknown.append((pair.second, str(error)))
                if "_placement" not in vars(self):
                    return  # it does not compile
        if hand_overs:
            try:
                yield from self._handed_over(hand_overs)
            except ThreadsUnknown as error:
                self.unknown.append((hand_overs[0].first, str(error)))

    def _unordered(self, first: Access, second: Access) -> Iterator[tuple[Issue, Issue]]:
        """The runs of two accesses of one program that nothing puts in order for all threads."""
        for earlier in self._placement.issues(first):
            for later in self._placement.issues(second):
                if earlier.instruction.path != "tma":
                    ordered = _written_barrier(first, second) or _barrier_between(earlier, later)
                else:  # a program waits for what it loads, but not always for what it stores
                    ordered = first.kind == "load" or self._landed(first, earlier, later)
                if not ordered:
                    yield earlier, later

    def _landed(self, store: Access, issue: Issue, later: Issue) -> bool:
        """Whether a descriptor store is sure to be in memory. Thread 0 is the one that waits."""
        if later.store_waits <= issue.store_waits:
            return False
        waited_at = self._placement.path(store.program).barriers_at_wait[issue.store_waits]
        return later.barriers > waited_at or not later.instruction.users[1:].any()

    def _within(self, pair: pairs.Pair) -> Iterator[Hazard]:
        first, second = pair.first, pair.second
        for earlier, later in self._unordered(first, second):
            if earlier.instruction.path == "tma":
                kind: Kind = "two descriptors" if later.instruction.path == "tma" else "descriptor"
                yield Hazard(kind, first, second, int(pair.addresses[0]), (0, 0))
                continue
            ours = _holders(first, earlier, pair.first_lanes)
            theirs = _holders(second, later, pair.second_lanes)
            if found := _apart(ours, theirs, earlier, later):
                lane, threads = found
                yield Hazard("program", first, second, int(pair.addresses[lane]), threads)

    def _handed_over(self, hand_overs: list[HandOver]) -> Iterator[Hazard]:
        """A release speaks for the thread that makes it, and for what a barrier put before that."""
        launch = self._launch
        contested = {access for each in hand_overs for access in (each.first, each.second)}
        releases, acquires = defaultdict(list), defaultdict(list)  # by program
        for access in launch.accesses:
            if releases_until(launch, access) is not None:
                releases[access.program].append(access)
            if acquires_from(launch, access) is not None:
                acquires[access.program].append(access)

        def suspects(side: str) -> list[HandOver]:
            """Those that are out of order if, on one side, only barriers count."""
            left = hand_overs
            for separated in (_written_barrier, self._compiled_barrier):  # the cheap one first
                if left:
                    ordering = Ordering(launch, contested, **{side: separated})
                    left = [each for each in left if not ordering.before(each.first, each.second)]
            return left

        def flags(handed: HandOver) -> Iterator[list[Access]]:
            """The first program's releases and the second's acquires, between the two accesses."""
            for atomics in releases[handed.first.program], acquires[handed.second.program]:
                start = bisect_left(atomics, handed.first.step, key=_STEP)
                yield atomics[start : bisect_right(atomics, handed.second.step, key=_STEP)]

        for handed in suspects("publishes"):
            yield from self._before_release(handed, *flags(handed))
        for handed in suspects("receives"):
            yield from self._after_acquire(handed, *flags(handed))

    def _compiled_barrier(self, first: Access, second: Access) -> bool:
        return not any(self._unordered(first, second))

    def _before_release(
        self, handed: HandOver, releases: list[Access], acquires: list[Access]
    ) -> Iterator[Hazard]:
        data = handed.first
        unfenced = list(takewhile(lambda each: not self._compiled_barrier(data, each), releases))
        if unfenced and any(i.instruction.path == "tma" for i in self._placement.issues(data)):
            address = int(handed.addresses[0])
            yield Hazard("descriptor", data, unfenced[-1], address, (0, 0), handed.second)
            return
        for addresses, flags in self._read_by_warps(handed, acquires) if unfenced else ():
            if found := self._left_out(data, addresses, unfenced[::-1], flags):
                yield Hazard("release", data, *found, handed.second)

    def _read_by_warps(
        self, handed: HandOver, acquires: list[Access]
    ) -> Iterator[tuple[Ints, Ints]]:
        """What each warp of the second program touches, with the flags that it has seen."""
        data = handed.second
        common = [a for a in acquires if self._compiled_barrier(a, data) or a is data]
        own = [(a.addresses, self._threads_of(a)) for a in acquires if a not in common]
        if not own:
            yield handed.addresses, _cells(common)
            return
        warps = self._threads_of(data) // WARP
        for warp in np.unique(warps):
            flags = [cells[(threads // WARP == warp).any(axis=0)] for cells, threads in own]
            touched = data.addresses[(warps == warp).any(axis=0)]
            if (addresses := np.intersect1d(handed.addresses, touched)).size:
                yield addresses, np.concatenate([_cells(common), *flags])

    def _after_acquire(
        self, handed: HandOver, releases: list[Access], acquires: list[Access]
    ) -> Iterator[Hazard]:
        data = handed.second
        unfenced = list(takewhile(lambda a: not self._compiled_barrier(a, data), acquires[::-1]))
        if found := self._left_out(data, handed.addresses, unfenced, _cells(releases)):
            acquire, address, (thread, acquirer) = found
            yield Hazard("acquire", acquire, data, address, (acquirer, thread), handed.first)

    def _left_out(
        self, data: Access, addresses: Ints, atomics: list[Access], flags: Ints
    ) -> tuple[Access, int, tuple[int, int]] | None:
        """A thread that touches `addresses` in `data`, and makes none of the `atomics`.

        Only those on `flags` count, unless there are none: then it went through a third program.
        Gives the first atomic, the address, that thread, and the nearest one that makes an atomic.
        """
        if not atomics or data in atomics:
            return None
        holders = np.concatenate([self._threads_of(a).ravel() for a in atomics])
        meant = np.concatenate(
            [np.tile(np.isin(a.addresses, flags), len(self._threads_of(a))) for a in atomics]
        )
        signalling = np.unique(holders[meant] if meant.any() else holders)
        own = data.addresses
        starts = np.sort(addresses)
        nearest = starts[np.searchsorted(starts, own).clip(max=starts.size - 1)]
        lanes = np.flatnonzero((nearest >= own) & (nearest < own + data.width))
        for size in (WARP, 1):  # another warp is worse than another thread of the same warp
            for issue in self._placement.issues(data):
                for threads in _holders(data, issue, lanes)[::-1]:
                    used = (threads >= 0) & (threads < WARP * self._placement.outline.warps)
                    outside = np.flatnonzero(used & ~np.isin(threads // size, signalling // size))
                    if outside.size:
                        thread = int(threads[outside[0]])
                        signaller = int(signalling[np.abs(signalling - thread).argmin()])
                        if size == 1:
                            signaller = int(signalling[signalling // WARP == thread // WARP][0])
                        return atomics[0], int(own[lanes[outside[0]]]), (thread, signaller)
        return None

    def _threads_of(self, access: Access) -> Ints:
        """A column for each live lane, with the first and the last thread that hold it."""
        lanes = np.arange(access.byte_offsets.size)
        rows = [row for i in self._placement.issues(access) for row in _holders(access, i, lanes)]
        return np.array(rows, np.int64).reshape(len(rows), lanes.size)


def _cells(accesses: list[Access]) -> Ints:
    return np.concatenate([np.zeros(0, np.int64), *(each.addresses for each in accesses)])


def _written_barrier(first: Access, second: Access) -> bool:
    return first.barriers != second.barriers and not first.by_descriptor


def _barrier_between(earlier: Issue, later: Issue) -> bool:
    if earlier.barriers == later.barriers and earlier.possible_barriers != later.possible_barriers:
        raise ThreadsUnknown("the compiler has rebuilt the loop or branch that holds a barrier")
    return earlier.barriers != later.barriers


def _holders(access: Access, issue: Issue, lanes: Ints) -> tuple[Ints, Ints]:
    """The first and the last thread that matter, for some of an access's live lanes."""
    if issue.instruction.path == "tma":
        return np.zeros_like(lanes), np.zeros_like(lanes)
    lowest, highest = issue.instruction.lowest_and_highest
    elements = lanes_of(access)[lanes]
    return lowest[elements], highest[elements]


def _apart(
    ours: tuple[Ints, Ints], theirs: tuple[Ints, Ints], earlier: Issue, later: Issue
) -> tuple[int, tuple[int, int]] | None:
    """A lane at which two accesses are made by different threads, of different warps if any is."""
    used = (ours[1] >= 0) & (theirs[1] >= 0)
    for size in (WARP, 1) if earlier.warp_barriers == later.warp_barriers else (WARP,):
        for one, other in ((ours[0], theirs[1]), (ours[1], theirs[0])):
            if (lanes := np.flatnonzero(used & (one // size != other // size))).size:
                return int(lanes[0]), (int(one[lanes[0]]), int(other[lanes[0]]))
    return None
