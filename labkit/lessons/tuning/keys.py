"""Which calls of a launcher would make `@triton.autotune` tune, found without running a kernel."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from labkit._triton import launches
from labkit._triton.tuning import TunedCall

Shape = tuple[int, int]


class NotTunedError(ValueError):
    """The launcher leaves the autotuner nothing to choose."""


class _Listener:
    """Takes the place of the GPU, and notes the key of each launch that has a choice to make."""

    def __init__(self) -> None:
        self.keys: list[object] = []

    def __call__(self, kernel: Any, grid: Any, arguments: dict[str, Any]) -> None:
        """A kernel that is not autotuned has no key."""

    def tune(self, call: TunedCall) -> None:
        if call.is_timed:
            self.keys.append(call.key)


def tuned_at(launcher: Callable[[torch.Tensor], object], shapes: Iterable[Shape]) -> list[int]:
    """Call `launcher` on a float16 matrix of each shape in turn, as a new process would.

    Gives, for each call, the number of the call that tuned for it: its own, or an earlier one's.
    The matrices have no data, so they can be of any size.
    """
    keys = []
    for shape in shapes:
        with launches.intercepting(listener := _Listener()):
            launcher(torch.empty(shape, dtype=torch.float16, device="meta"))
        if not listener.keys:
            raise NotTunedError("no kernel is autotuned over two configurations or more")
        keys.append(listener.keys)
    return [keys.index(key) for key in keys]
