"""Change one line of a kernel without writing the whole kernel out again."""

import itertools
import linecache
from typing import Any

from labkit.ui.text import source_text

_numbers = itertools.count(1)


def edited(kernel: Any, old: str, new: str) -> Any:
    """A copy of `kernel` with the text `old` in its source replaced by `new`, everywhere."""
    text = source_text(kernel)
    if old not in text:
        raise ValueError(f"{old!r} is not in the source of {kernel.__name__}, which is:\n{text}")
    return defined_by(text.replace(old, new) + "\n", kernel.fn.__globals__)[kernel.__name__]


def defined_by(text: str, names: dict[str, Any]) -> dict[str, Any]:
    """A copy of `names`, with all that the source `text` defines."""
    # Triton reads a kernel's source through `inspect`, which looks here before it looks on disk.
    name = f"<edit {next(_numbers)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope = dict(names)
    exec(compile(text, name, "exec"), scope)
    return scope
