"""Chapter 3's benchmark cases."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

import labkit
from labkit.bench.cases import Call, Case, Method, halving
from labkit.bench.suites.methods import calling, compiled, launching
from labkit.lessons.tiles import native, steps

CHAPTER = "tiles"
OURS, THEIRS = "ll block pointer", "tl block pointer"

Tensor = torch.Tensor


def _into_zeros(prepare: Callable[..., Call]) -> Callable[..., Call]:
    return lambda src, **config: prepare(torch.zeros_like(src), src, **config)


def _both_ways(kernel: Any, method: Callable[[Any], Callable[..., Call]]) -> list[Method]:
    """One kernel on labkit's block pointers, and on Triton's own."""

    def theirs(*inputs: Tensor) -> Call:
        if not native.AVAILABLE:
            raise ImportError("this Triton has no block pointers")
        return method(native.native(kernel))(*inputs)

    return [Method(OURS, "lesson", method(kernel)), Method(THEIRS, "peer", theirs)]


def _copying(**config: int) -> Callable[[Any], Callable[..., Call]]:
    return lambda kernel: _into_zeros(launching(steps.run, kernel, **config))


def _matrix_case(
    name: str,
    title: str,
    shape: tuple[int, int],
    dtype: torch.dtype,
    expected: Callable[[Tensor], Tensor],
    methods: Sequence[Method],
    **options: Any,
) -> Case:
    return Case(
        CHAPTER,
        name,
        title.format(f"{shape[0]} × {shape[1]} {str(dtype).removeprefix('torch.')}"),
        bytes=2 * shape[0] * shape[1] * dtype.itemsize,
        inputs=lambda device: (torch.randn(shape, dtype=dtype, device=device),),
        expected=expected,
        methods=methods,
        needs_bfloat16=dtype == torch.bfloat16,
        **options,
    )


def one_program(side: int) -> Case:
    """The original experiment, and beside it a grid of small tiles."""
    whole = _copying(BLOCK_M=side, BLOCK_N=side)
    tiled = _copying(BLOCK_M=1024 // side, BLOCK_N=side)
    methods = [
        Method("block of pointers", "lesson", whole(steps.block_of_pointers)),
        *_both_ways(steps.block_pointer, whole),
        Method("grid of tiles", "lesson", tiled(steps.grid_of_tiles)),
    ]
    title, shape = "copy {}, per call in a CUDA graph", (side, side)
    return _matrix_case(
        f"side{side}", title, shape, torch.float32, torch.clone, methods, clock="graph"
    )


def _addressings(
    prepare: Callable[..., Callable[..., Call]], sweep: Sequence[Mapping[str, int]], tma: bool
) -> list[Method]:
    """The first is what `"auto"` takes."""
    names = ["pointers", "block_ptr", "descriptor"][: 3 if tma else 2]
    return [
        Method(f"labkit, {name}", "labkit", prepare(addressing=name), () if i else sweep)
        for i, name in enumerate(names)
    ]


def _assign(dst: Tensor, src: Tensor) -> Tensor:
    return dst.copy_(src)


@halving("side")
def copy(side: int) -> Case:
    sweep = [{"BLOCK_M": m, "BLOCK_N": n} for m in (1, 4, 16) for n in (16, 64, 256, 1024)]
    methods = [
        *_addressings(lambda **how: _into_zeros(calling(labkit.copy_tiles, **how)), sweep, True),
        Method("PyTorch", "peer", _into_zeros(calling(_assign))),
        Method("torch.compile", "peer", _into_zeros(compiled(_assign))),
    ]
    shape = (side, side)
    return _matrix_case("copy", "copy {}", shape, torch.float32, torch.clone, methods, target=1.03)


def _contiguous(x: Tensor) -> Tensor:
    return x.T.contiguous()


@halving("shape")
def transpose(name: str, shape: tuple[int, int], dtype: torch.dtype, target: float | None) -> Case:
    sweep = [{"BLOCK_M": m, "BLOCK_N": n} for m in (4, 32, 64, 128) for n in (32, 64, 128)]
    aligned = all(side * dtype.itemsize % 16 == 0 for side in shape)
    methods = [
        *_addressings(partial(calling, labkit.transpose), sweep, aligned),
        Method("PyTorch", "peer", calling(_contiguous)),
        Method("torch.compile", "peer", compiled(_contiguous)),
    ]
    return _matrix_case(name, "transpose {}", shape, dtype, _contiguous, methods, target=target)


@halving("side")
def library_copy(side: int) -> Case:
    methods = _both_ways(steps.grid_of_tiles, _copying(BLOCK_M=4, BLOCK_N=256))
    title, shape = "copy {}, in a grid of tiles", (side, side)
    return _matrix_case("library-copy", title, shape, torch.float32, torch.clone, methods)


@halving("side")
def library_matmul(side: int) -> Case:
    config = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
    return Case(
        CHAPTER,
        "library-matmul",
        f"matmul of {side} × {side} float16, in a grid of tiles",
        bytes=3 * 2 * side * side,
        inputs=lambda device: tuple(torch.randn(2, side, side, dtype=torch.half, device=device)),
        expected=lambda a, b: (a.double() @ b.double()).half(),
        methods=_both_ways(steps.matmul_kernel, partial(launching, steps.matmul, **config)),
        tolerance=2**-9,
    )


CASES = [
    transpose("transpose", (8192, 8192), torch.float32, 1.05),
    transpose("transpose-bf16", (16384, 8192), torch.bfloat16, 1.05),
    transpose("transpose-odd", (8191, 8193), torch.float32, None),
    copy(8192),
    *map(one_program, (32, 64, 128, 256)),
    library_copy(8192),
    library_matmul(4096),
]
