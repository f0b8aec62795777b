"""Puts the fake GPU in place, and takes all of it away again."""

import threading
from collections.abc import Iterator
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
from labkit.sim.internals.patching import Patch, despite_interrupt, wrapped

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
    gpu = FakeGpu(card_of(arch), observer)
    # The thread gets back its default device, and whatever it had selected.
    own = [(torch._GLOBAL_DEVICE_CONTEXT, "device_context"), (_device, "CURRENT_DEVICE")]
    own += [(selected, name) for name in vars(selected)]
    choices = Patch({where: getattr(*where, None) for where in own}, adds=["device_context"])
    try:
        with _lock:
            gpus.append(gpu)
            if not _patches:
                found = wrapped(mode.WRAPPERS | operators.WRAPPERS | processes.WRAPPERS)
                found |= cuda.replacements() | placement.replacements()
                _patches.append(Patch(found | triton_driver.replacements(), [cuda.RAW_STREAM]))
                _patches[0].apply()
                operators.keep_composites_whole()
            _forget_the_card()
        with choices, mode.watching():
            yield
    finally:
        despite_interrupt(partial(_close, gpu))


def _close(gpu: FakeGpu) -> None:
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


def _forget_the_card() -> None:
    """What PyTorch has cached about Triton was true of the card before."""
    for cached in vars(torch_on_triton).values():
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()
