"""Repeats a call that came down to one launch, without checking or planning it again.

Checking arguments in Python costs more than a small kernel does. But if a call's tensors have the
shapes, strides and types of an earlier one's, it passes the same checks and gets the same plan.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, ParamSpec, TypeVar

import torch

from labkit._runtime import launch
from labkit._runtime.dispatch import PLAIN_TYPES, is_watched
from labkit._runtime.layout import extent, real_address
from labkit._triton.driver import Launcher
from labkit._triton.launches import interceptor

P = ParamSpec("P")
R = TypeVar("R")

_OPTIONS = {type(None), bool, int, str}


def repeatable(writes: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For an operation that returns a new tensor, or the argument that it `writes`.

    When it makes a single launch on its own arguments, that must be all that it does.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        known = launch.Cache[_Call]()
        parameters = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or is_watched() or interceptor():
                return function(*args, **kwargs)
            values = (*args, *kwargs.values())
            if (key := _key(values, kwargs)) is None:
                return function(*args, **kwargs)
            if earlier := known.get(key):
                if earlier.launcher and (addresses := earlier.addresses(values)):
                    return earlier.repeat(values, addresses)
                return function(*args, **kwargs)

            launches: list[tuple[Launcher | None, launch.Tensors]] = []
            token = launch.launches_seen.set(launches)
            try:
                result = function(*args, **kwargs)
            finally:
                launch.launches_seen.reset(token)
            written = [*parameters[: len(args)], *kwargs].index(writes) if writes else None
            learnt = _Call(values, written, result, launches)
            if learnt.addresses(values):  # or else this call says nothing about the usual one
                known.remember(key, learnt)
            return result

        return call

    return decorate


def _key(values: Sequence[Any], keywords: Iterable[str]) -> tuple[Any, ...] | None:
    """All that a call's checks and plan depend on. None if it must not be repeated."""
    key: list[Any] = [*keywords]
    for value in values:
        kind = type(value)
        if kind in _OPTIONS:
            key += (kind, value)  # True is not 1 here
        elif kind not in PLAIN_TYPES or (value.requires_grad and torch.is_grad_enabled()):
            return None
        else:
            try:
                key += (launch.traits(value), value.is_conj(), value.is_neg())
            except RuntimeError:  # it has no strides or no address, as when it is sparse
                return None
    return tuple(key)


class _Call:
    """What a call did, with each tensor known by its position among the arguments."""

    def __init__(
        self,
        values: Sequence[Any],
        written: int | None,
        result: Any,
        launches: Sequence[tuple[Launcher | None, launch.Tensors]],
    ) -> None:
        self._written = written
        self._extents = [(i, extent(v)) for i, v in enumerate(values) if torch.is_tensor(v)]
        # For each other tensor: how far from the one written it must start, to be clear of it.
        self._overlapping = [
            (i, -size, extent(values[written]))
            for i, size in self._extents
            if written is not None and i != written
        ]
        self.launcher: Launcher | None = None  # stays None if the call cannot be repeated
        if len(launches) != 1 or not torch.is_tensor(result):
            return
        launcher, tensors = launches[0]
        self._makes_result = written is None or result is not values[written]
        candidates = [*values, result if self._makes_result else ...]
        positions: list[int | None] = []
        for tensor in tensors:
            found = [i for i, candidate in enumerate(candidates) if candidate is tensor]
            if tensor is not None and len(found) != 1:
                return  # a temporary, or a tensor that was passed twice
            positions.append(None if tensor is None else found[0])
        self._in_order = itemgetter(*positions)
        self.launcher, self._device = launcher, result.get_device()
        self._layout = tuple(result.shape), result.stride()
        self._options: dict[str, Any] = {"dtype": result.dtype, "device": result.device}

    def addresses(self, values: Sequence[Any]) -> dict[int | None, Any] | None:
        """By position. None if a tensor lacks its memory, or may overlap the one written."""
        addresses: dict[int | None, Any] = {None: None}
        for position, size in self._extents:
            if not (address := real_address(values[position], size)):
                return None
            addresses[position] = address
        for position, low, high in self._overlapping:
            if low < addresses[position] - addresses[self._written] < high:
                return None
        if self.launcher and self._device != launch.current_device():
            return None
        return addresses

    def repeat(self, values: Sequence[Any], addresses: dict[int | None, Any]) -> torch.Tensor:
        assert self.launcher
        result: torch.Tensor
        if self._written is not None:
            result = values[self._written]
            torch._C._increment_version((result,))  # for autograd, as the operator does
        if self._makes_result:
            result = torch.empty_strided(*self._layout, **self._options)
            addresses[len(values)] = result.data_ptr()
        self.launcher(self._in_order(addresses))
        return result
