"""What a primitive written in inline PTX needs: a CPU twin, and the options of the compile."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_builder

from labkit.sim._triton.syntax import scalar
from labkit.sim.machine import Machine
from labkit.sim.trace import Order


def simulated_by(twin: Callable[..., Any]) -> Callable[[Any], Any]:
    """Have the simulator call `twin`, jitted or plain Python, in place of a jitted function."""

    def attach(function: Any) -> Any:
        function.cpu_twin = twin
        return function

    return attach


def machine() -> Machine:
    """For a twin: the simulated GPU that it is running on."""
    running: Machine = interpreter_builder.machine
    return running


def pointer(address: int, dtype: Any) -> Any:
    """For a twin: one of the machine's addresses, as a kernel's pointer to `dtype`."""
    return scalar(address, tl.pointer_type(dtype))


def ordered_load(pointers: Any, mask: Any, sem: str, scope: str) -> Any:
    """For a twin: an atomic load, which Triton has only from 3.9."""
    loaded = interpreter_builder.load(pointers.handle, mask.handle, None, Order(sem, scope))
    dtype = pointers.dtype.element_ty
    return tl.tensor(loaded, tl.block_type(dtype, pointers.type.shape) if pointers.shape else dtype)


@tl.core.builtin
def launch_option(name: Any, _semantic: Any = None) -> Any:
    """Inside a kernel that is being compiled: an option such as `num_warps`, as a constant."""
    return tl.constexpr(getattr(_semantic.builder.options, getattr(name, "value", name)))
