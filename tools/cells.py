"""Runs code as a notebook's cell would, for the mutation tool and the tests."""

import itertools
import linecache
from typing import Any

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.tasks import Task
from labkit.ui.text import source_text

_IMPORTED = {"__name__": "cell", "torch": torch, "triton": triton, "tl": tl, "ll": ll}
_numbers = itertools.count(1)


def defined(code: str, /, **names: Any) -> dict[str, Any]:
    """What a cell that holds `code` defines, after a chapter's imports and `names`."""
    # Triton reads a kernel's source through `inspect`, which looks here before it looks on disk.
    file = f"<cell {next(_numbers)}>"
    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
    scope = _IMPORTED | names
    exec(compile(code, file, "exec"), scope)
    return scope


def edited(kernel: Any, old: str, new: str) -> Any:
    """A copy of `kernel` with the text `old` in its source replaced by `new`, everywhere."""
    code = source_text(kernel)
    if old not in code:
        raise ValueError(f"{old!r} is not in the source of {kernel.__name__}, which is:\n{code}")
    return defined(code.replace(old, new) + "\n", **kernel.fn.__globals__)[kernel.__name__]


def solution_code(task: Task) -> str:
    return task.solution().text.removeprefix("```python").removesuffix("```")
