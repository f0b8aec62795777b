"""Tested Triton kernels that run compiled on CUDA tensors and simulated on CPU tensors."""

from labkit import _platform  # noqa: F401 (first, so that it speaks before any import fails)

# isort: split
from labkit import language, reference
from labkit.ops.bincount import bincount
from labkit.ops.conv1d import causal_conv1d
from labkit.ops.conv1d_step import causal_conv1d_step
from labkit.ops.cumsum import cumsum
from labkit.ops.diagonals import diagonal_sums
from labkit.ops.resident import launch_resident, resident_programs
from labkit.ops.rows import copy_rows, gather_rows
from labkit.ops.tiles import copy_tiles, transpose
from labkit.sim import (
    DeadlockError,
    KernelError,
    OutOfBoundsError,
    RaceError,
    compile,
    simulate,
)

__all__ = [
    "DeadlockError",
    "KernelError",
    "OutOfBoundsError",
    "RaceError",
    "bincount",
    "causal_conv1d",
    "causal_conv1d_step",
    "compile",
    "copy_rows",
    "copy_tiles",
    "cumsum",
    "diagonal_sums",
    "gather_rows",
    "language",
    "launch_resident",
    "reference",
    "resident_programs",
    "simulate",
    "transpose",
]
