"""Default calls of every operation, on shapes from real models and on awkward ones.

Each is timed beside eager PyTorch and a plain copy: `labkit bench shapes`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import labkit
from labkit import reference
from labkit.bench.cases import Case, Clock, Method, halving
from labkit.bench.suites.methods import backward, calling

CHAPTER = "shapes"
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

Inputs = Callable[[torch.device], tuple[Any, ...]]
Function = Callable[..., Tensor]


def _case(
    title: str, dtype: torch.dtype | None, moved: int, inputs: Inputs,
    functions: tuple[Function, Function, Function], tolerance: float = 0.0,
    target: float | None = None, clock: Clock = "device", checked: bool = False, sorts: int = 0,
) -> Case:  # fmt: skip
    """`functions` are labkit's, PyTorch's and the reference. On the held clock, their backwards.

    `sorts` is how many indices labkit sorts, which takes scratch of its own.
    """
    ours, eager, exact = (
        backward(calling(f)) if clock == "held" else calling(f) for f in functions
    )
    methods = [
        Method("labkit", "labkit", ours, scratch=max(moved, 2**26) + 32 * sorts),
        Method("PyTorch", "peer", eager, tolerance=tolerance and 0.5),  # its long sums drift
    ]
    if checked:
        unchecked = calling(functions[0], check=False)
        methods.append(Method("labkit, check=False", "labkit", unchecked, scratch=2**26))
    name = "-".join("".join(c if c.isalnum() else " " for c in title.lower()).split())
    return Case(
        CHAPTER, name, title, moved, inputs, lambda *given: exact(*given)(), methods,
        tolerance, target, clock, needs_bfloat16=dtype == BF16,
    )  # fmt: skip


def _spelt(shape: tuple[int, ...], dtype: torch.dtype, *remarks: str) -> str:
    return ", ".join(filter(None, [f"{shape} {str(dtype).removeprefix('torch.')}", *remarks]))


def _tensor(
    device: torch.device, shape: tuple[int, ...], dtype: torch.dtype, layout: str = ""
) -> Tensor:
    """`layout` may say "transposed", of the last two axes, and "sliced", from wider rows."""
    *outer, rows, columns = (1, *shape) if len(shape) == 1 else shape
    rows, columns = (columns, rows) if "transposed" in layout else (rows, columns)
    whole = (*outer, rows, 2 * columns + 8 if "sliced" in layout else columns)
    if dtype.is_floating_point:
        x = torch.randn(whole, dtype=dtype, device=device)
    else:
        x = torch.randint(100, whole, dtype=dtype, device=device)
    x = x[..., :columns]
    return (x.mT if "transposed" in layout else x).view(shape)


def _indices(device: torch.device, count: int, length: int, spread: str) -> Tensor:
    if "Zipf" in spread:  # as the words of a text are
        odds = 1 / torch.arange(1, length + 1, device=device, dtype=torch.float64)
        draws = torch.rand(count, device=device, dtype=torch.float64) * odds.sum()
        ranks = torch.searchsorted(odds.cumsum(0), draws).clamp_(max=length - 1)
        index = torch.randperm(length, device=device)[ranks]
    else:
        index = torch.randint(length, (count,), device=device)
    if "half" in spread:
        index[torch.rand(count, device=device) < 0.5] = 0
    return index.sort().values if "sorted" in spread else index


def _torch_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    taps, (steps, channels) = weight.shape[1], x.shape[1:]
    y = F.conv1d(x.mT, weight[:, None], bias, padding=taps - 1, groups=channels)
    return F.silu(y[..., :steps]).mT


@halving("shape")
def conv(
    shape: tuple[int, int, int], taps: int, dtype: torch.dtype = BF16, layout: str = "",
    targets: tuple[float | None, float | None] = (None, None),
) -> Iterator[Case]:  # fmt: skip
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        x, channels = _tensor(device, shape, dtype, layout), shape[2]
        return x, _tensor(device, (channels, taps), dtype), _tensor(device, (channels,), dtype)

    def with_gradient(device: torch.device) -> tuple[Tensor, ...]:
        x, *rest = inputs(device)
        return torch.randn_like(x), x, *rest

    ours, exact = (partial(m.causal_conv1d, activation="silu") for m in (labkit, reference))
    title = _spelt(shape, dtype, f"K = {taps}", layout.replace("transposed", "time contiguous"))
    size, functions = math.prod(shape) * dtype.itemsize, (ours, _torch_conv, exact)
    yield _case(f"conv {title}", dtype, 2 * size, inputs, functions, 2**-6, targets[0])
    yield _case(
        f"conv backward {title}",
        dtype,
        3 * size,
        with_gradient,
        functions,
        2**-6,
        targets[1],
        "held",
    )


def step(batch: int, channels: int) -> Iterator[Case]:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        shapes = (batch, 1, channels), (channels, 4), (channels,)
        x, weight, bias = (_tensor(device, shape, BF16) for shape in shapes)
        # Every step of the past is this one, so that repeating the call changes nothing.
        return x, x.repeat(1, 3, 1), torch.full((batch,), 5, device=device), weight, bias

    def eager(x: Tensor, ring: Tensor, _: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        window = torch.cat([ring, x], 1)
        ring.copy_(window[:, 1:])
        return F.silu((window * weight.T).sum(1, keepdim=True) + bias)

    ours, exact = (partial(m.causal_conv1d_step, activation="silu") for m in (labkit, reference))
    title = f"conv step {_spelt((batch, channels), BF16, 'wall time')}"
    yield _case(
        title, BF16, 12 * batch * channels, inputs, (ours, eager, exact), 2**-5, clock="wall"
    )


@halving("count", "table")
def gather(
    count: int, table: tuple[int, ...], dtype: torch.dtype = BF16, spread: str = "",
    clocks: tuple[Clock, ...] = ("device", "held"),
) -> Iterator[Case]:  # fmt: skip
    def inputs(device: torch.device) -> tuple[Tensor, Tensor]:
        return _tensor(device, table, dtype, spread), _indices(device, count, table[0], spread)

    def eager(src: Tensor, rows: Tensor) -> Tensor:
        return F.embedding(rows, src) if src.ndim == 2 else src[rows]

    def with_gradient(device: torch.device) -> tuple[Tensor, ...]:
        return _tensor(device, (count, *table[1:]), dtype), *inputs(device)

    def in_float32(src: Tensor, rows: Tensor) -> Tensor:
        return src.float()[rows].to(dtype)

    title, row = f"{count} of {_spelt(table, dtype, spread)}", math.prod(table[1:]) * dtype.itemsize
    for clock in clocks:
        if clock == "held":
            moved, functions = (count + table[0]) * row, (labkit.gather_rows, eager, in_float32)
            yield _case(
                f"gather backward {title}",
                dtype,
                moved,
                with_gradient,
                functions,
                2**-7,
                clock=clock,
                sorts=count,
            )
        else:
            functions = labkit.gather_rows, eager, reference.gather_rows
            label = f"gather {title}" + ", wall time" * (clock == "wall")
            yield _case(label, dtype, 2 * count * row, inputs, functions, clock=clock, checked=True)


@halving("count", "table")
def copy(
    count: int, table: tuple[int, ...], dtype: torch.dtype = BF16, clock: Clock = "device"
) -> Iterator[Case]:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        dst, src = (_tensor(device, shape, dtype) for shape in (table, (2 * count, *table[1:])))
        dst_rows, src_rows = (torch.randperm(len(t), device=device)[:count] for t in (dst, src))
        return dst, dst_rows, src, src_rows

    def eager(dst: Tensor, dst_rows: Tensor, src: Tensor, src_rows: Tensor) -> Tensor:
        dst[dst_rows] = src[src_rows]
        return dst

    def exact(dst: Tensor, *rest: Tensor) -> Tensor:
        return reference.copy_rows(dst.clone(), *rest)

    title = f"copy {count} rows into {_spelt(table, dtype, 'wall time' * (clock == 'wall'))}"
    moved = 2 * count * math.prod(table[1:]) * dtype.itemsize
    yield _case(
        title, dtype, moved, inputs, (labkit.copy_rows, eager, exact), clock=clock, checked=True
    )


@halving("n")
def count(
    n: int, bins: int, dtype: torch.dtype | None, spread: str = "", target: float | None = None,
    clock: Clock = "device",
) -> Iterator[Case]:  # fmt: skip
    def inputs(device: torch.device) -> tuple[Tensor | None, ...]:
        weights = None if dtype is None else torch.rand(n, dtype=dtype, device=device)
        return _indices(device, n, bins, spread), weights

    def eager(index: Tensor, weights: Tensor | None) -> Tensor:
        if weights is None:
            return torch.bincount(index, minlength=bins)
        return weights.new_zeros(bins, dtype=F32).index_add_(0, index, weights.float())

    def exact(index: Tensor, weights: Tensor | None) -> Tensor:
        sums = torch.bincount(index, None if weights is None else weights.double(), bins)
        return sums if weights is None else sums.float()

    things = _spelt((n,), dtype or torch.int64, spread, "wall time" * (clock == "wall"))
    title, moved = (
        f"bincount into {bins} bins of {things}",
        n * (8 + (dtype.itemsize if dtype else 0)),
    )
    functions = partial(labkit.bincount, bins=bins), eager, exact
    yield _case(
        title, dtype, moved, inputs, functions, 1e-3 if dtype else 0, target, clock, checked=True
    )


@halving("shape")
def diagonals(
    shape: tuple[int, ...], dtype: torch.dtype = BF16, layout: str = "", target: float | None = None
) -> Iterator[Case]:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        m, n = (torch.arange(size, device=device) for size in shape[-2:])
        return _tensor(device, shape, dtype, layout), (n - m[:, None] + len(m) - 1).flatten()

    def eager(grad: Tensor, index: Tensor) -> Tensor:
        summed = grad.sum(0, dtype=F32).flatten(-2)
        return summed.new_zeros(*shape[1:-2], sum(shape[-2:]) - 1).index_add_(-1, index, summed)

    functions = (
        lambda grad, _: labkit.diagonal_sums(grad),
        eager,
        lambda grad, _: reference.diagonal_sums(grad),
    )
    title, moved = (
        f"diagonal sums {_spelt(shape, dtype, layout)}",
        math.prod(shape) * dtype.itemsize,
    )
    yield _case(title, dtype, moved, inputs, functions, 1e-4, target)


@halving("shape")
def scan(
    shape: tuple[int, ...], dtype: torch.dtype = F32, layout: str = "", target: float | None = None
) -> Iterator[Case]:
    def inputs(device: torch.device, count: int = 1) -> tuple[Tensor, ...]:
        return tuple(_tensor(device, shape, dtype, layout) for _ in range(count))

    title, size = _spelt(shape, dtype, layout), 2 * math.prod(shape) * dtype.itemsize
    functions = labkit.cumsum, partial(torch.cumsum, dim=-1), reference.cumsum
    tolerance = {F32: 1e-4, BF16: 2**-7}.get(dtype, 0)
    yield _case(f"cumsum {title}", dtype, size, inputs, functions, tolerance, target)
    if dtype == F32 and not layout:
        two = partial(inputs, count=2)
        yield _case(
            f"cumsum backward {title}", dtype, size, two, functions, tolerance, clock="held"
        )


@halving("shape")
def transpose(
    shape: tuple[int, int], dtype: torch.dtype, layout: str = "", target: float | None = None
) -> Iterator[Case]:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        return (_tensor(device, shape, dtype, layout),)

    title, size = _spelt(shape, dtype, layout), 2 * math.prod(shape) * dtype.itemsize
    functions = labkit.transpose, lambda x: x.T.contiguous(), reference.transpose
    yield _case(f"transpose {title}", dtype, size, inputs, functions, target=target)


@halving("shape")
def tiles(shape: tuple[int, int], dtype: torch.dtype, layout: str) -> Iterator[Case]:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        return _tensor(device, shape, dtype), _tensor(device, shape, dtype, layout)

    title, size = (
        f"copy tiles {_spelt(shape, dtype, layout)}",
        2 * math.prod(shape) * dtype.itemsize,
    )
    yield _case(
        title, dtype, size, inputs, (labkit.copy_tiles, Tensor.copy_, lambda _, src: src.clone())
    )


_GPT2, _LLAMA, _MANY_TAPS = (50257, 768), (128256, 4096), (1.5, 4)
_GROUPS = [
    conv((4, 2048, 5376), 4),  # Mamba-2 2.7B
    conv((4, 2048, 5376), 4, layout="sliced"),
    conv((8, 2048, 1536), 4, F32, "transposed"),  # Mamba 130M
    conv((8, 4096, 2048), 3, layout="transposed"),  # LFM2
    conv((8, 4093, 4096), 4, layout="transposed", targets=(1.4, 2)),
    conv((16, 1001, 2048), 4, F16, "transposed", (1.4, 2)),
    conv((8, 4093, 2048), 4),
    conv((16, 2000, 1001), 4),
    conv((1, 517, 4096), 4),
    conv((64, 1500, 512), 31, targets=_MANY_TAPS),  # a Conformer
    conv((64, 1500, 512), 31, layout="transposed", targets=_MANY_TAPS),
    conv((32, 2048, 512), 15, targets=_MANY_TAPS),
    conv((32, 2048, 512), 15, layout="transposed", targets=_MANY_TAPS),
    step(1, 5376),
    step(64, 2048),
    gather(65536, _GPT2),
    gather(65536, _GPT2, spread="Zipf"),
    gather(65536, _GPT2, spread="half padding"),
    gather(65536, (256, 768), spread="a vocabulary of bytes"),
    gather(16384, _LLAMA, spread="Zipf"),
    gather(2048, _GPT2, F32, "Zipf"),
    gather(512, (512, 768), spread="sorted"),
    gather(2**20, (2**22, 64), F32),  # a recommender's table
    gather(2**17, (2**18, 1001), F16),
    gather(2**16, (2**16, 1024), spread="sliced", clocks=("device",)),
    gather(2**25, (2**25,), F32, clocks=("device",)),
    gather(2**24, (2**16,), F32, clocks=("device",)),
    gather(2**23, (2**22, 3), F32),  # points in space
    gather(2**23, (2**23, 4), F16, clocks=("device",)),
    gather(64, _GPT2, clocks=("wall",)),
    copy(11, (100, 5120), F32, "wall"),
    copy(1024, (2**16, 128), clock="wall"),
    copy(4096, (2**13, 64)),
    copy(4096, (2**24, 64)),
    copy(2**15, (2**18, 1024)),  # a paged cache
    copy(2**16, (2**17, 1001), F16),
    copy(2**20, (2**22, 16), F32),
    count(2**26, 64, None),  # tokens for each expert
    count(2**26, 256, F32),
    count(2**26, 4096, F32, "sorted", 2),
    count(2**26, 4096, None, "sorted", 2),
    count(2**25, 100_000, F32, "sorted", 2),
    count(2**26, 50257, None, "Zipf", 2.5),
    count(2**26, 128256, None, "Zipf", 2.5),
    count(2**26, 50257, F32, "Zipf", 2.5),
    count(2**26, 1000, BF16, "half padding"),
    count(2**25, 50257, None),
    count(2**24, 2**22, F32),
    count(4096, 64, None, clock="wall"),
    diagonals((512, 12, 197, 197), target=1.25),  # ViT
    diagonals((4096, 4, 49, 49), F32, target=1.25),  # Swin
    diagonals((128, 3, 577, 577), F16, target=1.25),
    diagonals((32, 12, 512, 512)),  # T5
    diagonals((64, 2048, 2048)),
    diagonals((4, 8, 1500, 1500), F32),
    diagonals((16, 16, 512, 1024), layout="transposed"),
    diagonals((8, 12, 128, 128)),
    scan((1000, 50257), target=1.25),  # nucleus sampling
    scan((256, 128256)),
    scan((65536, 1001), target=1.25),
    scan((2**26 + 1,)),
    scan((2**20, 64)),
    scan((8192, 8192), layout="transposed", target=1.5),
    scan((4096, 8192), layout="sliced"),
    scan((2048, 32001), BF16),
    scan((2**24,), torch.int64),
    scan((8, 50257)),
    transpose((4096, 14336), BF16),
    transpose((50257, 768), F32),
    transpose((10001, 10003), torch.uint8, target=1.5),
    transpose((8191, 8193), F16),
    transpose((16384, 8192), torch.int8),
    transpose((2**23, 3), F32),
    transpose((8192, 4096), BF16, "sliced"),
    tiles((16384, 4096), BF16, "sliced"),
    tiles((16384, 1001), F32, "sliced"),
    tiles((8192, 4096), F32, "transposed"),
]
CASES = [case for group in _GROUPS for case in group]
