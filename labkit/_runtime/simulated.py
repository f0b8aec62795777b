"""The one place that hands a launch to the simulator, which is loaded only then."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from labkit._triton.launches import interceptor

if TYPE_CHECKING:
    from labkit.sim.machine import Settings

H100_SMS = 132  # the simulator stands for that card

_FEW_PROGRAMS = 16
_MOST_STEPS_PER_ELEMENT = 64
_HEADROOM = 8  # for a launch that has been let through, in case it was underestimated


class TooLarge(Exception):
    """A call would take minutes to simulate: so many `times` the limit."""

    def __init__(self, times: float) -> None:
        self.times = times


def takes(tensor: torch.Tensor) -> bool:
    """Whether a launch on `tensor` is the simulator's. Inside `labkit.simulate`, all are."""
    return tensor.is_cpu or interceptor() is not None


def settings() -> "Settings":
    from labkit.sim.simulation import Settings, current_settings

    return current_settings() or Settings()


def check_elements(count: int) -> None:
    if (times := count / settings().max_lanes) > 1:
        raise TooLarge(times)


def check_size(
    start: Callable[[], object], programs: int, tensors: Sequence[torch.Tensor | None]
) -> None:
    """Raise `TooLarge` if the launches of `start()` are. Nothing is written."""
    from labkit.sim.rehearsal import share_of_limits

    limits = settings()
    largest = max(tensor.numel() for tensor in tensors if tensor is not None)
    if programs <= _FEW_PROGRAMS and largest * _MOST_STEPS_PER_ELEMENT <= limits.max_steps:
        return  # a rehearsal would take about as long as the launch
    if (times := share_of_limits(start, limits)) > 1:
        raise TooLarge(times)


def run(start: Callable[[], object], headroom: int = _HEADROOM) -> None:
    """Call `start()` inside the caller's simulation, or else inside one of its own."""
    if interceptor():
        start()
        return
    from labkit.sim.simulation import for_own_kernels

    with for_own_kernels(headroom):
        start()
