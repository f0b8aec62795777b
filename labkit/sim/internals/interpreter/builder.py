"""Sends the interpreter's memory operations to the simulated machine."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from labkit.sim.internals.interpreter.contract import Array, Ints, Mask, Order, is_unknown
from labkit.sim.internals.interpreter.numerics import Arithmetic, as_tf32, numpy_dtype
from labkit.sim.internals.interpreter.syntax import same
from labkit.sim.internals.patching import Patch

_OPERATIONS = {"fadd": "add", "umax": "max", "umin": "min"}  # the values' type says the rest
_SCOPES = {"CTA": "cta", "GPU": "gpu", "SYSTEM": "sys"}


def _order(sem: Any, scope: Any) -> Order:
    return Order(sem.name.lower().replace("acquire_release", "acq_rel"), _SCOPES[scope.name])


def _pointers(pointers: Any) -> Ints:
    return np.ascontiguousarray(pointers.data).view(np.int64)


def flat_lanes(values: Any, pointers: Any) -> Array:
    data: Array = values.data if isinstance(values, TensorHandle) else values
    shape = pointers.data.shape
    if data.size > pointers.data.size:
        raise ValueError(
            f"{data.size} values need as many pointers; reduce them first, as with tl.sum"
        )
    return (data if data.size == pointers.data.size else np.broadcast_to(data, shape)).ravel()


def live_lanes(mask: Any, pointers: Any) -> Mask | None:
    if mask is None:
        return None
    flat = flat_lanes(mask, pointers).astype(bool, copy=False)
    return None if flat.all() else flat


class Builder(Arithmetic):
    """Cache hints, whose number varies with Triton's version, are accepted and ignored."""

    machine: Any  # the launch's `machine.Machine`

    @property
    def grid_idx(self) -> tuple[int, int, int]:
        x, y, _ = self.grid_dim
        program = self.machine.program
        return program % x, program // x % y, program // (x * y)

    def binary_op(self, lhs: Any, rhs: Any, op: Any) -> Any:
        self.machine.computed()
        return super().binary_op(lhs, rhs, op)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        self.machine.computed()
        return super().create_fma(x, y, z)

    def create_dot(self, a: Any, b: Any, acc: Any, precision: Any, *_: Any) -> Any:
        if precision.name == "TF32" and a.data.dtype == np.float32 and self.machine.has_tf32:
            a, b = as_tf32(a), as_tf32(b)
        return super().create_dot(a, b, acc)

    def create_ptr_to_int(self, pointers: Any, dtype: Any) -> Any:
        addresses = self.machine.space.to_addresses(pointers.data.view(np.int64))
        return TensorHandle(addresses.astype(numpy_dtype(dtype)), dtype.scalar)

    def create_int_to_ptr(self, addresses: Any, dtype: Any) -> Any:
        pointers = self.machine.space.to_pointers(addresses.data.astype(np.int64))
        return TensorHandle(pointers.view(np.uint64), dtype.scalar)

    def create_load(self, pointers: Any, *hints: Any) -> Any:
        return self.create_masked_load(pointers, None, None, *hints)

    def create_store(self, pointers: Any, values: Any, *hints: Any) -> None:
        self.store(pointers, None, values, None)

    def create_masked_load(
        self, pointers: Any, mask: Any, other: Any, *hints: Any, **named: Any
    ) -> Any:
        volatile = hints[-1] if hints else named["is_volatile"]
        return self.load(pointers, mask, other, Order() if volatile else None)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *hints: Any) -> None:
        self.store(pointers, mask, values, None)

    def create_atomic_load(self, pointers: Any, mask: Any, sem: Any, scope: Any) -> Any:
        return self.load(pointers, mask, None, _order(sem, scope))

    def create_atomic_store(self, pointers: Any, values: Any, mask: Any, *order: Any) -> None:
        self.store(pointers, mask, values, _order(*order))

    def create_atomic_rmw(self, op: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
        name = _OPERATIONS.get(op.name.lower(), op.name.lower())
        return self.atomic(name, pointers, mask, values, _order(*order), None)

    def create_atomic_cas(self, pointers: Any, compare: Any, values: Any, *order: Any) -> Any:
        wanted = flat_lanes(compare, pointers)
        return self.atomic("cas", pointers, None, values, _order(*order), wanted)

    def create_descriptor_reduce(self, op: Any, descriptor: Any, values: Any, index: Any) -> None:
        with Patch({(self.machine.route, "in_descriptor"): True}):
            pointers, mask = descriptor.materialize_pointers(index)
            self.atomic(op.name.lower(), pointers, mask, values, Order(), None)

    def create_descriptor_store(self, *args: Any) -> None:
        with Patch({(self.machine.route, "in_descriptor"): True}):
            super().create_descriptor_store(*args)

    def create_assume(self, condition: Any) -> None:
        if not (condition.data | is_unknown(condition)).all():
            raise self.machine.fault(
                "assertion",
                "gives tl.assume a condition that is false. The compiler may drop code on the "
                "strength of it, so assume only what always holds.",
            )

    def create_barrier(self) -> None:
        self.machine.route.barriers += 1

    def create_atomic_poll(self, pointers: Any, expected: Any, timeout: Any, *order: Any) -> Any:
        loop = self.machine.while_loop(same)
        done = np.zeros(pointers.data.shape, bool)
        while not done.all() and loop.trip(done.sum().item(), isinstance(timeout, TensorHandle)):
            seen = self.load(pointers, ~done, None, _order(*order))
            done = done | (seen.data == expected.data)
        return TensorHandle(done, tl.int1)

    # Every access comes down to `load`, `store` or `atomic`, which subclasses extend.

    def load(self, pointers: Any, mask: Any, other: Any, order: Order | None) -> Any:
        dtype = pointers.get_element_ty()
        out = np.zeros(pointers.data.shape, numpy_dtype(dtype))
        if (on := live_lanes(mask, pointers)) is not None:
            out[...] = other.data if other is not None else self._undefined(dtype)
        result = TensorHandle(out, dtype)
        marks = self.machine.load(_pointers(pointers), on, out.reshape(-1), order)
        if marks is not None:
            result.marks = marks.reshape(out.shape)
        return result

    def _undefined(self, dtype: Any) -> Array:
        value = self.machine.undefined
        if dtype.is_int() and not abs(value) <= dtype.get_int_max_value():
            return np.array(dtype.get_int_max_value()).astype(numpy_dtype(dtype))
        return np.array(value).astype(numpy_dtype(dtype))

    def store(self, pointers: Any, mask: Any, values: Any, order: Order | None) -> None:
        on, lanes = live_lanes(mask, pointers), flat_lanes(values, pointers)
        self.machine.store(_pointers(pointers), on, lanes, order)

    def atomic(self, op: str, pointers: Any, mask: Any, values: Any, *how: Any) -> Any:
        """`how` is the order, and what a compare-and-swap compares with."""
        on, lanes = live_lanes(mask, pointers), flat_lanes(values, pointers)
        found = self.machine.atomic(op, _pointers(pointers), on, lanes, *how)
        return TensorHandle(found.reshape(pointers.data.shape), values.dtype.scalar)
