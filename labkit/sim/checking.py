"""Every check of one launch, in order: admission, the run, and the searches of its record."""

import math
import random
from dataclasses import replace

from labkit.sim import admission, sampling
from labkit.sim.autotuning import ConfigurationRun
from labkit.sim.findings import Finding
from labkit.sim.internals import fake_gpu
from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.internals.ir.writes import only_read
from labkit.sim.internals.tensors import tensors_among
from labkit.sim.machine import wording
from labkit.sim.machine.machine import Machine
from labkit.sim.options import Options
from labkit.sim.races import programs, warps
from labkit.sim.races.history import spans_of
from labkit.sim.record import LaunchRecord
from labkit.sim.values.host import HostMemory

_HEADROOM = 2  # times the limits, for a launch whose cost was foreseen a little too low


def on_the_cpu(
    launch: LaunchRecord, options: Options, resident: int, rng: random.Random
) -> list[Finding]:
    """Raises `Stop` for a launch that never starts."""
    admission.check_grid(launch)
    if options.tracks_taint:  # labkit's own calls, which track none, are known to compile
        admission.check_syntax(launch, options)
    machine = Machine(launch, options, resident, rng, None)
    return machine.findings + _races(launch, options) if machine.execute() else machine.findings


def on_a_fake_gpu(
    launch: LaunchRecord,
    options: Options,
    host: HostMemory,
    rng: random.Random,
    trial: ConfigurationRun | None,
) -> list[Finding]:
    """Raises `Stop` for a launch that never starts."""
    resident = admission.admit(launch, options)
    sample = sampling.sample_for(launch, options, host)
    if host.unknown.cause(tensor for _, tensor in tensors_among(launch.arguments)):
        options = replace(options, tracks_taint=True)  # unknown values are followed as taint is
    if options.samples:
        steps, lanes = _HEADROOM * options.max_steps, _HEADROOM * options.max_lanes
        options = replace(options, max_steps=steps, max_lanes=lanes)
    machine = Machine(
        launch, options, resident, trial.start(launch) if trial else rng, host, sample
    )
    ended, findings = machine.execute(), machine.findings
    if options.samples and not ended and findings[-1].kind == "too-large":  # against all foresight
        ended, findings = True, findings[:-1]
    if ended:
        findings += _races(launch, options)
        findings += host.history.launched(launch, fake_gpu.current_stream().enqueue())
    if ended and machine.finished < math.prod(launch.grid):
        cause = machine.unknown_cause if machine.met_unknown else None
        site = machine.met_unknown or first_line(launch.kernel)
        findings.append(wording.sampled(launch, machine.finished, site, cause))
        _lose_results(launch, host, cause or f"{launch.name} was only sampled")
    elif options.keeps_going and (not ended or any(f.severity == "error" for f in findings)):
        _lose_results(launch, host, f"{launch.name} could not be run to a sound end")
    elif ended:
        if host.unknown and not machine.unknown_cause:
            _regain_results(launch, host)
        findings += host.outputs.launched(launch, trial.configuration if trial else None)
    return findings


def _races(launch: LaunchRecord, options: Options) -> list[Finding]:
    races, hand_overs = programs.find(launch)
    if options.arch:
        races += warps.find(launch, hand_overs)
    return sorted(races, key=lambda each: each.kind == "same-value")


def _regain_results(launch: LaunchRecord, host: HostMemory) -> None:
    """A launch that ran whole on known values makes known again each tensor that it filled."""
    for buffer in launch.buffers:
        if host.unknown.cause([buffer.tensor]) and (stores := launch.select(buffer.name, "store")):
            starts, ends = spans_of(stores, exact=True)
            if (ends - starts).sum() == buffer.nbytes:
                host.unknown.overwritten(buffer.tensor)


def _lose_results(launch: LaunchRecord, host: HostMemory, cause: str) -> None:
    """Make unknown whatever the programs that did not run could have written."""
    tensors = dict(tensors_among(launch.arguments))
    code = launch.compile(launch.arch).kernel.asm.get("ttir", "")
    for name in tensors.keys() - only_read(code, tensors):
        host.lose(tensors[name], cause)
    for _, tensor in host.addressed() if "tt.int_to_ptr" in code else ():
        host.lose(tensor, cause)
