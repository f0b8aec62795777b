"""The one comparison of a result with what was expected."""

import math
from typing import Any

import torch

_AT_A_TIME = 2**22  # elements: comparing takes several copies of them, and a result may fill a GPU


def absolute_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """How far each element is from the expected one.

    Infinities and NaNs agree where both tensors have the same. Where only one has, the error is
    infinite. Elements that differ never get 0, even if they are integers too large for a float.
    """
    actual, expected = actual.detach(), expected.detach()
    if expected.is_floating_point() or expected.is_complex():
        wide = expected.dtype if expected.itemsize >= 4 else torch.float32
        actual, expected = actual.to(wide), expected.to(wide)
        errors = (actual - expected).abs().nan_to_num_(nan=math.inf, posinf=math.inf)
    else:
        errors = (actual.double() - expected.double()).abs_().clamp_(min=1)
    return errors.masked_fill_((actual == expected) | (actual.isnan() & expected.isnan()), 0)


def relative_error(actual: Any, expected: Any) -> float:
    """The largest error over the largest finite expected value, of tensors or tuples of them.

    It is infinite for a result of another type, shape or dtype.
    """
    if isinstance(expected, tuple):
        matching = isinstance(actual, tuple) and len(actual) == len(expected)
        return max(map(relative_error, actual, expected), default=0) if matching else math.inf
    if not isinstance(actual, torch.Tensor):
        return math.inf
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if not expected.numel():
        return 0.0
    actual, expected = torch.atleast_1d(actual.detach(), expected.detach())
    split = -(-expected.numel() // _AT_A_TIME), expected.shape.index(max(expected.shape))
    parts = expected.chunk(*split)
    worst = max(errors.max() for errors in map(absolute_errors, actual.chunk(*split), parts))
    if not worst:
        return 0.0
    sizes = ((part if part.is_complex() else part.to(worst)).abs() for part in parts)
    return float(worst / max(size.nan_to_num_(0, 0).max() for size in sizes))
