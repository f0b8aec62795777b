"""A compiled kernel with nothing left but its control flow, memory accesses and barriers."""

from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from labkit.sim.internals.interpreter.contract import Ints, Mask, Place
from labkit.sim.internals.ir.assembly import Sass
from labkit.sim.internals.ir.lowering import Layout
from labkit.sim.internals.ir.ttgir import Op

# A "stores" barrier is a wait until the descriptor stores made so far have reached memory.
Barrier = Literal["program", "warp", "stores"]


@dataclass(eq=False)
class Instruction:
    """One access in the compiled kernel, which each thread makes for the elements that it holds."""

    place: Place | None
    opcode: str  # in PTX: "ld", "st", "atom", "red" or "cp". For inline PTX, see `as_made`
    path: Literal["direct", "async", "tma"]  # "async" is a load straight into shared memory
    layout: Layout
    threads: Mask  # those that make it
    users: Mask  # of those, the ones whose access can make a difference
    width: int  # bytes that a thread moves at once
    requests: int  # how many times it does so
    is_cached: bool = False  # whether it is a load that L1 may serve
    address_inputs: frozenset[str] = frozenset()  # the kernel's arguments that decide each
    mask_inputs: frozenset[str] = frozenset()
    # For a direct load in a kernel that was assembled:
    assembled: list[int] | None = None  # the width of each machine instruction
    put_off: int = 0  # how many of those come after the exit of the threads that skip `last_store`
    last_store: "Instruction | None" = None

    def as_made(self, opcode: str, width: int, vector: int, repeats: int | None) -> "Instruction":
        """One of the accesses of inline PTX, with a lane for each part of a vector.

        With so many `repeats`, each repeat of each thread has lanes of its own.
        """
        if (key := (opcode, width, vector, repeats)) not in self._as_made:
            count = len(self.threads)
            whole = Layout.in_order(repeats * count, count) if repeats else self.layout
            parts = tuple(1 << i for i in range(vector.bit_length() - 1))
            registers, threads = (tuple(b * vector for b in bits) for bits in astuple(whole))
            self._as_made[key] = replace(
                self,
                opcode=opcode,
                layout=Layout(parts + registers, threads),
                width=width * vector,
                requests=whole.elements().shape[1],
            )
        return self._as_made[key]

    @cached_property
    def _as_made(self) -> dict[object, "Instruction"]:
        return {}

    @cached_property
    def elements(self) -> Ints:
        return self.layout.elements()

    @cached_property
    def size(self) -> int:
        return int(self.elements.max()) + 1

    @cached_property
    def lowest_and_highest(self) -> tuple[Ints, Ints]:
        """For each element, the first and the last of its `users`. With none, the last is -1."""
        numbers = np.flatnonzero(self.users)
        lowest, highest = np.full(self.size, len(self.users)), np.full(self.size, -1)
        np.minimum.at(lowest, self.elements[numbers], numbers[:, None])
        np.maximum.at(highest, self.elements[numbers], numbers[:, None])
        return lowest, highest


class Loop(NamedTuple):
    place: Place | None
    test: list["Step"] | None  # only a `while` loop has one
    body: list["Step"]


class Branch(NamedTuple):
    place: Place | None
    taken: list["Step"]
    otherwise: list["Step"]
    rejoins: bool = True  # if not, each side holds all the rest of the kernel


Step = Instruction | Barrier | Loop | Branch | list["Step"]
LOADED = "<loaded>"  # among an instruction's inputs: a value from memory


class Assembled(NamedTuple):
    """The machine code, whose lines are those of the TTGIR operations that it came from."""

    code: list[Sass]
    body: list[Op]
    accesses: dict[int, Instruction]  # by line


@dataclass
class Outline:
    warps: int
    kernel: Any  # as in `Lowered`
    steps: list[Step] = field(default_factory=list)
    instructions: dict[Place | None, list[Instruction]] = field(default_factory=dict)
    loops: set[Place | None] = field(default_factory=set)
    inline_layouts: dict[Place | None, set[Layout]] = field(default_factory=dict)  # of inline PTX
    # The calls that load, as written. The compiler drops a load that is unused or repeated.
    droppable: set[tuple[int, int]] = field(default_factory=set)
    assembled: Assembled | None = None
