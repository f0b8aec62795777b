"""The three kinds of task: write a kernel, write its launcher, and predict a figure."""

from labkit.lessons.exercise.kernels import Exercise
from labkit.lessons.exercise.launchers import LauncherExercise
from labkit.lessons.exercise.predictions import Prediction
from labkit.lessons.exercise.rules import loaded_at_most
from labkit.lessons.exercise.task import Task, Verdict
from labkit.lessons.exercise.trials import Dice, Trial, poisoned, vast, with_gaps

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
