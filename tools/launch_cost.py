"""Print the wall time of small calls on a GPU, and what each launch cache takes off it.

    python tools/launch_cost.py [CHECKOUT]

With the folder of another checkout, that one's times are printed too. The two take turns.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

import labkit
from labkit.bench import report, timing

ROUNDS = 7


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


def without(cache: str) -> AbstractContextManager[Any]:
    if cache == "repeats":
        return patch("labkit._runtime.repeat.is_watched", lambda: True)
    if cache == "plans":  # and so nothing to repeat either
        return patch("labkit._runtime.launch.Cache.get", lambda *_: None)
    return nullcontext()


def serve() -> None:
    """Time a call for each line of input, which names it and the cache to do without."""
    known = calls()
    for line in sys.stdin:
        name, cache = json.loads(line)
        with without(cache):
            print(median(timing.wall(known[name])), flush=True)


def timer(checkout: Path) -> Callable[[str, str], float]:
    command = [sys.executable, __file__, "--serve"]
    path = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes)

    def time(name: str, cache: str) -> float:
        assert child.stdin and child.stdout
        print(json.dumps([name, cache]), file=child.stdin, flush=True)
        return float(child.stdout.readline())

    return time


def main() -> None:
    if sys.argv[1:] == ["--serve"]:
        return serve()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # the same cores for every child
    ours = timer(Path(__file__).parents[1])
    others = {f"in {folder}": timer(Path(folder).resolve()) for folder in sys.argv[1:]}
    rows = []
    for name in calls():
        rounds = [[time(name, "") for time in (ours, *others.values())] for _ in range(ROUNDS)]
        mine, *theirs = map(median, zip(*rounds, strict=True))
        times = mine, ours(name, "repeats"), ours(name, "plans"), *theirs
        rows.append([name, *(f"{us:.1f} µs" for us in times)])
    header = ["call", "as it is", "without repeats", "without plans either", *others]
    print(report.markdown_table(header, rows))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
