"""Which calls of a launcher would make `@triton.autotune` tune, found without running a kernel."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from labkit.sim import recorded

Shape = tuple[int, int]


class NotTunedError(ValueError):
    """The launcher leaves the autotuner nothing to choose."""


def tuned_at(launcher: Callable[[torch.Tensor], object], shapes: Iterable[Shape]) -> list[int]:
    """Call `launcher` on a float16 matrix of each shape in turn, as a new process would.

    Gives, for each call, the number of the call that tuned for it: its own, or an earlier one's.
    The matrices have no data, so they can be of any size.
    """
    keys = []
    for shape in shapes:
        calls = recorded(partial(launcher, torch.empty(shape, dtype=torch.half, device="meta")))
        keys.append([call.key for call in calls.tuned if call.is_timed])
        if not keys[-1]:
            raise NotTunedError("no kernel is autotuned over two configurations or more")
    return [keys.index(key) for key in keys]
