"""Reads a kernel's machine code, with the schedule that the assembler wrote into it."""

import re
import subprocess
import tempfile
from collections import defaultdict
from typing import NamedTuple

from triton import knobs

_LISTED = re.compile(
    r"//## File .*?, line (?P<line>\d+)"
    r"|^(?P<label>\.L_x_\d+):"
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+ )?(?P<name>[\w.]+)(?P<operands>[^;]*);"
    r".*\n\s+/\* 0x(?P<control>\w+)",
    re.MULTILINE,
)
_NO_SCOREBOARD = 7
_GLOBAL = {"LDG", "LDGSTS", "STG", "ATOMG", "ATOM", "RED", "REDG", "UTMALDG", "UTMASTG", "UTMAREDG"}


class Sass(NamedTuple):
    """One machine instruction.

    A warp issues its instructions in order. One whose result takes an unknown time names one of
    six scoreboards, and a later one that needs the result waits on that scoreboard.
    """

    opcode: str  # such as "LDG"
    name: str  # such as "LDG.E.128"
    operands: str
    guard: str  # the predicate that it runs under, such as "!P0", if any
    position: int
    line: int  # of the code that it was compiled from
    is_conditional: bool
    target: int | None  # for a branch, the position of the instruction that it goes to
    stall: int  # the cycles before its warp may issue another
    sets: int | None  # the scoreboard that tells when its result is there
    waits_on: int  # a bit for each scoreboard

    @property
    def is_global(self) -> bool:
        """Whether it is an access to global memory."""
        return self.opcode in _GLOBAL

    @property
    def width(self) -> int:
        """The bytes that each thread moves, if it is an access to memory."""
        return access_width(self.name)


class Load(NamedTuple):
    width: int  # bytes
    after_exit: int | None  # the line of a conditional exit that comes before it


def access_width(instruction: str) -> int:
    bits = re.search(r"(?:LD|ST)\S*?\.[US]?(8|16|64|128|256)\b", instruction)
    return int(bits[1]) // 8 if bits else 4


def disassemble(cubin: bytes, tool: str, *options: str) -> str:
    """The listing from "cuobjdump" or "nvdisasm", both of which come with Triton."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [getattr(knobs.nvidia, tool).path, *options, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read(cubin: bytes) -> list[Sass]:
    listing = disassemble(cubin, "nvdisasm", "--print-line-info", "--print-code", "-hex")
    found: list[tuple[re.Match[str], int]] = []
    labels, line = {}, 0
    for match in _LISTED.finditer(listing):
        if match["line"]:
            line = int(match["line"])
        elif match["label"]:
            labels[match["label"]] = len(found)
        else:
            found.append((match, line))
    return [_decode(match, at, line, labels) for at, (match, line) in enumerate(found)]


def _decode(match: re.Match[str], position: int, line: int, labels: dict[str, int]) -> Sass:
    name, operands, control = match["name"], match["operands"], int(match["control"], 16) >> 41
    opcode, sets = name.partition(".")[0], control >> 5 & 7
    label = re.search(r"\.L_x_\d+", operands) if opcode in ("BRA", "CALL") else None
    return Sass(
        opcode,
        name,
        operands,
        (match["guard"] or "").strip("@ "),
        position,
        line,
        is_conditional=bool(match["guard"] or (label and "," in operands)),
        target=labels.get(label[0]) if label else None,
        stall=control & 15,
        sets=None if sets == _NO_SCOREBOARD else sets,
        waits_on=control >> 11 & 63,
    )


def loads_by_line(code: list[Sass]) -> dict[int, list[Load]]:
    """What the assembler made of each load. It may merge one into another, or put it off."""
    loads, exit_line = defaultdict(list), None
    for each in code:
        if each.opcode == "EXIT":
            exit_line = each.line if each.is_conditional else None
        elif each.opcode == "LDG":
            loads[each.line].append(Load(each.width, exit_line))
    return loads
