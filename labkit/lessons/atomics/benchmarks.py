"""Chapter 4's benchmark cases."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import triton

import labkit
from labkit._runtime.launch import processors
from labkit.bench.cases import Call, Case, Method, halving
from labkit.bench.suites.calls import index_add
from labkit.bench.suites.methods import CUPY, calling, compiled, cuda_kernel, launching
from labkit.lessons.atomics import steps

CHAPTER = "atomics"
SIDES = (128, 256, 512, 1024, 2048)
_HEADS = 2048

Tensor = torch.Tensor
_cuda = cache(partial(cuda_kernel, Path(__file__).with_name("peers.cu")))
_DRIFT = 0.5  # a method that keeps a long sum in one float32 is timed anyway, with its error shown
_SCRATCH = 2**24 + 2**22


def _torch_bincount(index: Tensor, values: Tensor, bins: int) -> Tensor:
    return torch.bincount(index, values, minlength=bins).float()


def _cuda_bincount(index: Tensor, values: Tensor, bins: int) -> Tensor:
    out, blocks = values.new_zeros(bins), 2 * processors(index.device)
    _cuda("bincount")(blocks, 1024, 4 * bins, out, index, values, len(index), bins)
    return out


@halving("n")
def bincount(name: str, n: int, bins: int, power: int, target: float | None = None) -> Case:
    per_sm = 8 if bins <= 128 else 2

    def step(label: str, kernel: Any, **config: int) -> Method:
        def prepare(index: Tensor, values: Tensor) -> Call:
            enough = min(per_sm * processors(index.device), triton.cdiv(n, config["BLOCK"]))
            programs = enough if "COPIES" in config else None
            return partial(steps.run, kernel, index, values, bins, programs, **config)

        return Method(label, "lesson", prepare, tolerance=_DRIFT)

    def ours(label: str, *sweep: Mapping[str, int], scratch: int = 0, **options: Any) -> Method:
        prepare = calling(labkit.bincount, bins=bins, **{"check": False} | options)
        return Method(label, "labkit", prepare, sweep, scratch=scratch)

    on_chip, replicas = bins <= 4096, min(256, max(2**21 // bins, 2))
    tiles = [{"BLOCK": b, "COPIES": c} for c in (1, 4, 32) for b in (256, 1024, 4096)]
    scratch = 2**18 if on_chip else _SCRATCH  # for the float64 sums
    methods = [
        ours("labkit, check=False", *(tiles if bins <= 256 else ()), scratch=scratch),
        ours("labkit, check=True", check=True),
        ours("labkit, deterministic", deterministic=True, scratch=scratch + 64 * bins + 2**13),
        step("global atomics", steps.global_atomics, BLOCK=1024),
        step("replicated bins", steps.replicated_bins, BLOCK=1024, REPLICAS=replicas),
    ]
    shared = partial(
        step, kernel=steps.shared_atomics, BLOCK=8192 // per_sm, num_warps=64 // per_sm
    )
    methods += [shared("shared bins", COPIES=1)] * on_chip
    methods += [shared("32 copies", COPIES=32)] * (bins <= 256)
    methods += [
        Method("index_add_", "peer", calling(index_add, bins=bins), tolerance=_DRIFT),
        Method("torch.bincount", "peer", calling(_torch_bincount, bins=bins), tolerance=_DRIFT),
    ]
    cuda = Method("CUDA", "peer", calling(_cuda_bincount, bins=bins), (), CUPY, _DRIFT)
    return Case(
        CHAPTER,
        name,
        f"{n:,} float32 into {bins:,} bins, {'skewed' if power > 1 else 'uniform'}",
        bytes=8 * n,
        inputs=lambda device: (steps.skewed(n, bins, power, device), torch.rand(n, device=device)),
        expected=lambda index, values: _torch_bincount(index, values.double(), bins),
        methods=methods + [cuda] * on_chip,
        tolerance=1e-5,
        target=target,
    )


def _cuda_table(heads: int, side: int, device: Any, num_warps: int) -> Tensor:
    strips = side // steps.TILE_N
    out = torch.empty((heads, strips, 2 * side - 1), dtype=torch.int32, device=device)
    _cuda("position_table")(heads * strips, 32 * num_warps, 4 * (2 * side - 1), out, side)
    return out


def _table_case(name: str, heads: int, side: int, remark: str, methods: list[Method]) -> Case:
    """Its bytes are the tables written, so the copy is no ceiling here: the atomics are."""
    return Case(
        CHAPTER,
        name,
        f"position-bias table, N = {side}{remark}" + f", {heads:,} heads" * (heads != _HEADS),
        bytes=4 * heads * (side // steps.TILE_N) * (2 * side - 1),
        inputs=lambda device: (heads, side, device),
        expected=steps.expected_tables,
        methods=methods,
        memory_bound=False,
    )


def _in_global(name: str, sem: str, scope: str = "gpu") -> Method:
    return Method(name, "lesson", launching(steps.tables, steps.table_global, SEM=sem, SCOPE=scope))


@halving("heads")
def position_table(heads: int, side: int) -> Case:
    tuned = launching(_cuda_table, num_warps=4)
    methods = [
        _in_global("global, default", "acq_rel"),
        _in_global("global, relaxed", "relaxed"),
        Method("shared bins", "lesson", launching(steps.tables, steps.table_shared)),
        Method("CUDA", "peer", launching(_cuda_table, num_warps=32), package=CUPY),
        Method("CUDA, fewer threads", "peer", tuned, [{"num_warps": w} for w in (2, 8, 16)], CUPY),
    ]
    return _table_case(f"table{side}", heads, side, "", methods)


@halving("heads")
def orderings(heads: int, side: int) -> Case:
    pairs = [(sem, scope) for sem in ("relaxed", "acq_rel") for scope in ("cta", "gpu", "sys")]
    methods = [_in_global(f"{sem}, {scope}", sem, scope) for sem, scope in pairs]
    return _table_case("orderings", heads, side, ", global atomics", methods)


def _sum_and_add(grad: Tensor, index: Tensor) -> Tensor:
    return index_add(index, grad.sum(0).flatten(), bins=2 * grad.shape[-1] - 1)


def _sum_and_count(grad: Tensor, index: Tensor) -> Tensor:
    return _torch_bincount(index, grad.sum(0).flatten(), 2 * grad.shape[-1] - 1)


def _with_index(prepare: Callable[..., Call]) -> Callable[..., Call]:
    def prepared(grad: Tensor) -> Call:
        position = torch.arange(grad.shape[-1], dtype=torch.int32, device=grad.device)
        return prepare(grad, (position - position[:, None] + position[-1]).flatten())

    return prepared


def _cuda_diagonals(grad: Tensor) -> Tensor:
    batch, side, _ = grad.shape
    out, blocks = grad.new_zeros(2 * side - 1), 4 * processors(grad.device)
    _cuda("diagonal_sums")(blocks, 512, out.nbytes, out, grad, batch, side)
    return out


@halving("batch")
def diagonals(name: str, batch: int, side: int, target: float | None = None) -> Case:
    def step(label: str, kernel: Any) -> Method:
        tile = {"BLOCK_M": min(side, 8), "BLOCK_N": min(side, 256)}
        return Method(label, "lesson", launching(steps.diagonals, kernel, **tile))

    sweep = [{"BLOCK_M": m, "BLOCK_N": n} for m in (1, 8, 32) for n in (32, 64, 128)]
    exactly = calling(labkit.diagonal_sums, deterministic=True)
    return Case(
        CHAPTER,
        name,
        f"diagonal sums of ({batch}, {side}, {side}) float32",
        bytes=4 * batch * side * side,
        inputs=lambda device: (torch.randn(batch, side, side, device=device),),
        expected=labkit.reference.diagonal_sums,
        methods=[
            Method("labkit", "labkit", calling(labkit.diagonal_sums), sweep, scratch=16 * side),
            Method("labkit, deterministic", "labkit", exactly, scratch=_SCRATCH),
            step("atomic per element", steps.atomic_per_element),
            step("batch first", steps.batch_first),
            Method("index_add_", "peer", _with_index(calling(_sum_and_add))),
            Method("torch.bincount", "peer", _with_index(calling(_sum_and_count))),
            Method("torch.compile", "peer", _with_index(compiled(_sum_and_add))),
            Method("CUDA", "peer", calling(_cuda_diagonals), package=CUPY),
        ],
        tolerance=1e-4,
        target=target,
    )


CASES = [
    bincount("skewed", 2**26, 128, 8, 1.10),
    bincount("uniform", 2**26, 128, 1, 1.08),
    bincount("bins4096", 2**26, 4096, 1, 1.08),
    bincount("bins16384", 2**26, 2**14, 1),
    bincount("bins131072", 2**26, 2**17, 1),
    diagonals("diagonals", 128, 2048, 1.02),
    diagonals("one-matrix", 1, 4096),
    *(position_table(_HEADS, side) for side in SIDES),
    orderings(_HEADS, 512),
]
