"""The three kinds of task: write a kernel, write a launcher, and predict a figure.

`exercise.py` has the loop that judges an answer, and `grading/` runs whole notebooks.
"""

from labkit.tasks.exercise import Exercise, KernelExercise, LauncherExercise
from labkit.tasks.predictions import Prediction
from labkit.tasks.task import Task, Verdict
from labkit.tasks.trials import Attempt, Output, Rng, Trial, Trials, vast, with_gaps

__all__ = [
    "Attempt",
    "Exercise",
    "KernelExercise",
    "LauncherExercise",
    "Output",
    "Prediction",
    "Rng",
    "Task",
    "Trial",
    "Trials",
    "Verdict",
    "vast",
    "with_gaps",
]
