"""Run and compile Triton kernels on a machine that has no GPU.

`run` is the way in: it calls a function with some `Options`, and gives a `Trace` of its launches
and of each `Finding`. `simulate` and `check` are presets of it that raise and warn.
"""

from labkit.sim.access import Access
from labkit.sim.comparing import Comparison, compare
from labkit.sim.comparison import absolute_errors, relative_error
from labkit.sim.compiled import Compiled, compile
from labkit.sim.errors import DeadlockError, KernelError, KernelWarning, OutOfBoundsError, RaceError
from labkit.sim.estimating import Estimate, LaunchEstimate, estimate
from labkit.sim.findings import Finding
from labkit.sim.internals.compiler import always_compiling, as_now_defined
from labkit.sim.internals.fake_gpu.lifetime import no_other_fake_gpu
from labkit.sim.internals.launches import jit_function, recorded
from labkit.sim.internals.no_gpu import explain_missing_gpu
from labkit.sim.internals.tensors import tensors_in
from labkit.sim.options import Options
from labkit.sim.presets import check, run_on, simulate
from labkit.sim.sampling import share_of_limits
from labkit.sim.session import Session, current, put_on_fake_gpu, run
from labkit.sim.trace import Launch, Trace

__all__ = [
    "Access",
    "Comparison",
    "Compiled",
    "DeadlockError",
    "Estimate",
    "Finding",
    "KernelError",
    "KernelWarning",
    "Launch",
    "LaunchEstimate",
    "Options",
    "OutOfBoundsError",
    "RaceError",
    "Session",
    "Trace",
    "absolute_errors",
    "always_compiling",
    "as_now_defined",
    "check",
    "compare",
    "compile",
    "current",
    "estimate",
    "explain_missing_gpu",
    "jit_function",
    "no_other_fake_gpu",
    "put_on_fake_gpu",
    "recorded",
    "relative_error",
    "run",
    "run_on",
    "share_of_limits",
    "simulate",
    "tensors_in",
]
