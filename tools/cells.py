"""Runs code as a notebook's cell would, for the mutation tool and the tests."""

from typing import Any

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.lessons.exercise import Task
from labkit.ui.editing import defined_by

_IMPORTED = {"__name__": "cell", "torch": torch, "triton": triton, "tl": tl, "ll": ll}


def defined(code: str, /, **names: Any) -> dict[str, Any]:
    """What a cell that holds `code` defines, after a chapter's imports and `names`."""
    return defined_by(code, _IMPORTED | names)


def solution_code(task: Task) -> str:
    return task.solution().text.removeprefix("```python").removesuffix("```")
