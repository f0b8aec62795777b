"""The three kinds of task: write a kernel, write a launcher, and predict a figure.

`judging.py` has the loop that runs an answer on its `trials.py`, `faults.py` says what went wrong,
and `grading/` runs whole notebooks.
"""

from labkit.tasks.judging import KernelTask
from labkit.tasks.launchers import LauncherTask
from labkit.tasks.predictions import Prediction
from labkit.tasks.progress import Progress
from labkit.tasks.task import Task, Verdict

__all__ = ["KernelTask", "LauncherTask", "Prediction", "Progress", "Task", "Verdict"]
