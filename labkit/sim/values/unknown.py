"""Tensors whose values the simulator does not know, since a launch that writes them ran in part.

Whatever is computed from one is unknown too. Kernels go on as long as such values are only
stored. The program goes on until it needs one, except that it may print them or assert on them.
"""

import ast
import linecache
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from labkit.sim.findings import Finding
from labkit.sim.internals.interpreter.contract import Array, Ints
from labkit.sim.internals.tensors import ByIdentity, is_plain
from labkit.sim.source import Site

_TESTS = {"__bool__", "allclose", "equal", "item"}
_CHOICES = ast.BoolOp, ast.IfExp, ast.comprehension, ast.Lambda
_COMPARISONS = ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE


class Unknown(ByIdentity):
    """By storage, why its values are unknown: such as "matmul was only sampled"."""

    def add(self, tensor: torch.Tensor, cause: str) -> None:
        self[tensor.untyped_storage()] = cause

    def overwritten(self, tensor: torch.Tensor) -> None:
        """All of `tensor` has got known values, which helps if it fills its storage."""
        if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            self.pop(tensor.untyped_storage(), None)

    def cause(self, tensors: Iterable[Any]) -> str | None:
        """Why one of these tensors is unknown, if any is."""
        plain = filter(is_plain, tensors) if self else ()
        return next(filter(None, (self.get(t.untyped_storage()) for t in plain)), None)


def made_up(addresses: Ints, dtype: np.dtype[Any]) -> Array:
    """Tame values for a kernel to compute with. They vary by address, so that races still show."""
    noise = (addresses * 0x9E3779B1 >> 16) & 0xFF
    return (0.5 + noise / 256 if dtype.kind in "fV" else noise & 1).astype(dtype)


def needed(cause: str, site: Site) -> Finding:
    text = (
        f"The program needs a value that is unknown, because {cause}. Nothing after this was "
        f"checked.\n{site}\nTo check the rest, and the results, run it on smaller tensors too."
    )
    return Finding("value-needed", text, site)


def assumed(cause: str, site: Site) -> Finding:
    text = (
        f"This assertion was taken to hold. Its values are unknown, because {cause}.\n{site}\n"
        "To check the results, run it on smaller tensors too."
    )
    return Finding("assertion-skipped", text, site)


class _Compared:
    """A number that is only compared with another, and gives a set answer."""

    def __init__(self, answer: bool) -> None:
        self._answer = answer

    def __eq__(self, other: object) -> bool:
        return self._answer

    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__


def answer_that_passes(name: str, site: Site) -> object:
    """What a test of unknown values must give for the assertion around it to pass, or else None.

    It is sound to go on with that, since the program on a GPU would go no further otherwise.
    """
    frame: Any = sys._getframe()
    while frame and name == "__bool__" and frame.f_code.co_filename != site.file:
        if frame.f_globals["__name__"] == "torch.testing._comparison":
            return True
        frame = frame.f_back
    if (
        name not in _TESTS
        or (test := _asserted("".join(linecache.getlines(site.file)), site.line)) is None
    ):
        return None
    answer = True
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, answer = test.operand, not answer
    if any(isinstance(node, _CHOICES) for node in ast.walk(test)):
        return None
    text = ast.unparse(test)
    if isinstance(test, ast.Compare) and name == "__bool__":  # its sides must still be tensors
        return None if re.search(r"(?<![\w.])(bool|all|any)\(", text) else answer
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], _COMPARISONS):
        is_alone = len(test.ops) == 1 == text.count("item") and name == "item"
        return _Compared(answer) if is_alone and _calls(test.left, name) else None
    is_the_test = _calls(test, name) and text.count(f"{name}(") == 1
    return answer if is_the_test or name == "__bool__" else None


def _calls(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(name)


@lru_cache(64)
def _asserted(source: str, line: int) -> ast.expr | None:
    """The condition of the `assert` statement on a line."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assert) and node.lineno <= line <= (node.end_lineno or line):
            return node.test
    return None
