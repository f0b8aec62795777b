"""Runs every configuration of an autotuned kernel, as a GPU does on the first call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit._triton.tuning import TunedCall, describe
from labkit.sim import gpu
from labkit.sim.checker.admission import Refused
from labkit.sim.errors import KernelError, Site
from labkit.sim.trace import Launch

# Names a configuration in whatever is reported inside it, and collects the launches made there.
Naming = Callable[[Any], AbstractContextManager[list[Launch]]]

_ROUNDING = 0.05  # of the largest value: results that differ by less may both be right


class _Outcome(NamedTuple):
    config: Any
    launch: Launch
    written: dict[str, torch.Tensor]  # copies, by argument
    sites: dict[str, Site]  # of each argument's last write, or else its last load
    covered: dict[str, int]  # how many of each argument's elements were accessed


def tensors_among(arguments: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from tensors_among({f"{name}[{i}]": item for i, item in enumerate(value)})
        elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):
            yield name, tensor  # a descriptor has its tensor as `base`


def tune(call: TunedCall, naming: Naming, timed: bool) -> tuple[Any, Any]:
    """Gives the first configuration that fits the card, and what its launch returned.

    Unless a GPU would have `timed` them on this very call, the trials leave no trace.
    """
    tensors = dict(tensors_among(call.arguments))
    memory = _Snapshot(tensors)
    outcomes: list[_Outcome] = []
    for config in call.configs:
        try:
            with naming(config) as launches, call.trial(config):
                outcomes += [_outcome(config, launch) for launch in launches[-1:]]
        except Refused as error:
            if not error.passed_over:
                raise
        else:
            if len(outcomes) == 1:
                after_first = _Snapshot(tensors)
        memory.restore()
    chosen = outcomes[0].config if outcomes else call.configs[0]
    if outcomes:
        _compare(outcomes)
    if outcomes and timed:
        after_first.restore()  # on a GPU too, the real launch starts from what the trials left
        call.reset(chosen)
    with naming(chosen):
        result = call.run(chosen)
    if outcomes and timed:
        _check_repeatable(outcomes[0], tensors)
    return chosen, result


class _Snapshot:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with gpu.unseen():
            storages = {id(each): each for each in (t.untyped_storage() for t in tensors.values())}
            self._copies = [(storage, storage.clone()) for storage in storages.values()]

    def restore(self) -> None:
        with gpu.unseen():
            for storage, copy in self._copies:
                storage.copy_(copy)


def _outcome(config: Any, launch: Launch) -> _Outcome:
    outcome = _Outcome(config, launch, {}, {}, {})
    for buffer in launch._buffers:
        if buffer.on_chip or not (accesses := launch.select(buffer.name)):
            continue
        writes = [access for access in accesses if access.kind != "load"]
        outcome.sites[buffer.name] = (writes or accesses)[-1].site
        touched = np.zeros(buffer.nbytes // buffer.itemsize, bool)
        for access in accesses:
            touched[access.offsets] = True
        outcome.covered[buffer.name] = int(touched.sum())
        if writes:
            with gpu.unseen():
                outcome.written[buffer.name] = buffer.tensor.detach().clone()
    return outcome


def _differ(a: torch.Tensor, b: torch.Tensor, share: float = 0) -> bool:
    with gpu.unseen():
        a, b = (x.detach().double() if x.is_floating_point() else x for x in (a, b))
        if not (share and a.is_floating_point()):
            return bool(((a != b) & ~(a.isnan() & b.isnan())).any())
        largest = a.nan_to_num(0, 0, 0).abs().max().item()
        return not torch.allclose(a, b, rtol=0, atol=share * largest, equal_nan=True)


def _check_repeatable(trial: _Outcome, tensors: Mapping[str, torch.Tensor]) -> None:
    """The same launch has now run twice, on the same schedule, and must have done the same."""
    for name, once in trial.written.items():
        if name in tensors and _differ(once, tensors[name]):
            raise KernelError(
                f"{trial.launch.kernel.__name__} updates {name} in place, and @triton.autotune "
                f"runs it many times to time it, so the first call's result is wrong."
                f"\n{trial.sites[name]}\nGive the decorator restore_value=[{name!r}], or if "
                f"{name} starts as zeros, reset_to_zero=[{name!r}].",
                argument=name,
                site=trial.sites[name],
            )


def _compare(outcomes: list[_Outcome]) -> None:
    """Warn of a configuration that covers less of the input than another, with other results.

    Either alone can be right: partial sums depend on the block size, and so does what is skipped.
    """
    first = outcomes[0]
    for name in (first.covered.keys() - first.written.keys()) or first.written:
        fullest = max(outcomes, key=lambda outcome: outcome.covered.get(name, 0))
        for outcome in outcomes:
            some, most = outcome.covered.get(name, 0), fullest.covered[name]
            shared = outcome.written.keys() & fullest.written.keys()
            if some < most and any(
                _differ(fullest.written[out], outcome.written[out], _ROUNDING) for out in shared
            ):
                site = fullest.sites[name]
                fullest.launch._warn(
                    "configurations-differ",
                    site,
                    f"{first.launch.kernel.__name__} gives other results with "
                    f"{describe(outcome.config)} than with {describe(fullest.config)}, and reaches "
                    f"only {some:,} elements of {name} instead of {most:,}.\n{site}\nA GPU may "
                    "choose either. Make the grid and the loops cover the input for every one.",
                )
                return
