"""The tasks on inline PTX. An answer is put into `inline.by_hand`, and that kernel is judged."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
import triton

from labkit.lessons.atomics import inline
from labkit.sim import as_now_defined, jit_function
from labkit.tasks import KernelTask, syntax
from labkit.tasks.rules import shared_out
from labkit.tasks.task import Task, Verdict, listing
from labkit.tasks.trials import Attempt, Output, Rng, Trial, Trials
from labkit.ui.text import Markdown

_BLOCK = 128  # an element for each thread, so that none is added twice
_PIECES = inline.declare, inline.clear, inline.add, inline.read
_LENT = inline.by_hand, *_PIECES
_PURE = (
    "✗ The values are right, but the PTX needs is_pure=False, or the compiler may move it, merge "
    "it or delete it."
)
_SYNTAX = (
    "\n\nEach instruction ends with `;`, an input is written as `$1` and not by its name, and an "
    "access to the bins says `.shared`."
)


def _trials(rng: Rng) -> Trials:
    for n, bins, programs in [(3, 4, 1), (6 * _BLOCK + 1, 256, 3)]:
        index, start = rng.below(bins, n), rng.below(9, bins)
        # Some values are negative, since adding small positive ones as floats gives the same bits.
        values = (rng.below(9, n) + 1) * rng.values(n).sign().int()
        index[-1], values[3:4] = bins - 1, 70_000  # the last bin is used, and one needs 32 bits
        sums = Output(start.index_add(0, index, values), start)
        yield Trial(sums, index, values, n, bins, _BLOCK, grid=programs, scored=programs > 1)


def _in_own_bins(attempt: Attempt) -> str | None:
    adds = [access for access in attempt.accesses if access.kind == "atomic"]
    if not any(access.buffer.on_chip and not access.buffer.is_bins for access in adds):
        return "nothing is added to the shared bins that your own PTX declares."
    return None


def _real(rng: Rng) -> Trial:
    index = rng.below(256, n := 2**22 + 1)
    return Trial(rng.below(1, 256), index, torch.empty_like(index), n, 256, _BLOCK, grid=1024)


_RULES = _in_own_bins, shared_out(2)
_WHOLE_KERNEL = KernelTask(inline.by_hand, _trials, (), _RULES, lent=_LENT, real=_real)


@dataclass(repr=False)
class PtxTask(Task):
    """`answer` is one of the four functions that `inline.by_hand` calls, or that kernel itself."""

    name: str
    answer: Any
    hints: Sequence[str]

    def solution(self) -> Markdown:
        """One right answer."""
        return listing(self.name, self.answer, _PIECES if self.answer is inline.by_hand else ())

    def judge(self, function: Any) -> Verdict:
        """Run the whole kernel, with `function` in the place of the model answer."""
        try:
            function = jit_function(function)
        except TypeError:
            return Verdict("signature", "✗ Pass the function itself, decorated with @triton.jit.")
        if len(function.arg_names) != len(self.answer.arg_names):
            wanted = ", ".join(self.answer.arg_names)
            return Verdict("signature", f"✗ Keep the arguments as they were: ({wanted}).")
        is_whole = self.answer is inline.by_hand
        kernel = function if is_whole else self._kernel_around(function)
        verdict = _WHOLE_KERNEL.judge(kernel)
        with as_now_defined(kernel):  # "source" is Triton's IR before any optimisation
            code = inline.compiled(kernel, BLOCK=_BLOCK).kernel.asm["source"] if verdict else ""
        # The simulator runs pure PTX where it stands, which a GPU need not do.
        if "pure = true" in code:
            return Verdict("rule", _PURE)
        model = f"{inline.__name__}.{self.answer.__name__}"
        if function is not self.answer and f"{model}__" in code:
            return Verdict("rule", f"✗ It calls {model}. This task asks for your own code.")
        if verdict.cause in ("passed", "signature", "rule"):
            return verdict
        functions = [function, *_functions_called(function)]
        for each in functions:
            if syntax.has_blanks(each):
                return Verdict("unsolved", f"Not solved yet: {each.__name__} still has a `...`.")
        needed = "debug_barrier" if is_whole else "inline_asm_elementwise"
        if not any(needed in _names(each) for each in functions):
            return Verdict("unsolved", f"Not solved yet: there is no call to tl.{needed}.")
        return verdict if is_whole else self._in_the_piece(function, verdict)

    def _in_the_piece(self, piece: Any, verdict: Verdict) -> Verdict:
        """The kernel around a piece is right, so a failure is put down to the reader's own call."""
        nodes = list(ast.walk(ast.parse(piece.src)))
        calls = [
            n for n in nodes if isinstance(n, ast.Call) and "inline_asm" in ast.unparse(n.func)
        ]
        if not calls:
            return verdict
        line = f"\n  {piece.__name__}\n    {piece.src.splitlines()[calls[-1].lineno - 1].strip()}"
        returns = any(isinstance(node, ast.Return) and node.value for node in nodes)
        if self.answer in (inline.declare, inline.read) and not returns:
            return Verdict("compile", f"✗ Nothing is returned. Put `return` before the call.{line}")
        if verdict.cause == "compile" and not any(
            isinstance(n, ast.List | ast.Tuple) for n in nodes
        ):
            return Verdict(
                "compile", f"✗ The inputs go in a list, even one, as in [address].{line}"
            )
        if verdict.cause == "compile":
            return replace(verdict, message=verdict.message + _SYNTAX)
        fault, gap, given = verdict.message.partition("\n\n")
        fault = re.split("\nWhich line|\nIts last steps", fault)[0]  # the hidden kernel's lines
        if f"  {piece.__name__}, " not in fault:
            fault += f"\nThe kernel that calls your function is right, so the cause is here:{line}"
        return replace(verdict, message=fault + gap + given, suspects=())

    def _kernel_around(self, piece: Any) -> Any:
        """A copy of `inline.by_hand`, in which the model answer's name stands for `piece`."""
        model = inline.by_hand.fn
        copy = FunctionType(model.__code__, model.__globals__ | {self.answer.__name__: piece})
        copy.__annotations__ = model.__annotations__
        return triton.jit(copy)


def _names(function: Any) -> Sequence[str]:
    """The global names and the attributes that a jitted function uses."""
    return tuple(function.fn.__code__.co_names)


def _functions_called(function: Any) -> Iterator[Any]:
    found = (function.fn.__globals__.get(name) for name in _names(function))
    return (each for each in found if isinstance(each, triton.JITFunction))
