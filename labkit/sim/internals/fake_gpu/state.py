"""Which fake GPUs are open, and what each thread has selected on them."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

DEVICES = 4

Replacements = dict[tuple[Any, str], Any]  # by owner and attribute


class Observer(Protocol):
    def called(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """The program called torch, on any thread. This runs as if inside `unseen()`."""

    def timed(self, name: str) -> None:
        """The program asked for a time, or replayed a graph, and nothing was measured."""


@dataclass(eq=False)
class FakeGpu:
    arch: int
    observer: Observer
    opener: threading.Thread = field(default_factory=threading.current_thread)


class _Selected(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Any] = {}
        self.capturing = False
        self.on_fake_gpu = False  # a thread that was running before one was opened is not


gpus: list[FakeGpu] = []  # innermost last
selected = _Selected()


def is_in_use() -> bool:
    """Whether this thread's tensors go to a fake GPU."""
    return bool(gpus) and selected.on_fake_gpu


def unseen() -> AbstractContextManager[object]:
    """Inside it, this thread's tensors are the CPU tensors that they really are, unobserved."""
    return torch._C.DisableTorchFunction() if gpus else nullcontext()


def timed(name: str) -> None:
    for gpu in gpus[-1:]:
        with unseen():
            gpu.observer.timed(name)


def gpu_index(device: Any) -> int | None:
    """The GPU that a `device=` argument names, or None if it names something else."""
    if isinstance(device, str):
        with unseen():
            device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            return None
        device = selected.device if device.index is None else device.index
    if not isinstance(device, int):
        return None
    if not 0 <= device < DEVICES:
        raise RuntimeError(f"invalid device ordinal {device}: there are {DEVICES} fake GPUs")
    return device


def index_or_current(device: Any = None) -> int:
    index = gpu_index(device)
    return selected.device if index is None else index


def as_device(device: Any = None) -> torch.device:
    with unseen():
        return torch.device("cuda", index_or_current(device))


def answer(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
