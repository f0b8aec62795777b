"""The one place that hands a launch to the simulator, which is loaded only then."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from labkit.sim import Options, Session

H100_SMS = 132  # the card that CPU tensors are simulated on

_FEW_PROGRAMS = 16
_MOST_STEPS_PER_ELEMENT = 64
_HEADROOM = 8  # for a launch that has been let through, in case it was underestimated


class TooLarge(Exception):
    """A call would take minutes to simulate: so many `times` the limit."""

    def __init__(self, times: float) -> None:
        self.times = times


def session() -> "Session | None":
    """The simulation that this thread is in. There is none while the simulator is not loaded."""
    current = getattr(sys.modules.get("labkit.sim"), "current", None)
    return current() if current else None


def takes(tensor: torch.Tensor) -> bool:
    """Whether a launch on `tensor` is the simulator's. Inside a simulation, all are."""
    return tensor.is_cpu or session() is not None


def fakes_a_gpu() -> bool:
    """Whether `torch.cuda` answers for a fake GPU, of which nothing should be remembered."""
    open_session = session()
    return open_session is not None and open_session.options.fake_gpu


def resident_programs() -> int:
    open_session = session()
    return open_session.resident if open_session else H100_SMS


def check_elements(count: int) -> None:
    if (times := count / _limits().max_lanes) > 1 and not _limits().samples:
        raise TooLarge(times)


def check_size(
    start: Callable[[], object], programs: int, tensors: Sequence[torch.Tensor | None]
) -> None:
    """Raise `TooLarge` if the launches of `start()` are. Nothing is written."""
    from labkit.sim import share_of_limits

    limits = _limits()
    if limits.samples:
        return
    largest = max(tensor.numel() for tensor in tensors if tensor is not None)
    if programs <= _FEW_PROGRAMS and largest * _MOST_STEPS_PER_ELEMENT <= limits.max_steps:
        return  # foreseeing the cost would take about as long as the launch
    if (times := share_of_limits(start, limits)) > 1:
        raise TooLarge(times)


def run(start: Callable[[], object], tensor: torch.Tensor, headroom: int = _HEADROOM) -> None:
    """Call `start()`, a launch on `tensor`, inside the caller's simulation or one of its own.

    Like PyTorch's operations, that one lets a result overflow in silence.
    """
    if (open_session := session()) and (open_session.options.allows_cpu or tensor.is_cuda):
        with torch.cuda.device_of(tensor):
            start()
        return
    from labkit.sim import Options, Session

    options = Options(
        max_steps=headroom * Options.max_steps,
        max_lanes=headroom * Options.max_lanes,
        max_record=None,
        fake_gpu=False,
        tracks_taint=False,
        real_layouts=False,  # labkit's own PTX gives the same results in any
        warns=True,
    )
    with Session(options):
        start()


def _limits() -> "Options":
    from labkit.sim import Options

    open_session = session()
    return open_session.options if open_session else Options(real_layouts=False)
