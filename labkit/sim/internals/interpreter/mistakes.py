"""Restates a Python error from inside a kernel, with its cause if that is a common mistake."""

import re
import traceback
from difflib import get_close_matches
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
import triton.language as tl

from labkit.sim.internals.interpreter.contract import Unsupported
from labkit.sim.internals.interpreter.functions import source_of
from labkit.sim.source import Site

# By a pattern in the error, and one in the line.
_CAUSES = {
    (r"for \*\* or pow", ""): (
        "uses **, which Triton has only for constants. Write x * x, or tl.exp(y * tl.log(x))."
    ),
    (r"'tuple' object has no attribute|concatenate tuple", r"\+"): (
        "adds a block to a tuple. A tuple of one needs its comma: (row,), and not (row)."
    ),
    (r"Shape element \d+ must have type", ""): (
        "sizes a block by a value that is known only at run time. Declare that argument as "
        "`name: tl.constexpr`."
    ),
    (r"'NoneType'", r"\b(associative_scan|reduce)\("): (
        "gets nothing back from its combining function. End that function with `return`."
    ),
    (r"index out of range", r"\.shape\["): (
        "asks for an axis that a block does not have. A load through one pointer gives a scalar: "
        "add tl.arange(0, N) to the pointer for a block."
    ),
    (r"keyword argument '(dim|keepdim)'", ""): (
        "uses one of PyTorch's keywords. Triton calls them axis= and keep_dims=."
    ),
    (r"type\(s\) for @", ""): "uses @, which Triton does not have. Write tl.dot(a, b).",
    (r"cannot be indexed", r"\.\.\."): "has ... in an index. Spell out each axis: x[:, None].",
    (r"cannot be indexed|for abs\(\)", r"(?<![\w.])(sum|abs)\("): (
        "gives a block to one of Python's functions. Use Triton's: tl.sum(x) or tl.abs(x)."
    ),
    (r"'int' object is not iterable", r"\b(zeros|full)\("): (
        "gives a number for a shape. Write a tuple, with its comma: (BLOCK,)."
    ),
    (r"'float' object cannot be interpreted", r"\b(max|min)\("): (
        "gives a float for an axis. To compare lane by lane, use tl.maximum or tl.minimum."
    ),
    (r"Expected dtype \['fp32', 'fp64'\]", ""): (
        "calls a function that takes only float32 or float64. Convert first: x.to(tl.float32)."
    ),
    (r"operands of type pointer.* and \S*float", ""): (
        "adds a float to a pointer. An offset is an integer, so divide with //, and not with /."
    ),
    (r"Unsupported ptr type.*store", ""): (
        "stores through what is no pointer. The order is tl.store(pointers, values)."
    ),
}
# What to write for each of PyTorch's names that Triton lacks.
_IN_TRITON = {
    "float": "x.to(tl.float32)", "half": "x.to(tl.float16)", "int": "x.to(tl.int32)",
    "long": "x.to(tl.int64)", "bfloat16": "x.to(tl.bfloat16)", "size": "x.shape[0]",
    "unsqueeze": "x[:, None]", "amax": "tl.max(x, axis=0)", "mean": "tl.sum(x, axis=0) / n",
    "matmul": "tl.dot(a, b)", "relu": "tl.maximum(x, 0)", "clamp": "tl.clamp(x, low, high)",
    "tanh": "2 * tl.sigmoid(2 * x) - 1", "masked_fill": "tl.where(mask, value, x)",
    "ones": "tl.full((BLOCK,), 1, tl.float32)",
}  # fmt: skip


def explain(error: Exception) -> tuple[str, Site] | None:
    """What an error comes to, and the kernel's own line. None if it is not from a program."""
    in_kernel, called = [], ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if source := source_of(frame):
            in_kernel.append((source, frame, source.site(line)))
            called = ""
        elif frame.f_globals["__name__"] == tl.core.__name__ and frame.f_code.co_name != "wrapper":
            called = called or frame.f_code.co_qualname
    if not in_kernel:
        return None
    _, frame, site = next((at for at in in_kernel[::-1] if not at[0].is_library), in_kernel[0])
    if not isinstance(error, Unsupported):
        return _cause(frame, site.text, error), site
    problem = f"uses {str(error) or called or 'this operation'}, which the simulator cannot run."
    return f"{problem} labkit.compile can still compile it.", site


def _cause(frame: FrameType, line: str, error: Exception) -> str:
    """What went wrong on a `line` of the kernel's own `frame`. It reads on from "program 3"."""
    line, said = line.partition("#")[0], f"{type(error).__name__}: {error}".rstrip(": ")
    for (in_error, in_line), problem in _CAUSES.items():
        if re.search(in_error, said) and re.search(in_line, line):
            return problem
    lacks = isinstance(error, AttributeError) and (error.obj is tl or type(error.obj) is tl.tensor)
    if lacks and (name := getattr(error, "name", "")) in _IN_TRITON:
        return f"uses PyTorch's {name}, which Triton does not have. Write {_IN_TRITON[name]}."
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType) and error.name:
        near = get_close_matches(error.name, dir(error.obj), 1)
        hint = f" Did you mean {near[0]}?" if near else ""
        return f"uses {error.name}, which {error.obj.__name__} does not have.{hint}"
    shapes = {}
    for name, attribute in re.findall(r"(?<![\w.])([A-Za-z_]\w*)(\.\w+)?", line):
        local = name in frame.f_locals
        value: Any = frame.f_locals[name] if local else frame.f_globals.get(name)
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
        if value is None and local and "NoneType" in said:
            return (
                f"uses {name}, which is None. Pass a tensor, or put the line under "
                f"`if {name} is not None:`."
            )
        if local and hasattr(value, "block_type") and attribute in (".load", ".store"):
            return (
                f"fails with {said}. The descriptor {name} moves blocks of shape "
                f"{tuple(map(int, value.block_shape))}, as was fixed when it was made. Make it "
                "with the kernel's block sizes. Under @triton.autotune, set its block_shape in "
                "each configuration's pre_hook."
            )
        if isinstance(value, tl.tensor) and re.search("shape|rank|dimension", said):
            shapes[name] = f"{name} has shape {tuple(map(int, value.shape))}"
    if "16-byte aligned" in said:
        return (
            f"fails with {said}. A descriptor's address, and each of its strides but the last, "
            "must be a multiple of 16 bytes. Pad the rows to that, or use pointers."
        )
    if shapes:
        said += f". There, {', and '.join(shapes.values())}."
    if "make_shape_compatible" in said:
        said += " Shapes line up from the right, so a value for each row needs [:, None]."
    return f"fails with {said}"
