"""What became of each `tl.dot`, and which blocks change their layout through shared memory."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.internals.ir import ttgir
from labkit.sim.internals.ir.outline import Assembled
from labkit.sim.internals.ir.ttgir import Op
from labkit.sim.profile.runs import Runs
from labkit.sim.profile.timeline import Timeline
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site

_INSTRUCTIONS = {
    "ttng.warp_group_dot": "wgmma",
    "ttng.tc_gen5_mma": "tcgen05",
    "ttng.tc_gen5_mma_scaled": "tcgen05",
    "tt.dot": "mma",
    "tt.dot_scaled": "mma",
}
_BLOCK = re.compile(r"(?:tensor|memdesc)<((?:\d+x)+)(?:!tt\.)?(\w+)")


class Dot(NamedTuple):
    site: Site | None
    shape: tuple[int, int, int]  # M, N and K
    dtype: str  # of its operands, as TTGIR names it: "f16", say
    flops: int  # of the whole launch
    instruction: str  # "wgmma", "tcgen05" or "mma" on the tensor cores, or else "fma"
    pipelined: bool | None  # whether its loop loads the operands ahead. None if it loads none
    transposes: bool  # whether its second operand must be turned round on its way to shared memory

    @property
    def width(self) -> int:
        """The bytes of one element of an operand."""
        return int(re.findall(r"\d+", self.dtype)[0]) // 8


class Conversion(NamedTuple):
    """A block that goes through shared memory, so that other threads get its elements."""

    site: Site | None
    shape: tuple[int, ...]
    dtype: str
    times: int  # in the whole launch
    cycles: float  # for which it keeps shared memory busy, in one program


def sites(launch: LaunchRecord, kernel: Assembled) -> dict[int, Site]:
    """For the lines of TTGIR that come from a call, the kernel's own line that leads to it."""
    down_from_def = cache(partial(first_line, launch.kernel))
    ops = ttgir.walk(kernel.body)
    return {op.line: down_from_def(op.place.calls[0][0] - 1) for op in ops if op.place}


def _blocks(op: Op) -> list[tuple[tuple[int, ...], str]]:
    found = _BLOCK.findall(op.text)
    return [(tuple(map(int, sizes.split("x")[:-1])), dtype) for sizes, dtype in found]


def dots(kernel: Assembled, runs: Runs, site_of: Mapping[int, Site], programs: int) -> list[Dot]:
    ops = list(ttgir.walk(kernel.body))
    makers = {result: op for op in ops for result in op.results}

    def feeding(values: list[str], loop: Op, seen: set[Op]) -> Iterator[Op]:
        """The operations of a loop that go into some values, but not by way of another dot."""
        for op in filter(None, map(makers.get, values)):
            if op not in seen and runs.loop_around.get(op.line) is loop:
                seen.add(op)
                yield op
                if op.name != "tt.load" and op.name not in _INSTRUCTIONS:
                    yield from feeding(op.operands, loop, seen)

    found: dict[object, Dot] = {}
    for op in (op for op in ops if op.name in _INSTRUCTIONS and runs.of_line[op.line]):
        (a, dtype), *others = _blocks(op)
        b = others[op.name == "tt.dot_scaled"][0]
        instruction = _INSTRUCTIONS[op.name]
        if instruction == "mma" and "parent = #mma" not in op.text:
            instruction = "fma"
        pipelined = None
        if loop := runs.loop_around.get(op.line):
            if any(each.name == "tt.load" for each in feeding(op.operands[:2], loop, set())):
                pipelined = False
            elif any("copy_global_to_local" in each.name for each in ttgir.walk([loop])):
                pipelined = True
        flops = 2 * math.prod(a) * b[-1] * runs.of_line[op.line] * programs
        shape = a[-2], b[-1], a[-1]
        dot = Dot(site_of.get(op.line), shape, dtype, round(flops), instruction, pipelined, False)
        # Only for 16-bit types can wgmma read a second operand whose rows run along N.
        stored = makers.get(op.operands[1])
        if instruction == "wgmma" and dot.width != 2 and stored and stored.operands:
            loaded = makers.get(stored.operands[0])
            if stored.name == "ttg.local_alloc" and loaded and loaded.line in kernel.accesses:
                layout = kernel.accesses[loaded.line].layout
                dot = dot._replace(transposes=1 in layout.registers[:1] + layout.threads[:1])
        if earlier := found.get(key := (dot.site, shape, dtype, instruction, dot.pipelined)):
            dot = dot._replace(flops=dot.flops + earlier.flops)
        found[key] = dot
    return list(found.values())


def conversions(
    kernel: Assembled, runs: Runs, site_of: Mapping[int, Site], programs: int, timeline: Timeline
) -> list[Conversion]:
    storing = {each.line for each in kernel.code if each.opcode in ("STS", "STSM")}
    return [
        Conversion(
            site_of.get(op.line),
            *_blocks(op)[0],
            round(runs.of_line[op.line] * programs),
            timeline.spent["shared memory"][op.line],
        )
        for op in ttgir.walk(kernel.body)
        if op.name == "ttg.convert_layout" and op.line in storing and runs.of_line[op.line]
    ]
