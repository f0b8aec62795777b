"""Makes a kernel's outline from what the compiler made of it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from labkit.sim.cards import WARP
from labkit.sim.internals import aborts, compiler
from labkit.sim.internals.interpreter.contract import Place
from labkit.sim.internals.ir import ThreadsUnknown, assembly, ttgir
from labkit.sim.internals.ir.liveness import Liveness
from labkit.sim.internals.ir.lowering import LAID_OUT, Layout, Lowered
from labkit.sim.internals.ir.outline import (
    LOADED,
    Assembled,
    Barrier,
    Branch,
    Instruction,
    Loop,
    Outline,
    Step,
)
from labkit.sim.internals.ir.stored import lower
from labkit.sim.internals.ir.ttgir import Op
from labkit.sim.internals.launches import language_lock

_BARRIERS: dict[Barrier, re.Pattern[str]] = {
    "program": re.compile(r"nvvm\.barrier|\bbar(rier)?(\.cta)?\.(sync|red)\b"),
    "warp": re.compile(r"nvvm\.(shfl|redux|vote|bar\.warp)|\b(shfl|redux|bar\.warp)\.sync"),
    "stores": re.compile(r"cp\.async\.bulk\.wait_group 0(?! *\{?read)"),
}
_ACCESS = re.compile(
    r"\b(?:ld|st|atom|red)\.[\w.:]*(?:global|shared)[\w.:]*"
    r"|cp\.async\.(?:c[ag]|bulk)\.(?!wait)|cp\.reduce\."
)
_PAST_L1 = re.compile(r"\.(cg|cv|volatile|relaxed|acquire)\b")
_INLINE = "tt.elementwise_inline_asm"
_INLINE_ACCESS = re.compile(r"(?<![\w.])(?:ldu?|st|atom|red)\.")
_AS_WRITTEN = re.compile(r"tt\.(load|descriptor_(load|gather))$")
_UNFOLLOWED = {
    "tt.call": "it calls a function that is not inlined",
    "ttg.warp_specialize": "its warps are specialised",
}
_REMEMBERED = 256

_outlines: dict[tuple[str, str, int, bool], Outline | str] = {}


def outline(function: Any, arguments: Mapping[str, Any], arch: int, assemble: bool) -> Outline:
    """Compile a launch, or remember it. Raises `ThreadsUnknown`."""
    with language_lock:
        try:
            source, target, options = compiler.specialise(function, arguments, arch)
            key = source.hash(), options.hash(), arch, assemble
        except Exception as error:
            raise ThreadsUnknown(_refusal(error, arch)) from None
        if key not in _outlines:
            if len(_outlines) >= _REMEMBERED:
                del _outlines[next(iter(_outlines))]
            _outlines[key] = _outline_or_reason(source, target, options, assemble)
    if isinstance(found := _outlines[key], str):
        raise ThreadsUnknown(found)
    return found


def _outline_or_reason(source: Any, target: Any, options: Any, assemble: bool) -> Outline | str:
    if options.num_ctas > 1:
        return "num_ctas is above 1"
    try:
        with aborts.guarded(source):
            lowered = lower(source, target, options, assemble)
    except Exception as error:
        return _refusal(error, target.arch)
    try:
        return _Reader(lowered, options.num_warps).outline
    except ThreadsUnknown as error:
        return str(error)


def _refusal(error: BaseException, arch: int) -> str:
    while error.__cause__:
        error = error.__cause__
    reason = getattr(error, "error_message", None) or f"{type(error).__name__}: {error}"
    return f"it does not compile for sm_{arch} ({reason.strip().splitlines()[0]})"


class _Reader:
    def __init__(self, lowered: Lowered, warps: int) -> None:
        self._places, self._warps = lowered.places, warps
        functions = ttgir.parse(lowered.ttgir, lowered.llvm)
        ops = list(ttgir.walk(functions))
        for op in ops:
            if op.name in _UNFOLLOWED:
                raise ThreadsUnknown(_UNFOLLOWED[op.name])
        laid_out = [op for op in ops if op.name.startswith(LAID_OUT)]
        layouts = dict(zip(laid_out, lowered.layouts, strict=True))
        self._instructions = {op: i for op in ops if (i := self._instruction(op, layouts.get(op)))}
        kernel = next(op for op in functions if op.name == "tt.func")
        self._find_users(kernel.regions[0], ops)
        self._find_inputs(kernel, ops)
        code = assembly.read(lowered.kernel.asm["cubin"]) if lowered.kernel else []
        if code:
            self._find_assembled(code, ops)

        by_place = defaultdict(list)
        for instruction in self._instructions.values():
            by_place[instruction.place].append(instruction)
        loops = {self._place(op.numbers) for op in ops if op.name in ("scf.for", "scf.while")}
        self.outline = Outline(
            warps, lowered.kernel, self._steps(kernel.regions[0]), dict(by_place), loops
        )
        if code:
            for op in ops:
                op.place, op.lowered = self._place(op.numbers), []
            accesses = {op.line: each for op, each in self._instructions.items()}
            self.outline.assembled = Assembled(code, kernel.regions[0], accesses)
        for op, layout in layouts.items():
            if op.name == _INLINE and layout:
                self.outline.inline_layouts.setdefault(self._place(op.numbers), set()).add(layout)
        written = ttgir.walk(ttgir.parse(lowered.written))
        loads = {op.numbers[-1] for op in written if _AS_WRITTEN.match(op.name) and op.numbers}
        # If a load has been rebuilt under another place, one that is missing may be that one.
        if all(op.numbers[-1] in loads for op in ops if op.name == "tt.load"):
            self.outline.droppable = {self._places[number].calls[0] for number in loads}

    def _place(self, numbers: tuple[int, ...]) -> Place | None:
        if not numbers or -1 in numbers:
            return None
        parts = [self._places[number] for number in numbers]
        return Place(tuple(p.calls[0] for p in parts), sum((p.unrolled for p in parts), ()))

    def _instruction(self, op: Op, layout: Layout | None) -> Instruction | None:
        is_tma = op.name.startswith("ttng.async_tma_") and "wait" not in op.name
        found = next(filter(None, map(_ACCESS.search, op.lowered)), None)
        if not (is_tma or op.name.startswith(LAID_OUT)):
            return None
        layout = layout or Layout.in_order(1, WARP * self._warps)
        if op.name == _INLINE:  # it may make several accesses, each of which knows its own form
            if not any(map(_INLINE_ACCESS.search, op.lowered)):
                return None
            everyone = np.ones(WARP * self._warps, bool)
            return Instruction(
                self._place(op.numbers), "", "direct", layout, everyone, everyone, 0, 0
            )
        if not found:
            raise ThreadsUnknown(f"this Triton compiles {op.name} in a way that labkit cannot read")
        opcode = found[0].partition(".")[0]
        # Every thread that holds an element loads it, and only the first does anything else.
        threads = layout.first_holders() | (op.name == "tt.load")
        width = 0 if is_tma else _width(found)
        accesses = sum(bool(_ACCESS.search(text)) for text in op.lowered)
        return Instruction(
            self._place(op.numbers),
            opcode,
            "tma" if is_tma else "async" if "async" in op.name else "direct",
            layout,
            threads,
            threads,
            width,
            min(accesses, layout.elements().shape[1]),
            is_cached=not is_tma and not _PAST_L1.search(found[0]),
        )

    def _find_users(self, body: list[Op], ops: list[Op]) -> None:
        count = WARP * self._warps
        writers = {
            op: sum(1 << int(thread) for thread in np.flatnonzero(instruction.threads))
            for op, instruction in self._instructions.items()
            if op.name.startswith(("tt.store", "tt.atomic_"))
        }
        barriers: dict[Op, str] = {}
        for op in ops:
            for level in ("warp", "program"):
                if level in _barriers(op.lowered):
                    barriers[op] = level
        liveness = Liveness(body, count, writers, barriers)
        for op, instruction in self._instructions.items():
            if op.name == "tt.load" or (op.name == _INLINE and _only_loads(op)):
                users = reduce(or_, map(liveness.users, op.results))
                instruction.users = np.array([users >> t & 1 for t in range(count)], bool)

    def _find_inputs(self, kernel: Op, ops: list[Op]) -> None:
        """Leaves out the arguments that are known to be multiples of 16."""
        inputs: dict[str, frozenset[str]] = defaultdict(frozenset)
        for value, rest, name in re.findall(r'(%[\w.$-]+): (.*?)loc\("(.*?)"', kernel.text):
            if "tt.divisibility" not in rest:
                inputs[value] = frozenset([name])
        for op in ops:
            known = [inputs[operand] for operand in op.operands]
            if instruction := self._instructions.get(op):
                mask = 1 if op.name == "tt.load" else 2
                instruction.address_inputs = frozenset().union(*known[:1])
                instruction.mask_inputs = frozenset().union(*known[mask : mask + 1])
                known = [frozenset([LOADED])]
            if op.name == "scf.for":
                inputs[op.arguments[0]] = known[0] | known[2]
                inputs.update(zip(op.arguments[1:], known[3:], strict=True))
            inputs.update(dict.fromkeys(op.results, frozenset().union(*known)))

    def _find_assembled(self, code: list[assembly.Sass], ops: list[Op]) -> None:
        loads = assembly.loads_by_line(code)
        stores = {op.line: each for op, each in self._instructions.items() if each.opcode != "ld"}
        loading = {op.line for op, i in self._instructions.items() if i.opcode in ("ld", "")}
        if loads.keys() - loading:
            return  # some load has lost its line, so one that seems to be gone may not be
        for block in (block for op in ops for block in ttgir.blocks(op)):
            written = [op for op in block if op.name == "tt.load"]
            # If none is left, the block was merged with one like it, whose loads stand for its own.
            merged_away = not any(loads[op.line] for op in written)
            for op in written:
                instruction = self._instructions[op]
                if not (merged_away and instruction.users.any()):
                    instruction.assembled = [load.width for load in loads[op.line]]
                for load in loads[op.line]:
                    if load.after_exit in stores:
                        instruction.put_off += 1
                        instruction.last_store = stores[load.after_exit]

    def _steps(self, ops: list[Op]) -> list[Step]:
        blocks: dict[str, list[Step]] = defaultdict(list)  # by label
        first = steps = blocks[ops[0].text if ops and ops[0].name == ttgir.LABEL else ""]
        for op in ops:
            place, targets = self._place(op.numbers), re.findall(r"\^\w+", op.text)
            if op.name == ttgir.LABEL:
                steps = blocks[op.text]
            elif instruction := self._instructions.get(op):
                # A barrier among inline accesses has no one place. The program's route counts it.
                lowered = [t for t in op.lowered if op.name != _INLINE or "inline_asm" not in t]
                at = next((i for i, text in enumerate(lowered) if _ACCESS.search(text)), 0)
                steps += [*_barriers(lowered[:at]), instruction, *_barriers(lowered[at:])]
            else:
                steps += _barriers(op.lowered)
            if op.name == "cf.br":
                steps.append(blocks[targets[0]])
            elif op.name == "cf.cond_br":
                steps.append(Branch(place, blocks[targets[0]], blocks[targets[1]], rejoins=False))
            elif op.name.startswith("scf.") and any(regions := [*map(self._steps, op.regions)]):
                if op.name == "scf.if":
                    steps.append(Branch(place, regions[0], regions[1] if regions[1:] else []))
                else:
                    test = regions[0] if op.name == "scf.while" else None
                    steps.append(Loop(place, test, regions[-1]))
        return first


def _only_loads(inline: Op) -> bool:
    return not any(re.search(r"\b(st|atom|red|bra|trap)\b", text) for text in inline.lowered)


def _barriers(lowered: list[str]) -> list[Barrier]:
    found = [level for text in lowered for level, form in _BARRIERS.items() if form.search(text)]
    return list(dict.fromkeys(found))


def _width(access: re.Match[str]) -> int:
    """In bytes, from a PTX instruction such as `ld.global.v4.b32`."""
    if access[0].startswith("cp."):
        return int(re.findall(r"\], (\w+)", access.string)[-1], 0)
    vector = re.search(r"\.v(\d+)", access[0])
    bits, pair = re.findall(r"\.(?:[bfsu]|bf)(\d+)(x2)?", access[0])[-1]
    return (int(vector[1]) if vector else 1) * int(bits) // 8 * (2 if pair else 1)
