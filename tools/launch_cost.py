"""Print the wall time of small calls on a GPU, and what each launch cache takes off it.

    python tools/launch_cost.py [CHECKOUT]

A second table takes a checked gather apart. With the folder of another checkout, that one's
times are printed too. A host's speed drifts, so all the variants of a call take turns, in bursts.
"""

import inspect
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

import labkit
from labkit._runtime import alarms, launch, repeat
from labkit._tables import as_markdown
from labkit.bench import timing

ROUNDS, BURST = 40, 50
# Each column does without one more cache than the last.
WITHOUT = {
    "no repeats": ("labkit._runtime.repeat.is_watched", lambda: True),
    "nor a kept kernel": (
        "labkit._runtime.launch.Plan._compiled",
        property(lambda _: None, lambda *_: None),
    ),
    "nor plans": ("labkit._runtime.launch.Cache.get", lambda *_: None),
}


def calls() -> dict[str, Callable[[], object]]:
    def data(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda")

    x, weight, bias, ring = data(1, 64, 768), data(768, 4), data(768), data(1, 3, 768)
    table, other, small = data(100, 768), data(100, 768), data(4096)
    rows, index = torch.randperm(100, device="cuda")[:64], torch.arange(4096, device="cuda") % 64
    token, pos, leaf = x[:, :1], rows[:1], x.clone().requires_grad_()
    return {
        "causal_conv1d": lambda: labkit.causal_conv1d(x, weight, bias, activation="silu"),
        "causal_conv1d, with a gradient": lambda: labkit.causal_conv1d(leaf, weight, bias),
        "causal_conv1d and its backward": lambda: torch.autograd.grad(
            labkit.causal_conv1d(leaf, weight, bias), leaf, x
        ),
        "causal_conv1d_step": lambda: labkit.causal_conv1d_step(token, ring, pos, weight, bias),
        "gather_rows": lambda: labkit.gather_rows(table, rows),
        "gather_rows, check=False": lambda: labkit.gather_rows(table, rows, check=False),
        "copy_rows": lambda: labkit.copy_rows(other, rows, table, rows),
        "copy_tiles": lambda: labkit.copy_tiles(other, table),
        "transpose": lambda: labkit.transpose(table),
        "bincount": lambda: labkit.bincount(index, bins=64),
        "bincount, check=False": lambda: labkit.bincount(index, bins=64, check=False),
        "diagonal_sums": lambda: labkit.diagonal_sums(table),
        "cumsum": lambda: labkit.cumsum(small),
    }


def gather_parts() -> dict[str, Callable[[], object]]:
    """What a repeated gather of 64 rows does on the host, beside the whole call and PyTorch's."""
    table = torch.randn(50257, 768, dtype=torch.bfloat16, device="cuda")
    rows = torch.randint(len(table), (64,), device="cuda")
    seen: list[Any] = []
    launch.launches_seen.set(seen)
    inspect.unwrap(labkit.gather_rows)(table, rows)
    launch.launches_seen.set(None)
    ((launcher, tensors),) = seen
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]

    def launch_and_wait() -> None:
        alarm = alarms.host_alarm(table.get_device())
        launcher(addresses)
        alarm.wait()

    return {
        "the whole call": lambda: labkit.gather_rows(table, rows),
        "reading the arguments' traits": lambda: repeat._inspect((table, rows), ()),
        "allocating the result": lambda: tensors[0].new_empty(64, 768),
        "the launch": lambda: launcher(addresses),
        "the launch, and the wait for its check": launch_and_wait,
        "F.embedding": lambda: torch.nn.functional.embedding(rows, table),
    }


def serve() -> None:
    """Time a burst for each line of input, which names the call and how many caches to drop."""
    known = calls()
    for line in sys.stdin:
        name, dropped = json.loads(line)
        with ExitStack() as stack:
            for target, replacement in list(WITHOUT.values())[:dropped]:
                stack.enter_context(patch(target, replacement, create=True))
            for count in (10, BURST):  # the first few warm up
                start = time.perf_counter()
                for _ in range(count):
                    known[name]()
                torch.cuda.synchronize()
            print((time.perf_counter() - start) * 1e6 / BURST, flush=True)


def timer(checkout: Path) -> Callable[[str, int], float]:
    command = [sys.executable, __file__, "--serve"]
    path = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes)

    def ask(name: str, dropped: int) -> float:
        assert child.stdin and child.stdout
        print(json.dumps([name, dropped]), file=child.stdin, flush=True)
        return float(child.stdout.readline())

    return ask


def main() -> None:
    if sys.argv[1:] == ["--serve"]:
        return serve()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])  # the same core for every child
    ours = timer(Path(__file__).parents[1])
    others = {f"in {folder}": timer(Path(folder).resolve()) for folder in sys.argv[1:]}
    rows = []
    for name in calls():
        variants = [(ours, dropped) for dropped in range(len(WITHOUT) + 1)]
        variants += [(other, 0) for other in others.values()]
        rounds = [[ask(name, dropped) for ask, dropped in variants] for _ in range(ROUNDS)]
        rows.append([name, *(f"{median(times):.1f}" for times in zip(*rounds, strict=True))])
    header = ["µs per call", "as it is", *WITHOUT, *others]
    print(as_markdown(header, rows))
    parts = [[name, f"{median(timing.wall(part)):.1f}"] for name, part in gather_parts().items()]
    print("\n" + as_markdown(["a gather of 64 rows", "µs"], parts))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
