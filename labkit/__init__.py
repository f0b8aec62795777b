"""Tested Triton kernels that run compiled on CUDA tensors and simulated on CPU tensors."""

from labkit import language, reference
from labkit.ops.conv1d import causal_conv1d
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
    "causal_conv1d",
    "compile",
    "language",
    "reference",
    "simulate",
]
