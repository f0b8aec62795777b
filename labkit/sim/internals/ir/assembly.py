"""What the assembler made of each load. It may merge one into another, or put it off."""

import re
import subprocess
import tempfile
from collections import defaultdict
from typing import NamedTuple

from triton import knobs


class Load(NamedTuple):
    width: int  # bytes
    after_exit: int | None  # the line of a conditional exit that comes before it


def load_width(instruction: str) -> int:
    bits = re.search(r"LDG\S*?\.[US]?(8|16|64|128|256)\b", instruction)
    return int(bits[1]) // 8 if bits else 4


def disassemble(cubin: bytes, tool: str, *options: str) -> str:
    """The listing from "cuobjdump" or "nvdisasm", both of which come with Triton."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [getattr(knobs.nvidia, tool).path, *options, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def loads_by_line(cubin: bytes) -> dict[int, list[Load]]:
    listing = disassemble(cubin, "nvdisasm", "--print-line-info", "--print-code")
    loads, line, exit_line = defaultdict(list), 0, None
    for text in listing.splitlines():
        if found := re.search(r"//## File .*?, line (\d+)", text):
            line = int(found[1])
        elif re.search(r"\bEXIT\b", text):
            exit_line = line if "@" in text else None
        elif re.search(r"\bLDG\b", text):
            loads[line].append(Load(load_width(text), exit_line))
    return loads
