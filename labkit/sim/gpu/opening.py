"""Puts the stand-in in place, and takes all of it away again."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils import _device
from torch.utils import _triton as torch_on_triton

from labkit._runtime import launch
from labkit._triton import stand_in as triton_side
from labkit.sim.compiled import arch_number
from labkit.sim.gpu import cuda, mode, operators, placement
from labkit.sim.gpu.state import Observer, StandIn, opened, selected, timed

_ABSENT = object()
_lock = threading.RLock()
_originals: dict[tuple[Any, str], Any] = {}


def stand_in_gpu(arch: str, observer: Observer) -> AbstractContextManager[None]:
    """Inside the `with` block, torch and Triton answer as if there were GPUs of this `arch`.

    Where several are open, the innermost answers, and only its observer is told.
    """
    return _Opening(StandIn(arch_number(arch), observer))


class _Opening(AbstractContextManager[None]):
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in

    def __enter__(self) -> None:
        self._restore_thread = _remember_thread()
        try:
            with _lock:
                opened.append(self._stand_in)
                if not _originals:
                    _replace()
                _forget_the_card()
            mode.watch()
        except BaseException:
            self._close()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._close()
        except KeyboardInterrupt:
            self._close()
            raise

    def _close(self) -> None:
        """It can be stopped anywhere, and called again."""
        self._restore_thread()
        with _lock:
            if self._stand_in in opened:
                opened.remove(self._stand_in)
            if not opened:
                for (owner, name), original in _originals.items():
                    _set(owner, name, original)
                _originals.clear()
                operators.forget()
                placement.forget()
            _forget_the_card()


def _replace() -> None:
    found = cuda.replacements() | mode.replacements() | placement.replacements()
    for (owner, name), value in (found | triton_side.replacements(timed)).items():
        inherited = isinstance(owner, type) and name not in vars(owner)
        original = vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name)
        _originals[owner, name] = _ABSENT if inherited else original
        setattr(owner, name, value)


def _set(owner: Any, name: str, value: object) -> None:
    if value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _remember_thread() -> Callable[[], None]:
    """Gives a function that brings back this thread's modes, default device and selections."""
    default = torch._GLOBAL_DEVICE_CONTEXT
    steps = [
        partial(mode.set_stack, mode.stack()),
        partial(_set, default, "device_context", getattr(default, "device_context", _ABSENT)),
        partial(_set, _device, "CURRENT_DEVICE", _device.CURRENT_DEVICE),
        partial(vars(selected).update, dict(vars(selected))),
    ]

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _forget_the_card() -> None:
    """Our operations' plans, and what torch knows of Triton, were for the card before."""
    launch.forget()
    for cached in (launch.processors, *vars(torch_on_triton).values()):
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()
