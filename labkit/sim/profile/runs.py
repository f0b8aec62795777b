"""How often a warp runs each machine instruction.

The simulator knows how often each loop and branch of the source went round, but the assembler has
unrolled those loops, and added branches of its own. So each access has a budget: the number of
times that a warp must make it. The code is read in order, and a loop or a branch is run as often
as the budgets of the accesses in it allow.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from labkit.sim.internals.interpreter.contract import Place
from labkit.sim.internals.ir import ttgir
from labkit.sim.internals.ir.assembly import Sass
from labkit.sim.internals.ir.outline import Assembled
from labkit.sim.internals.ir.ttgir import Op

_MOST_PASSES = 7  # through a loop, which is enough for a deep pipeline to settle


def _end_of_path(code: list[Sass], start: int, *also: str) -> int:
    """The position after the next exit that every thread takes, or `also` such a branch."""
    ends = (x for x in code[start:] if x.opcode in ("EXIT", *also) and not x.is_conditional)
    return next(ends, code[-1]).position + 1


class Runs:
    """For an average program, `turns` is how often it takes each branch and goes round each loop,
    and `made` how often it makes each access."""

    def __init__(
        self, kernel: Assembled, turns: Mapping[Place | None, float], made: Mapping[Place, float]
    ) -> None:
        # What follows the last exit is seldom run: subroutines, and the retries of a wait.
        exits = [each.position for each in kernel.code if each.opcode == "EXIT"]
        self._code = kernel.code[: _end_of_path(kernel.code, max(exits, default=0), "BRA")]
        self._turns, self._unmade = turns, dict(made)
        self._places = {line: each.place for line, each in kernel.accesses.items()}
        self._accesses = {n: each for n, each in kernel.accesses.items() if each.width}
        self.of_line: dict[int, float] = defaultdict(lambda: 1.0)  # for each line of TTGIR
        self.loop_around: dict[int, Op] = {}  # the innermost, by line
        self._count_lines(kernel.body, 1.0, None)
        self._budget: dict[int, float] = {
            line: self.of_line[line] * access.requests for line, access in self._accesses.items()
        }
        self._loop_ends = {
            each.target: at
            for at, each in enumerate(self._code)
            if each.opcode == "BRA" and each.target is not None and each.target <= at
        }
        self.of_instruction = [0.0] * len(kernel.code)
        self._trips: dict[int, float] = {}  # each time that a loop is entered, by where it starts
        self._count_instructions(0, len(self._code), 1.0)

    def _count_lines(self, ops: list[Op], runs: float, loop: Op | None) -> None:
        reaching: dict[str, float] = defaultdict(float)  # by label
        for op in ops:
            runs = reaching.get(op.text, runs) if op.name == ttgir.LABEL else runs
            self.of_line[op.line] = runs
            if loop:
                self.loop_around[op.line] = loop
            taken = self._taken(op, runs)
            if op.name in ("scf.for", "scf.while"):
                trips = max(taken - runs, 0) if op.name == "scf.while" else taken
                self.loop_around[op.line] = op
                for region in op.regions:
                    self._count_lines(region, trips, op)
            elif op.name == "scf.if":
                for region, share in zip(op.regions, (taken, max(runs - taken, 0)), strict=False):
                    self._count_lines(region, share, loop)
            elif op.name.startswith("cf."):
                shares = (runs,) if op.name == "cf.br" else (taken, max(runs - taken, 0))
                for label, share in zip(re.findall(r"\^\w+", op.text), shares, strict=False):
                    reaching[label] += share
            else:
                for region in op.regions:
                    self._count_lines(region, runs, loop)

    def _taken(self, op: Op, runs: float) -> float:
        """How often a branch is taken, or a loop goes round, if it is reached so many times.

        The compiler may have made it up, or have unrolled or fused loops. So where it can, this
        goes by how often the accesses in it were made.
        """
        turns = self._turns.get(op.place) if op.place else None
        is_made_up = op.name == "scf.if" and (turns is None or turns > 1.001 * runs)
        if not runs or not (is_made_up or op.name == "scf.for"):
            return runs and (runs if turns is None else turns)
        if is_made_up and len(self._made_in(op.regions[0])) < len(self._made_in(op.regions[-1])):
            return 0  # it is a shortcut for a case that did not come up, such as an empty loop
        # An inner loop that loads ahead makes its first loads before it starts.
        deeper = self._made_in([each for each in op.regions[0] if each.name == "scf.for"])
        inside = Counter(self._places.get(each.line) for each in op.regions[0])
        copies = {place: inside[place] for place in self._unmade.keys() - deeper if inside[place]}
        if not copies:
            return runs if turns is None or is_made_up else turns
        taken = max(self._unmade[place] / count for place, count in copies.items())
        for place, count in copies.items():
            self._unmade[place] = max(self._unmade[place] - taken * count, 0)
        return min(taken, runs) if is_made_up else taken

    def _made_in(self, ops: list[Op]) -> set[Place | None]:
        return {self._places.get(op.line) for op in ttgir.walk(ops)} & self._unmade.keys()

    def _count_instructions(self, start: int, stop: int, flow: float) -> None:
        """`flow` is how often the warp comes to `start`."""
        joining: dict[int, float] = defaultdict(float)
        at = start
        while at < stop:
            each, flow = self._code[at], flow + joining.pop(at, 0)
            if (end := self._loop_ends.get(at)) is not None and at not in self._trips:
                end = min(end + 1, stop)
                flow += sum(joining.pop(inside, 0) for inside in range(at, end))
                self._trips[at] = trips = max(self._affordable(at, end) / flow, 1) if flow else 0
                if loop := self._source_loop(at, end):
                    self._budget[loop.line] -= flow * trips * self._copies(loop, at, end)
                self._count_instructions(at, end, flow * trips)
                at = end
                continue
            self.of_instruction[at] = flow
            if each.is_global and each.line in self._accesses:
                self._budget[each.line] -= flow
            at += 1
            target = _end_of_path(self._code, at) if each.opcode == "EXIT" else each.target
            if each.opcode in ("BRA", "EXIT") and target is not None and target >= at and flow:
                if not each.is_conditional:
                    stays = 0.0
                elif target > stop or (start in self._trips and each.opcode == "EXIT"):
                    stays = 1  # it leaves a loop, whose trips are already counted
                else:
                    stays = self._share_that_stays(at, target, flow)
                joining[target] += flow * (1 - stays) * (each.opcode == "BRA")
                flow *= stays

    def _outside_loops(self, start: int, stop: int) -> Iterator[Sass]:
        at = start
        while at < stop:
            if self._loop_ends.get(at, stop) < stop - (at == start):
                at = self._loop_ends[at]
            else:
                yield self._code[at]
            at += 1

    def _accesses_in(self, start: int, stop: int) -> Counter[int]:
        code = self._outside_loops(start, stop)
        return Counter(each.line for each in code if each.is_global and each.line in self._accesses)

    def _source_loop(self, start: int, stop: int) -> Op | None:
        """The loop that a loop of machine code came from, unless it lies within one operation."""
        lines = [each.line for each in self._outside_loops(start, stop)]
        usual = Counter(map(self.loop_around.get, lines)).most_common(1)[0][0]
        if len(set(lines)) < 2 or not (loop := self.loop_around.get(lines[-1], usual)):
            return None
        self._budget.setdefault(loop.line, self._trips_of(loop))
        return loop

    def _on_every_trip(self, loop: Op, start: int, stop: int) -> dict[int, int]:
        accesses, trips = self._accesses_in(start, stop), self._trips_of(loop)
        return {line: count for line, count in accesses.items() if self.of_line[line] == trips}

    def _trips_of(self, loop: Op) -> float:
        return self.of_line[loop.regions[-1][0].line] if loop.regions[-1] else 0

    def _copies(self, loop: Op, start: int, stop: int) -> float:
        """How many trips of the source's loop go into one of the machine's."""
        if accesses := self._on_every_trip(loop, start, stop):
            return max(-(-n // self._accesses[line].requests) for line, n in accesses.items())
        # With no access to go by, the loop's counter tells: it moves by so many steps at once.
        step = re.search(r"step %c(\d+)", loop.text)
        moves = []  # the least is the counter's, and any others are those of addresses
        for each in self._code[start:stop]:
            found = re.match(r" *(U?R\d+), (?:U?P\w+, )*\1, (-?0x\w+)", each.operands)
            if found and "IADD" in each.opcode and each.line == loop.line:
                moves.append(abs((int(found[2], 16) + 2**31) % 2**32 - 2**31))
        moved = min(moves, default=1)
        return moved // int(step[1]) if step and moved % int(step[1]) == 0 else moved

    def _affordable(self, start: int, stop: int) -> float:
        """How many more times the machine's loop can go round."""
        loop = self._source_loop(start, stop)
        if not loop:
            return 0
        accesses = self._on_every_trip(loop, start, stop).items()
        left = self._budget[loop.line] / self._copies(loop, start, stop)
        return min([left, *(self._budget[line] / count for line, count in accesses)])

    def _share_that_stays(self, start: int, target: int, flow: float) -> float:
        """Of the `flow` that comes to a branch, the share that runs the code that it may skip."""
        last, otherwise = self._code[target - 1], target
        if not last.is_conditional and last.opcode in ("BRA", "EXIT"):  # the branch has two sides
            otherwise = max(last.target or _end_of_path(self._code, target), target)
        for evidence in self._by_loops, self._by_accesses:
            if (runs := evidence(start, target, flow)) is not None:
                return min(max(runs / flow, 0), 1)
            if (runs := evidence(target, otherwise, flow)) is not None:
                return 1 - min(max(runs / flow, 0), 1)
        # A slow path, as for the sine of a huge angle or a division of tiny numbers, is never run.
        code = self._code[start:target]
        has_loop = any(start <= at < target for at in self._loop_ends)
        has_loop &= all(each.opcode != "ATOMS" for each in code)  # which add floats by a loop
        is_slow = has_loop or any(each.opcode in ("CALL", "LDG", "BPT") for each in code)
        if is_slow and len({each.line for each in code}) <= 2:
            return 0
        return min(max((self.of_line[each.line] for each in code), default=flow) / flow, 1)

    def _by_accesses(self, start: int, stop: int, flow: float) -> float | None:
        accesses = self._accesses_in(start, stop).items()
        return max((self._budget[line] / count for line, count in accesses), default=None)

    def _by_loops(self, start: int, stop: int, flow: float) -> float | None:
        """A copy of a loop that takes many trips at once is skipped if too few are left."""
        runs = [
            left if (left := self._affordable(at, end + 1)) >= flow else left * (copies == 1)
            for at, end in self._loop_ends.items()
            if start <= at < end < stop and (loop := self._source_loop(at, end + 1))
            for copies in [self._copies(loop, at, end + 1)]
        ]
        return max(*runs, self._by_accesses(start, stop, flow) or 0) if runs else None

    def is_lost(self) -> bool:
        """Whether most of the accesses that were made lie in code that seems never to run."""
        lines = {each.line for each in self._code if each.is_global} & self._accesses.keys()
        missed = lines - {each.line for each in self.that_run() if each.is_global}
        return 2 * sum(self.of_line[n] for n in missed) > sum(self.of_line[n] for n in lines)

    def that_run(self) -> Iterator[Sass]:
        return (each for each in self._code if self.of_instruction[each.position])

    def in_order(self) -> Iterator[tuple[Sass, float]]:
        """The instructions as a warp meets them, with how many runs each one stands for."""
        return self._in_order(0, len(self._code), 1.0, is_loop=False)

    def _in_order(
        self, start: int, stop: int, share: float, is_loop: bool
    ) -> Iterator[tuple[Sass, float]]:
        at = start
        while at < stop:
            if (trips := self._trips.get(at)) and not (is_loop and at == start):
                end = min(self._loop_ends[at] + 1, stop)
                later = min(int(trips - 0.01), _MOST_PASSES - 1 if end - at < 1500 else 3)
                for weight in [1 if later else trips] + [(trips - 1) / max(later, 1)] * later:
                    yield from self._in_order(at, end, share * weight / trips, is_loop=True)
                at = end
                continue
            if self.of_instruction[at] > 1e-3:
                yield self._code[at], self.of_instruction[at] * share
            at += 1
