"""A task whose answer is inline PTX, which the simulator cannot run.

So it is compiled. It passes if its machine code is the model answer's, however it was spelt.
"""

import ast
import io
import re
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from labkit.lessons.atomics import inline
from labkit.sim import Compiled, jit_function, unoptimised_ir
from labkit.tasks.task import Task, Verdict, listing
from labkit.ui.text import Markdown, describe, source_text

_BLOCK = 128  # an element for each thread
_PIECES = {"DECLARE": inline.declare, "CLEAR": inline.clear, "ADD": inline.add, "READ": inline.read}
_CALL = re.compile(
    r'inline_asm "(?P<ptx>.*)" \{constraints = "(?P<constraints>.*?)", '
    r"packed_element = (?P<pack>\d+) : i32, pure = (?P<pure>\w+)\}"
    r"(?:.*? : (?P<inputs>.*?))? -> (?P<results>.*?)(?: loc\(|$)",
    re.MULTILINE,
)
_LETTERS = {"i32": "r", "i1": "b"}


@dataclass(repr=False)
class Assembled(Task):
    """`answer` is one of the four pieces, or the whole of `inline.by_hand`."""

    name: str
    answer: Any
    needs: str  # the function that an answer calls, and a stub does not yet
    opcodes: str  # the machine instructions that it is about
    advice: str  # for machine code that differs in some other way
    hints: Sequence[str]

    def solution(self) -> Markdown:
        """One right answer."""
        helpers = _PIECES.values() if self.answer is inline.by_hand else ()
        return listing(self.name, self.answer, helpers)

    def check(self, function: Any) -> Verdict:
        """Compile the kernel with `function` in it, and compare. With a GPU, run it too."""
        try:
            function = jit_function(function)
        except TypeError:
            return Verdict("signature", "✗ Pass the function itself, decorated with @triton.jit.")
        if len(function.arg_names) != len(self.answer.arg_names):
            wanted = ", ".join(self.answer.arg_names)
            return Verdict("signature", f"✗ Keep the arguments as they were: ({wanted}).")
        code = _code(function)
        if "..." in code:
            return Verdict("unsolved", "Not solved yet: fill in each `...`.")
        if self.needs not in code:
            return Verdict("unsolved", f"Not solved yet: there is no call to tl.{self.needs}.")
        for name in re.findall(r"(?<![\w.])(\w+)\(", code):
            piece = function.fn.__globals__.get(name)
            if name != function.__name__ and hasattr(piece, "src") and "..." in _code(piece):
                return Verdict("unsolved", f"Not solved yet: {name} still has a `...`.")

        kernel, config = self._launch(function)
        try:
            if problem := _malformed(unoptimised_ir(kernel, inline.arguments(**config))):
                return Verdict("rule", f"✗ {problem}")
            with redirect_stdout(io.StringIO()):  # Triton prints all the PTX if it is refused
                yours = inline.compiled(kernel, **config)
        except Exception as error:
            return Verdict("compile", f"✗ It does not compile.\n{_refusal(error)}")
        shown = "".join(f"\n    {line}" for line in inline.sass_lines(yours, self.opcodes))
        if problem := self._difference(yours):
            return Verdict("wrong", f"✗ {problem}" + f"\nYour SASS has:{shown}" * bool(shown))

        times = inline.times_added(kernel, **config)
        if times not in (None, 1):
            return Verdict("wrong", "✗ It compiles well, but its sums on your GPU are wrong.")
        ran = "It ran on your GPU, with the right sums." if times else "It was not run: no GPU."
        message = f"✓ It compiles to the model answer's machine code for an H100:{shown}\n{ran}"
        return Verdict("passed", message, efficient=True)

    def _launch(self, function: Any) -> tuple[Any, dict[str, Any]]:
        if self.answer is inline.by_hand:
            return function, {"BLOCK": _BLOCK}
        pieces = {key: function if each is self.answer else each for key, each in _PIECES.items()}
        return inline.from_pieces, {"BLOCK": _BLOCK, **pieces}

    def _difference(self, yours: Compiled) -> str | None:
        kernel, config = self._launch(self.answer)
        model = inline.compiled(kernel, **config)
        if yours.shared != model.shared:
            return f"It takes {yours.shared:,} bytes of shared memory, and not {model.shared:,}."
        if _normalised(yours) == _normalised(model):
            return None
        names = (re.findall(r"STS|ATOMS|LDS|BAR", line)[0] for line in inline.sass_lines(yours))
        order = " ".join(name for name, _ in groupby(names))
        for name, verb in {"STS": "stores to", "ATOMS": "adds to", "LDS": "loads from"}.items():
            if name not in order:
                return f"Nothing {verb} shared memory: the SASS has no {name}. {self.advice}"
        if "STS ATOMS" in order:
            return "With no barrier before the adds, a slow warp can clear a bin that holds a sum."
        if "ATOMS LDS" in order:
            return "With no barrier after the adds, a quick warp reads bins that are not finished."
        return f"Its machine code is not the model answer's. {self.advice}"


def _code(function: Any) -> str:
    """Its source, with no comments."""
    return ast.unparse(ast.parse(source_text(function)))


def _normalised(code: Compiled) -> str:
    """A signed add and an unsigned one give the same bits."""
    return code.sass.replace("ATOMS.ADD.S32", "ATOMS.ADD")


def _malformed(ir: str) -> str | None:
    """Checked first, since LLVM ends the whole process on some of these."""
    for call in _CALL.finditer(ir):
        if call["pure"] == "true":
            return "Say is_pure=False, or the compiler may move this PTX, merge it or delete it."
        if call["pack"] != "1":
            return "Say pack=1: this PTX takes one element at a time."
        inputs, results = (_types(call[part] or "") for part in ("inputs", "results"))
        if results != ["i32"] or not _LETTERS.keys() >= set(inputs):
            return "The result must be one tl.int32, and each input an int32 or a mask."
        wanted = ",".join(["=r", *(_LETTERS[each] for each in inputs)])
        if call["constraints"].replace("=&", "=") != wanted:
            return (
                f'The constraints are "{call["constraints"]}". They need "=r" for the result, and '
                f'then a letter for each input, "r" for an int32 and "b" for a mask: "{wanted}".'
            )
        for number in re.findall(r"\$(\d*)", call["ptx"]):
            if not number or int(number) > len(inputs):
                return f"The PTX uses ${number}, but the last operand is ${len(inputs)}."
    return None


def _types(listed: str) -> list[str]:
    """Of the elements, in a list such as `tensor<128xi32>, i1`."""
    return [re.sub(r"^tensor<(\d+x)+|>$", "", each) for each in listed.split(", ") if each]


def _refusal(error: Exception) -> str:
    """The assembler's first complaint, without its command line and its temporary files."""
    complaints = re.findall(r"line \d+; (?:error|fatal) *: (.*)", str(error))
    usual = "Each instruction ends with `;`, and an input is written as `$1`, not by its name."
    return f"The assembler says: {complaints[0]}\n{usual}" if complaints else describe(error)
