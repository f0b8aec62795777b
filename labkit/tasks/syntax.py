"""What a kernel's source gives away. It is looked at only after the kernel has failed."""

import ast
import textwrap
from typing import Any


def has_blanks(kernel: Any) -> bool:
    nodes = ast.walk(ast.parse(textwrap.dedent(kernel.src)))
    return any(isinstance(node, ast.Constant) and node.value is ... for node in nodes)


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
