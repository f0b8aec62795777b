"""Time every setting of the chapters' explorers on this GPU, and replace the shipped recording.

python -m tools.record_sweeps [--out FILE] [--jobs N]
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from labkit import bench
from labkit.bench import book, terminal
from labkit.lessons import sweeps

SETTINGS = [(sweep, s) for sweep in sweeps.SWEEPS for s in sweep.settings() if sweep.runs(s)]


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
    for case in sweeps.CASES:
        run = list(bench.measure(case, sweep=True))
        bench.append(out, run)
        print(case.name, flush=True)
        for each in run:
            if each.status != "ok":
                print(terminal.record_line(each, case), flush=True)
                untimed += 1
    return untimed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=book.RECORDINGS / "sweeps.jsonl")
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
