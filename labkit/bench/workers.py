"""Measuring many cases, whose compiling takes far longer than their timing."""

import multiprocessing
import os
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import torch

from labkit.bench import runner
from labkit.bench.cases import Case
from labkit.bench.labbook.records import Record

Cases = Callable[[], Mapping[str, Case]]  # each worker calls it, since a case cannot be pickled
_known: dict[str, Case] = {}  # in a worker


def measure_all(cases: Cases, jobs: int, sweep: bool = False) -> Iterator[Iterable[Record]]:
    """Yield each case's records, in order.

    First `jobs` processes share out the cases and compile them. Then each case is timed by the
    process that compiled it, while the others are idle.
    """
    known = cases()
    if (jobs := min(jobs, len(known))) <= 1:
        yield from (runner.measure(case, sweep=sweep) for case in known.values())
        return
    idle = queue.SimpleQueue[ProcessPoolExecutor]()

    def rehearse(name: str) -> ProcessPoolExecutor:
        worker = idle.get()
        try:
            worker.submit(_rehearse, name, sweep).result()
        finally:
            idle.put(worker)
        return worker

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        for _ in range(jobs):
            idle.put(stack.enter_context(ProcessPoolExecutor(1, spawn, _start, (cases,))))
        owners = list(stack.enter_context(ThreadPoolExecutor(jobs)).map(rehearse, known))
        for name, worker in zip(known, owners, strict=True):
            yield worker.submit(_measure, name, sweep).result()


def _start(cases: Cases) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each would start a pool of its own
    _known.update(cases())


def _rehearse(name: str, sweep: bool) -> None:
    runner.rehearse(_known[name], sweep)
    torch.cuda.empty_cache()


def _measure(name: str, sweep: bool) -> list[Record]:
    records = list(runner.measure(_known[name], sweep=sweep))
    torch.cuda.empty_cache()
    return records
