"""The cause behind a Python error in a kernel, where the line shows a common mistake."""

import re
from types import FrameType, ModuleType

import numpy as np
import torch


def cause(frame: FrameType, line: str) -> str | None:
    """`frame` is the kernel's own, and `line` the one that failed."""
    for name, attribute in re.findall(r"(?<![\w.])([A-Za-z_]\w*)(\.\w+)?", line.partition("#")[0]):
        local = name in frame.f_locals
        value = frame.f_locals[name] if local else frame.f_globals.get(name)
        if isinstance(value, torch.Tensor | np.ndarray) and not local:
            meant = f"Did you mean {name}_ptr?" if f"{name}_ptr" in frame.f_locals else ""
            return (
                f"uses {name}, a tensor from outside the kernel. A kernel reaches memory only "
                f"through the pointers among its arguments. {meant}"
            ).rstrip()
        if isinstance(value, ModuleType) and value in (torch, np):
            return (
                f"uses {name}{attribute}, but a kernel cannot call {value.__name__}. Use "
                "triton.language here, or work the value out before the launch and pass it in."
            )
        if type(value).__name__ == "BlockPointer" and (
            used := re.search(r"\btl\.(load|store|advance)\(", line)
        ):
            return f"gives tl.{used[1]} one of labkit's block pointers, which needs ll.{used[1]}."
    return None
