"""Repeats a call that came down to one launch, without checking or planning it again.

Checking arguments in Python costs more than a small kernel does. But if a call's tensors have the
shapes, strides and types of an earlier one's, it passes the same checks and gets the same plan.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch

from labkit.ops._launch import PLAIN_TENSORS, PLANS, Launcher, in_forward_mode, launches_seen
from labkit.ops._layout import extent
from labkit.sim.simulation import current_settings

P = ParamSpec("P")
R = TypeVar("R")

_OPTIONS = (type(None), bool, int, str)


def shortcut_that_writes(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`shortcut`, for an operation that returns a new tensor and also writes its `name`."""
    return functools.partial(shortcut, writes=name)


def shortcut(function: Callable[P, R], writes: str | None = None) -> Callable[P, R]:
    """For an operation that returns the tensor which its kernel writes, new or given.

    When it makes a single launch on its own arguments, that must be all that it does.
    """
    known: dict[tuple[Any, ...], _Repeat] = {}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or current_settings() or in_forward_mode():
            return function(*args, **kwargs)
        values = (*args, *kwargs.values())
        key, pointers = _traits(values, kwargs)
        if key is None:
            return function(*args, **kwargs)
        if (repeat := known.get(key)) and repeat.applies(pointers):
            return cast("R", repeat(values, pointers))
        seen: list[tuple[Launcher, Sequence[Any]]] = []
        token = launches_seen.set(seen)
        try:
            result = function(*args, **kwargs)
        finally:
            launches_seen.reset(token)
        if len(seen) != 1 or not isinstance(result, torch.Tensor):
            return result
        written = (
            inspect.signature(function).bind(*args, **kwargs).arguments[writes]
            if writes
            else result
        )
        if repeat := _learn(values, result, written, *seen[0]):
            if len(known) == PLANS:
                known.clear()
            if repeat.applies(pointers):
                known[key] = repeat
        return result

    return call


def _traits(values: Sequence[Any], names: Any) -> tuple[tuple[Any, ...] | None, list[int]]:
    """All that checks and plans depend on, or None if that is more than this; and the addresses."""
    key, pointers = [*names], []
    for v in values:
        if (kind := type(v)) in _OPTIONS:
            key += (kind, v)
            pointers.append(0)
        elif (
            kind not in PLAIN_TENSORS
            or not v.is_cuda
            or v.layout is not torch.strided
            or (v.requires_grad and torch.is_grad_enabled())
        ):
            return None, []
        else:
            pointers.append(pointer := v.data_ptr())
            key += (v.shape, v.stride(), v.dtype, v.get_device(), pointer & 15)
            key += (v.is_conj(), v.is_neg())
    return tuple(key), pointers


class _Repeat:
    """One launch, whose tensors are known by their positions among the call's arguments."""

    def __init__(
        self,
        values: Sequence[Any],
        result: torch.Tensor,
        written: torch.Tensor,
        launcher: Launcher,
        places: list[int],
    ) -> None:
        self._launcher = launcher
        self._places = places  # past the arguments come the result, if it is new, and None
        self._device = result.get_device()
        self._layout = result.shape, result.stride()
        self._options: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
        self._written = next((i for i, v in enumerate(values) if v is written), None)
        self._returns_it = result is written and self._written is not None
        self._extents = [(i, extent(v)) for i, v in enumerate(values) if torch.is_tensor(v)]
        self._size = extent(written)

    def applies(self, pointers: list[int]) -> bool:
        """Not on another current device, nor if the tensor written might overlap another."""
        if (written := self._written) is not None:
            for i, size in self._extents:
                if -size < pointers[i] - pointers[written] < self._size and i != written:
                    return False
        return torch.cuda.current_device() == self._device

    def __call__(self, values: Sequence[Any], pointers: list[int]) -> torch.Tensor:
        result: torch.Tensor
        if self._written is not None:
            torch.autograd.graph.increment_version(result := values[self._written])
        if not self._returns_it:
            result = torch.empty_strided(*self._layout, **self._options)
        addresses = (*pointers, result.data_ptr(), None)
        self._launcher([addresses[i] for i in self._places])
        return result


def _learn(
    values: Sequence[Any],
    result: torch.Tensor,
    written: torch.Tensor,
    launcher: Launcher,
    tensors: Sequence[Any],
) -> _Repeat | None:
    """None if the launch took a temporary, or a tensor that was passed twice."""
    places = []
    for tensor in tensors:
        found = [i for i, value in enumerate(values) if value is tensor]
        if tensor is None:
            found = [len(values) + 1]
        elif tensor is result and not found:
            found = [len(values)]
        if len(found) != 1:
            return None
        places += found
    return _Repeat(values, result, written, launcher, places)
