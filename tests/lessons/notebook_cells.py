"""Compares a kernel in a notebook's cell with its twin in labkit."""

import ast
import json
import textwrap
from pathlib import Path

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def code_cells(notebook):
    cells = json.loads((NOTEBOOKS / f"{notebook}.ipynb").read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def _essence(function):
    """All that the compiler sees: no comment, docstring or annotation but `tl.constexpr`."""
    parameters = [(each.arg, "constexpr" in ast.unparse(each)) for each in function.args.args]
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return parameters, [ast.dump(statement) for statement in body]


def same_kernel(notebook, kernel):
    """Whether a cell defines `kernel`, under its own name, as labkit does."""
    (wanted,) = ast.parse(textwrap.dedent(kernel.src)).body
    return any(
        isinstance(node, ast.FunctionDef)
        and node.name == wanted.name
        and _essence(node) == _essence(wanted)
        for cell in code_cells(notebook)
        if f"def {wanted.name}(" in cell
        for node in ast.walk(ast.parse(cell))
    )
