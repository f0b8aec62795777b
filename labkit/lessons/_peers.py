"""What the chapters' benchmarks have in common."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from labkit.bench.cases import Call


def calling(function: Callable[..., torch.Tensor], **fixed: Any) -> Callable[..., Call]:
    """A method that needs no set-up."""
    return lambda *inputs, **config: partial(function, *inputs, **fixed, **config)


def compiled(function: Callable[..., torch.Tensor], **fixed: Any) -> Callable[..., Call]:
    """`torch.compile` of `function`, for the exact shapes of the case."""

    def prepare(*inputs: Any) -> Call:
        # Past a few shapes of one function, torch.compile would give up on it.
        torch.compiler.reset()
        return partial(torch.compile(function, fullgraph=True, dynamic=False), *inputs, **fixed)

    return prepare
