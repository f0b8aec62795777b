"""A notebook's cells: reads them, checks a pasted solution, and compares kernels with labkit's."""

import ast
import json
import textwrap
from pathlib import Path

from tools.cells import defined, solution_code

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def code_cells(notebook):
    cells = json.loads((NOTEBOOKS / f"{notebook}.ipynb").read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def kernel_in(notebook, name, **names):
    """The function of that name, as a cell of the notebook defines it."""
    (cell,) = (cell for cell in code_cells(notebook) if f"def {name}(" in cell)
    (node,) = (node for node in ast.parse(cell).body if getattr(node, "name", "") == name)
    return defined(ast.unparse(node), **names)[name]


def check_solution(exercises, name, old="", new=""):
    """The verdict on a task's solution, pasted into a cell and then edited."""
    task = getattr(exercises, name)
    code = solution_code(task)
    assert old in code
    return task.check(defined(code.replace(old, new))[name])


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
