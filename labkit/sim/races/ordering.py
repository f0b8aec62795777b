"""Happens-before between the accesses of one launch, through release and acquire atomics."""

from collections import defaultdict, deque
from collections.abc import Callable, Container

from labkit.sim.access import Access

InOrder = Callable[[Access, Access], bool]


class Ordering:
    """Replays the launch's atomics to learn what each program was sure to see, and when.

    Each release that publishes a contested access gets one bit. What a program has acquired, and
    what an address has had released to it, are sets of those bits, held in Python integers.

    A program counts as one thread, unless `publishes(access, release)` or `receives(acquire,
    access)` is given. Those say whether two accesses of one program are in order for all threads.
    """

    def __init__(
        self,
        accesses: list[Access],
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
        released: dict[int, int] = {}
        releases = 0
        for access in accesses:
            program, order = access.program, access.order
            if order and order.acquires and released:
                for address in access.cells():
                    if news := released.get(address):
                        known[program] |= news
                if receives and known[program]:
                    arriving[program].append((access, known[program]))
            if access in contested:
                while receives and (queue := arriving[program]) and receives(queue[0][0], access):
                    received[program] = queue.popleft()[1]
                self._sees[access] = received[program] if receives else known[program]
                unpublished[program].append(access)
            if access.kind == "store" and released and (order or access in contested):
                # A store cuts the chain of releases; a read-modify-write passes it on.
                for address in access.cells():
                    released.pop(address, None)
            if order and order.releases and access.kind != "load":
                waiting, earlier = unpublished[program], []
                while waiting and (not publishes or publishes(waiting[0], access)):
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
