"""Chapter 2's benchmark cases. A case's bytes are the rows alone, without their indices."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import triton

import labkit
from labkit.bench.cases import Call, Case, Clock, Method, halving
from labkit.bench.suites.calls import assign_rows
from labkit.bench.suites.methods import calling, compiled
from labkit.lessons.gather import steps

CHAPTER = "gather"
ASKERS_ROWS = [1, 3, 5, 7, 9, 12, 18, 22, 96, 98, 99]

Tensor = torch.Tensor
Inputs = Callable[[torch.device], tuple[Tensor, Tensor, Tensor]]  # dst_rows, src, src_rows


def _select_and_copy(dst: Tensor, dst_rows: Tensor, src: Tensor, src_rows: Tensor) -> Tensor:
    return dst.index_copy_(0, dst_rows, src.index_select(0, src_rows))


def _index(src: Tensor, rows: Tensor) -> Tensor:
    return src[rows]


def _into_zeros(prepare: Callable[..., Call], long: bool = False) -> Callable[..., Call]:
    """Gives each method a destination of its own. Eager PyTorch gets the int64 that it prefers."""

    def with_dst(dst_rows: Tensor, src: Tensor, src_rows: Tensor, **config: Any) -> Call:
        if long:
            dst_rows, src_rows = dst_rows.long(), src_rows.long()
        return prepare(torch.zeros_like(src), dst_rows, src, src_rows, **config)

    return with_dst


def _step(name: str, kernel: Any, *sweep: Mapping[str, int]) -> Method:
    def prepare(*tensors: Tensor, config: Mapping[str, Any] = sweep[0]) -> Call:
        return steps.prepare(kernel, *tensors, **config)

    return Method(name, "lesson", _into_zeros(prepare), sweep if len(sweep) > 1 else ())


def _tiles(width: int) -> list[dict[str, int]]:
    columns = min(triton.next_power_of_2(width), 1024)
    rows = [max(1024 // columns, 1) * factor for factor in (1, 2, 4)]
    return [{"BLOCK_R": r, "BLOCK_C": c} for c in (columns, columns // 2) for r in rows]


def _copy_case(
    name: str, title: str, row_bytes: int, width: int, inputs: Inputs, **options: Any
) -> Case:
    swept = options.get("clock", "device") == "device"
    tiles = _tiles(width)
    columns = [{"BLOCK_C": tiles[0]["BLOCK_C"], "num_warps": warps} for warps in (4, 2, 1)]
    keep = slice(3 if swept else 1)  # each step varies one thing: its warps, or its rows
    unchecked = calling(labkit.copy_rows, check=False)
    return Case(
        CHAPTER,
        name,
        title,
        bytes=2 * row_bytes,
        inputs=inputs,
        expected=lambda *inputs: _into_zeros(calling(assign_rows))(*inputs)(),
        methods=[
            Method("labkit, check=False", "labkit", _into_zeros(unchecked), tiles if swept else ()),
            Method("labkit, check=True", "labkit", _into_zeros(calling(labkit.copy_rows))),
            _step("index per element", steps.index_per_element, {"BLOCK": 512}),
            _step("index per row", steps.index_per_row, *columns[keep]),
            _step("tile of rows", steps.tile_of_rows, *tiles[keep]),
            Method("dst[d] = src[s]", "peer", _into_zeros(calling(assign_rows), long=True)),
            Method("index_select", "peer", _into_zeros(calling(_select_and_copy), long=True)),
            Method("torch.compile", "peer", _into_zeros(compiled(assign_rows))),
        ],
        **options,
    )


@halving("count", "length")
def random_rows(
    name: str, count: int, length: int, width: int, dtype: torch.dtype, target: float | None
) -> list[Case]:
    """A copy from random rows to random rows, and a gather of the same rows."""
    title = f"{count:,} of {length:,} rows × {width} {str(dtype).removeprefix('torch.')}"
    row_bytes = count * width * dtype.itemsize
    options: dict[str, Any] = {"target": target, "needs_bfloat16": dtype == torch.bfloat16}

    def inputs(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        dst_rows, src_rows = (torch.randperm(length, device=device)[:count].int() for _ in "ds")
        return dst_rows, torch.randn(length, width, dtype=dtype, device=device), src_rows

    def eager(function: Callable[..., Tensor]) -> Callable[..., Call]:
        return lambda src, rows: partial(function, src, rows.long())

    gather = Case(
        CHAPTER,
        f"{name}-gather",
        f"gather {title}",
        bytes=2 * row_bytes,
        inputs=lambda device: inputs(device)[1:],
        expected=_index,
        methods=[
            Method(
                "labkit, check=False",
                "labkit",
                calling(labkit.gather_rows, check=False),
                _tiles(width),
            ),
            Method("labkit, check=True", "labkit", calling(labkit.gather_rows)),
            Method("src[rows]", "peer", eager(_index)),
            Method("index_select", "peer", eager(lambda src, rows: src.index_select(0, rows))),
            Method("torch.compile", "peer", compiled(_index)),
        ],
        **options,
    )
    return [_copy_case(name, f"copy {title}", row_bytes, width, inputs, **options), gather]


def askers_rows(name: str, clock: Clock, remark: str) -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        src_rows = torch.tensor(ASKERS_ROWS, dtype=torch.int32, device=device)
        return src_rows.flip(0), torch.randn(100, 5120, device=device), src_rows

    title = f"copy 11 of 100 rows × 5120 float32, {remark}"
    return _copy_case(name, title, 11 * 5120 * 4, 5120, inputs, clock=clock)


CASES = [
    *random_rows("wide", 16_384, 65_536, 5120, torch.float32, 1.08),
    *random_rows("embedding", 2**20, 2**22, 128, torch.bfloat16, 1.12),
    *random_rows("odd", 65_536, 131_072, 1001, torch.float16, 1.35),
    *random_rows("narrow", 2**22, 2**24, 16, torch.float32, None),
    askers_rows("asker", "device", "device time"),
    askers_rows("asker-enqueue", "enqueue", "host clock without synchronising"),
    askers_rows("asker-wall", "wall", "wall time per eager call"),
    askers_rows("asker-graph", "graph", "per call in a CUDA graph"),
]
