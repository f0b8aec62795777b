"""`triton.aggregate`, which was private before Triton 3.8, for classes that act as pointers."""

from typing import Any, TypeVar, cast

import triton
import triton.language as tl

T = TypeVar("T", bound=type)


def pointer_aggregate(cls: T) -> T:
    """A class whose instances are values in a kernel, with `dtype` and `type.element_ty`."""
    aggregate: Any = (getattr(triton, "aggregate", None) or tl.core._aggregate)(cls)
    plain_type = aggregate.type.fget

    def type_with_element(self: Any) -> Any:
        result = plain_type(self)
        object.__setattr__(result, "element_ty", self.dtype.element_ty)  # it is frozen
        return result

    aggregate.dtype = vars(cls)["dtype"]  # Triton carries methods over, but not properties
    aggregate.type = property(type_with_element)
    return cast(T, aggregate)
