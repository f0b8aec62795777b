"""Time every setting of the chapters' explorers on this GPU, and replace the shipped recording.

python -m tools.record_sweeps [--out FILE] [--jobs N]
"""

import argparse
import importlib
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from labkit import bench
from labkit.bench import report, workers
from labkit.bench.labbook.records import RECORDINGS
from labkit.bench.sweep import Setting, Sweep
from labkit.lessons import BENCHMARKED

_MODULES = [importlib.import_module(f"labkit.lessons.{name}.sweep") for name in BENCHMARKED]
SWEEPS = [each for module in _MODULES for each in vars(module).values() if isinstance(each, Sweep)]


def cases(sweep: Sweep) -> list[bench.Case]:
    """A case for each problem. Measured with `sweep=True`, they cover every setting that runs."""
    assert sweep.size, "the sizes must be known with no GPU"
    settings: dict[str, dict[str, list[Setting]]] = {}  # by case, and then by method
    for setting in filter(sweep.runs, sweep.settings()):
        case, method, _ = sweep.address(setting)
        settings.setdefault(case, {}).setdefault(method, []).append(setting)
    found = []
    for by_method in settings.values():
        methods = [
            replace(
                sweep.method(alike[0]), sweep=[dict(sorted(sweep.address(s).config)) for s in alike]
            )
            for alike in by_method.values()
        ]
        first = next(iter(by_method.values()))[0]
        whole = sweep.case(first, sweep.size(**sweep.problem(first)))
        found.append(replace(whole, methods=[*methods, *whole.methods[1:]]))  # and the peer
    return found


CASES = [case for sweep in SWEEPS for case in cases(sweep)]


def named_cases() -> dict[str, bench.Case]:
    return {case.name: case for case in CASES}


def record(out: Path, jobs: int) -> int:
    """Gives the number of measurements that got no time."""
    out.write_bytes(b"")
    untimed = 0
    for run in map(list, workers.measure_all(named_cases, jobs, sweep=True)):
        bench.append(out, run)
        print(run[0].case, flush=True)
        for each in run:
            if each.status != "ok":
                print(report.line(each, None), flush=True)
                untimed += 1
    return untimed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=RECORDINGS / "sweeps.jsonl")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--jobs", type=int, default=min(cores, 16), help="compilers at once")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("measuring needs a CUDA GPU")
    print(f"compiling {len(CASES)} cases in {arguments.jobs} processes", flush=True)
    untimed = record(arguments.out, arguments.jobs)
    print(f"wrote {arguments.out}; measurements with no time: {untimed}")
    return untimed > 0


if __name__ == "__main__":
    sys.exit(main())
