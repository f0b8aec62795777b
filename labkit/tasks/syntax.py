"""What a kernel's source gives away. It explains a failure, and never causes one."""

import ast
import re
import textwrap
from typing import Any

_STORE = "A kernel gives its results only by tl.store(pointers, values, mask=...)."


def _definition(kernel: Any) -> Any:
    return ast.parse(textwrap.dedent(kernel.src)).body[0]


def has_blanks(kernel: Any) -> bool:
    """Whether a stub's `...` is left in its code or its PTX. That of `x[..., None]` is no blank."""
    body = _definition(kernel).body[1 if kernel.fn.__doc__ else 0 :]
    nodes = [node for statement in body for node in ast.walk(statement)]
    indices = {n for each in nodes if isinstance(each, ast.Subscript) for n in ast.walk(each.slice)}
    values = [
        node.value for node in nodes if isinstance(node, ast.Constant) and node not in indices
    ]
    return ... in values or ("inline_asm" in kernel.src and "..." in str(values))


def missing_store(kernel: Any, is_idle: bool) -> str | None:
    """Whether a kernel ends by returning its result or, if it touches no memory, by naming it.

    A stub may end by making indices or bins, which are no result.
    """
    line = ast.unparse(last := _definition(kernel).body[-1])
    if isinstance(getattr(last, "value", None), ast.Constant | None):
        return None
    is_stub = re.search(r"\b(arange|program_id|shared_bins|zeros|full)\(", line)
    if isinstance(last, ast.Return) or (is_idle and not is_stub):
        return f"This line works out a value, but the kernel never stores it:\n    {line}\n{_STORE}"
    return None


def advice_on_brackets(kernel: Any) -> str:
    """A paragraph for the end of a verdict if the kernel has `a < b & c < d`, and else nothing."""
    for node in ast.walk(ast.parse(source := textwrap.dedent(kernel.src))):
        if isinstance(node, ast.Compare) and _lacks_brackets(node):
            return (
                f"\n\nLook at this line:\n    {source.splitlines()[node.lineno - 1].strip()}\n"
                "& and | are worked out before a comparison. Write (a < b) & (c < d)."
            )
    return ""


def _lacks_brackets(comparison: ast.Compare) -> bool:
    """Brackets leave no node of their own, but they set an operand in from the comparison's end."""
    first, *bare, last = comparison.left, *comparison.comparators
    if first.col_offset == comparison.col_offset:
        bare.append(first)
    if last.end_col_offset == comparison.end_col_offset:
        bare.append(last)
    return any(isinstance(getattr(each, "op", None), ast.BitAnd | ast.BitOr) for each in bare)
