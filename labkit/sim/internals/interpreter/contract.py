"""What the interpreter asks of the simulated GPU, and the terms in which it asks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Place(NamedTuple):
    """One call, branch or loop of a kernel, once helpers are inlined and static loops unrolled."""

    calls: tuple[tuple[int, int], ...]  # the line and column at which each ends, outermost first
    unrolled: tuple[int, ...]  # which copy it is in, for each `tl.static_range` around it


# The run-time loops that a program is in, and its trip of each. One on its first is left out, so
# that it makes no difference if the compiler does away with a loop of one trip.
Trips = tuple[tuple[Place, int], ...]


def on_trip(outer: Trips, loop: Place, trip: int) -> Trips:
    return (*outer, (loop, trip)) if trip else outer


class Spread(NamedTuple):
    """What the lanes of an access by inline PTX stand for."""

    opcode: str  # "ld", "st", "atom" or "red"
    vector: int  # so many lanes in a row are one thread's
    # If the threads were known, those that made it: a column for each, and a row for each repeat.
    # Then those have the lanes, and not the block's elements.
    threads: Mask | None


@dataclass(slots=True)
class Route:
    """Where one program is in its kernel, and the way that it has come."""

    unrolled: tuple[int, ...] = ()
    trips: Trips = ()
    barriers: int = 0  # how many calls of `tl.debug_barrier()` it has passed
    in_descriptor: bool = False  # whether it is writing through a tensor descriptor
    spread: Spread | None = None  # while it makes an access by inline PTX
    # For its "acquire", "release" and "proxy" fences: how many accesses of the launch came before.
    fences: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    # Whether each branch was taken, and how many trips (or for a `while`, tests) each loop made.
    turns: dict[tuple[Place | None, Trips], int] = field(default_factory=dict)


class Order(NamedTuple):
    """How an atomic operation, or a volatile load, relates to the accesses around it."""

    sem: str = "relaxed"
    scope: str = "gpu"

    @property
    def crosses_programs(self) -> bool:
        return self.scope != "cta"

    @property
    def acquires(self) -> bool:
        return self.crosses_programs and self.sem in ("acquire", "acq_rel")

    @property
    def releases(self) -> bool:
        return self.crosses_programs and self.sem in ("release", "acq_rel")


class Taint(IntEnum):
    """Why a lane's value cannot be trusted, the gravest last.

    A lane carries its taint in a mark: an integer that also names the line where the taint arose.
    """

    WRAPPED = auto()  # a product too large for its integer type; it matters only if it steers
    NARROWED = auto()  # an integer that a cast to fewer bits has changed
    MASKED = auto()  # a load had it switched off, and no `other`
    BY_ZERO = auto()  # inf or NaN from a division by zero; forgotten if it turns finite
    POLE = auto()  # inf or NaN from exp, log or another division; forgotten too, as in a sigmoid
    OVERFLOW = auto()  # inf or NaN from any other operation
    HIDDEN_OVERFLOW = auto()  # finite again, from dividing by that
    LOOSE_HINT = auto()  # it breaks a promise, but only beyond what one instruction can use
    HINT = auto()
    UNWRITTEN = auto()
    FROM_UNWRITTEN = auto()  # computed from that
    UPDATED_UNWRITTEN = auto()  # an atomic operation started from that
    UNSET_SHARED = auto()  # from shared memory that its program has not written
    BY_THREAD = auto()  # inline PTX gave the threads that hold this lane different values
    UNKNOWN = auto()  # made up, as it depends on programs that did not run


TAINT_SHIFT = 20  # a mark has its taint from this bit up, and its origin below


class Taints(Protocol):
    def mark(self, taint: Taint, details: str = "") -> int:
        """A mark for lanes that become tainted at the running program's line."""

    def reduced(self, marks: Array, reduction: str) -> None:
        """These marks, some perhaps 0, have gone into a "sum", a "maximum" or a "minimum"."""

    def reach(self, marks: Array, result: Literal["value", "address", "branch"]) -> None:
        """These marks, some perhaps 0, have reached a stored value, an address or a branch."""


class Loop(Protocol):
    def trip(self, state: object, has_timeout: bool = False) -> bool:
        """Called before each test of a `while` loop's condition. False ends the loop."""


class Machine(Protocol):
    """Pointers come in their block's shape; other arrays are flat. No mask means all lanes."""

    undefined: float  # what a masked load with no `other` gives
    tracks_taint: bool  # whether lanes carry marks
    tape: list[Any] | None  # if there is one, each operation is written on it
    has_tf32: bool
    arch: int  # such as 90

    @property
    def taints(self) -> Taints: ...

    @property
    def program(self) -> int:
        """The number of the running program."""

    @property
    def route(self) -> Route:
        """That of the running program."""

    def run(self, body: Callable[[], object]) -> None:
        """Call `body` once for each program."""

    def fault(self, kind: str, problem: str) -> Exception:
        """What to raise to end the launch, with a finding at the running program's line."""

    def warn(self, kind: str, problem: str) -> None:
        """Note a probable mistake at that line, and go on."""

    def pointer_to(self, name: str, tensor: torch.Tensor) -> int: ...

    def to_addresses(self, pointers: Ints) -> Ints: ...

    def to_pointers(self, addresses: Ints) -> Ints: ...

    def load(
        self, pointers: Ints, mask: Mask | None, out: Array, order: Order | None
    ) -> Array | None:
        """Fill the unmasked lanes of `out`. Gives marks, if any of them was never written."""

    def store(
        self, pointers: Ints, mask: Mask | None, values: Array, order: Order | None
    ) -> None: ...

    def atomic(
        self,
        op: str,
        pointers: Ints,
        mask: Mask | None,
        values: Array,
        order: Order,
        compare: Array | None = None,
    ) -> Array: ...

    def mark_if_unknown(self, pointers: Ints) -> int:
        """The mark for values that come from these addresses, or 0 if they are known."""

    def computed(self) -> None:
        """Called for each arithmetic operation."""

    def combined(self) -> None:
        """Called for each reduction or scan."""

    def for_loop(self, values: range) -> Iterator[int]: ...

    def while_loop(
        self, same: Callable[[Any, Any], bool], trips: Callable[[], int] | None = None
    ) -> Loop:
        """`same` says whether two states of the loop's variables are certainly equal.

        If the loop counts in even steps, `trips` works out about how many it will take.
        """
