"""Tasks whose answer is a kernel or a launcher, and the one loop that judges both."""

import contextvars
import inspect
import io
import math
import statistics
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import torch
import triton

from labkit import sim
from labkit.bench import timing
from labkit.tasks import faults, syntax
from labkit.tasks.rules import Rule
from labkit.tasks.scorecard import Figures, Scorecard, figures
from labkit.tasks.task import Task, Verdict, listing
from labkit.tasks.trials import Attempt, Rng, Trial, Trials
from labkit.ui.text import Markdown

_SCHEDULES: tuple[dict[str, Any], ...] = (
    {"seed": 0, "undefined": faults.HUGE},
    {"seed": 1, "undefined": torch.nan, "resident": 1, "shuffle": True},
    {"seed": 2, "undefined": -faults.HUGE, "resident": 3, "shuffle": True},
    {"seed": 3, "resident": 2, "shuffle": True},
    {"seed": 4, "shuffle": True},
)
_MAX_STEPS = 50_000  # every trial is small, so a kernel that needs more is stuck
_LONG_RUN = 300  # accesses: a trial that takes more is run on one schedule only
_FARTHEST = 2**16  # lanes: the longest that `Rng.long` makes an input
_VAST = 2**30  # bytes: tuning and comparing copy their tensors, so any larger one is spared both


@dataclass(repr=False)
class CodeTask(Task):
    """The reader's answer takes the same arguments as the model `answer`.

    `trials` come smallest first, and each runs on as many `schedules`. The `rules` are on
    technique. The `helpers` are the jitted functions that the solution shows with the answer.
    """

    answer: Any
    trials: Callable[[Rng], Trials]
    hints: Sequence[str]
    rules: Sequence[Rule] = ()
    helpers: Sequence[Any] = ()
    schedules: int = 3
    waits: bool = False  # whether programs wait for each other
    real: Callable[[Rng], Trial] | None = None  # an input of a real size, for the scorecard

    IDLE: ClassVar[str]  # what is said of an answer that does nothing

    def __post_init__(self) -> None:
        self.name = self.trials.__name__

    @classmethod
    def of(cls, answer: Any, *hints: str, **options: Any) -> Callable[[Any], Self]:
        """A decorator that turns a function which yields trials into the task of its name."""
        return lambda trials: cls(answer, trials, hints, **options)

    def solution(self) -> Markdown:
        """One right answer."""
        return listing(self.name, self.answer, self.helpers)

    def scored_trial(self) -> Trial:
        trials = list(self.trials(Rng(0)))
        return next((trial for trial in trials if trial.scored), trials[-1])

    @abstractmethod
    def _call(self, answer: Any, trial: Trial, arguments: Sequence[Any]) -> Any:
        """Run the answer on the trial's arguments, or on copies of them."""

    @abstractmethod
    def _fault(self, attempt: Attempt) -> Verdict | None:
        """What is wrong with the outputs of an attempt that ran to its end."""

    def _try_all(self, answer: Any) -> Verdict:
        """Fail at the first fault. A broken rule is held back, since a wrong value matters more."""
        rngs = [Rng(seed, whole=seed != 1) for seed in range(self.schedules)]
        winners: dict[str, None] = {}  # every autotune configuration so far, in order
        firsts: dict[int, Attempt] = {}  # by shape, the first attempt that did not tune
        broken = None
        for shape, variants in enumerate(zip(*map(self.trials, rngs), strict=True)):
            for attempt in self._attempts(answer, variants, winners):
                if not firsts and self._does_nothing(attempt):
                    return Verdict("unsolved", f"Not solved yet: {self.IDLE}.")
                for find in (faults.raised, self._fault, faults.lucky):
                    if (fault := find(attempt)) is not None:
                        return faults.in_full(fault, attempt)
                if broken is None and (fault := faults.broken(self.rules, attempt)) is not None:
                    broken = faults.in_full(fault, attempt)
                if not attempt.tunes:
                    firsts.setdefault(shape, attempt)
            for rng in rngs:
                rng.reach = _reach(firsts[0])
        return self._score(list(firsts.values())) if broken is None else broken

    def _attempts(
        self, answer: Any, variants: Sequence[Trial], winners: dict[str, None]
    ) -> Iterator[Attempt]:
        """One shape on each schedule. An answer that tunes runs again with each configuration."""
        for trial, schedule in zip(variants, _SCHEDULES, strict=False):
            yield (
                first := self._attempt(answer, trial, "" if _is_vast(trial) else None, **schedule)
            )
            winners.update(dict.fromkeys(first.configurations))
            yield from (self._attempt(answer, trial, winner, **schedule) for winner in winners)
            if len(first.accesses) > _LONG_RUN and not self.waits:
                return

    def _attempt(self, answer: Any, trial: Trial, winner: str | None, **options: Any) -> Attempt:
        names = _parameters(answer if trial.grid else self.answer)
        given = trial.describe(names)
        for position, output in trial.outputs.items():
            if output.start is None:
                trial.arguments[position].fill_(options.get("undefined", torch.nan))
        if trial.together:
            options["resident"] = math.prod(trial.grid)
        options |= {"winner": winner, "max_steps": _MAX_STEPS, "allows_cpu": False}
        outputs = () if _is_vast(trial) else trial.outputs
        starts = {position: trial.arguments[position].clone() for position in outputs}

        def call() -> Any:
            for tensor in trial.tensors.values():
                sim.put_on_fake_gpu(tensor)
            return self._call(answer, trial, trial.arguments)

        def compare(position: int | None) -> sim.Comparison | None:
            def output_of(function: Any, *arguments: Any) -> Any:
                result = self._call(function, trial, arguments)
                return result if position is None else arguments[position]

            if _is_vast(trial):
                return None
            arguments = list(trial.arguments)
            for i, start in starts.items():
                layout = arguments[i].shape, arguments[i].stride()
                arguments[i] = start.new_empty_strided(*layout).copy_(start)
            ours, model = partial(output_of, answer), partial(output_of, self.answer)
            with _quietly():
                comparison = sim.compare(ours, model, *arguments, names=names, **options)
                return (
                    comparison
                    if comparison.name == "result" and comparison.index is not None
                    else None
                )

        with _quietly() as printed:
            trace = sim.run(call, max_record=None, **options)
        return Attempt(answer, trial, given, winner, trace, printed.getvalue(), compare)

    def _does_nothing(self, first: Attempt) -> bool:
        """Whether the answer is a stub: it has no effect on the smallest trial, nor a large one."""

        def is_idle(attempt: Attempt) -> bool:
            trace = attempt.trace
            return trace.exception is None and trace.result is None and not attempt.accesses

        return is_idle(first) and is_idle(self._attempt(first.answer, self.scored_trial(), None))

    def _score(self, attempts: list[Attempt]) -> Verdict:
        scored = next((attempt for attempt in attempts if attempt.trial.scored), attempts[-1])
        try:
            yours = figures(scored, self.waits)
        except sim.KernelError as error:
            return Verdict("passed", f"✓ Right, but with no scorecard: {error}")
        times = None
        if torch.cuda.is_available() and not self.waits:  # a wrong wait could hang the GPU
            with sim.no_other_fake_gpu():
                times = self._time(scored.answer), self._time(self.answer)
        scorecard = Scorecard(yours, self._model_figures, times)
        efficient = not scorecard.to_improve
        economy = "It is as economical as the model answer." if efficient else "But it is wasteful."
        message = (
            f"✓ Right on {len(attempts)} shapes under several schedules, and it compiles for an "
            f"H100.\n{economy} With {scored.given.splitlines()[0]}:\n{scorecard}"
        )
        return Verdict("passed", message, efficient=efficient, scorecard=scorecard)

    @cached_property
    def _model_figures(self) -> Figures:
        """The model answer is known to be right, so it is run without the costlier checks."""
        attempt = self._attempt(self.answer, self.scored_trial(), "", fake_gpu=False, arch=None)
        return figures(attempt, self.waits)

    def _time(self, answer: Any) -> float:
        """In µs on the GPU. Each run starts from the same values, since a count may be an index."""
        trial = self.scored_trial()
        arguments, starts = list(trial.arguments), {i: t.cuda() for i, t in trial.tensors.items()}
        for i, tensor in trial.tensors.items():
            arguments[i] = tensor.new_empty_strided(tensor.shape, tensor.stride(), device="cuda")

        def reset() -> None:
            for i, start in starts.items():
                arguments[i].copy_(start)

        reset()
        call = partial(self._call, answer, trial, arguments)
        return statistics.median(timing.device(call, 4, reset))


class KernelTask(CodeTask):
    """A task whose answer is one kernel, which each trial launches."""

    IDLE = "the kernel touches no memory"

    def judge(self, kernel: Any) -> Verdict:
        """Compile `kernel`, run it on awkward inputs under several schedules, and profile it."""
        try:
            kernel = sim.jit_function(kernel)
        except TypeError:
            return Verdict("signature", "✗ Pass the kernel itself, decorated with @triton.jit.")
        params = self.answer.params
        if [p.is_constexpr for p in kernel.params] != [p.is_constexpr for p in params]:
            wanted = (f"{p.name}: tl.constexpr" if p.is_constexpr else p.name for p in params)
            message = f"✗ Keep the kernel's arguments as they were: ({', '.join(wanted)})."
            return Verdict("signature", message)
        verdict = self._try_all(kernel)
        if verdict.passed or verdict.cause == "unsolved":
            return verdict
        if syntax.has_blanks(kernel):
            return Verdict("unsolved", "Not solved yet: put your code in place of each `...`.")
        return replace(verdict, message=verdict.message + syntax.advice_on_brackets(kernel))

    def _call(self, answer: Any, trial: Trial, arguments: Sequence[Any]) -> None:
        context = contextvars.copy_context()  # which leaves the reader's own allocator alone
        context.run(triton.set_allocator, _allocate)
        context.run(answer[trial.grid], *arguments)

    def _fault(self, attempt: Attempt) -> Verdict | None:
        return faults.in_outputs(attempt)


@dataclass(repr=False)
class LauncherTask(CodeTask):
    """A task whose answer is a launcher: the function that picks the grid, blocks and strides."""

    schedules: int = 1

    IDLE = "nothing is launched or returned"

    def judge(self, launcher: Any) -> Verdict:
        """Call `launcher` on awkward inputs, with every configuration, and profile its launches."""
        if not inspect.isfunction(launcher):
            names = ", ".join(_parameters(self.answer))
            return Verdict("signature", f"✗ Pass a plain function of ({names}).")
        return self._try_all(launcher)

    def _call(self, answer: Any, trial: Trial, arguments: Sequence[Any]) -> Any:
        return answer(*arguments)

    def _fault(self, attempt: Attempt) -> Verdict | None:
        return faults.in_result(attempt, _parameters(self.answer))


@contextmanager
def _quietly() -> Iterator[io.StringIO]:
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()) as printed:
        yield printed


def _is_vast(trial: Trial) -> bool:
    return any(tensor.untyped_storage().nbytes() > _VAST for tensor in trial.tensors.values())


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(getattr(function, "fn", function)).parameters)


def _allocate(size: int, *_: object) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _reach(attempt: Attempt) -> int:
    """The most lanes that one program used on one argument, masked ones included."""
    lanes: Counter[tuple[int, str]] = Counter()
    for access in attempt.accesses:
        lanes[access.program, access.argument] += access.offsets.size + access.masked
    return min(max(lanes.values(), default=0), _FARTHEST)
