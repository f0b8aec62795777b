"""What each chapter's explorer runs: a launcher, its settings, and its inputs at two sizes.

The small size is for the CPU, where it is simulated and drawn, and the large one is timed on a
GPU. Triton compiles differently for a multiple of 16, so the two sizes always agree about that,
and the kernel that is explained is the one that is timed. `CASES` records every setting.
"""

from typing import Any

import torch
import triton
from torch import Tensor

import labkit
from labkit.bench.sweep import Sweep
from labkit.lessons.atomics.steps import skewed
from labkit.lessons.barriers import steps as barriers
from labkit.lessons.basics.steps import strided_copy


def _small(device: torch.device) -> bool:
    return device.type == "cpu"


# Chapter 0

_LONG = 2**24


def _vector(device: torch.device, n: int, stride: int) -> tuple[Tensor, int]:
    length = n if _small(device) else _LONG + n
    return torch.randn(length * stride, device=device), stride


def _copy(x: Tensor, stride: int, mask: str, **config: int) -> Tensor:
    out = x.new_empty(len(x) // stride)
    grid = (triton.cdiv(len(out), config["BLOCK"]),)
    strided_copy[grid](x, out, len(out), stride, MASK=mask != "none", **config)
    return out


BLOCKS = Sweep(
    name="blocks",
    launcher=_copy,
    inputs=_vector,
    choices={
        "BLOCK": [32, 64, 128, 256, 512, 1024],
        "num_warps": [1, 4],
        "stride": [1, 2, 4, 8],
        "n": [128, 1000, 1024],
        "mask": ["i < n", "none"],
    },
    reference=lambda x, stride: x[::stride],
    size=lambda n, stride: (f"x[::{stride}], {_LONG + n:,} float32", 8 * (_LONG + n)),
    runs=lambda s: s["mask"] != "none" or s["n"] % s["BLOCK"] == 0,
)

# Chapter 1

_SIGNAL, _LONG_SIGNAL = (32, 512), (1024, 32768)


def _signal(device: torch.device, K: int) -> tuple[Tensor, Tensor]:
    """Small whole numbers, whose sums can be checked by eye."""
    steps, channels = _SIGNAL if _small(device) else _LONG_SIGNAL
    x = torch.randint(1, 10, (steps, channels), device=device, dtype=torch.float32)
    return x, torch.randint(1, 4, (channels, K), device=device, dtype=torch.float32)


RING = Sweep(
    name="ring",
    launcher=lambda x, weight, **config: labkit.causal_conv1d(x, weight, config=config),
    inputs=_signal,
    choices={
        "BLOCK_T": [4, 8, 16, 32],
        "BLOCK_N": [128, 256, 512],
        "UNROLL": [1, 4],
        "num_warps": [1, 4],
        "K": [4, 16],
    },
    reference=labkit.reference.causal_conv1d,
    tolerance=1e-5,
    size=lambda K: (f"{_LONG_SIGNAL} float32, K = {K}", 8 * _LONG_SIGNAL[0] * _LONG_SIGNAL[1]),
)

# Chapter 2

_FEW_ROWS, _MANY_ROWS = 32, 2**20


def _table(device: torch.device, width: int, rows: str) -> tuple[Tensor, Tensor]:
    count = _FEW_ROWS if _small(device) else _MANY_ROWS
    i = torch.arange(count, device=device)
    patterns = {
        "random": torch.randperm(2 * count, device=device)[:count],
        "consecutive": i,
        "a few rows, repeated": i % 3 * 9 + 4,
    }
    return torch.randn(2 * count, width, device=device), patterns[rows].int()


ROWS = Sweep(
    name="rows",
    launcher=lambda src, rows, **config: labkit.gather_rows(src, rows, check=False, config=config),
    inputs=_table,
    choices={
        "BLOCK_R": [1, 2, 8, 32],
        "BLOCK_C": [16, 64],
        "num_warps": [1, 4],
        "width": [2, 13, 16, 20, 64],
        "rows": ["random", "consecutive", "a few rows, repeated"],
    },
    reference=lambda src, rows: src[rows],
    size=lambda width, rows: (
        f"{_MANY_ROWS:,} rows of {width} float32 ({rows})",
        8 * _MANY_ROWS * width,
    ),
)

# Chapter 3

_MATRICES = {f"{m} × {n}": (m, n) for m, n in [(32, 48), (28, 44), (31, 45)]}
_MORE = 4096  # rows, and columns, on a GPU


def _matrix(device: torch.device, matrix: str, operation: str) -> tuple[Tensor, bool]:
    shape = [side + (0 if _small(device) else _MORE) for side in _MATRICES[matrix]]
    return torch.randn(shape, device=device), operation == "transpose"


def _tiled(x: Tensor, turn: bool, addressing: str, **config: int) -> Tensor:
    if turn:
        return labkit.transpose(x, addressing=addressing, config=config)
    return labkit.copy_tiles(torch.empty_like(x), x, addressing=addressing, config=config)


def _matrix_size(matrix: str, operation: str) -> tuple[str, int]:
    rows, columns = (side + _MORE for side in _MATRICES[matrix])
    return f"{operation} {rows} × {columns} float32", 8 * rows * columns


TILES = Sweep(
    name="tiles",
    launcher=_tiled,
    inputs=_matrix,
    choices={
        "BLOCK_M": [2, 8, 16, 32],
        "BLOCK_N": [16, 64],
        "operation": ["transpose", "copy"],
        "addressing": ["pointers", "block_ptr", "descriptor"],
        "matrix": list(_MATRICES),
    },
    reference=lambda x, turn: x.T if turn else x,
    size=_matrix_size,
    runs=lambda s: (s["addressing"], s["matrix"]) != ("descriptor", "31 × 45"),
)

# Chapter 4

_FEW_VALUES, _MANY_VALUES, _FEW_PROGRAMS = 8192, 2**24, 8
_METHODS = {
    "global atomics": ("global", 1),
    "4 replicas": ("replicated", 4),
    "shared bins": ("shared", 1),
    "up to 32 copies": ("shared", 32),
}


def _values(device: torch.device, bins: int, skew: int) -> tuple[Tensor, Tensor, int]:
    n = _FEW_VALUES if _small(device) else _MANY_VALUES
    return skewed(n, bins, skew, device), torch.ones(n, device=device), bins


def _bincount(index: Tensor, values: Tensor, bins: int, method: str, BLOCK: int) -> Tensor:
    how, copies = _METHODS[method]
    config = {"BLOCK": BLOCK, "COPIES": copies}
    if _small(index.device):
        config["PROGRAMS"] = _FEW_PROGRAMS  # so that each has several blocks, as on a GPU
    return labkit.bincount(index, values, bins=bins, method=how, check=False, config=config)


BINS = Sweep(
    name="bins",
    launcher=_bincount,
    inputs=_values,
    choices={
        "method": list(_METHODS),
        "BLOCK": [128, 512, 2048, 8192],
        "bins": [16, 128, 1024, 4096],
        "skew": [1, 2, 8],
    },
    reference=lambda index, _, bins: torch.bincount(index, minlength=bins).float(),
    size=lambda bins, skew: (
        f"{_MANY_VALUES:,} float32 into {bins:,} bins, skew {skew}",
        8 * _MANY_VALUES,
    ),
)

# Chapter 5

_FEW_STEPS, _MANY_STEPS = 2, 200
_WAITS: dict[str, Any] = {
    "the whole grid": barriers.with_grid_barrier,
    "the neighbours": barriers.with_neighbours,
    "nobody": barriers.with_no_wait,
}


def _rod(device: torch.device, BLOCK: int, programs: int) -> tuple[Tensor, int, int]:
    steps = _FEW_STEPS if _small(device) else _MANY_STEPS
    return torch.randn(programs * BLOCK, device=device), steps, BLOCK


def _heat(x: Tensor, steps: int, block: int, wait: str) -> Tensor:
    """A plain launch, so that it can deadlock in the simulator. Any GPU holds so few programs."""
    programs = len(x) // block
    rods, flags = torch.stack([x, torch.zeros_like(x)]), x.new_zeros(programs, dtype=torch.int32)
    _WAITS[wait][(programs,)](rods, steps, flags, block)
    return rods[steps % 2]


WAITS = Sweep(
    name="waits",
    launcher=_heat,
    inputs=_rod,
    choices={"BLOCK": [16, 128, 1024, 4096], "programs": [2, 4, 8, 12], "wait": list(_WAITS)},
    reference=lambda x, steps, _: barriers.heat(x, steps),
    size=lambda BLOCK, programs: (
        f"{_MANY_STEPS} steps of {programs} programs with {BLOCK:,} cells each",
        8 * _MANY_STEPS * programs * BLOCK,
    ),
    runs=lambda s: s["wait"] != "nobody",
)

SWEEPS = (BLOCKS, RING, ROWS, TILES, BINS, WAITS)
CASES = [case for sweep in SWEEPS for case in sweep.cases()]
