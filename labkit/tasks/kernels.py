"""A task whose answer is one kernel."""

import ast
import contextvars
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import triton

import labkit
from labkit.bench import timing
from labkit.sim import Compiled, Launch, jit_function
from labkit.tasks import judging, slips
from labkit.tasks.rules import Rule
from labkit.tasks.scorecard import Figures, Scorecard, figures
from labkit.tasks.task import Task, Verdict, listing
from labkit.tasks.trials import Dice, Trial, describe_input
from labkit.ui.text import Markdown, describe

_LONG_RUN = 300  # accesses: a trial that takes more is run on one schedule only
_FARTHEST = 2**16  # lanes


@dataclass(repr=False)
class Exercise(Task):
    """The reader's kernel takes the same arguments as `answer`, which may call the `helpers`.

    `trials` come smallest first. A rule returns what is wrong with a launch that gave the right
    values, or None; `compiled_rule` does the same for the scored trial's machine code.
    """

    answer: Any
    trials: Callable[[Dice], Iterator[Trial]]
    hints: Sequence[str]
    rule: Rule | None = None
    compiled_rule: Callable[[Compiled], str | None] | None = None
    helpers: Sequence[Any] = ()
    schedules: int = 3
    timed: bool = True  # on a GPU, if there is one

    def solution(self) -> Markdown:
        """One right answer."""
        return listing(self.answer, self.helpers)

    def check(self, kernel: Any) -> Verdict:
        """Run `kernel` on awkward inputs under several schedules, compile it, and profile it."""
        try:
            kernel = jit_function(kernel)
        except TypeError:
            return Verdict("signature", "✗ Pass the kernel itself, decorated with @triton.jit.")
        params = self.answer.params
        if [p.is_constexpr for p in kernel.params] != [p.is_constexpr for p in params]:
            wanted = ", ".join(p.name + ": tl.constexpr" * p.is_constexpr for p in params)
            return Verdict("signature", f"✗ Keep the kernel's arguments as they were: ({wanted}).")
        verdict = self._try(kernel)
        if verdict.passed or verdict.cause == "unsolved":
            return verdict
        if slips.has_blanks(kernel):
            return Verdict("unsolved", "Not solved yet: put your code in place of each `...`.")
        if slip := slips.likely_slip(kernel):
            return replace(verdict, message=f"{verdict.message}\n\n{slip}")
        return verdict

    def _try(self, kernel: Any) -> Verdict:
        dice = judging.dice_for(self.schedules)
        runs: list[tuple[Trial, Launch]] = []  # the first of each shape
        broken: Verdict | None = None  # a wrong value is shown before a broken rule
        for shape in judging.variants(self.trials, dice):
            for trial, schedule in shape:
                given = describe_input(kernel.arg_names, trial)
                run = _launch(kernel, trial, schedule)
                if not runs and _is_idle(run) and _is_idle(_launch(kernel, self._scored(), {})):
                    return Verdict("unsolved", "Not solved yet: the kernel touches no memory.")
                if (failure := _judge(trial, run)) is not None:
                    return judging.failed(failure, run, given)
                (launch,) = run.trace.launches
                if broken is None and self.rule and (problem := self.rule(launch, trial)):
                    failure = Verdict("rule", f"The values are right, but {problem}")
                    broken = judging.failed(failure, run, given)
                if trial is shape[0][0]:
                    runs.append((trial, launch))
                if len(launch.accesses) > _LONG_RUN:
                    break
            for each in dice:
                each.reach = _reach(runs[0][1])
        return self._score(kernel, runs) if broken is None else broken

    def _score(self, kernel: Any, runs: list[tuple[Trial, Launch]]) -> Verdict:
        trial, launch = next((run for run in runs if run[0].scored), runs[-1])
        unchecked = [
            (each, w) for _, each in runs for w in each.all_findings if w.kind == "threads-unknown"
        ]
        # Sizes of 1 compile to a kernel of their own.
        if (refused := refusal([runs[0][1], *(each for each, _ in unchecked[:1])])) is not None:
            return refused
        try:
            yours = _figures(launch, trial)
        except labkit.KernelError as error:
            return unprofiled([launch], error)
        if unchecked:
            return Verdict("error", f"✗ The values are right, but {unchecked[0][1]}")
        if self.compiled_rule and (problem := self.compiled_rule(launch.compile())):
            return Verdict("rule", f"✗ The values are right, but {problem}")
        times = None
        if self.timed and torch.cuda.is_available():
            times = _time(kernel, self._scored()), _time(self.answer, self._scored())
        scorecard = Scorecard(yours, self._model_figures, times)
        return judging.succeeded(len(runs), scorecard, describe_input(kernel.arg_names, trial))

    def _scored(self) -> Trial:
        for trial in self.trials(Dice(0)):
            if trial.scored:
                break
        return trial

    @cached_property
    def _model_figures(self) -> Figures:
        trial = self._scored()
        run = _launch(self.answer, trial, judging.SCHEDULES[0] | {"arch": None})
        return _figures(run.trace.launches[0], trial)


def _launch(kernel: Any, trial: Trial, schedule: dict[str, Any]) -> judging.Run:
    for position, expected in trial.expected.items():
        output = trial.arguments[position]
        output[len(output) - len(expected) :].nan_to_num_(nan=schedule.get("undefined", torch.nan))
    if trial.together:
        schedule = schedule | {"resident": math.prod(trial.grid)}
    return judging.simulated(lambda: kernel[trial.grid](*trial.arguments), schedule)


def _is_idle(run: judging.Run) -> bool:
    return run.failure is None and not run.trace.launches[0].accesses


def _judge(trial: Trial, run: judging.Run) -> Verdict | None:
    if run.failure is not None:
        return run.failure
    (launch,) = run.trace.launches
    names = launch.kernel.arg_names
    free = {names[position] for position in (*trial.expected, *trial.scratch)}
    for access in judging.writes([launch]):
        if access.argument in set(names) - free and access.offsets.size:
            problem = f"The kernel writes to {access.argument}, which is an input."
            return Verdict("input changed", f"{problem}\n{access.site}")
    for position, expected in trial.expected.items():
        name, actual = names[position], trial.arguments[position]
        if skipped := len(actual) - len(expected):
            name, actual = f"{name}[{skipped}:]", actual[skipped:]
        failure = judging.compare(name, actual, trial.wanted(position, actual), run.trace)
        if failure is not None:
            return failure
    return judging.unsound(run.trace)


def _reach(launch: Launch) -> int:
    lanes: Counter[tuple[int, str]] = Counter()
    for access in launch.accesses:
        lanes[access.program, access.argument] += access.offsets.size + access.masked
    return min(max(lanes.values(), default=0), _FARTHEST)


def _figures(launch: Launch, trial: Trial) -> Figures:
    return figures([launch], [launch.kernel.arg_names[position] for position in trial.flags])


def refusal(launches: Sequence[Launch]) -> Verdict | None:
    for launch in launches:
        try:
            launch.compile()
        except Exception as error:
            message = "✗ The values are right, but a GPU's compiler refuses the kernel."
            return Verdict("compile", f"{message}\n{describe(error)}{_advice(error)}")
    return None


def unprofiled(launches: Sequence[Launch], error: labkit.KernelError) -> Verdict:
    refused = refusal(launches)
    return (
        Verdict("passed", f"✓ Right, but with no scorecard: {error}")
        if refused is None
        else refused
    )


def _advice(error: Exception) -> str:
    """What the compiler's less telling complaints mean, where the line at fault shows it."""
    node, text = getattr(error, "node", None), describe(error)
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "print":
        return '\nIn a kernel, print with tl.device_print("a label", value).'
    if isinstance(node, ast.Subscript):
        return "\nA tuple's index must be a constant: loop with tl.static_range, not range."
    if "static_range" in text and "not a constexpr" in text:
        return "\ntl.static_range is unrolled, so it takes only a tl.constexpr. Use range here."
    if "Loop-carried" in text:
        return "\nA variable must keep its shape and type through a loop: start it with tl.full."
    if "must be of type tl.constexpr" in text or "must have type `constexpr" in text:
        return "\nTo keep a result constant, name it like this: `NAME: tl.constexpr = ...`."
    return ""


def _time(kernel: Any, trial: Trial) -> float:
    """In µs on the GPU. Each run starts from the same values, since a count may be an index."""
    on_gpu = [
        value.new_empty_strided(value.shape, value.stride(), device="cuda")
        if isinstance(value, torch.Tensor)
        else value
        for value in trial.arguments
    ]
    pairs = zip(on_gpu, trial.arguments, strict=True)
    starts = [(tensor, value.cuda()) for tensor, value in pairs if isinstance(value, torch.Tensor)]

    def reset() -> None:
        for tensor, start in starts:
            tensor.copy_(start)

    def measure() -> float:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        return statistics.median(timing.device(lambda: kernel[trial.grid](*on_gpu), 4, reset))

    return contextvars.copy_context().run(measure)  # which leaves the reader's allocator alone
