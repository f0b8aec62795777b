"""Which threads use a value.

Every thread that holds an element loads it, but only the first stores it. So in
`tl.store(p, tl.load(p) + 1)` all threads load, and what any but thread 0 got makes no difference.
A set of threads is an integer with a bit for each.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from labkit.sim.internals.ir.ttgir import LABEL, Op

_WITHIN_A_THREAD = re.compile(
    r"(arith|math|ub)\.|llvm\.intr\.assume|tt\.(load|splat|unsplat|broadcast|expand_dims|reshape|"
    r"trans|join|split|cat|addptr|bitcast|fp_to_fp|int_to_ptr|ptr_to_int|extern_elementwise|"
    r"clampf|precise_\w+|mulhiui)$"
)
_BETWEEN_THREADS = ("ttg.convert_layout", "tt.reduce", "tt.scan", "tt.gather")
_WARP = 2**32 - 1


def _only_computes(op: Op) -> bool:
    """Whether it is inline PTX with no effect but its results."""
    effects = r"\b(ldu?|st|atom|red|bar|barrier|shfl|vote|redux)\.|trap"
    text = re.sub(r"\\0[9A]", " ", op.text)  # its tabs and newlines
    return op.name == "tt.elementwise_inline_asm" and not re.search(effects, text)


class Liveness:
    def __init__(
        self, body: list[Op], threads: int, writers: Mapping[Op, int], barriers: Mapping[Op, str]
    ) -> None:
        """`writers` has each store's threads. `barriers` has "warp" or "program" for some ops."""
        self._threads, self._everyone = threads, 2**threads - 1
        self._writers, self._barriers = writers, barriers
        self._users: dict[str, int] = defaultdict(int)
        self._feeds: list[tuple[str, str, bool]] = []  # from, to, and whether across a warp
        self._visit(body, [], [])
        changed = True
        while changed:
            changed = False
            for source, target, across_warp in reversed(self._feeds):
                users = self._users[target]
                users = self._whole_warps(users) if across_warp else users
                if users & ~self._users[source]:
                    self._users[source] |= users
                    changed = True

    def users(self, value: str) -> int:
        return self._users[value]

    def _whole_warps(self, threads: int) -> int:
        warps = (_WARP << first for first in range(0, self._threads, 32))
        return sum(warp for warp in warps if threads & warp)

    def _feed(self, sources: list[str], targets: list[str], across_warp: bool = False) -> None:
        self._feeds += [(source, target, across_warp) for source in sources for target in targets]

    def _pair(self, sources: list[str], targets: list[str]) -> None:
        self._feeds += [(*pair, False) for pair in zip(sources, targets, strict=False)]

    def _use(self, values: list[str], threads: int) -> None:
        for value in values:
            self._users[value] |= threads

    def _visit(self, ops: list[Op], conditions: list[str], yields_to: list[list[str]]) -> None:
        """`conditions` decide whether these operations run. Their `yield` goes to `yields_to`."""
        labels = {op.text: op.results for op in ops if op.name == LABEL}
        for op in ops:
            if self._barriers.get(op) == "program":
                self._use(conditions, self._everyone)  # or some would never reach it
            if op in self._writers:
                self._use(op.operands + conditions, self._writers[op])
            elif op.name == "scf.for":
                bounds, initial = op.operands[:3], op.operands[3:]
                carried = [op.arguments[1:], op.results]
                self._feed(bounds, op.arguments[:1] + op.results)
                for values in carried:
                    self._pair(initial, values)
                self._visit(op.regions[0], conditions + bounds, carried)
            elif op.name == "scf.if":
                self._feed(op.operands, op.results)
                for region in op.regions:
                    self._visit(region, conditions + op.operands, [op.results])
            elif op.name == "scf.yield" and yields_to:
                for values in yields_to:
                    self._pair(op.operands, values)
            elif op.name == "cf.br":
                targets = labels[re.findall(r"\^\w+", op.text)[0]]
                self._pair(op.operands, targets)
                self._feed(conditions, targets)
            elif op.name == "cf.cond_br":  # an early return, which decides all that follows
                conditions = conditions + op.operands[:1]
                for label in re.findall(r"\^\w+", op.text):
                    self._feed(op.operands, labels[label])
            elif _WITHIN_A_THREAD.match(op.name) or _only_computes(op):
                self._feed(op.operands, op.results)
            elif op.name in _BETWEEN_THREADS and self._barriers.get(op) != "program":
                self._feed(op.operands, op.results, across_warp=op in self._barriers)
            elif op.operands or op.regions:
                self._use(op.operands + conditions, self._everyone)
                for region in op.regions:
                    self._visit(region, conditions, [])
