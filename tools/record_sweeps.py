"""Time every setting of the chapters' explorers on this GPU, and replace the shipped recording.

python -m tools.record_sweeps [--out FILE] [--jobs N]
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from labkit import bench
from labkit.bench import report
from labkit.bench.labbook.records import RECORDINGS
from labkit.bench.sweep import Setting, Sweep
from labkit.lessons import BENCHMARKED

SWEEPS = [importlib.import_module(f"labkit.lessons.{name}.sweep").SWEEP for name in BENCHMARKED]
SETTINGS = [(sweep, s) for sweep in SWEEPS for s in sweep.settings() if sweep.runs(s)]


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
        found.append(
            replace(sweep.case(first, sweep.size(**sweep.problem(first))), methods=methods)
        )
    return found


CASES = [case for sweep in SWEEPS for case in cases(sweep)]


def launch_once(number: int) -> None:
    """This leaves the setting's kernels in Triton's cache on disk, which all processes share."""
    sweep, setting = SETTINGS[number]
    with contextlib.suppress(Exception):  # the measurement meets it again, and records it
        sweep.launcher(*sweep.arguments(torch.device("cuda"), setting), **sweep.options(setting))
        torch.cuda.synchronize()
    torch.cuda.empty_cache()


def compile_all(jobs: int) -> None:
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(launch_once, range(len(SETTINGS))))


def record(out: Path) -> int:
    """Gives the number of measurements that got no time."""
    out.write_bytes(b"")
    untimed = 0
    for case in CASES:
        run = list(bench.measure(case, sweep=True))
        bench.append(out, run)
        print(case.name, flush=True)
        for each in run:
            if each.status != "ok":
                print(report.line(each, case), flush=True)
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
    print(f"compiling {len(SETTINGS)} settings in {arguments.jobs} processes", flush=True)
    compile_all(arguments.jobs)
    untimed = record(arguments.out)
    print(f"wrote {arguments.out}; measurements with no time: {untimed}")
    return untimed > 0


if __name__ == "__main__":
    sys.exit(main())
