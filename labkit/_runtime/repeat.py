"""Repeats a call that came down to launches alone, without checking or planning it again.

Checking arguments in Python costs more than a small kernel does. But if a call's tensors have the
shapes, strides and types of an earlier one's, it passes the same checks and gets the same plan.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from operator import ge, itemgetter
from typing import Any, ParamSpec, TypeVar

import torch

from labkit._runtime import alarms, launch, simulated
from labkit._runtime.checks import is_frozen
from labkit._runtime.dispatch import PLAIN_TYPES, is_watched
from labkit._runtime.driver import Launcher
from labkit._runtime.layout import extent

P = ParamSpec("P")
R = TypeVar("R")

_OPTIONS = {type(None), bool, int, str}


def repeatable(writes: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For an operation that returns a new tensor, or the argument that it `writes`.

    When it launches on nothing but its own arguments, `zeroed_scratch` and its thread's alarm, that
    must be all that it does, but for waiting on the alarm.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        known = launch.Cache[_Call]()
        parameters = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or is_watched() or simulated.session():
                return function(*args, **kwargs)
            values = (*args, *kwargs.values())
            key, addresses, capacities = _inspect(values, kwargs)
            if not key:
                return function(*args, **kwargs)
            earlier = known.get(key)
            if earlier and (not earlier.twins or earlier.has_its_twins(addresses)):
                applies = earlier.launches and earlier.applies(addresses, capacities)
                repeated = earlier.repeat(values, addresses) if applies else None
                return function(*args, **kwargs) if repeated is None else repeated

            launches: list[tuple[Launcher | None, launch.Tensors]] = []
            scratch: list[torch.Tensor] = []
            launches_token = launch.launches_seen.set(launches)
            scratch_token = launch.scratch_seen.set(scratch)
            try:
                result = function(*args, **kwargs)
            finally:
                launch.launches_seen.reset(launches_token)
                launch.scratch_seen.reset(scratch_token)
            written = [*parameters[: len(args)], *kwargs].index(writes) if writes else None
            learnt = _Call(values, written, result, launches, scratch)
            # An unusual call says nothing of the usual one. In a graph, a check takes temporaries.
            usual = learnt.launches or not (launches and launches[0][0] and _is_capturing())
            if usual and learnt.applies(addresses, capacities):
                known.remember(key, learnt)
            return result

        return call

    return decorate


def _inspect(
    values: Sequence[Any], keywords: Iterable[str]
) -> tuple[tuple[Any, ...], list[Any], list[int]]:
    """A call's key, which is empty if it must not be repeated; and for each argument its address,
    and the bytes that its storage holds from there on.

    The key has all that the checks and the plan depend on. This is most of what a repeat costs,
    so it spells out `launch.traits` and `checks.has_memory`, and calls neither.
    """
    key: list[Any] = [torch.is_autocast_enabled(), *keywords]  # CUDA's, which can change a dtype
    addresses, capacities = [], []
    for value in values:
        kind = type(value)
        if kind in _OPTIONS:
            key += (kind, value)  # True is not 1 here
            addresses.append(0)
            capacities.append(0)
            continue
        if kind not in PLAIN_TYPES or (value.requires_grad and torch.is_grad_enabled()):
            return (), [], []
        try:
            storage, address = value.untyped_storage(), value.data_ptr()
            start = storage.data_ptr()
            key += (value.shape, value.stride(), value.dtype, value.get_device(), address % 16 == 0)
        except RuntimeError:  # it is sparse, or a lazy zero, or only wraps another tensor
            return (), [], []
        key += (value.is_conj(), value.is_neg())
        addresses.append(address)
        capacities.append(start and start + storage.nbytes() - address)
    return tuple(key), addresses, capacities


class _Call:
    """What a call did, with each tensor known by its position among the arguments."""

    def __init__(
        self,
        values: Sequence[Any],
        written: int | None,
        result: Any,
        launches: Sequence[tuple[Launcher | None, launch.Tensors]],
        scratch: Sequence[torch.Tensor],
    ) -> None:
        self._written = written
        self._extents = [extent(value) if torch.is_tensor(value) else 0 for value in values]
        # For each other tensor: how far from the one written it must start, to be clear of it.
        self._overlapping = [
            (position, written, -size, self._extents[written])
            for position, size in enumerate(self._extents)
            if written is not None and size and position != written
        ]
        self.launches: list[tuple[Launcher, Any]] = []  # stays empty if it cannot be repeated
        self.twins: set[tuple[int, int]] = set()  # positions that were given the same tensor
        self._ringer: Launcher | None = None  # the launch that may raise an alarm
        if not launches or not torch.is_tensor(result):
            return
        self._device = result.get_device()
        self._makes_result = written is None or result is not values[written]
        candidates = [*values, result if self._makes_result else ..., *scratch]
        bells = {id(alarm.bell): alarm for alarm in alarms.kept.alarms.values()}
        ringers = [
            (run, bells[id(t)]) for run, tensors in launches for t in tensors if id(t) in bells
        ]
        for _, alarm in ringers:
            candidates += alarm.bell, alarm.flag
        learnt = []
        for launcher, tensors in launches:
            found = [
                [i for i, each in enumerate(candidates) if _same_start(each, t)] for t in tensors
            ]
            found = [[-1] if t is None else at for t, at in zip(tensors, found, strict=True)]
            if not launcher or not all(found):
                return  # another temporary
            if any(len(at) > 1 and at[-1] >= len(values) for at in found):
                return  # a result that is a view of an argument
            self.twins |= {(at[0], other) for at in found for other in at[1:]}
            learnt.append((launcher, itemgetter(*(at[0] for at in found))))
        self.launches = learnt
        self._ringer = ringers[0][0] if ringers else None
        self._scratch = [len(cells) for cells in scratch]
        self._layout = tuple(result.shape), result.stride()
        self._options: dict[str, Any] = {"dtype": result.dtype, "device": result.device}

    def has_its_twins(self, addresses: list[int]) -> bool:
        """If not, the call is learnt again: this one cannot say which of them a kernel takes."""
        return all(addresses[first] == addresses[second] for first, second in self.twins)

    def applies(self, addresses: list[int], capacities: list[int]) -> bool:
        """Not if a tensor lacks its memory or may overlap the one written, nor on another GPU."""
        for position, written, low, high in self._overlapping:
            if low < addresses[position] - addresses[written] < high:
                return False
        if self.launches and self._device != launch.current_device():
            return False
        if self._ringer and _is_capturing():
            return False
        return all(map(ge, capacities, self._extents))

    def repeat(self, values: Sequence[Any], addresses: list[Any]) -> torch.Tensor | None:
        """None if an index was bad or a tensor may not be written. The whole call then says so."""
        result: torch.Tensor
        if self._written is not None:
            result = values[self._written]
            if is_frozen(result):
                return None
            torch._C._increment_version((result,))  # for autograd, as the operator does
        if self._makes_result:
            result = torch.empty_strided(*self._layout, **self._options)
        every, scratch = [*addresses, result.data_ptr()], []
        for cells in self._scratch:
            scratch.append(result.new_zeros(cells, dtype=torch.int64))  # kept until it is launched
            every.append(scratch[-1].data_ptr())
        alarm = alarms.host_alarm(self._device) if self._ringer else None
        every += (*alarm.addresses, None) if alarm else (None,)
        for launcher, in_order in self.launches:
            launcher(in_order(every))
            if alarm and launcher is self._ringer and len(self.launches) > 1:
                alarm.settled()
        return None if alarm and alarm.rang() else result


def _same_start(a: Any, b: Any) -> bool:
    """Whether they are one tensor, or views that start at one element, as a flattened one does."""
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        return False
    return a.untyped_storage() is b.untyped_storage() and a.data_ptr() == b.data_ptr()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
