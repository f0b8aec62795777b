"""Chapter 5's benchmark cases."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import labkit
from labkit._runtime.launch import processors
from labkit.bench.cases import Call, Case, Method, halving
from labkit.bench.suites.methods import CUPY, calling, compiled, cuda_kernel
from labkit.lessons.barriers import steps

CHAPTER = "barriers"
GRAPH = "CUDA graph"

Tensor = torch.Tensor


def _replayed(x: Tensor, count: int, **config: int) -> Call:
    launches, graph = steps.prepare(steps.one_step, x, count, **config), torch.cuda.CUDAGraph()
    launches()
    with torch.cuda.graph(graph):
        result = launches()

    def call(keep: object = launches) -> Tensor:  # the graph uses the rods that `launches` holds
        graph.replay()
        return result

    return call


def _cooperative(x: Tensor, count: int, BLOCK: int, num_warps: int) -> Call:
    kernel = cuda_kernel(Path(__file__).with_name("peers.cu"), "heat", cooperative=True)
    rods = x.new_empty(2, len(x))

    def call() -> Tensor:
        rods[0].copy_(x)
        kernel(len(x) // BLOCK, 32 * num_warps, 0, rods, count, BLOCK)
        return rods[count % 2]

    return call


def stencil(block: int, warps: int, count: int = 1000, programs: int | None = None) -> Case:
    """A program for each SM. The steps wait for each other, so the copy is no ceiling here."""
    config: dict[str, Any] = {"BLOCK": block, "num_warps": warps}

    def launching(kernel: Any) -> Any:
        return lambda x: steps.prepare(kernel, x, count, **config)

    return Case(
        CHAPTER,
        f"heat{block}",
        f"{count:,} steps, {block:,} cells for each SM",
        bytes=2 * 4 * 132 * block,
        inputs=lambda device: (
            torch.randn((programs or processors(device)) * block, device=device),
        ),
        expected=partial(steps.heat, steps=count),
        methods=[
            Method("grid_barrier", "labkit", launching(steps.with_grid_barrier)),
            Method("neighbours' flags", "lesson", launching(steps.with_neighbours)),
            Method("a launch a step", "peer", launching(steps.one_step)),
            Method(GRAPH, "peer", partial(_replayed, count=count, **config)),
            Method("grid.sync()", "peer", partial(_cooperative, count=count, **config), (), CUPY),
        ],
        memory_bound=False,
    )


def _cumsum(x: Tensor) -> Tensor:
    return torch.cumsum(x, -1)


@halving("shape")
def scan(name: str, shape: tuple[int, ...], target: float | None = None) -> Case:
    count, whole = torch.Size(shape).numel(), len(shape) == 1
    sweep = [{"BLOCK": b, "num_warps": w} for b in (1024, 4096, 8192, 16384) for w in (4, 8)]
    chained = calling(partial(steps.scan, steps.chained_scan), BLOCK=min(count // 4, 8192))
    return Case(
        CHAPTER,
        name,
        f"cumsum of {' × '.join(f'{size:,}' for size in shape)} float32",
        bytes=2 * 4 * count,
        inputs=lambda device: (torch.randn(shape, device=device),),
        expected=labkit.reference.cumsum,
        methods=[
            Method("labkit", "labkit", calling(labkit.cumsum), sweep * whole, scratch=count // 25),
            *[Method("chained", "lesson", chained)] * whole,
            Method("torch.cumsum", "peer", calling(_cumsum)),
            Method("torch.compile", "peer", compiled(_cumsum)),
        ],
        tolerance=1e-4,
        target=target,
    )


CASES = [
    scan("scan", (2**27,), 1.08),
    scan("long-rows", (1024, 2**17)),
    scan("short-rows", (2**20, 128)),
    stencil(128, 4),
    stencil(1024, 32),
    stencil(16384, 32),
]
