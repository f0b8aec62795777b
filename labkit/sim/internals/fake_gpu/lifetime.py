"""Puts the fake GPU in place, and takes all of it away again."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils import _device
from torch.utils import _triton as torch_on_triton

from labkit.sim.cards import card_of
from labkit.sim.internals.fake_gpu import (
    cuda,
    mode,
    operators,
    placement,
    processes,
    self_test,
    streams,
    triton_driver,
)
from labkit.sim.internals.fake_gpu.state import FakeGpu, Observer, gpus, selected
from labkit.sim.internals.patching import Patch, despite_interrupt

_lock = threading.Condition()  # held to open or close a fake GPU, and told when one has closed
_patches: list[Patch] = []  # the one that is in place, while any fake GPU is open


@contextmanager
def opened(arch: str, observer: Observer) -> Iterator[None]:
    """Inside the `with` block, PyTorch and Triton answer as if there were GPUs of this `arch`.

    Where several are open, the innermost answers, and only its observer is told.
    """
    if not gpus:
        self_test.run_once(_opened)
    with _opened(arch, observer):
        yield


@contextmanager
def no_other_fake_gpu() -> Iterator[None]:
    """Wait until no other thread has a fake GPU open, and let none open one inside the block.

    A fake GPU answers for the whole process, so a measurement on a real one belongs in here.
    """
    with _lock:
        _lock.wait_for(lambda: all(gpu.opener is threading.current_thread() for gpu in gpus))
        yield


@contextmanager
def _opened(arch: str, observer: Observer) -> Iterator[None]:
    gpu, restorers = FakeGpu(card_of(arch), observer), [_remember_thread()]
    try:
        with _lock:
            gpus.append(gpu)
            if not _patches:
                found = cuda.replacements() | mode.replacements() | placement.replacements()
                found |= processes.replacements() | triton_driver.replacements()
                found |= operators.replacements()
                _patches.append(Patch(found, adds=[cuda.RAW_STREAM]))
                _patches[0].apply()
                operators.keep_composites_whole()
            _forget_the_card()
        restorers.append(mode.watch())
        yield
    finally:
        despite_interrupt(partial(_close, gpu, restorers))


def _close(gpu: FakeGpu, restorers: list[Callable[[], None]]) -> None:
    for restore in restorers:
        restore()
    with _lock:
        if gpu in gpus:
            gpus.remove(gpu)
        if not gpus:
            for patch in _patches:
                patch.restore()
            _patches.clear()
            operators.forget()
            placement.forget()
            streams.forget()
        _forget_the_card()
        _lock.notify_all()


def _remember_thread() -> Callable[[], None]:
    """Gives a function that brings back this thread's default device and selections."""
    default_device = Patch(
        {(torch._GLOBAL_DEVICE_CONTEXT, "device_context"): None, (_device, "CURRENT_DEVICE"): None},
        adds=["device_context"],
    )
    selections = dict(vars(selected))

    def restore() -> None:
        default_device.restore()
        vars(selected).update(selections)

    return restore


def _forget_the_card() -> None:
    """What PyTorch has cached about Triton was true of the card before."""
    for cached in vars(torch_on_triton).values():
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()
