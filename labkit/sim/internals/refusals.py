"""What Triton's compiler and launcher refuse, and where in the kernel."""

import ast
import re
import textwrap
from functools import lru_cache
from types import ModuleType
from typing import Any

import triton
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import _allocation
from triton.runtime.errors import PTXASError
from triton.runtime.jit import JITFunction

from labkit.sim.findings import Finding
from labkit.sim.internals.interpreter.functions import first_line, is_library
from labkit.sim.source import Site

ERRORS = triton.TritonError, RuntimeError  # what a compilation raises

# What the compiler's less telling complaints mean, by a pattern in their words.
_CURES = {
    r"node type: (Break|Continue)": (
        "A kernel has no break or continue. Put the condition in a `while`, or round the rest of "
        "the loop's body with `if`."
    ),
    r"'constexpr' object has no attribute 'handle'": (
        "A `while` needs a condition that is worked out at run time. With a constant, such as "
        "True, it would be an endless loop."
    ),
    r"static_range.*not a constexpr": (
        "tl.static_range is unrolled, so it takes only a tl.constexpr. Use range here."
    ),
    r"Loop-carried": (
        "A variable must keep its shape and type through a loop: start it with tl.full."
    ),
    r"must be of type tl.constexpr|must have type `constexpr": (
        "To keep a result constant, name it like this: `NAME: tl.constexpr = ...`."
    ),
}


def explain(kernel: Any, error: BaseException, heading: str) -> Finding:
    """The compiler raises one error for each nested call, and the innermost has the reason."""
    chain = [error]
    while isinstance(chain[-1], CompilationError) and chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    functions = _reachable(kernel, {})
    function, node = kernel, None
    for each in chain:
        at = functions.get(getattr(each, "src", ""))
        if at and not is_library(at):
            function, node = at, getattr(each, "node", None)
    reason = getattr(chain[-1], "error_message", None) or str(chain[-1]) or repr(chain[-1])
    if isinstance(error, CompileTimeAssertionFailure):
        reason = f"a tl.static_assert fails. {getattr(error, 'error_message', None) or ''}"
    elif isinstance(error, PTXASError):
        reason = "\n".join(re.findall(r"(?m)^ptxas.*(?:error|fatal).*", str(error))) or reason
    elif "PassManager" in reason and (node := _return_of_a_value(kernel.src)):
        reason = "A kernel returns nothing. Give its results by tl.store(pointers, values)."
    elif "PassManager" in reason and re.search(r"\b(associative_scan|reduce)\(", kernel.src):
        reason += "\nIf the function that combines two elements has an `if`, use tl.where instead."
    elif isinstance(node, ast.Subscript) and "@triton.jit" in reason:
        reason, node = "A pointer cannot be indexed, nor a block. Use tl.load(ptr + i).", node.value
    site = first_line(function, getattr(node, "lineno", 1) - 1)  # perhaps in a helper
    text = f"{heading}.\n{site}\n{reason.strip()}\n{_cure(reason, node)}".strip()
    skippable = isinstance(error, CompileTimeAssertionFailure | PTXASError)
    return Finding("compile", text, site, skippable=skippable)


@lru_cache(1024)
def _nodes(source: str) -> list[ast.AST]:
    return [*ast.walk(ast.parse(textwrap.dedent(source)))]


def _return_of_a_value(source: str) -> ast.AST | None:
    return next((n for n in _nodes(source) if isinstance(n, ast.Return) and n.value), None)


def _cure(reason: str, node: ast.AST | None) -> str:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "print":
        return 'In a kernel, print with tl.device_print("a label", value).'
    if isinstance(node, ast.Subscript):
        return "A tuple's index must be a constant: loop with tl.static_range, not range."
    return next((cure for words, cure in _CURES.items() if re.search(words, reason, re.S)), "")


def _reachable(function: Any, found: dict[str, Any]) -> dict[str, Any]:
    """A kernel and the jitted functions that it may call, by their source, which errors carry."""
    found[function.src] = function
    scope = function.get_capture_scope()
    for first, *rest in _called_names(function.src):
        value = scope.get(first)
        for attribute in rest:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
        if isinstance(value, JITFunction) and value.src not in found:
            _reachable(value, found)
    return found


@lru_cache(1024)
def _called_names(source: str) -> list[list[str]]:
    return [name.split(".") for name in set(re.findall(r"([\w.]+)\(", source))]


def may_have_unsupported_syntax(kernel: Any) -> bool:
    """Whether a kernel or a helper has a construct that Python runs and the compiler refuses.

    Only the compiler can say for sure, since it never reads a branch that a constant rules out.
    """
    functions = _reachable(kernel, {}).values()
    return any(_looks_unsupported(each.src) for each in functions if not is_library(each))


@lru_cache(1024)
def _looks_unsupported(source: str) -> bool:
    definition: Any = ast.parse(textwrap.dedent(source)).body[0]
    for node in (node for statement in definition.body for node in ast.walk(statement)):
        match node:
            case ast.For() | ast.While():
                if node.orelse or any(isinstance(each, ast.Return) for each in ast.walk(node)):
                    return True
            case ast.FunctionDef() | ast.In() | ast.NotIn() | ast.Assign(targets=[_, _, *_]):
                return True
            case ast.Compare(ops=[_, _, *_]):
                return True
            case ast.FormattedValue() | ast.Starred():
                continue  # the compiler reads these as part of the expression around them
            case ast.stmt() | ast.expr():
                if f"visit_{type(node).__name__}" not in vars(CodeGenerator):
                    return True
    return False


def chained_assignment(kernel: Any) -> Site | None:
    """Triton refuses `a = b = c` while it hashes the kernel, in an error that has no line."""
    for function in _reachable(kernel, {}).values():
        for node in _nodes(function.src):
            if isinstance(node, ast.Assign) and len(node.targets) > 1:
                return first_line(function, node.lineno - 1)
    return None


def has_bare_while(kernel: Any) -> bool:
    """Whether a `while` has no comparison. If it tests a number, the compiler prints all its IR."""
    sources = (each.src for each in _reachable(kernel, {}).values())
    return any(re.search(r"\bwhile [^<>=\n]*:", source) for source in sources)


def lacks_allocator(metadata: Any) -> bool:
    """Whether a compiled kernel needs `triton.set_allocator`, and none has been set."""
    unset = isinstance(_allocation._allocator.get(), _allocation.NullAllocator)
    return bool(metadata.global_scratch_size) and unset
