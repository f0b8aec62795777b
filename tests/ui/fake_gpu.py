"""A GPU for tests of the explorers: it runs kernels in the simulator, and reads a fake clock."""

import dataclasses
import threading
from datetime import UTC, datetime

import torch

import labkit
from labkit import bench
from labkit.sim import relative_error
from labkit.ui import stopwatch

DEVICE = torch.device("cpu", 0)  # inputs can tell it from the CPU by its index
CARD = "a fake card"


class FakeGpu:
    """Its clock gives 10 µs for a copy, and 10 more than the number of programs for a launch."""

    def __init__(self, monkeypatch):
        self.measurements = 0
        self.reached, self.free = threading.Event(), threading.Event()
        self.free.set()  # clear it to hold a measurement up
        compiled = stopwatch.Stopwatch._compiled

        def simulated(*arguments):
            with labkit.simulate():
                return compiled(*arguments)

        monkeypatch.setattr(stopwatch.Stopwatch, "_compiled", simulated)
        monkeypatch.setattr(stopwatch, "gpu", lambda: DEVICE)
        monkeypatch.setattr(stopwatch, "_PAUSE", 0.01)
        monkeypatch.setattr(bench, "measure", self.measure)

    def measure(self, case):
        self.reached.set()
        assert self.free.wait(120)
        self.measurements += 1
        torch.manual_seed(0)  # as the real one does
        names = {"chapter": case.chapter, "case": case.name, "title": case.title, "card": CARD}
        times = {"median_us": 10.0, "p10_us": 10.0, "p90_us": 10.0, "copy_us": 10.0}
        copy = dataclasses.replace(
            bench.recordings("basics")[0], bytes=case.bytes, **names, **times
        )
        copy = dataclasses.replace(copy, run_size=2, date=datetime.now(UTC).isoformat())
        yield copy
        (method,), inputs = case.methods, case.inputs(DEVICE)
        with labkit.simulate() as trace:
            error = relative_error(method.prepare(*inputs)(), case.expected(*inputs))
        outcome = {"median_us": 10.0 + trace.launches[0].grid[0], "error": error}
        if error > case.tolerance:
            outcome = {"median_us": None, "status": "wrong", "reason": f"error {error:.3g}"}
        yield dataclasses.replace(copy, method=method.name, role=method.role, **outcome)
