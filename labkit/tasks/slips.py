"""Slips that an answer's text gives away. They are mentioned only once it has failed."""

import ast
import textwrap
from typing import Any


def has_blanks(kernel: Any) -> bool:
    return any(isinstance(node, ast.Constant) and node.value is ... for node in _nodes(kernel))


def likely_slip(kernel: Any) -> str | None:
    lines = textwrap.dedent(kernel.src).splitlines()
    for node in _nodes(kernel):
        if isinstance(node, ast.Compare) and _lacks_brackets(node):
            advice = "& and | are worked out before a comparison. Write (a < b) & (c < d)."
        elif isinstance(node, ast.Expr) and _is_advance(node.value):
            advice = "advance gives a new block pointer, and leaves the old one. Assign its result."
        else:
            continue
        return f"Look at this line:\n    {lines[node.lineno - 1].strip()}\n{advice}"
    return None


def _nodes(kernel: Any) -> list[ast.AST]:
    return list(ast.walk(ast.parse(textwrap.dedent(kernel.src))))


def _lacks_brackets(comparison: ast.Compare) -> bool:
    """Brackets leave no node of their own, but they set an operand in from the comparison's end."""
    first, *bare, last = comparison.left, *comparison.comparators
    if first.col_offset == comparison.col_offset:
        bare.append(first)
    if last.end_col_offset == comparison.end_col_offset:
        bare.append(last)
    return any(isinstance(getattr(each, "op", None), ast.BitAnd | ast.BitOr) for each in bare)


def _is_advance(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "advance"
