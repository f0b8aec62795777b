"""Lines of source code, as findings name them."""

import linecache
import os
import sys
from dataclasses import dataclass
from pathlib import PurePath

import torch
import triton

_LIBRARIES = tuple(
    str(PurePath(f).parent) + os.sep for f in (torch.__file__, triton.__file__, __file__)
)


@dataclass(frozen=True)
class Site:
    """One line of a kernel, or of the program that launches it."""

    function: str
    file: str
    line: int
    text: str

    @property
    def name(self) -> str:
        """Such as "train.py:12". A notebook cell's file has a temporary name, which is left out."""
        in_cell = "ipykernel_" in self.file or self.file.startswith("<")
        return f"line {self.line}" if in_cell else f"{PurePath(self.file).name}:{self.line}"

    def __str__(self) -> str:
        return f"  {self.function}, {self.name}\n    {self.text}"


def callers_site() -> Site:
    """The line of the user's program that has called into PyTorch, Triton or the simulator."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Site(frame.f_code.co_name, file, line, linecache.getline(file, line).strip())
