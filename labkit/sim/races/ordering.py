"""Happens-before between the accesses of one launch, through release and acquire atomics."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Container
from functools import reduce
from operator import or_

from labkit.sim.access import Access
from labkit.sim.record import LaunchRecord

InOrder = Callable[[Access, Access], bool]


def acquires_from(launch: LaunchRecord, access: Access) -> int | None:
    """The step from which an atomic read has acquired: its own, or that of the next fence."""
    if not access.order or not access.order.crosses_programs or access.kind == "store":
        return None
    if access.order.acquires:
        return access.step
    fences = launch.routes[access.program].fences.get("acquire", ())
    return fences[at] if (at := bisect_right(fences, access.step)) < len(fences) else None


def releases_until(launch: LaunchRecord, access: Access) -> int | None:
    """An atomic write releases what came before this step: all so far, or up to the last fence."""
    if not access.order or not access.order.crosses_programs or access.kind == "load":
        return None
    if access.order.releases:
        return access.step + 1
    fences = launch.routes[access.program].fences.get("release", ())
    return fences[at - 1] if (at := bisect_right(fences, access.step)) else None


class Ordering:
    """Replays the launch's atomics to learn what each program was sure to see, and when.

    Each release that publishes a contested access gets one bit. What a program has acquired, and
    what an address has had released to it, are sets of those bits, held in Python integers.

    A program counts as one thread, unless `publishes(access, release)` or `receives(acquire,
    access)` is given. Those say whether two accesses of one program are in order for all threads.
    """

    def __init__(
        self,
        launch: LaunchRecord,
        contested: Container[Access],
        publishes: InOrder | None = None,
        receives: InOrder | None = None,
    ) -> None:
        self._published_by: dict[Access, int] = {}  # the bit of the next release of its program
        self._sees: dict[Access, int] = {}
        known: dict[int, int] = defaultdict(int)
        unpublished: dict[int, deque[Access]] = defaultdict(deque)
        received: dict[int, int] = defaultdict(int)  # the part of `known` that all threads have
        arriving: dict[int, deque[tuple[Access, int]]] = defaultdict(deque)
        glimpsed: dict[int, list[tuple[int, Access, int]]] = defaultdict(list)  # until a fence
        released: dict[int, int] = {}
        releases = 0
        for access in launch.accesses:
            program, order = access.program, access.order
            if order and released and (start := acquires_from(launch, access)) is not None:
                news = reduce(or_, (released.get(address, 0) for address in access.cells()), 0)
                glimpsed[program].append((start, access, news))
            if looks := glimpsed.get(program):
                glimpsed[program] = [look for look in looks if look[0] > access.step]
                for _, acquire, news in (look for look in looks if look[0] <= access.step):
                    known[program] |= news
                    if receives and known[program]:
                        arriving[program].append((acquire, known[program]))
            if access in contested:
                while receives and (queue := arriving[program]) and receives(queue[0][0], access):
                    received[program] = queue.popleft()[1]
                self._sees[access] = received[program] if receives else known[program]
                unpublished[program].append(access)
            if access.kind == "store" and released and (order or access in contested):
                # A store cuts the chain of releases; a read-modify-write passes it on.
                for address in access.cells():
                    released.pop(address, None)
            if order and (end := releases_until(launch, access)) is not None:
                waiting, earlier = unpublished[program], []
                while waiting and waiting[0].step < end:
                    if publishes and not publishes(waiting[0], access):
                        break
                    earlier.append(waiting.popleft())
                if earlier:
                    self._published_by.update(dict.fromkeys(earlier, releases))
                    known[program] |= 1 << releases
                    releases += 1
                if known[program]:
                    for address in access.cells(written=True):
                        released[address] = released.get(address, 0) | known[program]

    def before(self, first: Access, second: Access) -> bool:
        """Whether `first`, which ran earlier this time, does so on every schedule."""
        if first.program == second.program:
            return True
        bit = self._published_by.get(first)
        return bit is not None and bool(self._sees[second] >> bit & 1)
