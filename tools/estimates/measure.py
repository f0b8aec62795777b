"""Time every setting of the kernels in `kernels/`, or count a sample with Nsight Compute.

    python -m tools.estimates.measure times.json
    python -m tools.estimates.measure --ncu counters.json

It needs a GPU. Times are the device's, in microseconds: the median of 13 runs from a flushed L2.
"""

import argparse
import csv
import datetime
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

from labkit.bench import timing
from tools.estimates.kernels import CASES

Job = tuple[str, int]  # A case's name, and the position of one of its settings.
Results = dict[Job, dict[str, Any]]

SPAWN = multiprocessing.get_context("spawn")
REPEATS = 13
SAMPLE = 60
PEAK = "pct_of_peak_sustained_elapsed"
METRICS = {
    "nanoseconds": "gpu__time_duration.sum",
    "memory_percent": f"dram__throughput.avg.{PEAK}",
    "l2_percent": f"lts__throughput.avg.{PEAK}",
    "l1_percent": f"l1tex__throughput.avg.{PEAK}",
    "shared_percent": f"l1tex__data_pipe_lsu_wavefronts_mem_shared.sum.{PEAK}",
    "issue_percent": f"sm__issue_active.avg.{PEAK}",
    "tensor_percent": f"sm__pipe_tensor_cycles_active.avg.{PEAK}",
    "occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "local_load_sectors": "l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum",
    "local_store_sectors": "l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum",
    "instructions": "smsp__inst_executed.sum",
    "memory_bytes": "dram__bytes.sum",
    "l2_sectors": "lts__t_sectors.sum",
}


def failure(error: BaseException) -> dict[str, Any]:
    return {"error": f"{type(error).__name__}: {error}"[:300]}


def launch_once(job: Job) -> tuple[Job, dict[str, Any]]:
    """Leave a setting and its launcher in Triton's cache, and say what it compiled to."""
    case = CASES[job[0]]
    try:
        kernel = case.launch(*case.inputs("cuda"), **case.settings[job[1]])
        torch.cuda.synchronize()
    except Exception as error:
        try:
            torch.cuda.synchronize()
        except Exception:
            print(job, failure(error), flush=True)
            os._exit(1)  # CUDA is lost to this process, and the pool starts another.
        return job, failure(error)
    torch.cuda.empty_cache()
    return job, {
        "registers": kernel.n_regs,
        "spills": kernel.n_spills,
        "shared": kernel.metadata.shared,
    }


def compile_all(jobs: list[Job], processes: int, seconds: float) -> Results:
    """Compile in a shuffled order, so that running out of time costs no kernel all its settings."""
    results: Results = {job: {"error": f"not compiled in {seconds:g} s"} for job in jobs}
    deadline = time.monotonic() + seconds
    with SPAWN.Pool(processes, torch.set_num_threads, (1,)) as pool:
        finished = pool.imap_unordered(launch_once, random.Random(0).sample(jobs, len(jobs)))
        try:
            for _ in jobs:
                job, result = finished.next(max(deadline - time.monotonic(), 0))
                results[job] = result
        except multiprocessing.TimeoutError:
            pass
    return results


def time_case(name: str, jobs: list[Job]) -> Results:
    case = CASES[name]
    inputs = case.inputs("cuda")
    results: Results = {}
    for job in jobs:
        work = partial(case.launch, *inputs, **case.settings[job[1]])
        try:
            with mock.patch.object(timing, "_MOST", REPEATS):
                results[job] = {"microseconds": round(statistics.median(timing.device(work)), 2)}
        except Exception as error:
            results[job] = failure(error)
            torch.cuda.synchronize()  # This raises if CUDA is lost to the process.
    return results


def time_all(jobs: list[Job]) -> Iterator[Results]:
    """Time case after case in one process, which is replaced if a kernel breaks it."""
    timer = ProcessPoolExecutor(1, SPAWN)
    for name in CASES:
        own = [job for job in jobs if job[0] == name]
        try:
            yield timer.submit(time_case, name, own).result()
        except Exception as error:
            yield {job: failure(error) for job in own}
            timer.shutdown()
            timer = ProcessPoolExecutor(1, SPAWN)
    timer.shutdown()


def sample(jobs: list[Job]) -> list[Job]:
    """One setting of every kernel, and then any others."""
    draw = random.Random(0)
    chosen = [(name, draw.randrange(len(case.settings))) for name, case in CASES.items()]
    return chosen + draw.sample([job for job in jobs if job not in chosen], SAMPLE - len(chosen))


def launch_under_ncu(jobs: list[Job]) -> None:
    for name, position in jobs:
        case = CASES[name]
        inputs = case.inputs("cuda")
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            case.launch(*inputs, **case.settings[position])
            torch.cuda.synchronize()
        del inputs
        torch.cuda.empty_cache()  # ncu saves and restores what is allocated, for every pass.


def count_all(jobs: list[Job]) -> Iterator[Results]:
    """Run the jobs under one ncu process. Each is one launch, so its rows come in their order."""
    program = f"from tools.estimates.measure import launch_under_ncu; launch_under_ncu({jobs!r})"
    with tempfile.NamedTemporaryFile("r") as log:
        command = ["ncu", "--clock-control", "none", "--profile-from-start", "off", "--csv"]
        command += ["--page", "raw", "--print-units", "base", "--log-file", log.name]
        command += ["--metrics", ",".join(METRICS.values()), sys.executable, "-c", program]
        subprocess.run(command, check=False)
        lines = log.readlines()
    print(*(line for line in lines if line.startswith(("==ERROR", "==WARNING"))), sep="", end="")
    rows = list(csv.DictReader(line for line in lines if line.startswith('"')))[1:]
    yield {job: {"error": "ncu gave no row"} for job in jobs[len(rows) :]}
    for job, row in zip(jobs, rows, strict=False):
        counted = {key: row.get(metric, "").replace(",", "") for key, metric in METRICS.items()}
        numbers = {key: float(text) for key, text in counted.items() if text[:1].isdigit()}
        yield {job: {"kernel": row["Kernel Name"], **numbers}}


def write(path: Path, results: Results) -> None:
    cases: dict[str, list[dict[str, Any]]] = {}
    for (name, position), result in sorted(results.items()):
        cases.setdefault(name, []).append({"setting": CASES[name].settings[position], **result})
    record = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "date": datetime.date.today().isoformat(),
        "cases": cases,
    }
    path.write_text(json.dumps(record).replace('{"setting"', '\n{"setting"') + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--ncu", action="store_true", help="count a sample with Nsight Compute")
    parser.add_argument("--processes", type=int, default=15, help="how many compile at once")
    parser.add_argument("--compile-seconds", type=float, default=80, help="when to stop compiling")
    options = parser.parse_args()

    start = time.monotonic()
    jobs = [(name, i) for name, case in CASES.items() for i in range(len(case.settings))]
    results = compile_all(
        sample(jobs) if options.ncu else jobs, options.processes, options.compile_seconds
    )
    compiled = [job for job, result in results.items() if "error" not in result]
    print(
        f"{len(compiled)} of {len(results)} compiled, {time.monotonic() - start:.0f} s", flush=True
    )
    for measured in (count_all if options.ncu else time_all)(compiled):
        for job, result in measured.items():
            results[job] |= result
        write(options.out, results)
    good = sum("error" not in result for result in results.values())
    print(f"{good} of {len(results)} measured, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
