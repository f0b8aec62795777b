"""LLVM ends the whole process on some mistakes. They are refused first, or else explained."""

import math
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from triton._C.libtriton import ir

from labkit.sim.internals.patching import in_this_thread
from labkit.sim.ptx.constraints import registers_of

# A shell that says nothing if it gets a line, and its argument if the other end dies first.
_WITNESS = 'read -r ok || printf "%s\\n" "$0" >&2'


@contextmanager
def guarded(source: Any) -> Iterator[None]:
    """Put this round the compilation of a kernel's `source`."""
    create, make_ir = ir.builder.create_inline_asm, source.make_ir
    calls: list[str] = []

    def checked(builder: Any, *args: Any) -> Any:
        text, constraints, inputs, results, _, pack = args
        widths = [_bits(each.get_type()) for each in inputs]
        size = math.prod(map(int, re.findall(r"(\d+)x", str(results[0]))))
        registers_of(text, constraints, list(map(_bits, results)), widths, pack, size)
        calls.extend(
            ":".join(at) for at in re.findall(r'"([^"]*\.\w+)":(\d+)', str(builder.get_loc()))
        )
        return create(builder, *args)

    def make_ir_and_watch(*args: Any) -> Any:  # it is not called for a kernel that is in the cache
        with in_this_thread(ir.builder, "create_inline_asm", checked):
            module = make_ir(*args)
        stack.enter_context(_last_words(source.fn, calls))
        return module

    with ExitStack() as stack:
        source.make_ir = make_ir_and_watch
        stack.callback(delattr, source, "make_ir")
        yield


def _bits(type: Any) -> int:
    found = re.search(r"ptr|[if](\d+)", str(type))
    return int(found[1]) if found and found[1] else 64


@contextmanager
def _last_words(kernel: Any, calls: list[str]) -> Iterator[None]:
    where = f"{kernel.fn.__code__.co_filename}:{kernel.starting_line_number}"
    words = f"labkit: the process died while Triton was compiling {kernel.__name__} ({where})."
    if calls:
        words += (
            f" The usual cause is inline PTX, which it has at {', '.join(dict.fromkeys(calls))}."
        )
    with subprocess.Popen(["/bin/sh", "-c", _WITNESS, words], stdin=subprocess.PIPE) as witness:
        try:
            yield
        finally:
            witness.communicate(b"\n")
