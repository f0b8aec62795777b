"""What `labkit.language` needs inside a kernel, and Triton does not offer in public."""

from typing import Any, TypeVar, cast

import triton
import triton.language as tl

T = TypeVar("T", bound=type)

to_tensor = tl.core.to_tensor


@tl.core.builtin
def launch_option(name: Any, _semantic: Any = None) -> Any:
    """In a kernel that is being compiled: an option such as `num_warps`, as a constant."""
    return tl.constexpr(getattr(_semantic.builder.options, getattr(name, "value", name)))


@tl.core.builtin
def needs_nvidia(_semantic: Any = None) -> None:
    """Call before inline PTX, on which another maker's compiler would abort the process."""
    if _semantic.builder.options.backend_name != "cuda":
        raise NotImplementedError("this part of labkit.language is PTX, for NVIDIA GPUs only")


def aggregate(cls: T) -> T:
    """A class whose instances are values in a kernel. It is public from Triton 3.8."""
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
