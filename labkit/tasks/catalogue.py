"""Every task of the book."""

import importlib

from labkit.lessons import CHAPTERS
from labkit.tasks import Task


def tasks() -> dict[str, dict[str, Task]]:
    """By chapter, and then by name. No two tasks share a name."""
    found = {}
    for chapter in CHAPTERS:
        names = vars(importlib.import_module(f"labkit.lessons.{chapter}.exercises"))
        found[chapter] = {name: task for name, task in names.items() if isinstance(task, Task)}
    return found
