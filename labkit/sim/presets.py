"""`labkit.simulate` and `labkit.check`: sessions that raise for an error, and issue warnings."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from labkit.sim.options import MAX_LANES, MAX_RECORD, MAX_STEPS, Options, Tensors
from labkit.sim.session import Session, current
from labkit.sim.trace import Trace


def simulate(
    seed: int = 0,
    resident: int | None = None,
    strict: bool = True,
    *,
    arch: str | None = "sm_90",
    shuffle: bool = False,
    undefined: float = 0.0,
    tensors: Tensors = (),
    max_steps: int = MAX_STEPS,
    max_lanes: int = MAX_LANES,
    keeps_values: bool = False,
) -> AbstractContextManager[Trace]:
    """Run every Triton launch inside the `with` block on the CPU, checked and recorded.

    Args:
        seed: Picks the order in which the programs' memory accesses interleave.
        resident: How many programs run at once, 132 by default.
        strict: Whether a race raises. If not, it is only listed in `trace.findings`.
        arch: The GPU whose threads are checked for races. None takes a program as one thread.
        shuffle: Start the programs in a random order instead of by id.
        undefined: What a masked load with no `other` gives. Try NaN: no result should change.
        tensors: Tensors that kernels reach through a table of pointers, with or without names.
        max_steps: The most memory accesses and loop trips of one launch.
        max_lanes: The most elements that one launch may access, masked ones included.
        keeps_values: Keep what each load read, so that `trace.explain` can follow work in place.

    Raises:
        OutOfBoundsError, RaceError, DeadlockError: From the launch that is at fault.
        KernelError: For a launch past a limit, or one that cannot be simulated.
    """
    return _preset(**locals(), max_record=None, fake_gpu=False)


def check(
    arch: str = "sm_90",
    *,
    seed: int = 0,
    resident: int | None = None,
    strict: bool = True,
    shuffle: bool = False,
    tensors: Tensors = (),
    max_steps: int = MAX_STEPS,
    max_lanes: int = MAX_LANES,
    keeps_values: bool = False,
    max_record: int | None = MAX_RECORD,
) -> AbstractContextManager[Trace]:
    """Run the `with` block on a fake GPU, and look for bugs in each kernel that it launches.

    Each launch is compiled for `arch` and simulated, with every autotune configuration. The other
    arguments are those of `labkit.simulate`, but by default as many programs are resident as would
    be on that card. The trace keeps the accesses and tensors of the latest launch, and of as many
    before it as fit in `max_record` bytes. A launch past `max_steps` or `max_lanes` is sampled,
    with a warning, and its results are unknown.

    Raises:
        KernelError: From a launch that is certainly wrong on a GPU, or cannot be simulated.
    """
    return _preset(**locals(), samples=True)


def _preset(strict: bool, **options: Any) -> Session:
    return Session(Options(**options, stops_at_race=strict, heeds_comments=True, warns=True))


def run_on(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """What a launch on `tensor` needs around it: a simulation for the CPU, if none is open."""
    session = current()
    is_taken = tensor.is_cuda or (session and session.options.allows_cpu)
    return nullcontext() if is_taken else simulate()
