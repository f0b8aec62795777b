"""What a sweep's `inputs` gives for a GPU, made in CPU memory so that it can be estimated."""

import gc
import os
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from labkit import sim
from labkit.bench.sweep import Setting, Sweep
from labkit.ui.simulated import seeded

_FILLING = (
    torch.arange, torch.full, torch.ones, torch.rand, torch.randint, torch.randn, torch.randperm,
    torch.zeros, torch.empty, torch.rand_like, torch.randn_like, torch.zeros_like, torch.ones_like,
)  # fmt: skip
_kept: dict[tuple[object, str], Any] = {}


def get(owner: object, sweep: Sweep, setting: Setting) -> tuple[Any, ...]:
    """The launcher's arguments. The process keeps one problem's, for the same `owner` to reuse."""

    def make() -> tuple[Any, ...]:
        with _MemoryGuard():
            return sweep.arguments(torch.device("cuda"), setting)

    key = owner, sweep.address(setting).case
    if key not in _kept:
        forget()
        with seeded():
            trace = sim.run(make)
        if trace.exception:
            raise trace.exception
        _kept[key] = trace.result
    arguments: tuple[Any, ...] = _kept[key]
    return arguments


def forget() -> None:
    """A simulation leaves its tensors in reference cycles, which must go before more are made."""
    if _kept:
        _kept.clear()
        gc.collect()


class _MemoryGuard(TorchFunctionMode):
    """Refuses inputs that suit a GPU, but would get this process killed for want of memory."""

    def __init__(self) -> None:
        super().__init__()
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        # Binder and other JupyterHubs state a user's share. PyTorch and the results need room too.
        self._room, self._taken = int(os.environ.get("MEM_LIMIT", physical)) // 3, 0

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _FILLING:
            sizes = {name: kwargs[name] for name in kwargs.keys() - {"generator", "pin_memory"}}
            self._taken += function(*args, **sizes | {"device": "meta"}).nbytes
            if self._taken > self._room:
                raise MemoryError(
                    f"the inputs for a GPU take {self._taken / 2**20:,.0f} MiB or more, and this "
                    f"machine can spare {self._room / 2**20:,.0f}. Let inputs(device) give less."
                )
        return function(*args, **kwargs)
