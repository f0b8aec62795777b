"""A task whose answer is a launcher that may wait, and so is never timed on a GPU."""

import inspect
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import labkit
from labkit.lessons.exercise import Dice, LauncherExercise, Trial, Verdict, judging
from labkit.lessons.exercise.kernels import unprofiled
from labkit.lessons.exercise.launchers import _judge
from labkit.lessons.exercise.scorecard import Figures, Scorecard, figures
from labkit.lessons.exercise.trials import describe_input
from labkit.sim import Launch


@dataclass(repr=False)
class OneLaunch(LauncherExercise):
    """A function of one vector that makes one launch, however few programs can be resident."""

    share: int  # the most elements of the vector that one program may load

    def check(self, launcher: Any) -> Verdict:
        """Call `launcher` in the simulator under several schedules, and profile its launch."""
        names = list(inspect.signature(self.answer).parameters)
        if not inspect.isfunction(launcher):
            return Verdict("signature", f"✗ Pass a plain function of ({', '.join(names)}).")
        shapes = list(judging.variants(self.trials, [Dice(seed) for seed in range(3)]))
        for trial, schedule in (each for shape in shapes for each in shape):
            run = judging.simulated(partial(launcher, *trial.arguments), schedule)
            if run.failure is run.result is None and not run.trace.launches:
                return Verdict("unsolved", "Not solved yet: nothing is launched or returned.")
            failure = _judge(names, trial, run)
            if failure is None and (problem := self._broken_rule(run.trace.launches, trial)):
                failure = Verdict("rule", f"The values are right, but {problem}")
            if failure is not None:
                return judging.failed(failure, run, describe_input(names, trial))
        model = judging.simulated(partial(self.answer, *trial.arguments), schedule)
        try:
            both = [_without_flags(each.trace.launches[0]) for each in (run, model)]
        except labkit.KernelError as error:
            return unprofiled(run.trace.launches, error)
        given = f"{len(trial.arguments[0]):,} elements"
        return judging.succeeded(len(shapes), Scorecard(both[0], both[1]), given)

    def _broken_rule(self, launches: list[Launch], trial: Trial) -> str | None:
        if len(launches) != 1:
            return f"it takes {len(launches)} launches, and one is allowed."
        loaded: Counter[int] = Counter()
        for access in launches[0].select(kind="load"):
            if access._buffer.address == trial.arguments[0].data_ptr():
                loaded[access.program] += access.offsets.size
        for program, count in loaded.items():
            if count > self.share:
                return f"program {program} loads {count:,} elements, and may load {self.share:,}."
        return None


def _without_flags(launch: Launch) -> Figures:
    """The number of polls is luck."""
    return figures([launch], [access.argument for access in launch.accesses if access.order])
