"""Runs inline PTX for all the threads of a program, which keep in step.

A register is an array with a column for each thread, and a row for each time that a thread runs the
text. An axis along which nothing differs has a length of one.
"""

import re
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from labkit.sim.cards import WARP, card_of
from labkit.sim.internals.interpreter.contract import Array, Mask, Taint, Unsupported
from labkit.sim.ptx import memory
from labkit.sim.ptx.arithmetic import operation
from labkit.sim.ptx.formats import storage, unsigned
from labkit.sim.ptx.memory import EVERYONE
from labkit.sim.ptx.parsing import Code, Operand, Statement, constant, names_in

_NOBODY = np.zeros((1, 1), bool)
_NO_EFFECT = re.compile(
    r"griddepcontrol\.|nanosleep\.|prefetch\.|bar\.warp\.sync|membar\.cta|fence(\.\w+)?\.cta$"
    r"|cp\.async\.bulk\.(wait|commit)_group|fence\.proxy\.async\.shared"
)
_FENCES = {
    r"membar\.(gl|sys)|fence(\.sc|\.acq_rel)?\.(gpu|sys)(\.sc|\.acq_rel)?": ("acquire", "release"),
    r"fence\.acquire\.(gpu|sys)": ("acquire",),
    r"fence\.release\.(gpu|sys)": ("release",),
    r"fence\.proxy\.async(\.global)?": ("proxy",),
}
_BY_THREAD: dict[str, Callable[[Array], Array]] = {
    "%tid.x": lambda thread: thread,
    "%laneid": lambda thread: thread % WARP,
    "%warpid": lambda thread: thread // WARP,
    "%lanemask_eq": lambda thread: 1 << thread % WARP,
    "%lanemask_lt": lambda thread: (1 << thread % WARP) - 1,
    "%lanemask_le": lambda thread: (2 << thread % WARP) - 1,
    "%lanemask_ge": lambda thread: -(1 << thread % WARP),
    "%lanemask_gt": lambda thread: -(2 << thread % WARP),
}
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


@cache
def needs_threads(code: Code) -> bool:
    """Whether it matters which threads hold an element, and how many do."""
    return any(
        each.name in ("atom", "red", "bar", "barrier") or each.reads & _BY_THREAD.keys()
        for each in code.statements
    )


def step_of(statement: Statement) -> int | None:
    """What it adds to a register, if it does nothing but count."""
    if statement.name in ("add", "sub") and not statement.guard:
        counter, source, step = statement.operands
        if (
            counter == source
            and statement.mnemonic[4] in "su"
            and re.fullmatch(r"-?\d+", str(step))
        ):
            return int(str(step)) * (1 if statement.name == "add" else -1)
    return None


class _LoopPlan(NamedTuple):
    state: list[str]  # the registers that one trip hands to the next
    last_try: tuple[str, str, int] | None  # if it polls and can give up: its counter, limit, step


@cache
def _loops(code: Code) -> dict[int, _LoopPlan]:
    """By the statement at which each starts."""
    plans = {}
    for end, branch in enumerate(code.statements):
        if (
            branch.name != "bra"
            or (start := code.labels.get(str(branch.operands[0]), end + 1)) > end
        ):
            continue
        body, last_try = code.statements[start : end + 1], None
        fresh: set[str] = set()
        state: set[str] = set()
        straight = all(each.name != "bra" for each in body[:-1])
        for each in body:
            state |= each.reads - fresh
            fresh |= each.writes if straight and not each.guard else set()
        state &= {name for each in body for name in each.writes}
        # A count of polls cannot end the wait, except by running out.
        for count in body if any(each.name in ("ld", "atom") for each in body) else ():
            uses = [s for s in body if s is not count and count.writes & (s.reads | s.writes)]
            if (step := step_of(count)) in (1, -1) and all(s.name == "setp" for s in uses):
                state -= count.writes
                for test in uses:
                    (limit,) = set(test.operands[1:3]) - count.writes
                    last_try = str(count.operands[0]), str(limit), step or 0
        plans[start] = _LoopPlan(sorted(state), last_try)
    return plans


def resized(values: Array, dtype: np.dtype[Any]) -> Array:
    """The same bits in another dtype: cut short, or extended by their own sign."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "b":
        return (values & 1).astype(bool)
    return values.astype(dtype)


class Threads:
    """One execution of `code`. If it is not `by_thread`, each element has a column instead."""

    def __init__(
        self, code: Code, machine: Any, shape: tuple[int, int], by_thread: bool, operands: Any
    ) -> None:
        self.code, self.machine, self.shape, self.by_thread = code, machine, shape, by_thread
        self.dtypes: dict[str, np.dtype[Any]] = code.registers | operands
        self.values: dict[str, Array] = {}
        self.marks: dict[str, Array] = {}  # of the registers that hold tainted values
        self._live = EVERYONE
        self._parted: dict[int, Mask] = {}  # the threads that wait for the rest, by statement
        self._watched: dict[int, Any] = {}  # the machine's loops, by their first statement

    def run(self) -> None:
        statements, loops, at = self.code.statements, _loops(self.code), 0
        while at < len(statements):
            if at in self._parted:
                self._live = self._live | self._parted.pop(at)
            if at in loops:
                self._trip(at, loops[at])
            statement, on = statements[at], self._live
            if statement.guard:
                if not operation(statement.mnemonic):
                    self.reach([statement.guard], on, "branch")
                guard = self.read(statement.guard, "pred")
                on = guard if on is EVERYONE else guard & on
            at += 1
            if statement.name == "bra":
                at = self._branch(at, str(statement.operands[0]), on)
            elif on is EVERYONE or on.any() or (self.marks and operation(statement.mnemonic)):
                self._execute(statement, on)

    def read(self, operand: Operand, type: str) -> Array:
        dtype = storage(type)
        if isinstance(operand, tuple):  # its parts are joined, the lowest first
            bits = 8 * dtype.itemsize // len(operand)
            parts = [self.read(each, f"b{bits}").astype(dtype) for each in operand]
            return np.asarray(sum(part << bits * i for i, part in enumerate(parts)), dtype)
        if (values := self.values.get(operand)) is not None:
            return resized(values, dtype)
        if operand in self.dtypes:
            return np.zeros((1, 1), dtype)
        if operand[0] == "!":
            return ~self.read(operand[1:], type)
        name, *offset = re.split(r"[+\[]", operand.rstrip("]"), maxsplit=1)  # as in `a+8` or `a[2]`
        if array := self.code.arrays.get(name):
            step = storage(array[0]).itemsize if "[" in operand else 1
            past = sum(step * constant(each, "s64").item() for each in offset)
            return np.full((1, 1), self.machine.shared.declare(name, *array) + past, dtype)
        return (
            self._special(operand).astype(dtype) if operand[0] == "%" else constant(operand, type)
        )

    def write(self, operand: Operand, values: Array, on: Mask, marks: Array | None = None) -> None:
        if isinstance(operand, tuple):
            size = values.itemsize // len(operand)
            for i, part in enumerate(operand):
                self.write(part, (unsigned(values) >> 8 * size * i).astype(f"u{size}"), on, marks)
            return
        if operand == "_":
            return
        if operand not in self.dtypes:
            raise Unsupported(f"the PTX register `{operand}`, declared in some other text")
        values, before = resized(values, self.dtypes[operand]), self.values.get(operand)
        if on is not EVERYONE:
            if before is None and operand[0] == "$" and self.machine.tracks_taint and not on.all():
                self.marks[operand] = np.full((1, 1), self.machine.taints.mark(Taint.MASKED))
            values = np.where(on, values, 0 if before is None else before).astype(values.dtype)
            if marks is not None or operand in self.marks:
                marks = np.where(on, 0 if marks is None else marks, self.marks.get(operand, 0))
        self.values[operand] = values
        if marks is not None:
            self.marks[operand] = marks
        elif self.marks:
            self.marks.pop(operand, None)

    def marks_of(self, operands: Any) -> Array | None:
        if not self.marks:
            return None
        found = [self.marks[name] for name in names_in(operands) if name in self.marks]
        return reduce(np.maximum, found) if found else None

    def reach(self, operands: Any, on: Mask, result: str) -> None:
        if (marks := self.marks_of(operands)) is not None:
            self.machine.taints.reach(marks * on, result)

    def _execute(self, statement: Statement, on: Mask) -> None:
        mnemonic, name = statement.mnemonic, statement.name
        if found := operation(mnemonic):
            target, *sources = statement.operands
            if len(sources) != len(found.sources):
                raise Unsupported(f"the PTX instruction `{mnemonic}` with {len(sources)} sources")
            args = list(map(self.read, sources, found.sources))
            result, marks = found.function(*args), self.marks_of(sources)
            if name == "selp" and marks is not None:  # what it does not choose does not matter
                first, second, choice = (self.marks.get(str(each), 0) for each in sources)
                marks = np.maximum(np.where(args[2], first, second), choice)
            targets = target if name == "setp" and isinstance(target, tuple) else [target]
            for i, each in enumerate(targets):
                self.write(each, result[i] if name == "setp" else result, on, marks)
            if (guard_marks := self.marks_of([statement.guard or ()])) is not None:
                for each in statement.writes:
                    self.marks[each] = np.maximum(self.marks.get(each, 0), guard_marks * self._live)
        elif name in memory.NAMES:
            memory.access(self, statement, on)
        elif name == "trap":
            self.machine.trap()
        elif re.match(r"bar(rier)?(\.cta)?\.(sync|red)", mnemonic):
            self._barrier(statement, on)
        elif not _NO_EFFECT.match(mnemonic):
            kinds = next((v for form, v in _FENCES.items() if re.fullmatch(form, mnemonic)), None)
            if kinds is None:
                raise Unsupported(f"the PTX instruction `{mnemonic}`")
            for kind in kinds:
                self.machine.route.fences[kind].append(len(self.machine.launch.accesses))

    def _barrier(self, statement: Statement, on: Mask) -> None:
        reduces = bool(statement.writes)
        counts = statement.operands[2:-1] if reduces else statement.operands[1:]
        if not on.all() or any((self.read(n, "u32") != self.shape[1]).any() for n in counts):
            raise Unsupported(f"the PTX instruction `{statement.mnemonic}` for only some threads")
        self.machine.route.barriers += 1
        if reduces:
            votes = self.read(statement.operands[-1], "pred")
            count = votes.sum(axis=1, keepdims=True) * (self.shape[1] // votes.shape[1])
            way = statement.mnemonic.split(".red.")[1].partition(".")[0]
            result = {"popc": count, "or": count > 0, "and": count == self.shape[1]}[way]
            marks = self.marks_of(statement.operands[-1:])
            worst = None if marks is None else marks.max(axis=1, keepdims=True)
            self.write(statement.operands[0], result, on, worst)

    def _branch(self, next_line: int, label: str, taken: Mask) -> int:
        """The threads that are furthest behind go on, and the others wait for them."""
        if label not in self.code.labels:
            raise Unsupported(f"the PTX label `{label}`, declared in some other text")
        for at, threads in ((self.code.labels[label], taken), (next_line, self._live & ~taken)):
            if threads.any():
                self._parted[at] = self._parted.get(at, _NOBODY) | threads
        at = min(self._parted, default=len(self.code.statements))
        self._live = EVERYONE if (live := self._parted.pop(at, _NOBODY)).all() else live
        self._watched = {start: loop for start, loop in self._watched.items() if start <= at}
        return at

    def _trip(self, start: int, plan: _LoopPlan) -> None:
        """As in a `while` loop, a program that could only repeat itself waits for another."""
        if start not in self._watched:
            self._watched[start] = self.machine.while_loop(lambda a, b: a == b)
        state = [self._live, *(self.values.get(name, _NOBODY) for name in plan.state)]
        if self._watched[start].trip([a.tobytes() for a in state], plan.last_try is not None):
            return
        if plan.last_try:
            counter, limit, step = plan.last_try
            last = self.read(limit, f"s{8 * self.dtypes[counter].itemsize}") - step
            self.write(counter, last, self._live)
        else:  # only a dry run cuts a loop short
            self._live = _NOBODY

    def _special(self, name: str) -> Array:
        machine, launch = self.machine, self.machine.launch
        if name in _BY_THREAD:
            return _BY_THREAD[name](np.arange(self.shape[1])[None])
        if name in _CLOCKS:
            return np.array([[machine.now() % 2**64]], np.uint64)
        grid, sms = (*launch.grid, 1, 1)[:3], card_of(launch.arch).sms
        known = {"%smid": machine.program % sms, "%nsmid": sms}
        threads = WARP * launch.arguments.get("num_warps", 4), 1, 1
        ids = np.unravel_index(machine.program, grid, order="F")
        for i, axis in enumerate("xyz"):
            known |= {f"%tid.{axis}": 0, f"%ntid.{axis}": threads[i]}
            known |= {f"%ctaid.{axis}": ids[i], f"%nctaid.{axis}": grid[i]}
        if name not in known:
            raise Unsupported(f"the PTX register `{name}`")
        return np.array([[known[name]]])
