"""Tensor descriptors for matrices, and the rules of the hardware (TMA) that reads them.

Nothing else enforces these rules: breaking one gives a device fault or wrong numbers.
"""

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from labkit._runtime import layout
from labkit._runtime.launch import Plan

ALIGNMENT = 16  # bytes


class DescriptorPlan(Plan):
    """A descriptor holds its tensor's address, so each launch needs new ones, made by Triton."""

    takes_addresses = False


def check(name: str, matrix: Tensor) -> None:
    """Refuse a layout that no descriptor can describe, either as it is or transposed."""
    view = matrix.T if layout.by_columns(matrix.shape, matrix.stride()) else matrix
    (rows, columns), (between, along) = view.shape, view.stride()
    pitch = between * view.itemsize
    if view.itemsize > 8:
        rule = f"elements of at most 8 bytes, but {name} is {view.dtype}"
    elif columns > 1 and along != 1:
        rule = f"a stride of 1 along one axis, but {name} has strides {matrix.stride()}"
    elif rows > 1 and (pitch % ALIGNMENT or not columns <= between or pitch >= 2**40):
        rule = (
            f"rows (or columns) that start a multiple of {ALIGNMENT} bytes apart, less than 2**40, "
            f"and do not overlap, but those of {name} are {pitch} bytes apart"
        )
    elif off := view.data_ptr() % ALIGNMENT:
        rule = (
            f"an address that is a multiple of {ALIGNMENT}, but {name} starts {off} bytes past one"
        )
    else:
        return
    raise _broken(rule)


def check_shape(name: str, matrix: Tensor) -> None:
    if max(matrix.shape) >= 2**31 and matrix.numel():
        raise _broken(f"sizes below 2**31, but {name} has shape {tuple(matrix.shape)}")


def _broken(rule: str) -> ValueError:
    return ValueError(f"addressing='descriptor' needs {rule}; addressing='auto' takes any layout")


def storable_columns(dst: Tensor) -> int:
    """How many of the first columns may be stored through a descriptor.

    The hardware stores 16 bytes at a time, and would run on past a row that ends between two.
    """
    return dst.shape[1] - dst.shape[1] % (ALIGNMENT // dst.itemsize)


def describe(matrix: Tensor, block: tuple[int, int], turned: bool) -> TensorDescriptor:
    """A descriptor of a checked matrix, as integers; or of its transpose, if `turned`."""
    words = matrix.detach().view(layout.WORDS[matrix.itemsize])
    words, sides = (words.T, block[::-1]) if turned else (words, block)
    rows, columns = words.shape
    pitch = words.stride(0) if rows > 1 else columns + -columns % ALIGNMENT
    return TensorDescriptor(words, [rows, columns], [pitch, 1], list(sides))
