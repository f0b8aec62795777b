"""`triton.aggregate`, which was private before Triton 3.8."""

from typing import Any, TypeVar, cast

import triton
import triton.language as tl

T = TypeVar("T", bound=type)


def aggregate(cls: T) -> T:
    """A class whose instances are values in a kernel."""
    return cast(T, (getattr(triton, "aggregate", None) or tl.core._aggregate)(cls))


def pointer_aggregate(cls: T) -> T:
    """An aggregate that acts as a pointer, with `dtype` and `type.element_ty`."""
    made: Any = aggregate(cls)
    plain_type = made.type.fget

    def type_with_element(self: Any) -> Any:
        result = plain_type(self)
        object.__setattr__(result, "element_ty", self.dtype.element_ty)  # it is frozen
        return result

    made.dtype = vars(cls)["dtype"]  # Triton carries methods over, but not properties
    made.type = property(type_with_element)
    return cast(T, made)
