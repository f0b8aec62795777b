"""Which calls of a launcher would make `@triton.autotune` tune, found without running a kernel."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from labkit import sim

Shape = tuple[int, int]
Launcher = Callable[[torch.Tensor], object]

_SIMILAR = [(rows, 4096) for rows in range(1000, 1100)]
_MOST_TUNINGS = 3  # for all the similar shapes together
_UNLIKE = [((16, 4096), (16384, 4096)), ((1000, 64), (1000, 4096))]


def tuned_at(launcher: Launcher, shapes: Sequence[Shape]) -> list[int]:
    """Call `launcher` on a float16 matrix of each shape in turn, as a new process would.

    Gives, for each call, the number of the call that tuned for it: its own, or an earlier one's.
    Each matrix is a view of one that is never written, so it takes no memory.
    """

    def keys_for(x: torch.Tensor) -> object:
        calls = sim.recorded(partial(launcher, sim.put_on_fake_gpu(x)))
        if not (keys := [call.key for call in calls.tuned if call.is_timed]):
            raise ValueError("no kernel is autotuned over two configurations or more")
        return keys

    memory = torch.empty(max(map(math.prod, shapes), default=0), dtype=torch.half)
    matrices = [memory[: math.prod(shape)].view(shape) for shape in shapes]
    trace = sim.run(lambda: list(map(keys_for, matrices)))
    if trace.exception:
        raise trace.exception
    return list(map(trace.result.index, trace.result))


def problem_with_key(launcher: Launcher) -> str | None:
    """Whether the key tunes too often for similar shapes, or only once for unlike ones."""
    if (tunings := len(set(tuned_at(launcher, _SIMILAR)))) > _MOST_TUNINGS:
        return (
            f"the key is too fine: calls with {_SIMILAR[0][0]:,} to {_SIMILAR[-1][0]:,} rows tune "
            f"{tunings} times, and may tune {_MOST_TUNINGS} times."
        )
    for first, second in _UNLIKE:
        if tuned_at(launcher, [first, second]) == [0, 0]:
            return f"the key is too coarse: an x of shape {second} gets the winner for {first}."
    return None
