"""A chapter's list of its tasks, which shows the reader how far they have come."""

from labkit.tasks.task import PASSING, Task
from labkit.ui.text import Markdown, table

_WORDS = {
    "efficient": "✓ passed",
    "right": "✓ passed, but could be faster",
    "wrong": "✗ not right yet",
    "copied": "only the model answer was checked",
    "unsolved": "not solved yet",
    "not reached": "not checked yet",
}


class Progress:
    """The `tasks` come by title, in the notebook's order, and are numbered from 1."""

    def __init__(self, tasks: dict[str, Task]) -> None:
        self.tasks = tasks

    def __call__(self) -> Markdown:
        """Each task's number and title, and its best result since the notebook's kernel started."""
        rows = [
            (number, title, f"`{task.name}`", _WORDS[task.best.result])
            for number, (title, task) in enumerate(self.tasks.items(), 1)
        ]
        passed = sum(task.best.result in PASSING for task in self.tasks.values())
        note = "After a restart, run the tasks' cells again. `labkit grade FOLDER` totals the book."
        listed = table(["task", "title", "name", "result"], rows, note)
        return Markdown(f"**You have passed {passed} of {len(rows)} tasks.**\n\n{listed.text}")

    def __repr__(self) -> str:
        return "Call it, as exercises.progress(), to see which tasks you have passed."
