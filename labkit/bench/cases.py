"""What a benchmark is: inputs, the right answer, and the methods that compete."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, Literal, TypeVar, cast

import torch

Result = torch.Tensor | tuple[torch.Tensor, ...]
Call = Callable[[], Result]
Clock = Literal["device", "held", "graph", "wall", "enqueue"]
Role = Literal["ceiling", "labkit", "lesson", "peer", "reader"]

TARGET_CARD = "NVIDIA H100 80GB HBM3"  # where the targets were set; they say nothing of another
_LEAST_TO_HALVE = 2**23  # bytes. If a case below this does not fit, its size is not the reason.

_Maker = TypeVar("_Maker", bound=Callable[..., Any])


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
    needs_bfloat16: bool = False  # if so, it is skipped on a card that has none
    sector_bytes: int = 0  # for random rows: the whole sectors that they touch, and their indices
    smaller: Callable[[], "Case"] | None = field(default=None, repr=False)  # set by `halving`

    def halved(self) -> "Case | None":
        """This case with the same name and methods, on a smaller problem that has no target."""
        small = self.smaller() if self.smaller and self.bytes >= _LEAST_TO_HALVE else None
        if small is None or small.bytes >= self.bytes:
            return None
        resized = {method.name: method for method in small.methods}
        methods = [replace(resized.get(m.name, m), sweep=m.sweep) for m in self.methods]
        title = f"{small.title} (made smaller to fit)"
        small = replace(small, chapter=self.chapter, name=self.name)
        return replace(small, title=title, methods=methods, target=None)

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


def halving(*sizes: str) -> Callable[[_Maker], _Maker]:
    """For a function that makes a case, or several: the arguments to halve for a small card."""

    def decorate(make: _Maker) -> _Maker:
        @wraps(make)
        def sized(*args: Any, **kwargs: Any) -> Case | list[Case]:
            given = inspect.signature(make).bind(*args, **kwargs).arguments
            smaller = partial(sized, **given | {name: _half(given[name]) for name in sizes})

            def sibling(index: int) -> Case:
                return cast(list[Case], smaller())[index]

            if isinstance(made := make(*args, **kwargs), Case):
                return replace(made, smaller=cast(Callable[[], Case], smaller))
            return [replace(case, smaller=partial(sibling, i)) for i, case in enumerate(made)]

        return cast(_Maker, sized)

    return decorate


def _half(size: int | tuple[int, ...]) -> int | tuple[int, ...]:
    """Of a number, or of a shape's first axis that is above 1. Triton compiles a multiple of 16
    differently, so from 32 up the remainder by 16 stays."""
    if isinstance(size, int):
        return size - size // 32 * 16 if size >= 32 else (size + 1) // 2
    axis = next((axis for axis, length in enumerate(size) if length > 1), 0)
    return (*size[:axis], cast(int, _half(size[axis])), *size[axis + 1 :])
