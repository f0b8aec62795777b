"""Runs every configuration of an autotuned kernel, as a GPU does on the first call."""

import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.sim import sampling
from labkit.sim.comparison import relative_error
from labkit.sim.errors import KernelError
from labkit.sim.findings import Finding
from labkit.sim.internals import fake_gpu
from labkit.sim.internals.autotuner import TunedCall, describe
from labkit.sim.internals.tensors import tensors_among
from labkit.sim.options import Options
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site
from labkit.sim.values.host import HostMemory

__tracebackhide__ = True  # pytest is to show the program's own lines
_ROUNDING = 0.05  # of the largest value: results that differ by less may both be right


@dataclass
class ConfigurationRun:
    """The autotune configuration that a thread is running."""

    configuration: str
    seed: int
    may_skip: bool  # whether the autotuner goes on to the next if the card refuses this one
    launch: LaunchRecord | None = None

    def start(self, launch: LaunchRecord) -> random.Random:
        """Note the launch, and give it the same schedule each time that it is run."""
        self.launch = launch
        return random.Random(self.seed)


class _Outcome(NamedTuple):
    configuration: str
    written: dict[str, torch.Tensor]  # copies, by argument
    sites: dict[str, Site]  # of each argument's last write, or else its last load
    covered: dict[str, int]  # how many of each argument's elements were accessed


class Autotuner:
    """Any configuration may be the one that a GPU keeps, so each new shape tries them all."""

    def __init__(self, winner: str | None) -> None:
        self._winner = winner
        self._thread = threading.local()
        self._chosen: dict[object, Any] = {}  # by kernel, shapes and integer arguments
        self._timed: dict[object, Any] = {}  # by the keys for which Triton would have timed by now

    @property
    def trial(self) -> ConfigurationRun | None:
        return getattr(self._thread, "trial", None)

    def tune(self, call: TunedCall, seed: int, host: HostMemory, options: Options) -> Any:
        """Run the call with each configuration, and for its results, with the first that fits."""
        if self._winner is not None:
            ranked = sorted(call.configs, key=lambda each: describe(each) != self._winner)
            for config in ranked:
                with self._running(config, seed, may_skip=config is not ranked[-1]):
                    return call.run(config)

        tensors = dict(tensors_among(call.arguments))
        with fake_gpu.unseen():
            shapes = [(t.shape, t.stride(), t.dtype) for t in tensors.values()]
        numbers = [(k, v) for k, v in call.arguments.items() if isinstance(v, int | str)]
        key, stream = (call.tuner, *shapes, *numbers), fake_gpu.current_stream()
        if call.key not in self._timed:
            stream.synchronize(f"Timing {call.name}, as @triton.autotune does on its first call,")
            torch.cuda.synchronize()
        if key in self._chosen or stream.is_capturing():
            config = self._chosen.get(key) or self._timed[call.key]
            with self._running(config, seed):
                return call.run(config)

        if options.samples:
            call.prepare(call.configs[0])
        # The results of a sampled launch are unknown, so there is nothing to keep or to compare.
        is_sampled = options.samples and sampling.share_of_limits(call.first_launch, options) > 1
        kept = {} if is_sampled else tensors
        chosen, outcomes, before = call.configs[0], [], _Snapshot(kept)
        for config in call.configs:
            with self._running(config, seed, may_skip=True) as trial:
                with call.trial(config), fake_gpu.unseen():
                    outcomes += [_outcome(trial, host)]
                if len(outcomes) == 1:
                    chosen, after_first = config, _Snapshot(kept)
            before.restore()
        with fake_gpu.unseen():
            host.report(_uneven_coverage(call.name, outcomes))
        # The trials leave their mark on the tensors only where Triton would have timed them.
        if timed := bool(outcomes) and call.key not in self._timed:
            after_first.restore()
            call.reset(chosen)
        with self._running(chosen, seed):
            result = call.run(chosen)
        with fake_gpu.unseen():
            if timed and not host.unknown.cause(tensors.values()):
                host.report(_changed_by_rerun(call.name, outcomes[0], tensors))
        self._chosen[key] = self._timed[call.key] = chosen
        return result

    @contextmanager
    def _running(
        self, config: Any, seed: int, may_skip: bool = False
    ) -> Iterator[ConfigurationRun]:
        """With `may_skip`, the `with` block ends quietly if the card refuses the configuration."""
        self._thread.trial = trial = ConfigurationRun(describe(config), seed, may_skip)
        try:
            yield trial
        except KernelError as error:
            if not (may_skip and error.finding and error.finding.skippable):
                raise
        finally:
            self._thread.trial = None


class _Snapshot:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with fake_gpu.unseen():
            storages = {id(each): each for each in (t.untyped_storage() for t in tensors.values())}
            self._copies = [(storage, storage.clone()) for storage in storages.values()]

    def restore(self) -> None:
        with fake_gpu.unseen():
            for storage, copy in self._copies:
                storage.copy_(copy)


def _outcome(trial: ConfigurationRun, host: HostMemory) -> _Outcome:
    """It is empty if any of the launch's tensors is unknown."""
    outcome, launch = _Outcome(trial.configuration, {}, {}, {}), trial.launch
    if not launch or host.unknown.cause(buffer.tensor for buffer in launch.buffers):
        return outcome
    for buffer in launch.buffers:
        if buffer.on_chip or not (accesses := launch.select(buffer.name)):
            continue
        writes = [access for access in accesses if access.kind != "load"]
        outcome.sites[buffer.name] = (writes or accesses)[-1].site
        touched = np.zeros(buffer.nbytes // buffer.itemsize, bool)
        for access in accesses:
            touched[access.offsets] = True
        outcome.covered[buffer.name] = int(touched.sum())
        if writes:
            outcome.written[buffer.name] = buffer.tensor.detach().clone()
    return outcome


def _changed_by_rerun(
    kernel: str, first: _Outcome, tensors: Mapping[str, torch.Tensor]
) -> Iterator[Finding]:
    """The same launch has now run twice, on the same schedule, and must have done the same."""
    for name, once in first.written.items():
        if name in tensors and relative_error(tensors[name], once):
            text = (
                f"{kernel} updates {name} in place, and @triton.autotune runs it many times to "
                f"time it, so the first call's result is wrong.\n{first.sites[name]}\nGive the "
                f"decorator restore_value=[{name!r}], or if {name} starts as zeros, "
                f"reset_to_zero=[{name!r}]."
            )
            yield Finding("autotune-in-place", text, first.sites[name], name, kernel=kernel)


def _uneven_coverage(kernel: str, outcomes: list[_Outcome]) -> Iterator[Finding]:
    """Finds a configuration that covers less of the input than another, and gives other results.

    Either sign alone can be right: partial sums depend on the block size, as does what is skipped.
    """
    for first in outcomes[:1]:
        for name in (first.covered.keys() - first.written.keys()) or first.written:
            fullest = max(outcomes, key=lambda outcome: outcome.covered.get(name, 0))
            for outcome in outcomes:
                some, most = outcome.covered.get(name, 0), fullest.covered[name]
                results = outcome.written.keys() & fullest.written.keys()
                if some < most and any(
                    relative_error(outcome.written[out], fullest.written[out]) > _ROUNDING
                    for out in results
                ):
                    site = fullest.sites[name]
                    text = (
                        f"{kernel} gives other results with {outcome.configuration} than with "
                        f"{fullest.configuration}, and reaches only {some:,} elements of {name} "
                        f"instead of {most:,}.\n{site}\nA GPU may choose either. Make the grid and "
                        "the loops cover the input for every one, as with a grid of "
                        '`lambda meta: (triton.cdiv(n, meta["BLOCK"]),)`.'
                    )
                    yield Finding("configurations-differ", text, site, name, kernel=kernel)
                    return
