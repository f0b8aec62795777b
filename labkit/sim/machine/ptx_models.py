"""What the simulator runs in place of the inline PTX in `labkit.language`.

Each takes the arguments of the function that it replaces. Only a test on a GPU proves the PTX.
"""

from typing import Any

import triton
import triton.language as tl

from labkit.sim.internals.interpreter.contract import Order
from labkit.sim.internals.interpreter.values import (
    array,
    holding,
    ordered_load,
    running_machine,
    scalar,
)


def _watch(flags: Any, low: Any, span: Any, pending: Any, sem: str, scope: str) -> Any:
    seen = ordered_load(flags, pending, Order(sem, scope)).to(tl.uint32)
    return pending & (seen - low > span)


@triton.jit
def _arrive(counter: tl.tensor, amount: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counter, amount.to(counter.dtype.element_ty), sem="release").to(tl.uint32)


def _anyone(condition: Any) -> Any:
    running_machine().route.barriers += 1
    return condition


def _overdue(deadline: Any, timeout: Any, status: Any) -> tuple[Any, Any]:
    """Simulated time runs out when nothing else can happen. With no status, it is a deadlock."""
    return deadline, tl.full([], status is not None and running_machine().timed_out(), tl.int1)


def _allocate(count: int, dtype: Any, copies: int) -> Any:
    shape = (count,) if copies == 1 else (count, copies)
    return scalar(running_machine().shared.allocate(shape, dtype.name), tl.pointer_type(dtype))


def _zero(base: Any, size: int) -> None:
    running_machine().shared.zero(array(base).item())


@triton.jit
def _fetch(base: tl.tensor, cell: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(base + tl.where(mask, cell, 0), mask, other=0)


def _reduce(base: Any, index: Any, values: Any, mask: Any, op: str, count: int, copies: int) -> Any:
    lanes = map(array, (index, values, mask))
    found = running_machine().shared.update(op.removeprefix("fetch_"), array(base).item(), *lanes)
    return holding(found, like=values)


# By the module and name of the function that each replaces.
PTX_MODELS = {
    ("labkit.language._spin", "watch"): _watch,
    ("labkit.language._spin", "arrive"): _arrive,
    ("labkit.language._spin", "anyone"): _anyone,
    ("labkit.language._spin", "overdue"): _overdue,
    ("labkit.language._spin", "order_descriptors"): lambda sem: None,
    ("labkit.language.bins", "_allocate"): _allocate,
    ("labkit.language.bins", "_zero"): _zero,
    ("labkit.language.bins", "_fetch"): _fetch,
    ("labkit.language.bins", "_reduce"): _reduce,
}
