"""Runs a kernel that is written with `ll.` on Triton's own block pointers, to compare the two."""

import inspect
import warnings
from functools import cache
from types import FunctionType
from typing import Any

import triton
import triton.language as tl

import labkit
from labkit.sim import always_compiling

# Triton 3.9 keeps the name `make_block_ptr`, only to raise an error.
AVAILABLE = "boundary_check" in inspect.signature(tl.load).parameters


@cache
def native(kernel: Any) -> Any:
    """The same source, in which `ll` now means `triton.language`."""
    old = kernel.fn
    new = FunctionType(old.__code__, old.__globals__ | {"ll": tl}, None, old.__defaults__)
    new.__annotations__ = old.__annotations__
    return triton.jit(new)


def reception(kernel: Any, *args: Any) -> str:
    """What this Triton says on compiling `kernel` with its own block pointers."""
    # Triton warns only while it really compiles, so a kernel that it has cached will not do.
    with always_compiling(), warnings.catch_warnings(record=True, action="always") as caught:
        try:
            labkit.compile(native(kernel), *args)
        except triton.CompilationError as error:
            return f"an error. {error.error_message or error.__cause__}"
    said = (f"a warning. {w.message}" for w in caught if "block_ptr" in str(w.message))
    return next(said, "it compiles, with no complaint.")
