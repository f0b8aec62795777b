"""What the interpreter asks of the simulated GPU, and the terms in which it asks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Site:
    """One line of a kernel's source."""

    function: str
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"  {self.function}, {line_name(self.file, self.line)}\n    {self.text}"


def line_name(file: str, line: int) -> str:
    """A notebook cell's file is a temporary name that would tell the reader nothing."""
    in_cell = "ipykernel_" in file or file.startswith("<")
    return f"line {line}" if in_cell else f"{PurePath(file).name}:{line}"


class Place(NamedTuple):
    """One call, branch or loop of a kernel, once helpers are inlined and static loops unrolled."""

    calls: tuple[tuple[int, int], ...]  # the line and column at which each ends, outermost first
    unrolled: tuple[int, ...]  # which copy it is in, for each `tl.static_range` around it


# The run-time loops that a program is in, and its trip of each. One on its first is left out, so
# that it makes no difference if the compiler does away with a loop of one trip.
Trips = tuple[tuple[Place, int], ...]


def on_trip(outer: Trips, loop: Place, trip: int) -> Trips:
    return (*outer, (loop, trip)) if trip else outer


@dataclass(slots=True)
class Route:
    """Where one program is in its kernel, and the way that it has come."""

    unrolled: tuple[int, ...] = ()
    trips: Trips = ()
    barriers: int = 0  # how many calls of `tl.debug_barrier()` it has passed
    in_descriptor: bool = False  # whether it is writing through a tensor descriptor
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


class Doubt(IntEnum):
    """Why a lane's value cannot be trusted, the gravest last."""

    MASKED = 1  # a load had it switched off, and no `other`
    POLE = 2  # inf or NaN from exp, log or a division; forgotten if it turns finite, as in sigmoid
    OVERFLOW = 3  # inf or NaN from any other operation
    HIDDEN_OVERFLOW = 4  # finite again, from dividing by that
    LOOSE_HINT = 5  # it breaks a promise, but only beyond what one instruction can use
    HINT = 6
    UNWRITTEN = 7
    FROM_UNWRITTEN = 8  # computed from that


DOUBT_SHIFT = 20  # a mark has its doubt from this bit up, and its origin below


class Doubts(Protocol):
    def mark(self, doubt: Doubt, details: str = "") -> int:
        """A mark for lanes that fall into doubt at the running program's line."""

    def reach(self, marks: Array, result: str) -> None:
        """These marks, of which any may be 0, have reached a store, an address or a branch."""


class Loop(Protocol):
    def trip(self, state: object, has_timeout: bool = False) -> bool:
        """Called before each test of a `while` loop's condition. False ends the loop."""


class Machine(Protocol):
    """Pointers come in their block's shape; other arrays are flat. No mask means all lanes."""

    undefined: float  # what a masked load with no `other` gives
    follows_values: bool  # whether lanes carry marks
    has_tf32: bool

    @property
    def doubts(self) -> Doubts: ...

    @property
    def program(self) -> int:
        """The number of the running program."""

    @property
    def route(self) -> Route:
        """That of the running program."""

    def run(self, body: Callable[[], object]) -> None:
        """Call `body` once for each program."""

    def fault(self, problem: str) -> Exception:
        """An error to raise at the running program's line."""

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
