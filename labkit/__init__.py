"""Tested Triton kernels that run compiled on CUDA tensors and simulated on CPU tensors."""

import importlib
from typing import TYPE_CHECKING, Any

from labkit import _platform  # noqa: F401 (first, so that it speaks before any import fails)

# isort: split
from labkit import dropin, language, reference
from labkit.ops.bincount import bincount
from labkit.ops.conv1d import causal_conv1d
from labkit.ops.conv1d.step import causal_conv1d_step
from labkit.ops.cumsum import cumsum
from labkit.ops.diagonals import diagonal_sums
from labkit.ops.resident import launch_resident, resident_programs
from labkit.ops.rows import copy_rows, gather_rows
from labkit.ops.tiles import copy_tiles, transpose

if TYPE_CHECKING:
    from labkit.sim import (
        DeadlockError,
        KernelError,
        KernelWarning,
        OutOfBoundsError,
        RaceError,
        check,
        compare,
        compile,
        estimate,
        simulate,
    )

__version__ = "0.3.0"

__all__ = [
    "DeadlockError",
    "KernelError",
    "KernelWarning",
    "OutOfBoundsError",
    "RaceError",
    "bincount",
    "causal_conv1d",
    "causal_conv1d_step",
    "check",
    "compare",
    "compile",
    "copy_rows",
    "copy_tiles",
    "cumsum",
    "diagonal_sums",
    "dropin",
    "estimate",
    "gather_rows",
    "language",
    "launch_resident",
    "reference",
    "resident_programs",
    "simulate",
    "transpose",
]


def __getattr__(name: str) -> Any:
    """The simulator, and the public names that are its own, load on first use."""
    if name != "sim" and name not in __all__:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    sim = importlib.import_module("labkit.sim")
    return sim if name == "sim" else getattr(sim, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "sim"})
