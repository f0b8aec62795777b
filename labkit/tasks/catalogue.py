"""Every task of the book."""

import importlib

from labkit.lessons import CHAPTERS
from labkit.tasks import Task


def by_title(chapter: str) -> dict[str, Task]:
    """One chapter's tasks, in the order of their numbers."""
    return dict(importlib.import_module(f"labkit.lessons.{chapter}.exercises").progress.tasks)


def tasks() -> dict[str, dict[str, Task]]:
    """By chapter, and then by name in the order of their numbers. No two tasks share a name."""
    return {chapter: {t.name: t for t in by_title(chapter).values()} for chapter in CHAPTERS}
