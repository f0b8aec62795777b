"""A task whose answer is the launcher of an autotuned kernel."""

import inspect
import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch

import labkit
from labkit.lessons.tuning.keys import NotTunedError, Shape, tuned_at
from labkit.sim import Trace
from labkit.tasks import Dice, LauncherExercise, Trial, Verdict, judging
from labkit.tasks.launchers import RESULT
from labkit.tasks.trials import describe_input
from labkit.ui.text import describe

KeyRule = Callable[[Callable[[torch.Tensor], object]], str | None]

_SIMILAR = [(rows, 4096) for rows in range(1000, 1100)]
_MOST_TUNINGS = 3  # for those
_UNLIKE: list[tuple[Shape, Shape]] = [((16, 4096), (16384, 4096)), ((1000, 64), (1000, 4096))]


def has_a_choice(launcher: Callable[[torch.Tensor], object]) -> str | None:
    tuned_at(launcher, _SIMILAR[:1])
    return None


def has_a_fitting_key(launcher: Callable[[torch.Tensor], object]) -> str | None:
    if (tunings := len(set(tuned_at(launcher, _SIMILAR)))) > _MOST_TUNINGS:
        return (
            f"the key is too fine: calls with {_SIMILAR[0][0]:,} to {_SIMILAR[-1][0]:,} rows tune "
            f"{tunings} times, and may tune {_MOST_TUNINGS} times."
        )
    for first, second in _UNLIKE:
        if tuned_at(launcher, [first, second]) == [0, 0]:
            return f"the key is too coarse: an x of shape {second} gets the winner for {first}."
    return None


@dataclass(repr=False)
class TuningExercise(LauncherExercise):
    """The launcher takes a float16 matrix first. The simulator alone runs only one configuration,
    so it is also called twice on the `tuned` input, under `labkit.check`.
    """

    tuned: Callable[[Dice], Trial]
    key_rule: KeyRule = has_a_choice

    def check(self, launcher: Any) -> Verdict:
        """Try `launcher` on awkward inputs, with every configuration, and look at its key."""
        verdict = super().check(launcher)
        if verdict.cause not in ("passed", "wrong"):
            return verdict
        trial = self.tuned(Dice(0))
        # An error here also explains a wrong value that came from `torch.empty`.
        trace, results, failure = _called_twice(launcher, trial)
        if failure is None and verdict.passed:
            failure = _judge(trace, results, trial)
        if failure is not None:
            given = describe_input(list(inspect.signature(self.answer).parameters), trial)
            message = f"✗ {failure.message}\n\nThe input: {given.strip()}"
            return Verdict(failure.cause, message, failure.picture)
        if verdict.passed and (problem := self._problem_with_key(launcher, trial)):
            return Verdict("rule", f"✗ The values are right, but {problem}")
        return verdict

    def _problem_with_key(self, launcher: Callable[..., Any], trial: Trial) -> str | None:
        try:
            return self.key_rule(lambda x: launcher(x, *trial.arguments[1:]))
        except NotTunedError as error:
            return f"{error}."
        except Exception as error:
            return f"its key cannot be read from a large x that has no data.\n{describe(error)}"


def _called_twice(
    launcher: Callable[..., Any], trial: Trial
) -> tuple[Trace, dict[str, Any], Verdict | None]:
    quietly = warnings.catch_warnings(action="ignore", category=labkit.KernelWarning)
    results: dict[str, Any] = {}
    with quietly, redirect_stdout(io.StringIO()), labkit.check() as trace:
        for call in ("On the first call, which tunes", "On the second call, which does not tune"):
            try:
                results[call] = launcher(*trial.arguments)
            except Exception as error:
                outside = isinstance(error, labkit.OutOfBoundsError)
                message = f"{call}:\n{describe(error)}"
                return trace, results, Verdict("out of bounds" if outside else "error", message)
    return trace, results, None


def _judge(trace: Trace, results: dict[str, Any], trial: Trial) -> Verdict | None:
    for warning in trace.warnings:
        if warning.kind == "configurations-differ":
            return Verdict("wrong", str(warning))
    for call, result in results.items():
        failure = judging.compare("result", result, trial.expected[RESULT], trace)
        if failure is not None:
            return Verdict(failure.cause, f"{call}: {failure.message}", failure.picture)
    return judging.unsound(trace)
