"""A default call of each operation, at any size, beside eager PyTorch and `torch.compile`.

With `clock="held"`, a case is the backward pass of that call.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import labkit
from labkit import reference
from labkit.bench.cases import Case, Clock, Method, halving
from labkit.bench.suites.methods import backward, calling, compiled

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
UNCHECKED = "labkit, check=False"
_SECTOR, _INDEX = 32, 8  # bytes

Shape = tuple[int, ...]
Inputs = Callable[[torch.device], tuple[Any, ...]]
Function = Callable[..., Tensor]


def _case(
    title: str, moved: int, inputs: Inputs, ours: Function, eager: Function, exact: Function,
    tolerance: float = 0.0, clock: Clock = "device", *,
    fusible: Function | None = None,  # for torch.compile, if it does better with this than `eager`
    indices: int = 0,  # how many labkit checks, or sorts in a backward pass
    sectors: int = 0,
) -> Case:  # fmt: skip
    def with_gradient(device: torch.device) -> tuple[Any, ...]:
        given = inputs(device)
        return torch.randn_like(ours(*given)), *given  # in the layout of the result

    held, drift = clock == "held", tolerance and 0.5  # PyTorch's long sums drift
    timed = backward if held else lambda prepare: prepare
    scratch = max(2 * moved, 2**26) + 32 * indices
    methods = [
        Method("labkit", "labkit", timed(calling(ours)), scratch=scratch),
        Method("PyTorch", "peer", timed(calling(eager)), tolerance=drift),
        Method("torch.compile", "peer", timed(compiled(fusible or eager)), tolerance=drift),
    ]
    if indices and not held:
        methods.append(Method(UNCHECKED, "labkit", calling(ours, check=False), scratch=scratch))
    title = title.format(" backward" * held) + ", wall time" * (clock == "wall")
    return Case(
        "shapes", "-".join(re.findall(r"\w+", title.lower())), title, moved,
        with_gradient if held else inputs, lambda *given: timed(calling(exact))(*given)(), methods,
        tolerance, clock=clock, needs_bfloat16="bfloat16" in title, sector_bytes=sectors,
    )  # fmt: skip


def _spelt(shape: Shape, dtype: torch.dtype, *remarks: str) -> str:
    return ", ".join(filter(None, [f"{shape} {str(dtype).removeprefix('torch.')}", *remarks]))


def _tensor(device: torch.device, shape: Shape, dtype: torch.dtype, layout: str = "") -> Tensor:
    """`layout` may say "transposed", of the last two axes, and "sliced", from wider rows."""
    *outer, rows, columns = (1, *shape) if len(shape) == 1 else shape
    rows, columns = (columns, rows) if "transposed" in layout else (rows, columns)
    whole = (*outer, rows, 2 * columns + 8 if "sliced" in layout else columns)
    fill = torch.randn if dtype.is_floating_point else partial(torch.randint, 100)
    x = fill(whole, dtype=dtype, device=device)[..., :columns]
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


def _in_sectors(row: int) -> int:
    """The bytes of the sectors that a row of so many bytes touches, on average."""
    return row + _SECTOR - math.gcd(row, _SECTOR)


def _torch_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    taps, (steps, channels) = weight.shape[1], x.shape[1:]
    y = F.conv1d(x.mT, weight[:, None], bias, padding=taps - 1, groups=channels)
    return F.silu(y[..., :steps]).mT


def _shifted_sum(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The padding keeps the layout of `x`, or the compiled kernel would have to transpose."""
    taps, steps = weight.shape[1], x.shape[1]
    padded = F.pad(x.mT, (taps - 1, 0)).mT if x.stride(1) == 1 else F.pad(x, (0, 0, taps - 1, 0))
    y = sum(padded[:, j : j + steps].float() * weight[:, j] for j in range(taps))
    return F.silu(y + bias).to(x.dtype)


@halving("shape")
def conv(
    shape: Shape, taps: int, dtype: torch.dtype = BF16, layout: str = "", clock: Clock = "device"
) -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        x, channels = _tensor(device, shape, dtype, layout), shape[2]
        return x, _tensor(device, (channels, taps), dtype), _tensor(device, (channels,), dtype)

    ours, exact = (partial(m.causal_conv1d, activation="silu") for m in (labkit, reference))
    things = _spelt(shape, dtype, f"K = {taps}", layout.replace("transposed", "time contiguous"))
    moved = (3 if clock == "held" else 2) * math.prod(shape) * dtype.itemsize
    functions, tolerance = (ours, _torch_conv, exact), 1e-4 if dtype == F32 else 2**-6
    title = "conv{} " + things
    return _case(title, moved, inputs, *functions, tolerance, clock, fusible=_shifted_sum)


def _torch_step(x: Tensor, ring: Tensor, _: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    window = torch.cat([ring, x], 1)
    ring.copy_(window[:, 1:])
    return F.silu((window * weight.T).sum(1, keepdim=True) + bias)


@halving("batch")
def step(batch: int, channels: int, dtype: torch.dtype = BF16, clock: Clock = "device") -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        shapes = (batch, 1, channels), (channels, 4), (channels,)
        x, weight, bias = (_tensor(device, shape, dtype) for shape in shapes)
        # Every step of the past is this one, so that repeating the call changes nothing.
        return x, x.repeat(1, 3, 1), torch.full((batch,), 5, device=device), weight, bias

    ours, exact = (partial(m.causal_conv1d_step, activation="silu") for m in (labkit, reference))
    title, moved = f"conv step {_spelt((batch, channels), dtype)}", 6 * batch * channels
    functions = ours, _torch_step, exact
    return _case(title, moved * dtype.itemsize, inputs, *functions, 2**-5, clock, indices=batch)


def _embedding(src: Tensor, rows: Tensor) -> Tensor:
    return F.embedding(rows, src)


@halving("count", "table")
def gather(
    count: int, table: Shape, dtype: torch.dtype = BF16, spread: str = "", clock: Clock = "device"
) -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, Tensor]:
        return _tensor(device, table, dtype, spread), _indices(device, count, table[0], spread)

    def exact(src: Tensor, rows: Tensor) -> Tensor:
        return _embedding(src.double() if src.requires_grad else src, rows).to(dtype)

    title, row = f"gather{{}} {count} of {_spelt(table, dtype, spread)}", table[1] * dtype.itemsize
    held, functions = clock == "held", (labkit.gather_rows, _embedding, exact)
    written = (table[0] if held else count) * row
    read = table[1] * _SECTOR if "transposed" in spread and not held else _in_sectors(row)
    return _case(
        title, count * row + written, inputs, *functions, held * 2**-7, clock,
        indices=count, sectors=count * (read + _INDEX) + written,
    )  # fmt: skip


def assign_rows(dst: Tensor, dst_rows: Tensor, src: Tensor, src_rows: Tensor) -> Tensor:
    dst[dst_rows] = src[src_rows]
    return dst


@halving("count", "table")
def copy(
    count: int, table: Shape, dtype: torch.dtype = BF16, layout: str = "", clock: Clock = "device"
) -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        dst, src = (_tensor(device, s, dtype, layout) for s in (table, (2 * count, table[1])))
        dst_rows, src_rows = (torch.randperm(len(t), device=device)[:count] for t in (dst, src))
        return dst, dst_rows, src, src_rows

    def exact(dst: Tensor, *rest: Tensor) -> Tensor:
        return reference.copy_rows(dst.clone(), *rest, check=False)

    title, row = f"copy {count} rows into {_spelt(table, dtype, layout)}", table[1] * dtype.itemsize
    return _case(
        title, 2 * count * row, inputs, labkit.copy_rows, assign_rows, exact, clock=clock,
        indices=count, sectors=2 * count * (_in_sectors(row) + _INDEX),
    )  # fmt: skip


def index_add(index: Tensor, weights: Tensor | None = None, *, bins: int) -> Tensor:
    """It counts in 32 bits, since `torch.compile` makes no atomics of 64."""
    values = torch.ones_like(index, dtype=torch.int32) if weights is None else weights.float()
    sums = values.new_zeros(bins).index_add_(0, index, values)
    return sums.long() if weights is None else sums


@halving("n")
def bincount(
    n: int, bins: int, dtype: torch.dtype | None, spread: str = "", clock: Clock = "device"
) -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        index = _indices(device, n, bins, spread)
        return (index, torch.rand(n, dtype=dtype, device=device)) if dtype else (index,)

    def exact(index: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            return torch.bincount(index, minlength=bins)
        wide = weights.double()
        return wide.new_zeros(bins).index_add(0, index, wide).float()

    title = f"bincount{{}} into {bins} bins of {_spelt((n,), dtype or torch.int64, spread)}"
    ours, added = partial(labkit.bincount, bins=bins), partial(index_add, bins=bins)
    moved, eager = n * (_INDEX + (dtype.itemsize if dtype else 0)), added if dtype else exact
    tolerance = 1e-4 if dtype else 0
    return _case(
        title, moved, inputs, ours, eager, exact, tolerance, clock, fusible=added, indices=n
    )


def _sum_and_add(grad: Tensor, index: Tensor) -> Tensor:
    summed, length = grad.sum(0, dtype=F32).flatten(-2), sum(grad.shape[-2:]) - 1
    return summed.new_zeros(*grad.shape[1:-2], length).index_add_(-1, index, summed)


@halving("shape")
def diagonals(shape: Shape, dtype: torch.dtype = BF16, layout: str = "") -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        m, n = (torch.arange(size, device=device) for size in shape[-2:])
        return _tensor(device, shape, dtype, layout), (n - m[:, None] + len(m) - 1).flatten()

    ours, exact = (lambda grad, _, m=m: m.diagonal_sums(grad) for m in (labkit, reference))
    title, moved = f"diagonal sums {_spelt(shape, dtype, layout)}", math.prod(shape)
    return _case(title, moved * dtype.itemsize, inputs, ours, _sum_and_add, exact, 1e-4)


@halving("shape")
def cumsum(
    shape: Shape, dtype: torch.dtype = F32, layout: str = "", clock: Clock = "device"
) -> Case:
    def exact(x: Tensor) -> Tensor:  # PyTorch sums a gradient in the type of the input
        return reference.cumsum(x.double()).to(dtype) if x.requires_grad else reference.cumsum(x)

    moved = math.prod(shape) * (dtype.itemsize + (dtype.itemsize if dtype.is_floating_point else 8))
    return _case(
        "cumsum{} " + _spelt(shape, dtype, layout), moved,
        lambda device: (_tensor(device, shape, dtype, layout),),
        labkit.cumsum, lambda x: x.cumsum(-1), exact,
        {F32: 1e-4, BF16: 2**-7, F16: 2**-10}.get(dtype, 0), clock,
    )  # fmt: skip


@halving("shape")
def transpose(shape: Shape, dtype: torch.dtype, layout: str = "") -> Case:
    """Its backward pass is the same call, so that has no case."""
    return _case(
        f"transpose {_spelt(shape, dtype, layout)}", 2 * math.prod(shape) * dtype.itemsize,
        lambda device: (_tensor(device, shape, dtype, layout),),
        labkit.transpose, lambda x: x.T.contiguous(), reference.transpose,
    )  # fmt: skip


@halving("shape")
def tiles(shape: Shape, dtype: torch.dtype, layout: str) -> Case:
    return _case(
        f"copy tiles {_spelt(shape, dtype, layout)}", 2 * math.prod(shape) * dtype.itemsize,
        lambda device: (_tensor(device, shape, dtype), _tensor(device, shape, dtype, layout)),
        labkit.copy_tiles, lambda dst, src: dst.copy_(src), lambda _, src: src.clone(),
    )  # fmt: skip
