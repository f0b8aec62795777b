"""Compile a kernel for a named GPU, with none present, and read what came out."""

import re
from collections import Counter
from functools import cached_property
from typing import Any

from labkit.sim.cards import card_of
from labkit.sim.internals.compiler import compile_offline
from labkit.sim.internals.ir.assembly import access_width, disassemble

STATIC_SHARED = 48 * 1024  # bytes: the most that a kernel gets without asking for more

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*\b0x([0-9a-f]+)")


class Compiled:
    """A kernel as one GPU would run it."""

    def __init__(self, kernel: Any, arch: str) -> None:
        self.kernel = kernel  # as Triton compiled it
        self.arch = arch

    @property
    def ttgir(self) -> str:
        """Triton's own GPU code, which shows how each block is spread over threads."""
        return str(self.kernel.asm["ttgir"])

    @property
    def ptx(self) -> str:
        """NVIDIA's portable assembly language."""
        return str(self.kernel.asm["ptx"])

    @property
    def sass(self) -> str:
        """The machine code: one instruction a line, after its address."""
        return "\n".join(f"{address:04x}  {text}" for address, text in self._instructions)

    @property
    def registers(self) -> int:
        """Registers per thread."""
        return self._resources["REG"]

    @property
    def spills(self) -> int:
        """Bytes per thread that did not fit in registers and live in memory."""
        # The stack also holds the arguments of a call to print, which are never loaded back.
        stack = self._resources["STACK"] + self._resources["LOCAL"]
        return stack if stack and self.opcodes()["LDL"] else 0

    @property
    def shared(self) -> int:
        """Bytes of shared memory per program: Triton's own, plus any that inline PTX declares."""
        declared = re.findall(r"\.shared\s[^;\[]*\.[busf](\d+)\s+\w+\[(\d+)\]", self.ptx)
        return int(self.kernel.metadata.shared) + sum(int(b) // 8 * int(n) for b, n in declared)

    @property
    def load_width(self) -> int:
        """Bytes that a thread gets from one global load: the width that carries the most bytes."""
        loads = [text for _, text in self._instructions if _opcode(text) in ("LDG", "LDGSTS")]
        widths = Counter(map(access_width, loads))
        return max(widths, key=lambda width: (width * widths[width], width), default=0)

    def opcodes(self, *, loop: bool = False) -> Counter[str]:
        """Count the machine instructions by name: all of them, or those of the longest loop."""
        first, last = 0, self._instructions[-1][0]
        if loop:
            jumps = [(_BRANCH.search(text), at) for at, text in self._instructions]
            loops = [(int(to[1], 16), at) for to, at in jumps if to and int(to[1], 16) < at]
            first, last = max(loops, key=lambda span: span[1] - span[0], default=(0, -1))
        return Counter(_opcode(text) for at, text in self._instructions if first <= at <= last)

    @cached_property
    def _instructions(self) -> list[tuple[int, str]]:
        found = _INSTRUCTION.findall(disassemble(self.kernel.asm["cubin"], "cuobjdump", "-sass"))
        return [(int(address, 16), text) for address, text in found]

    @cached_property
    def _resources(self) -> dict[str, int]:
        usage = disassemble(self.kernel.asm["cubin"], "cuobjdump", "-res-usage")
        return {name: int(n) for name, n in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}

    def __repr__(self) -> str:
        return (
            f"<{self.kernel.name} for {self.arch}: {self.registers} registers, "
            f"{self.spills} bytes spilled, {self.shared} bytes shared>"
        )


def _opcode(instruction: str) -> str:
    name = next(word for word in instruction.split() if not word.startswith("@"))
    # The assembler spells about half of its moves as a multiply-add by zero, to use idle units.
    return "MOV" if name.startswith("IMAD.MOV") else name.split(".")[0]


_by_hash: dict[str, Compiled] = {}
_REMEMBERED = 64  # disassembling takes longer than an explorer has for a redraw


def compile(kernel: Any, /, *args: Any, arch: str = "sm_90", **meta: Any) -> Compiled:
    """Compile `kernel[grid](*args, **meta)` for `arch` without running it.

    The arguments matter as they do in a real launch: their types, whether they are multiples of
    16, and whether they are 1. Tensors may be on any device. Errors are the compiler's own.
    """
    result = compile_offline(kernel, args, meta, card_of(arch).arch)
    earlier = _by_hash.pop(result.hash, None)
    compiled = _by_hash[result.hash] = earlier or Compiled(result, arch)
    if len(_by_hash) > _REMEMBERED:
        del _by_hash[next(iter(_by_hash))]
    return compiled
