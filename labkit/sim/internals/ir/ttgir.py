"""Reads the text of TTGIR, Triton's GPU code, as a tree of operations."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from labkit.sim.internals.interpreter.contract import Place
from labkit.sim.internals.ir import ThreadsUnknown
from labkit.sim.internals.ir.lowering import NUMBERED

_VALUE = r"%[\w.$-]+"
_OPERATION = re.compile(rf'(?:({_VALUE}(?::\d+)?(?:, {_VALUE})*) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
_LOCATION = re.compile(r"loc\((#loc\d*)\)$")
_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_OF_INTEREST = re.compile(
    r"barrier|inline_asm|ld_acquire|nvvm\.(shfl|redux|vote|bar\.|cp\.async\.bulk\.wait)"
)
LABEL = "label"  # stands for the start of a block, whose arguments are its results


@dataclass(eq=False)
class Op:
    name: str
    text: str  # what follows the name
    line: int
    results: list[str]  # values get names that are unique in the kernel
    operands: list[str]
    arguments: list[str] = field(default_factory=list)  # of a loop's body
    regions: list[list["Op"]] = field(default_factory=list)
    numbers: tuple[int, ...] = ()  # of its place in the source, the outermost call first
    place: Place | None = None  # what those numbers stand for
    lowered: list[str] = field(default_factory=list)  # its accesses and barriers, in LLVM's dialect


def walk(ops: list[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for region in op.regions:
            yield from walk(region)


def blocks(op: Op) -> Iterator[list[Op]]:
    """The runs of operations in its regions, which labels divide."""
    for region in op.regions:
        for _, run in itertools.groupby(region, key=lambda each: each.name == LABEL):
            yield list(run)


def parse(ttgir: str, llvm: str = "") -> list[Op]:
    """The module's functions, each with one region."""
    aliases, lowered = dict(_ALIAS.findall(ttgir)), _by_line(llvm)
    names: dict[str, str] = {}  # two regions side by side may use one name for two values
    functions: list[Op] = []
    open_ops: list[Op] = []

    def define(name: str, line: int) -> str:
        names[name] = f"{name}@{line}" if len(open_ops) > 1 else name
        return names[name]

    def use(value: str) -> str:
        name, mark, index = value.partition("#")
        return names.get(name, name) + mark + index

    for line, text in enumerate(map(str.strip, ttgir.splitlines()), 1):
        if text.startswith("}") and open_ops:
            op = open_ops[-1]
            op.regions.append([]) if text.endswith("{") else open_ops.pop()
        elif text.startswith("^") and open_ops:
            results = [define(name, line) for name in re.findall(_VALUE, text)]
            op = Op(LABEL, re.split(r"[(:]", text)[0], line, results, [])
            open_ops[-1].regions[-1].append(op)
        elif found := _OPERATION.match(text):
            bound = re.findall(rf"({_VALUE}) = ", found[3])
            used = re.findall(rf"{_VALUE}(?:#\d+)?", re.sub(rf"{_VALUE} = ", "", found[3]))
            op = Op(found[2], found[3], line, [], [use(value) for value in used])
            for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", found[1] or ""):
                unique = define(name, line)
                op.results += [f"{unique}#{i}" for i in range(int(count))] if count else [unique]
            op.lowered = lowered[line]
            (open_ops[-1].regions[-1] if open_ops else functions).append(op)
            if text.endswith("{"):
                open_ops.append(op)
                op.regions.append([])
                op.arguments = [define(name, line) for name in bound]
        else:
            continue
        if location := _LOCATION.search(text):
            op.numbers = _numbers(location[1], aliases)
    return functions


def _numbers(location: str, aliases: dict[str, str]) -> tuple[int, ...]:
    """The calls that lead to a location. One that has no number gives -1."""
    text = aliases[location]
    inner = re.findall(r"#loc\d*", text)
    if text.startswith("callsite("):
        return _numbers(inner[1], aliases) + _numbers(inner[0], aliases)
    if inner:  # a variable's name, or the locations of several operations that were merged
        return _numbers(inner[0], aliases)
    found = re.match(rf'"{NUMBERED}":(\d+)', text)
    return (int(found[1]) if found else -1,)


def _by_line(llvm: str) -> dict[int, list[str]]:
    aliases, lines = dict(_ALIAS.findall(llvm)), defaultdict(list)
    for text in llvm.splitlines():
        if _OF_INTEREST.search(text) and text[0] == " " and (location := _LOCATION.search(text)):
            where = aliases[location[1]]
            while inner := re.search(r"#loc\d*", where):
                where = aliases[inner[0]]
            if line := re.search(r'\.ttgir":(\d+)', where):
                text = re.sub(r"\w+\.ld_acquire", "ld.global.b32", text)  # still to become PTX
                lines[int(line[1])].append(re.sub(r"\\0[9A]", " ", text))  # its tabs and newlines
            elif "nvvm.barrier" in text:
                raise ThreadsUnknown("the compiler added a barrier, and did not say where")
    return lines
