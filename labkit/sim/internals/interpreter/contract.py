"""The terms that the interpreter shares with the machine, and with all that reads its record."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Unsupported(AttributeError):
    """A kernel uses something that the simulator cannot run. The message reads on from "uses"."""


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


@dataclass(slots=True, eq=False)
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


def marks_of(value: Any) -> Array:
    """A mark, or 0, for each lane of a value. Its own `marks` is None if all are 0."""
    marks: Array | None = value.marks
    return np.zeros(value.data.shape, np.int32) if marks is None else marks


def put_marks(value: Any, marks: Array) -> Any:
    value.marks = marks.astype(np.int32, copy=False) if marks.any() else None
    return value


def has_taint(marks: Array, first: Taint, last: Taint | None = None) -> Mask:
    taints = marks >> TAINT_SHIFT
    return (taints >= first) & (taints <= (last or first))


def is_unknown(value: Any) -> Mask:
    return has_taint(marks_of(value), Taint.UNKNOWN)
