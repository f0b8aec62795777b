"""Races between the threads of one program, and hand-overs that leave some of its threads out."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from labkit._triton.threads import ThreadsUnknown
from labkit._triton.threads.outline import WARP
from labkit.sim.errors import KernelWarning
from labkit.sim.memory import Ints
from labkit.sim.ordering import Ordering
from labkit.sim.races import HandOver
from labkit.sim.threads import pairs, wording
from labkit.sim.threads.placement import Issue, Placement, lanes_of
from labkit.sim.threads.wording import Hazard, Kind
from labkit.sim.trace import Access, Finding, Launch


def find(launch: Launch, hand_overs: list[HandOver]) -> tuple[list[Finding], list[KernelWarning]]:
    """Races between warps; and warnings, of lesser hazards and of what was not checked."""
    search = _Search(launch)
    findings: dict[object, Finding] = {}
    warnings: dict[object, KernelWarning] = {}
    for hazard in search.hazards(hand_overs):
        key = hazard.first.site, hazard.second.site
        if hazard.is_error and key not in findings:
            findings[key] = wording.race(launch, hazard)
        elif not hazard.is_error and key not in warnings:
            warnings[key] = wording.warning(launch, hazard)
    lesser = [warning for key, warning in warnings.items() if key not in findings]
    if search.unknown:
        lesser.append(wording.unchecked(launch, *search.unknown))
    return list(findings.values()), lesser


class _Search:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.unknown: tuple[Access, str] | None = None  # the first access left unchecked, and why

    @cached_property
    def _placement(self) -> Placement:
        return Placement(self._launch)

    def hazards(self, hand_overs: list[HandOver]) -> Iterator[Hazard]:
        for pair in pairs.within_programs(self._launch):
            try:
                yield from self._within(pair)
            except ThreadsUnknown as error:
                self.unknown = self.unknown or (pair.second, str(error))
                if "_placement" not in vars(self):
                    return  # it does not compile
        if hand_overs:
            try:
                yield from self._handed_over(hand_overs)
            except ThreadsUnknown as error:
                self.unknown = self.unknown or (hand_overs[0].first, str(error))

    def _within(self, pair: pairs.Pair) -> Iterator[Hazard]:
        first, second = pair.first, pair.second
        for earlier in self._placement.issues(first):
            for later in self._placement.issues(second):
                if earlier.instruction.path == "tma":
                    # A program waits for what it loads, but not for what it stores.
                    if first.kind != "load" and not self._landed(first, earlier, later):
                        kind: Kind = (
                            "two descriptors" if later.instruction.path == "tma" else "descriptor"
                        )
                        yield Hazard(kind, first, second, int(pair.addresses[0]), (0, 0))
                elif not _barrier_between(earlier, later):
                    ours = _holders(first, earlier, pair.first_lanes)
                    theirs = _holders(second, later, pair.second_lanes)
                    if (found := _apart(ours, theirs, earlier, later)) is not None:
                        lane, threads = found
                        yield Hazard("program", first, second, int(pair.addresses[lane]), threads)

    def _landed(self, store: Access, issue: Issue, later: Issue) -> bool:
        """Whether a descriptor store is sure to be in memory. Thread 0 is the one that waits."""
        if later.store_waits <= issue.store_waits:
            return False
        waited_at = self._placement.walk(store.program).barriers_at_wait[issue.store_waits]
        return later.barriers > waited_at or not later.instruction.users[1:].any()

    def _handed_over(self, hand_overs: list[HandOver]) -> Iterator[Hazard]:
        """A release speaks for the thread that makes it, and for what a barrier put before that."""
        accesses = self._launch.accesses
        contested = {access for each in hand_overs for access in (each.first, each.second)}
        in_order = defaultdict(list)
        for access in accesses:
            if access.order and (access.order.releases or access.order.acquires):
                in_order[access.program].append(access)
        for side in ("publishes", "receives"):
            suspects = hand_overs
            for separated in (_written_barrier, self._compiled_barrier):  # the cheap one first
                if suspects:
                    ordering = Ordering(accesses, contested, **{side: separated})
                    suspects = [s for s in suspects if not ordering.before(s.first, s.second)]
            for suspect in suspects:
                if side == "publishes":
                    yield from self._before_release(suspect, in_order[suspect.first.program])
                else:
                    yield from self._after_acquire(suspect, in_order[suspect.second.program])

    def _compiled_barrier(self, first: Access, second: Access) -> bool:
        for earlier in self._placement.issues(first):
            for later in self._placement.issues(second):
                if earlier.instruction.path == "tma":
                    if first.kind != "load" and not self._landed(first, earlier, later):
                        return False
                elif not _barrier_between(earlier, later):
                    return False
        return True

    def _before_release(self, handed: HandOver, atomics: list[Access]) -> Iterator[Hazard]:
        data = handed.first
        releases = [
            a for a in atomics
            if a.order and a.order.releases and a.kind != "load"
            and data.step <= a.step < handed.second.step
        ]  # fmt: skip
        if any(issue.instruction.path == "tma" for issue in self._placement.issues(data)):
            address = int(handed.addresses[0])
            yield Hazard("descriptor", data, releases[-1], address, (0, 0), handed.second)
        elif found := self._left_out(data, handed.addresses, releases[::-1]):
            yield Hazard("release", data, *found, handed.second)

    def _after_acquire(self, handed: HandOver, atomics: list[Access]) -> Iterator[Hazard]:
        data = handed.second
        acquires = [
            a for a in atomics
            if a.order and a.order.acquires and handed.first.step < a.step <= data.step
        ]  # fmt: skip
        if found := self._left_out(data, handed.addresses, acquires[::-1]):
            acquire, address, (thread, acquirer) = found
            yield Hazard("acquire", acquire, data, address, (acquirer, thread), handed.first)

    def _left_out(
        self, data: Access, addresses: Ints, atomics: list[Access]
    ) -> tuple[Access, int, tuple[int, int]] | None:
        """A thread that touches `addresses` and makes none of the atomics that no barrier parts
        from `data`. Gives an atomic, the address, that thread, and the atomic's.
        """
        atomics = [
            a for a in atomics
            if a is data or not self._compiled_barrier(*sorted((data, a), key=lambda x: x.step))
        ]  # fmt: skip
        if not atomics or data in atomics:
            return None
        signalling = np.unique(np.concatenate([self._threads_of(a) for a in atomics]))
        own = data._offsets + data._buffer.address
        starts = np.sort(addresses)
        nearest = starts[np.searchsorted(starts, own).clip(max=starts.size - 1)]
        lanes = np.flatnonzero((nearest >= own) & (nearest < own + data.width))
        for size in (WARP, 1):  # another warp is worse than another lane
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
        lanes = np.arange(access._offsets.size)
        issues = self._placement.issues(access)
        return np.concatenate([each for i in issues for each in _holders(access, i, lanes)])


def _written_barrier(first: Access, second: Access) -> bool:
    lingers = first._by_descriptor and first.kind != "load"
    return first._barriers != second._barriers and not lingers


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
