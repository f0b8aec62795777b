"""The three kinds of task: write a kernel, write its launcher, and predict a figure."""

from labkit.tasks.kernels import Exercise
from labkit.tasks.launchers import LauncherExercise
from labkit.tasks.predictions import Prediction
from labkit.tasks.rules import loaded_at_most
from labkit.tasks.task import Task, Verdict
from labkit.tasks.trials import Dice, Trial, poisoned, vast, with_gaps

__all__ = [
    "Dice",
    "Exercise",
    "LauncherExercise",
    "Prediction",
    "Task",
    "Trial",
    "Verdict",
    "loaded_at_most",
    "poisoned",
    "vast",
    "with_gaps",
]
