"""What the compiler makes of a launch's inline PTX on sm_90, without running it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from labkit.sim.internals.compiler import specialise
from labkit.sim.internals.ir import ttgir
from labkit.sim.internals.ir.lowering import LAID_OUT, Lowered, lower
from labkit.sim.internals.launches import language_lock
from labkit.sim.memory import Ints


def unoptimised_ir(kernel: Any, arguments: Mapping[str, Any]) -> str:
    """Triton's IR of a launch, as it was written. LLVM never sees the kernel."""
    return _lowered(kernel, arguments).written


def threads_running(pattern: str, kernel: Any, arguments: Mapping[str, Any]) -> Ints:
    """The threads that run the first PTX on a block that matches `pattern`, by element.

    There is a column for each element. A thread that has an element in several registers runs the
    PTX for each, and is listed as often.
    """
    code = _lowered(kernel, arguments)
    ops = [op for op in ttgir.walk(ttgir.parse(code.ttgir)) if op.name.startswith(LAID_OUT)]
    for op, layout in zip(ops, code.layouts, strict=True):
        if layout and re.search(pattern, op.text):
            elements = layout.elements()
            threads = np.argsort(elements, axis=None, kind="stable") // elements.shape[1]
            by_element = threads.reshape(elements.max() + 1, -1).T
            return np.repeat(by_element, 2 ** layout.registers.count(0), axis=0)
    raise ValueError(f"{kernel.__name__} has no PTX on a block that matches {pattern}")


def _lowered(kernel: Any, arguments: Mapping[str, Any]) -> Lowered:
    with language_lock:
        return lower(*specialise(kernel, arguments, 90), assemble=False)
