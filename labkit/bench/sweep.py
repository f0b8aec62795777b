"""One launcher at many settings, and the benchmark cases that time it."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from labkit.bench.book import Record
from labkit.bench.cases import Call, Case, Method, Result, Role

Setting = Mapping[str, Any]  # a value for each of a sweep's choices

_UNCHECKED = torch.zeros(1)  # stands for both the result and the answer, if there is no reference


class Address(NamedTuple):
    """Where a setting's record is. A config holds only integers, so the rest is in the names."""

    case: str
    method: str
    config: frozenset[tuple[str, int]]


def address_of(record: Record) -> Address:
    return Address(record.case, record.method, frozenset((record.config or {}).items()))


@dataclass(frozen=True, kw_only=True, eq=False)
class Sweep:
    """`launcher(*inputs(device, **problem), **options)`, for every mix of the `choices`.

    The choices that `inputs` names as arguments are the problem. The others are the options.
    """

    name: str
    launcher: Callable[..., Any]
    inputs: Callable[..., Sequence[Any]]
    choices: Mapping[str, Sequence[Any]]
    reference: Callable[..., Result] | None = None
    tolerance: float = 0.0
    # A problem's title and bytes on a GPU, as in a `Case`. Without it, they are the tensors' own.
    size: Callable[..., tuple[str, int]] | None = None
    runs: Callable[[Setting], bool] = lambda _: True  # `cases` leaves out the others
    chapter: str = "sweeps"
    role: Role = "lesson"

    @cached_property
    def _for_inputs(self) -> list[str]:
        _device, *named = inspect.signature(self.inputs).parameters
        return [name for name in self.choices if name in named]

    def problem(self, setting: Setting) -> dict[str, Any]:
        return {name: setting[name] for name in self._for_inputs}

    def options(self, setting: Setting) -> dict[str, Any]:
        return {name: setting[name] for name in self.choices if name not in self._for_inputs}

    def settings(self) -> list[Setting]:
        mixes = itertools.product(*self.choices.values())
        return [dict(zip(self.choices, mix, strict=True)) for mix in mixes]

    def address(self, setting: Setting) -> Address:
        options = self.options(setting)
        config = {name: value for name, value in options.items() if type(value) is int}
        problem = [f"{name}={value}" for name, value in self.problem(setting).items()]
        others = [f"{name}={value}" for name, value in options.items() if name not in config]
        case = re.sub(r"[\s,()]+", "_", "-".join([self.name, *problem]))
        return Address(case, ", ".join(others) or self.name, frozenset(config.items()))

    def arguments(self, device: torch.device, setting: Setting) -> tuple[Any, ...]:
        given = self.inputs(device, **self.problem(setting))
        if not isinstance(given, tuple | list):
            raise TypeError(
                f"inputs(device) gave a {type(given).__name__}; it must give a tuple of the "
                "launcher's positional arguments, such as (x,)"
            )
        return tuple(given)

    def case(self, settings: Sequence[Setting], size: tuple[str, int]) -> Case:
        """The case for some settings of one problem. Each method's default is its first."""
        return Case(
            self.chapter,
            self.address(settings[0]).case,
            *size,
            inputs=lambda device: self.arguments(device, settings[0]),
            expected=self.reference or (lambda *_: _UNCHECKED),
            methods=[self._method(alike) for alike in self._grouped(settings, "method")],
            tolerance=self.tolerance,
        )

    def cases(self) -> list[Case]:
        """A case for each problem. Measured with `sweep=True`, they cover every setting."""
        assert self.size, "the sizes must be known with no GPU"
        problems = self._grouped(filter(self.runs, self.settings()), "case")
        return [self.case(each, self.size(**self.problem(each[0]))) for each in problems]

    def _grouped(self, settings: Iterable[Setting], by: str) -> list[list[Setting]]:
        groups: dict[str, list[Setting]] = {}
        for setting in settings:
            groups.setdefault(getattr(self.address(setting), by), []).append(setting)
        return list(groups.values())

    def _method(self, settings: Sequence[Setting]) -> Method:
        def prepare(*inputs: Any, config: Mapping[str, int] | None = None) -> Call:
            options = {**self.options(settings[0]), **(config or {})}
            launch = partial(self.launcher, *inputs, **options)
            return launch if self.reference else lambda: (launch(), _UNCHECKED)[1]

        configs = [dict(sorted(self.address(setting).config)) for setting in settings]
        return Method(self.address(settings[0]).method, self.role, prepare, configs)


def size_of(arguments: Sequence[Any], result: Any) -> tuple[str, int]:
    """The arguments' shapes in words, and the bytes of those and of the result, once each."""
    given = [value for value in arguments if isinstance(value, torch.Tensor)]
    results = result if isinstance(result, tuple | list) else [result]
    tensors = given + [value for value in results if isinstance(value, torch.Tensor)]
    shapes = dict.fromkeys(
        f"{' × '.join(f'{n:,}' for n in x.shape) or 1} {str(x.dtype).removeprefix('torch.')}"
        for x in given or tensors
    )
    return ", ".join(shapes), sum({x.data_ptr(): x.nbytes for x in tensors}.values())
