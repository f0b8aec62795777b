"""Which fake GPUs are open, and what each thread has selected on them."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from labkit.sim.cards import Card
from labkit.sim.findings import Finding
from labkit.sim.source import callers_site

DEVICES = 4


class Observer:
    """Follows the program's use of PyTorch, on any thread. Each method runs inside `unseen()`.

    This one lets everything run, and keeps nothing.
    """

    def answer(self, function: Any, args: Any) -> Any:
        """What a call is to give without being made, or else `NotImplemented`."""
        return NotImplemented

    def called(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """A call has been made."""

    def operate(self, operation: Any) -> Any:
        """Carry out one `Operation`, of those that the calls come down to, and give its result."""
        return operation.run()

    def made(self, storages: Iterable[object]) -> None:
        """An operator whose body is the program's own has made these for its results."""

    def report(self, findings: Iterable[Finding]) -> None:
        """Take findings, and raise for one that a GPU would refuse."""


@dataclass(eq=False)
class FakeGpu:
    card: Card
    observer: Observer
    opener: threading.Thread = field(default_factory=threading.current_thread)


class Call(NamedTuple):
    """What the operations that make up one call of the program's need to know of it."""

    gpu: int | None = None  # where its new tensors belong
    on_host: tuple[object, ...] = ()  # the storages of its CPU arguments, other than scalars


class _Selected(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Any] = {}
        self.on_fake_gpu = False  # a thread that was running before one was opened is not
        self.call: Call | None = None  # it is None between calls, and in a backward pass
        self.gradients_gpu: int | None = None  # that of a backward pass's latest operation
        self.is_timing = False  # whether it is inside a timer such as `do_bench`, or a sweep


gpus: list[FakeGpu] = []  # innermost last
selected = _Selected()


def is_in_use() -> bool:
    """Whether this thread's tensors go to a fake GPU."""
    return bool(gpus) and selected.on_fake_gpu


def is_timing() -> bool:
    return selected.is_timing


class unseen(AbstractContextManager[None]):
    """Inside it, this thread's tensors are the CPU tensors that they really are, unobserved."""

    def __enter__(self) -> None:
        guards = (torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch) if gpus else ()
        self._guards: list[Any] = [guard() for guard in guards]
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def report(kind: str, problem: str, cure: str = "") -> None:
    """Tell the observer of a finding at the program's current line."""
    site = callers_site()
    with unseen():
        gpus[-1].observer.report([Finding(kind, f"{problem}\n{site}\n{cure}".strip(), site)])


def note(kind: str, text: str) -> None:
    """Tell the observer of a way in which the fake GPU falls short, wherever that happens."""
    for gpu in gpus[-1:]:
        gpu.observer.report([Finding(kind, text)])


def timed(name: str) -> None:
    note("untimed", f"No time was measured: with no GPU, {name} ran the work once and gave NaN.")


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
