"""Exercises, and the checker that runs a reader's kernel until it finds something wrong."""

import ast
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from IPython.display import display

import labkit
from labkit._triton.launches import jit_function
from labkit.sim import Compiled, Launch
from labkit.ui import marks
from labkit.ui.footprint import touched
from labkit.ui.picture import Picture
from labkit.ui.text import Markdown, describe, source
from labkit.ui.timeline import timeline

Cause = Literal[
    "passed",
    "unsolved",
    "signature",
    "error",
    "out of bounds",
    "race",
    "overlap",
    "deadlock",
    "input changed",
    "unwritten",
    "wrong",
    "rule",
    "compile",
]

_HUGE = 1e30  # garbage that, unlike NaN, survives a maximum
_SCHEDULES: tuple[dict[str, Any], ...] = (
    {"seed": 0, "undefined": _HUGE},
    {"seed": 1, "undefined": torch.nan, "resident": 1, "shuffle": True},
    {"seed": 2, "resident": 3, "shuffle": True},
)
_MAX_STEPS = 50_000  # every trial is small, so a kernel that needs more is stuck
_SHOWN = 24  # inputs of up to this many elements are printed


@dataclass(frozen=True)
class Trial:
    """One launch: its grid, its arguments in order, and what the outputs must then hold."""

    grid: tuple[int, ...]
    arguments: Sequence[Any]
    expected: dict[int, torch.Tensor]  # by the position of the argument
    any_order: bool = False  # whether an output's elements may come in another order
    scratch: tuple[int, ...] = ()  # the positions of arguments that may end up holding anything
    together: bool = False  # whether all the programs are resident at once

    def wanted(self, position: int, actual: torch.Tensor) -> torch.Tensor:
        """The right output, in the order of `actual` if any order will do."""
        expected = self.expected[position]
        return expected.sort().values[actual.argsort().argsort()] if self.any_order else expected


class Dice:
    """Test data: small whole numbers, which add exactly and can be checked by eye."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def values(self, *shape: int) -> torch.Tensor:
        """From -9 to 9, but never 0, which could hide a mistake."""
        sign = self.below(2, *shape) * 2 - 1
        return ((self.below(9, *shape) + 1) * sign).float()

    def below(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=self._generator, dtype=torch.int32)

    def distinct(self, limit: int, count: int) -> torch.Tensor:
        return torch.randperm(limit, generator=self._generator, dtype=torch.int32)[:count]


def poisoned(*shape: int) -> torch.Tensor:
    """An output full of NaN, so that no element can be right by accident."""
    return torch.full(shape, torch.nan)


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a view whose rows are apart, so that leaving a row is out of bounds."""
    return poisoned(tensor.shape[0], tensor.shape[1] + 3)[:, :-3].copy_(tensor)


@dataclass(frozen=True, repr=False)
class Verdict:
    cause: Cause
    message: str
    picture: Picture | None = None

    @property
    def passed(self) -> bool:
        return self.cause == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message

    def _ipython_display_(self) -> None:
        print(self.message)
        if self.picture:
            display(self.picture)


@dataclass
class Exercise:
    """A task whose answer is one kernel, with the same arguments as `answer`.

    `trials` come smallest first. A rule returns what is wrong with a launch that gave the right
    values, or None; `compiled_rule` does the same for the last trial's machine code.
    """

    answer: Any = field(repr=False)
    trials: Callable[[Dice], Iterator[Trial]] = field(repr=False)
    hints: Sequence[str] = field(repr=False)
    rule: Callable[[Launch, Trial], str | None] | None = field(default=None, repr=False)
    compiled_rule: Callable[[Compiled], str | None] | None = field(default=None, repr=False)
    _hints_given: int = field(default=0, repr=False)

    def hint(self) -> Markdown:
        """The next hint."""
        self._hints_given += 1
        if self._hints_given > len(self.hints):
            every = "\n".join(f"{i}. {hint}" for i, hint in enumerate(self.hints, 1))
            return Markdown(f"{every}\n\nThose are all the hints. `.solution()` shows an answer.")
        number = self._hints_given
        return Markdown(f"**Hint {number} of {len(self.hints)}.** {self.hints[number - 1]}")

    def solution(self) -> Markdown:
        """One right answer."""
        return source(self.answer)

    def check(self, kernel: Any) -> Verdict:
        """Run `kernel` on awkward inputs under several schedules, then compile it for a GPU."""
        wanted = ", ".join(
            f"{p.name}: tl.constexpr" if p.is_constexpr else p.name for p in self.answer.params
        )
        try:
            function = jit_function(kernel)
        except TypeError:
            return Verdict("signature", "✗ Pass the kernel itself, decorated with @triton.jit.")
        if [p.is_constexpr for p in function.params] != [
            p.is_constexpr for p in self.answer.params
        ]:
            return Verdict("signature", f"✗ Keep the kernel's arguments as they were: ({wanted}).")

        # Each schedule gets other data of the same shapes. The smallest shape is tried first.
        rounds = zip(*(self.trials(Dice(seed)) for seed in range(len(_SCHEDULES))), strict=True)
        trials: list[Trial] = []
        for variants in rounds:
            for trial, schedule in zip(variants, _SCHEDULES, strict=True):
                where = _describe_input(function, trial)
                if (failure := self._run(function, trial, schedule)) is not None:
                    if failure.cause == "unsolved" and not trials:
                        return failure
                    message = f"✗ {failure.message}\n\nThe smallest input that fails: {where}"
                    return Verdict(failure.cause, message, failure.picture)
            trials.append(variants[0])

        for trial in (trials[0], trials[-1]):  # sizes of 1 compile to a kernel of their own
            try:
                compiled = labkit.compile(function, *trial.arguments)
            except Exception as error:
                message = "✗ The values are right, but a GPU's compiler refuses the kernel."
                return Verdict("compile", f"{message}\n{describe(error)}{_advice(error)}")
        if self.compiled_rule and (problem := self.compiled_rule(compiled)):
            return Verdict("rule", f"✗ The values are right, but {problem}")
        return Verdict(
            "passed",
            f"✓ Right on {len(trials)} shapes under {len(_SCHEDULES)} schedules each, "
            "and it compiles for an H100.",
        )

    def _run(self, kernel: Any, trial: Trial, schedule: dict[str, Any]) -> Verdict | None:
        for position in trial.expected:
            trial.arguments[position].nan_to_num_(nan=schedule.get("undefined", torch.nan))
        if trial.together:
            schedule = schedule | {"resident": math.prod(trial.grid)}
        try:
            # Many trials would each repeat a warning.
            quietly = warnings.catch_warnings(action="ignore", category=labkit.KernelWarning)
            with quietly, labkit.simulate(**schedule, max_steps=_MAX_STEPS) as trace:
                kernel[trial.grid](*trial.arguments)
        except labkit.KernelError as error:
            return _from_error(error, trace.launches[0])
        (launch,) = trace.launches
        if not launch.accesses:
            return Verdict("unsolved", "Not solved yet: the kernel touches no memory.")
        for position, (name, now) in enumerate(zip(kernel.arg_names, trial.arguments, strict=True)):
            if position in trial.expected:
                expected = trial.wanted(position, now)
                if (failure := _compare(name, now, expected, launch)) is not None:
                    return failure
            elif position in trial.scratch:
                continue
            elif isinstance(now, torch.Tensor) and _written(launch, name, now).any():
                return Verdict("input changed", f"The kernel writes to {name}, which is an input.")
        if launch.findings:
            first = launch.findings[0]
            picture = touched(launch, first.argument, title="Some elements are stored twice")
            return Verdict("overlap", f"Each element should have one program, but {first}", picture)
        if self.rule and (broken := self.rule(launch, trial)):
            return Verdict("rule", f"The values are right, but {broken}")
        return None


def _advice(error: Exception) -> str:
    """What the compiler's less telling complaints usually mean."""
    if isinstance(getattr(error, "node", None), ast.Subscript):
        return "\nA tuple's index must be a constant: loop with tl.static_range, not range."
    if "Loop-carried" in describe(error):
        return "\nA variable must keep its shape and type through a loop: start it with tl.full."
    if "constexpr" in describe(error):
        return "\nTo keep a result constant, name it like this: `NAME: tl.constexpr = ...`."
    return ""


def _from_error(error: labkit.KernelError, launch: Launch) -> Verdict:
    kinds: dict[type, tuple[Cause, str]] = {
        labkit.OutOfBoundsError: ("out of bounds", "outside the tensor"),
        labkit.RaceError: ("race", "the subject of a race"),
        labkit.DeadlockError: ("deadlock", "waited on for ever"),
    }
    cause, problem = kinds.get(type(error), ("error", ""))
    picture = None
    if problem and error.index and error.argument and error.argument in launch.arguments:
        tensor = launch.arguments[error.argument]
        if cause == "out of bounds" or tensor.numel() > 2:
            picture = marks.culprit(error.argument, tuple(tensor.shape), error.index, problem)
        else:  # a cell or two make a poor picture; who touched them when makes a better one
            title = f"{error.argument}{list(error.index)} is {problem}"
            picture = timeline(launch, error.argument, title=title)
    return Verdict(cause, describe(error), picture)


def _written(launch: Launch, name: str, tensor: torch.Tensor) -> torch.Tensor:
    written = torch.zeros(tensor.shape, dtype=torch.bool)
    for access in launch.select(name):
        if access.kind != "load":
            written[tuple(torch.from_numpy(access.indices))] = True
    return written


def _compare(
    name: str, actual: torch.Tensor, expected: torch.Tensor, launch: Launch
) -> Verdict | None:
    wrong = ~torch.isclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    if not wrong.any():
        return None
    unwritten = wrong & ~_written(launch, name, actual)
    picture = marks.wrong_elements(name, actual, expected, wrong, unwritten)
    index = tuple((unwritten if unwritten.any() else wrong).nonzero()[0].tolist())
    if unwritten.any():
        advice = "Check the store's offsets and mask, and which grid axis is which."
        if all(access.kind == "load" for access in launch.accesses):
            advice = "A kernel returns nothing: it has to call tl.store."
        elif any(access.kind == "atomic" for access in launch.select(name)):
            advice = "Check the atomic's addresses and mask."
        message = f"No program writes to {name}{list(index)}. {advice}"
        return Verdict("unwritten", message, picture)
    last = next(
        access
        for access in reversed(launch.select(name))
        if access.kind != "load" and list(index) in access.indices.T.tolist()
    )
    message = (
        f"{name}{list(index)} is {actual[index].item():g}, and should be "
        f"{expected[index].item():g}. Program {launch.program_id(last.program)} wrote it:"
        f"\n{last.site}"
    )
    if not actual[index].abs() < _HUGE / 2:
        message += (
            "\nThat is garbage, which the checker puts in outputs not yet written, and in the "
            "masked lanes of a load that has no `other=` (or `padding_option=`, for a block "
            "pointer)."
        )
    return Verdict("wrong", message, picture)


def _describe_input(kernel: Any, trial: Trial) -> str:
    sizes, tensors = [f"grid {trial.grid}"], []
    for name, value in zip(kernel.arg_names, trial.arguments, strict=True):
        if not isinstance(value, torch.Tensor):
            sizes.append(f"{name}={value}")
        elif value.numel() > _SHOWN or value.isnan().all():
            tensors.append(f"  {name}: shape {tuple(value.shape)}")
        else:
            tensors.append(f"  {name} = {str(value.tolist()).replace('.0', '')}")
    return "\n".join([", ".join(sizes), *tensors])


def loaded_at_most(launch: Launch, position: int, elements: int, why: str) -> str | None:
    """A rule: the argument at `position` may have only so many elements loaded from it."""
    name = launch.kernel.arg_names[position]
    loaded = sum(access.offsets.size for access in launch.select(name) if access.kind != "store")
    return f"the kernel makes {loaded} loads from {name}, and {why}." if loaded > elements else None
