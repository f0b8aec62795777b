"""What Triton's compiler and launcher refuse, and where in the kernel."""

import re
from types import ModuleType
from typing import Any, NamedTuple

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import _allocation
from triton.runtime.errors import PTXASError
from triton.runtime.jit import JITFunction

_LIBRARIES = ("triton.", "labkit.language")


class Refusal(NamedTuple):
    reason: str
    function: Any  # the kernel, or the helper of its own that is at fault
    lines_down: int  # from its `def`
    passed_over: bool  # whether the autotuner would go on to its next configuration


def refusal(kernel: Any, error: BaseException) -> Refusal:
    chain = [error]
    while isinstance(chain[-1], CompilationError) and chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    functions = _reachable(kernel, {})
    function, down = kernel, 0
    for each in chain:
        at = functions.get(getattr(each, "src", ""))
        if at and not (at.fn.__module__ or "").startswith(_LIBRARIES):
            function, down = at, getattr(getattr(each, "node", None), "lineno", 1) - 1
    reason = getattr(chain[-1], "error_message", None) or str(chain[-1]) or repr(chain[-1])
    if isinstance(error, CompileTimeAssertionFailure):
        reason = f"a tl.static_assert fails. {getattr(error, 'error_message', None) or ''}"
    elif isinstance(error, PTXASError):
        reason = "\n".join(re.findall(r"(?m)^ptxas.*(?:error|fatal).*", str(error))) or reason
    skipped = isinstance(error, CompileTimeAssertionFailure | PTXASError)
    return Refusal(reason.strip(), function, down, skipped)


def _reachable(function: Any, found: dict[str, Any]) -> dict[str, Any]:
    """A kernel and the jitted functions that it may call, by their source, which errors carry."""
    found[function.src] = function
    scope = function.get_capture_scope()
    for first, *rest in (name.split(".") for name in re.findall(r"([\w.]+)\(", function.src)):
        value = scope.get(first)
        for attribute in rest:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
        if isinstance(value, JITFunction) and value.src not in found:
            _reachable(value, found)
    return found


def lacks_allocator(metadata: Any) -> bool:
    """Whether a compiled kernel needs `triton.set_allocator`, and none has been set."""
    unset = isinstance(_allocation._allocator.get(), _allocation.NullAllocator)
    return bool(metadata.global_scratch_size) and unset
