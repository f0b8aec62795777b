"""What a benchmark is: inputs, the right answer, and the methods that compete."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch

Result = torch.Tensor | tuple[torch.Tensor, ...]
Call = Callable[[], Result]
Clock = Literal["device", "held", "graph", "wall", "enqueue"]
Role = Literal["ceiling", "labkit", "lesson", "peer", "reader"]

TARGET_CARD = "NVIDIA H100 80GB HBM3"  # where the targets were set; they say nothing of another


@dataclass(frozen=True)
class Method:
    """One way to compute a case.

    `prepare(*inputs)`, or `prepare(*inputs, config=...)` for each of `sweep`, does the set-up
    that a user would do once and returns the call to time. An ImportError marks it as missing.
    """

    name: str
    role: Role
    prepare: Callable[..., Call]
    sweep: Sequence[Mapping[str, int]] = ()
    package: str | None = None  # the optional distribution that it needs
    tolerance: float | None = None  # in place of the case's, for a method that is known to drift
    scratch: int = 0  # for labkit: the most bytes that it may take beyond its result


@dataclass(frozen=True)
class Case:
    chapter: str
    name: str  # short, for the command line
    title: str
    bytes: int  # the least that any method must read and write
    inputs: Callable[[torch.device], tuple[Any, ...]] = field(repr=False)
    expected: Callable[..., Result] = field(repr=False)
    methods: Sequence[Method] = field(repr=False)
    tolerance: float = 0.0  # for the largest error, over the largest expected value
    target: float | None = None  # for labkit's time over the copy's, on TARGET_CARD
    clock: Clock = "device"
    memory_bound: bool = True  # if not, the copy is no ceiling, and charts leave it out

    def plus(self, function: Callable[..., Result], name: str | None = None) -> "Case":
        """This case with one more method: `function(*inputs)`, which must return the result."""
        if not callable(function) or hasattr(function, "arg_names"):
            raise TypeError(
                f"function={function!r} must be a Python function that takes the case's inputs, "
                "launches your kernel, and returns the result"
            )
        name = name or getattr(function, "__name__", "yours").strip("<>")
        if name in [method.name for method in self.methods]:
            raise ValueError(f"this case has a method called {name!r} already; pass another name=")
        mine = Method(name, "reader", lambda *inputs: partial(function, *inputs))
        return replace(self, methods=[*self.methods, mine])
