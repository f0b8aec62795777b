"""Finds each recorded access in the compiled kernel, by walking that the way its program went."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import WARP, card_of
from labkit.sim.errors import KernelError
from labkit.sim.internals.interpreter.contract import Ints, Place, Route, Trips, on_trip
from labkit.sim.internals.ir import ThreadsUnknown
from labkit.sim.internals.ir.lowering import Layout
from labkit.sim.internals.ir.outline import Branch, Instruction, Loop, Step
from labkit.sim.internals.ir.reader import outline
from labkit.sim.record import LaunchRecord

OFF = -1  # the address of a thread that takes no part


class Issue(NamedTuple):
    """One run of an instruction, and how many barriers its program had passed by then."""

    instruction: Instruction
    barriers: int
    possible_barriers: int  # with those in control flow that the compiler made up
    warp_barriers: int
    store_waits: int


class Path:
    """One way through a compiled kernel. Programs that took the same turns share one."""

    def __init__(self, steps: list[Step], route: Route) -> None:
        self.issues: dict[tuple[Place | None, Trips], list[Issue]] = defaultdict(list)
        self.barriers_at_wait: list[int] = []  # for each wait for descriptor stores
        self._turns = route.turns
        self._barriers = self._possible = self._warp_barriers = 0
        self._walk(steps, (), certain=True)

    def _walk(self, steps: list[Step], trips: Trips, certain: bool) -> None:
        for step in steps:
            if isinstance(step, Instruction):
                passed = self._barriers, self._possible, self._warp_barriers
                self.issues[step.place, trips].append(
                    Issue(step, *passed, len(self.barriers_at_wait))
                )
            elif isinstance(step, Loop):
                self._loop(step, trips, certain)
            elif isinstance(step, Branch):
                if (taken := self._turns.get((step.place, trips))) is not None:
                    self._walk(step.taken if taken else step.otherwise, trips, certain)
                elif step.rejoins:
                    self._walk([step.taken, step.otherwise], trips, certain=False)
            elif isinstance(step, list):
                self._walk(step, trips, certain)
            elif step == "program":
                self._barriers += certain
                self._possible += 1
            elif step == "warp":
                self._warp_barriers += 1
            else:
                self.barriers_at_wait.append(self._barriers)

    def _loop(self, loop: Loop, trips: Trips, certain: bool) -> None:
        count = self._turns.get((loop.place, trips))
        if count is None or loop.place is None:
            self._walk([loop.test or [], loop.body], trips, certain=False)
            return
        for trip in range(count):
            inside = on_trip(trips, loop.place, trip)
            self._walk(loop.test or [], inside, certain)
            if loop.test is None or trip < count - 1:  # the last test ends a `while` loop
                self._walk(loop.body, inside, certain)


class Placement:
    """A launch on one architecture. Making one compiles, and any use may raise `ThreadsUnknown`."""

    def __init__(
        self, launch: LaunchRecord, arch: str | None = None, assemble: bool = False
    ) -> None:
        number = card_of(launch.arch if arch is None else arch).arch
        self.outline = outline(launch.kernel, launch.arguments, number, assemble)
        self._routes = launch.routes
        self._by_program: dict[int, Path] = {}
        self._by_turns: dict[object, Path] = {}

    def path(self, program: int) -> Path:
        if program not in self._by_program:
            route = self._routes[program]
            if (turns := tuple(route.turns.items())) not in self._by_turns:
                self._by_turns[turns] = Path(self.outline.steps, route)
            self._by_program[program] = self._by_turns[turns]
        return self._by_program[program]

    def layout_at(self, place: Place, size: int) -> Layout:
        """That of a call of inline PTX on a block of `size` elements."""
        layouts = self.outline.inline_layouts.get(place, set())
        if len(layouts) > 1:
            raise ThreadsUnknown("the compiler has copied it for two layouts, and a GPU runs both")
        if [layout.size for layout in layouts] != [size]:
            raise ThreadsUnknown("the compiler has dropped or reshaped it")
        return next(iter(layouts))

    def issues(self, access: Access, hoisted: bool = True) -> list[Issue]:
        """The runs of instructions that make an access: none if the compiler dropped it.

        There are two if it loads a block once for each of two layouts. A load that was moved out
        of its loop has one run for all trips; without `hoisted`, only the first trip gets it.
        """
        place, trips, issues = access.place, access.trips, self.path(access.program).issues
        if place not in self.outline.instructions:
            if not access.byte_offsets.size or place.calls[-1] in self.outline.droppable:
                return []
            raise _lost(access)
        while (place, trips) not in issues:
            if access.kind != "load" or not trips or trips[-1][0] not in self.outline.loops:
                raise _lost(access)
            trips = trips[:-1]
        if trips != access.trips and not hoisted:
            return []
        # Copies with one layout come from unrolling or pipelining, and only one of those is this.
        by_layout = {
            issue.instruction.layout: _as_made(issue, access)
            for issue in reversed(issues[place, trips])
        }
        for issue in by_layout.values():
            if issue.instruction.path != "tma" and issue.instruction.size != block_size(access):
                raise _lost(access)
        return list(by_layout.values())

    def instructions(self, access: Access, hoisted: bool = True) -> list[Instruction]:
        """As `issues`, for a caller to whom it does not matter when they run."""
        try:
            return [issue.instruction for issue in self.issues(access, hoisted)]
        except ThreadsUnknown:
            # The compiler has rebuilt the loop. If all copies are alike, any will do.
            copies = self.outline.instructions.get(access.place, [])
            if len({(each.layout, each.width) for each in copies}) != 1:
                raise
            one = _as_made(Issue(copies[0], 0, 0, 0, 0), access).instruction
            if one.path != "tma" and one.size != block_size(access):
                raise
            return [one]

    def barriers_before(self, access: Access) -> int | None:
        """How many its program has passed, if the access is where the source has it."""
        issues = self.path(access.program).issues.get((access.place, access.trips))
        return issues[0].barriers if issues else None

    def first_threads(self, access: Access) -> Ints | None:
        """For each live lane, the first thread that holds it. None if it has no threads."""
        for instruction in self.instructions(access):
            if instruction.path != "tma":
                first = np.flatnonzero(instruction.layout.first_holders())
                threads = np.zeros(instruction.size, np.int64)
                threads[instruction.elements[first]] = first[:, None]
                return threads[lanes_of(access)]
        return None


@contextmanager
def explained(launch: LaunchRecord) -> Iterator[None]:
    """For a caller that cannot go on without the threads: an error that says why it has none."""
    try:
        yield
    except ThreadsUnknown as error:
        name = launch.name
        raise KernelError(f"the threads of {name} are unknown, because {error}") from None


def addresses(parts: list[Access], instruction: Instruction) -> Ints:
    """Where each thread's vector starts, or `OFF`: indexed by warp, request and thread."""
    block = np.full(instruction.size, OFF)
    for access in parts:
        block[lanes_of(access)] = access.gpu_addresses
    per_vector = instruction.elements.shape[1] // instruction.requests
    starts = block[instruction.elements[:, ::per_vector]]
    starts[~instruction.threads] = OFF
    return starts.reshape(-1, WARP, starts.shape[1]).transpose(0, 2, 1)


def block_size(access: Access) -> int:
    return access.byte_offsets.size + access.masked


def lanes_of(access: Access) -> Ints:
    """The positions in its block of the lanes that are switched on."""
    return (
        np.arange(access.byte_offsets.size) if access.mask is None else np.flatnonzero(access.mask)
    )


def _as_made(issue: Issue, access: Access) -> Issue:
    if not access.spread:
        return issue
    opcode, vector, threads = access.spread
    repeats = None if threads is None else len(threads)
    instruction = issue.instruction.as_made(opcode, access.width, vector, repeats)
    return issue._replace(instruction=instruction)


def _lost(access: Access) -> ThreadsUnknown:
    return ThreadsUnknown(f"the compiler has rewritten this {access.kind}:\n{access.site}")
