"""Tensor descriptors for matrices, and the rules of the hardware (TMA) that reads them.

Nothing else enforces these rules: breaking one gives a device fault or wrong numbers.
"""

from collections.abc import Sequence

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from labkit.ops import _layout
from labkit.ops._launch import Plan

ALIGNMENT = 16  # bytes


class DescriptorPlan(Plan):
    """A descriptor holds its tensor's address, so each launch needs new ones, made by Triton."""

    def _launch(self, device: int, tensors: Sequence[torch.Tensor | None]) -> None:
        self._through_triton(tensors)


def check(name: str, matrix: torch.Tensor) -> None:
    """Refuse a matrix that no descriptor can describe, either as it is or transposed."""
    view = matrix.T if _layout.by_columns(matrix.shape, matrix.stride()) else matrix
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
    elif max(rows, columns) >= 2**31:
        rule = f"sizes below 2**31, but {name} has shape {tuple(matrix.shape)}"
    else:
        return
    raise ValueError(f"addressing='descriptor' needs {rule}; addressing='auto' takes any layout")


def storable_columns(dst: torch.Tensor) -> int:
    """How many of the first columns may be stored through a descriptor.

    The hardware stores 16 bytes at a time, and would run on past a row that ends between two.
    """
    return dst.shape[1] - dst.shape[1] % (ALIGNMENT // dst.itemsize)


def describe(matrix: torch.Tensor, block: tuple[int, int], turned: bool) -> TensorDescriptor:
    """A descriptor of a checked matrix, as integers; or of its transpose, if `turned`."""
    words = matrix.detach().view(_layout.WORDS[matrix.itemsize])
    words, sides = (words.T, block[::-1]) if turned else (words, block)
    rows, columns = words.shape
    pitch = words.stride(0) if rows > 1 else columns + -columns % ALIGNMENT
    return TensorDescriptor(words, [rows, columns], [pitch, 1], list(sides))
