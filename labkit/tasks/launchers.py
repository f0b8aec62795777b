"""A task whose answer is a launcher: the function that picks the grid, blocks and strides."""

import inspect
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch

import labkit
from labkit.bench import timing
from labkit.sim import Launch
from labkit.tasks import judging
from labkit.tasks.kernels import unprofiled
from labkit.tasks.scorecard import Figures, Scorecard, figures
from labkit.tasks.task import Task, Verdict, listing
from labkit.tasks.trials import Dice, Trial, describe_input
from labkit.ui.text import Markdown

RESULT = -1  # the position, in a trial's `expected`, of what the launcher returns


@dataclass(repr=False)
class LauncherExercise(Task):
    """Its trials have no grid, and the last is scored. The model `answer` launches `kernel`.

    A rule returns what is wrong with launches that gave the right values, or None.
    """

    answer: Callable[..., torch.Tensor]
    kernel: Any
    trials: Callable[[Dice], Iterator[Trial]]
    hints: Sequence[str]
    _: KW_ONLY
    rule: Callable[[list[Launch], Trial], str | None] | None = None
    waits: bool = False  # whether programs wait for each other, so that the schedule matters

    def solution(self) -> Markdown:
        """One right answer."""
        return listing(self.answer, [self.kernel])

    def check(self, launcher: Any) -> Verdict:
        """Call `launcher` on awkward inputs in the simulator, and profile what it launches."""
        names = list(inspect.signature(self.answer).parameters)
        if not inspect.isfunction(launcher):
            return Verdict("signature", f"✗ Pass a plain function of ({', '.join(names)}).")
        shapes = list(judging.variants(self.trials, judging.dice_for(3 if self.waits else 1)))
        for earlier_runs, (trial, schedule) in enumerate(chain.from_iterable(shapes)):
            given = describe_input(names, trial)
            run = judging.simulated(partial(launcher, *trial.arguments), schedule)
            if not earlier_runs and _is_idle(run):
                return Verdict("unsolved", "Not solved yet: nothing is launched or returned.")
            if (failure := _judge(names, trial, run)) is not None:
                return judging.failed(failure, run, given)
            if self.rule and (problem := self.rule(run.trace.launches, trial)):
                failure = Verdict("rule", f"The values are right, but {problem}")
                return judging.failed(failure, run, given)
        try:
            yours = self._figures(run.trace.launches)
        except labkit.KernelError as error:
            return unprofiled(run.trace.launches, error)
        times = None
        if torch.cuda.is_available() and not self.waits:  # a wrong wait could hang the GPU
            times = _time(launcher, trial), _time(self.answer, trial)
        scorecard = Scorecard(yours, self._model_figures, times)
        sizes = [f"{name} of shape {tuple(each.shape)}" for name, each in _tensors(names, trial)]
        return judging.succeeded(len(shapes), scorecard, ", ".join(sizes))

    def _figures(self, launches: list[Launch]) -> Figures:
        """Flags are left out, since the number of polls is luck."""
        flags = [a.argument for each in launches for a in each.accesses if self.waits and a.order]
        return figures(launches, flags)

    @cached_property
    def _model_figures(self) -> Figures:
        *_, trial = self.trials(Dice(0))
        run = judging.simulated(partial(self.answer, *trial.arguments), {})
        return self._figures(run.trace.launches)


def _is_idle(run: judging.Run) -> bool:
    return run.failure is None and run.result is None and not run.trace.launches


def _tensors(names: Sequence[str], trial: Trial) -> list[tuple[str, torch.Tensor]]:
    return [(n, v) for n, v in zip(names, trial.arguments, strict=True) if torch.is_tensor(v)]


def _judge(names: Sequence[str], trial: Trial, run: judging.Run) -> Verdict | None:
    result, expected, trace = run.result, trial.expected[RESULT], run.trace
    if run.failure is not None:
        return run.failure
    if not isinstance(result, torch.Tensor):
        return Verdict("wrong", f"The launcher returns {type(result).__name__}, and not a tensor.")
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        got, wanted = (f"{each.dtype} of shape {tuple(each.shape)}" for each in (result, expected))
        return Verdict("wrong", f"The result is {got}, and should be {wanted}.")
    tensors = _tensors(names, trial)
    changed = {_memory(a.buffer.tensor) for a in judging.writes(trace.launches) if a.offsets.size}
    for name, tensor in tensors:
        if _memory(tensor) in changed:
            return Verdict("input changed", f"A kernel writes to {name}, which is an input.")
    if result.numel() and not judging.written(result, trace).any():
        return Verdict("rule", "No kernel writes the tensor that the launcher returns.")
    result = result.detach()
    result[~judging.written(result, trace)] = torch.nan  # `torch.empty` can be right by accident
    if (failure := judging.compare("result", result, expected, trace)) is not None:
        return failure
    read = {a.buffer.address for launch in trace.launches for a in launch.select(kind="load")}
    for name, tensor in tensors:
        if result.numel() and tensor.numel() and tensor.data_ptr() not in read:
            problem = f"no kernel reads {name} where it lies. Pass it as it is, with no copy."
            return Verdict("rule", f"The values are right, but {problem}")
    return judging.unsound(trace)


def _memory(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor."""
    return tensor.untyped_storage().data_ptr()


def _time(launcher: Callable[..., Any], trial: Trial) -> float:
    on_gpu = [value.cuda() if torch.is_tensor(value) else value for value in trial.arguments]
    return statistics.median(timing.device(lambda: launcher(*on_gpu), 4))
