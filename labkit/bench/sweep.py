"""One launcher at many settings, and the benchmark case that times each."""

import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from labkit.bench.cases import Call, Case, Method, Result, Role
from labkit.bench.labbook.records import Record
from labkit.bench.suites.methods import calling

Setting = Mapping[str, Any]  # a value for each of a sweep's choices

PEER = "PyTorch"
_UNCHECKED = torch.zeros(1)  # both the result and the answer, if there is no reference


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
    `inputs` gives a small problem on the CPU, to be simulated and drawn, and a large one on a GPU,
    to be timed and estimated.
    Triton compiles differently for a multiple of 16, so the two sizes should agree about that.
    """

    name: str
    launcher: Callable[..., Any]
    inputs: Callable[..., Sequence[Any]]
    choices: Mapping[str, Sequence[Any]]
    reference: Callable[..., Result] | None = None
    # As in a `Case`. Without it an explorer judges as `labkit.compare` does, and a case is exact.
    tolerance: float | None = None
    # A problem's title and bytes on a GPU, as in a `Case`. Without it, they are the tensors' own.
    size: Callable[..., tuple[str, int]] | None = None
    # PyTorch's own way to the result. Times are then shown against its time, and not the copy's.
    peer: Callable[..., Result] | None = None
    runs: Callable[[Setting], bool] = lambda _: True  # the others are not recorded
    chapter: str = "sweeps"
    role: Role = "lesson"

    @cached_property
    def _for_inputs(self) -> list[str]:
        _device, *named = inspect.signature(self.inputs).parameters
        return [name for name in self.choices if name in named]

    @property
    def functions(self) -> tuple[object, ...]:
        return self.launcher, self.inputs, self.reference

    def problem(self, setting: Setting) -> dict[str, Any]:
        return {name: setting[name] for name in self._for_inputs}

    def options(self, setting: Setting) -> dict[str, Any]:
        return {name: setting[name] for name in self.choices if name not in self._for_inputs}

    def settings(self) -> list[Setting]:
        mixes = itertools.product(*self.choices.values())
        return [dict(zip(self.choices, mix, strict=True)) for mix in mixes]

    def rivals(self, setting: Setting) -> list[Setting]:
        """Every setting that has the same problem as this one."""
        options = {name: self.choices[name] for name in self.options(setting)}
        mixes = itertools.product(*options.values())
        return [{**setting, **dict(zip(options, mix, strict=True))} for mix in mixes]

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

    def launch(self, arguments: Sequence[Any], setting: Setting) -> Any:
        return self.launcher(*arguments, **self.options(setting))

    def size_at(self, setting: Setting, arguments: Sequence[Any], result: Any) -> tuple[str, int]:
        """The title and the bytes of a problem on a GPU, given one launch of it."""
        return self.size(**self.problem(setting)) if self.size else size_of(arguments, result)

    def method(self, setting: Setting) -> Method:
        """The launcher at this setting. A `config` given to `prepare` overrides its integers."""

        def prepare(*inputs: Any, config: Mapping[str, int] | None = None) -> Call:
            launch = partial(self.launcher, *inputs, **{**self.options(setting), **(config or {})})
            return launch if self.reference else lambda: (launch(), _UNCHECKED)[1]

        return Method(self.address(setting).method, self.role, prepare)

    def case(self, setting: Setting, size: tuple[str, int]) -> Case:
        """The case that times one setting, and any peer. `size` is its title and its bytes."""
        peers = [Method(PEER, "peer", calling(self.peer))] if self.peer else []
        return Case(
            self.chapter,
            self.address(setting).case,
            *size,
            inputs=lambda device: self.arguments(device, setting),
            expected=self.reference or (lambda *_: _UNCHECKED),
            methods=[self.method(setting), *peers],
            tolerance=self.tolerance or 0.0,
            memory_bound=not peers,
        )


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
