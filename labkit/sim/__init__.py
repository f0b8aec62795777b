"""Run and compile Triton kernels on a machine that has no GPU."""

from labkit.sim.checker import check
from labkit.sim.compiled import Compiled, compile
from labkit.sim.errors import DeadlockError, KernelError, KernelWarning, OutOfBoundsError, RaceError
from labkit.sim.simulation import simulate
from labkit.sim.trace import Access, Finding, Launch, Trace

__all__ = [
    "Access",
    "Compiled",
    "DeadlockError",
    "Finding",
    "KernelError",
    "KernelWarning",
    "Launch",
    "OutOfBoundsError",
    "RaceError",
    "Trace",
    "check",
    "compile",
    "simulate",
]
