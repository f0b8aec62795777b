"""A fast path that replays an operation's kernel launches, and skips its checks and planning.

Checking arguments in Python costs more than a small kernel does. But a call whose tensors have the
same shapes, strides, dtypes and alignment as before passes the same checks, and makes the same
launches. Only the addresses differ. So, much as with a CUDA graph:

1. The first call with a given key runs in full, and its launches are recorded. Each tensor that a
   kernel gets is noted as a position in this table of addresses:

       [*arguments, result, *scratch buffers, host error flag, device error flag, None]

2. A later call with that key fills the table with its own addresses, and hands them straight to
   the compiled kernels.

A call that launches on any other tensor, such as a temporary copy, is never replayed. If anything
is wrong in a replay, the call runs in full, which raises the proper error.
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

_SCALAR_TYPES = {type(None), bool, int, str}


def repeatable(writes: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Give the fast path to an operation that returns a new tensor, or the argument it `writes`.

    A replay only allocates, launches and reads the error flag. So whenever the operation launches
    on nothing but the tensors in the table of addresses, it must do no other work on them.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        recorded_calls = launch.Cache[_RecordedCall]()
        parameters = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or is_watched() or simulated.session():
                return function(*args, **kwargs)
            values = (*args, *kwargs.values())
            key, addresses, capacities = _inspect(values, kwargs)
            if not key:
                return function(*args, **kwargs)
            recorded = recorded_calls.get(key)
            if recorded and (not recorded.aliases or recorded.has_same_aliases(addresses)):
                applies = recorded.launches and recorded.applies(addresses, capacities)
                replayed = recorded.replay(values, addresses) if applies else None
                return function(*args, **kwargs) if replayed is None else replayed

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
            recording = _RecordedCall(values, written, result, launches, scratch)
            # A call that cannot be replayed is remembered too, so that it is not recorded again.
            # But not one in a CUDA graph's capture, whose error flag is a temporary only there.
            is_typical = recording.launches or not (launches and launches[0][0] and _is_capturing())
            if is_typical and recording.applies(addresses, capacities):
                recorded_calls.remember(key, recording)
            return result

        return call

    return decorate


def _inspect(
    values: Sequence[Any], keywords: Iterable[str]
) -> tuple[tuple[Any, ...], list[Any], list[int]]:
    """Returns a call's key, each argument's address, and the bytes of storage from there on.

    The key holds all that the checks and the plan depend on. It is empty for a call that must run
    in full. As this is most of a replay's cost, it inlines `launch.traits` and `has_memory`.
    """
    key: list[Any] = [torch.is_autocast_enabled(), *keywords]  # CUDA's, which can change a dtype
    addresses, capacities = [], []
    for value in values:
        kind = type(value)
        if kind in _SCALAR_TYPES:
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


class _RecordedCall:
    """One call's launches, with each tensor as a position in the table of addresses."""

    def __init__(
        self,
        values: Sequence[Any],
        written: int | None,
        result: Any,
        launches: Sequence[tuple[Launcher | None, launch.Tensors]],
        scratch: Sequence[torch.Tensor],
    ) -> None:
        self._written = written  # the position of the argument that is written in place, if any
        self._extents = [extent(value) if torch.is_tensor(value) else 0 for value in values]
        # Another tensor may overlap the written one if it starts within this range of bytes of it.
        self._overlap_ranges = [
            (position, written, -size, self._extents[written])
            for position, size in enumerate(self._extents)
            if written is not None and size and position != written
        ]
        # Each has a function that picks its addresses from the table. Empty means no replay.
        self.launches: list[tuple[Launcher, Any]] = []
        self.aliases: set[tuple[int, int]] = set()  # pairs of arguments that were one tensor
        self._checking_launch: Launcher | None = None  # the one that may set the error flag
        if not launches or not torch.is_tensor(result):
            return
        self._device = result.get_device()
        self._makes_result = written is None or result is not values[written]
        # These are the tensors behind the table of addresses. `...` holds a place that is unused.
        candidates = [*values, result if self._makes_result else ..., *scratch]
        flags = {id(alarm.host_flag): alarm for alarm in alarms.per_thread.alarms.values()}
        # These launches check indices, since they were given one of this thread's error flags.
        checks = [
            (run, flags[id(t)]) for run, tensors in launches for t in tensors if id(t) in flags
        ]
        for _, alarm in checks:
            candidates += alarm.host_flag, alarm.device_flag
        replayable = []
        for launcher, tensors in launches:
            # Each tensor's positions in the table: none for a temporary, and several for aliases.
            found = [
                [i for i, each in enumerate(candidates) if _same_start(each, t)] for t in tensors
            ]
            positions = [[-1] if t is None else at for t, at in zip(tensors, found, strict=True)]
            if not launcher or not all(positions):
                return  # it needs Triton's own launcher, or a tensor that is not in the table
            if any(len(at) > 1 and at[-1] >= len(values) for at in positions):
                return  # the result is a view of an argument
            self.aliases |= {(at[0], other) for at in positions for other in at[1:]}
            replayable.append((launcher, itemgetter(*(at[0] for at in positions))))
        self.launches = replayable
        self._checking_launch = checks[0][0] if checks else None
        self._scratch_sizes = [len(cells) for cells in scratch]
        self._result_layout = tuple(result.shape), result.stride()
        self._result_options: dict[str, Any] = {"dtype": result.dtype, "device": result.device}

    def has_same_aliases(self, addresses: list[int]) -> bool:
        """Whether the arguments that were one tensor in the recording are one in this call too.

        If not, the call is recorded again, since it is unknown which of the two a kernel takes.
        """
        return all(addresses[first] == addresses[second] for first, second in self.aliases)

    def applies(self, addresses: list[int], capacities: list[int]) -> bool:
        """Whether the recording holds for this call, in the respects that the key leaves out.

        No input may overlap the written tensor, the GPU must be the current one, the host cannot
        wait for an error flag during a graph's capture, and no storage may have been freed.
        """
        for position, written, low, high in self._overlap_ranges:
            if low < addresses[position] - addresses[written] < high:
                return False
        if self.launches and self._device != launch.current_device():
            return False
        if self._checking_launch and _is_capturing():
            return False
        return all(map(ge, capacities, self._extents))

    def replay(self, values: Sequence[Any], addresses: list[Any]) -> torch.Tensor | None:
        """Launch again. Returns None for a bad index, or a tensor that may not be written."""
        result: torch.Tensor
        if self._written is not None:
            result = values[self._written]
            if is_frozen(result):
                return None
            torch._C._increment_version((result,))  # for autograd, as the operator does
        if self._makes_result:
            result = torch.empty_strided(*self._result_layout, **self._result_options)
        table, scratch = [*addresses, result.data_ptr()], []
        for cells in self._scratch_sizes:
            scratch.append(result.new_zeros(cells, dtype=torch.int64))  # alive until the launch
            table.append(scratch[-1].data_ptr())
        alarm = alarms.host_alarm(self._device) if self._checking_launch else None
        table += (*alarm.addresses, None) if alarm else (None,)
        for launcher, pick in self.launches:
            launcher(pick(table))
            if alarm and launcher is self._checking_launch and len(self.launches) > 1:
                alarm.mark_end_of_checks()
        return None if alarm and alarm.wait() else result


def _same_start(a: Any, b: Any) -> bool:
    """Whether two tensors start at one element of one storage, as `x` and `x.flatten()` do."""
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        return False
    return a.untyped_storage() is b.untyped_storage() and a.data_ptr() == b.data_ptr()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
