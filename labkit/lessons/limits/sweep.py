"""What chapter 7's explorers run: the online softmax, the matmul and attention, at each setting."""

import torch
from torch import Tensor

from labkit.bench.sweep import Sweep
from labkit.lessons.limits import benchmarks, steps
from labkit.lessons.limits.benchmarks import HALF_TOLERANCE, SIDE, halves

_ELEMENTS = 2**25  # of a softmax's input on a GPU, however many rows it has
_PRODUCTS = {"square": (SIDE, SIDE, SIDE), "thin": (16, 16384, 4096)}  # M, N and K
_BATCH, _HEADS, _TOKENS = 4, 16, 4096


def _rows(device: torch.device, rows: int) -> tuple[Tensor]:
    small = (4, 2048) if rows <= 256 else (8, 1024)
    shape = small if device.type == "cpu" else (rows, _ELEMENTS // rows)
    return (torch.randn(shape, device=device),)


def _matrices(device: torch.device, shape: str) -> tuple[Tensor, ...]:
    M, N, K = _PRODUCTS[shape]
    if device.type == "cpu":
        M, N, K = min(M, 256), 256, 128
    return halves(device, (M, K), (K, N))


def _product_size(shape: str) -> tuple[str, int]:
    M, N, K = _PRODUCTS[shape]
    return f"{M:,} × {K:,} by {K:,} × {N:,} float16", 2 * (M * K + K * N + M * N)


def _heads(device: torch.device, D: int) -> tuple[Tensor, ...]:
    shape = (1, 1, 256, D) if device.type == "cpu" else (_BATCH, _HEADS, _TOKENS, D)
    return halves(device, shape, shape, shape)


SOFTMAX = Sweep(
    name="softmax",
    launcher=steps.online_softmax,
    inputs=_rows,
    choices={
        "BLOCK": [256, 1024, 4096, 8192],
        "num_warps": [1, 4, 16],
        "STAGES": [1, 3],
        "rows": [256, 4096],
    },
    reference=benchmarks.torch_softmax,
    tolerance=1e-5,
    peer=benchmarks.torch_softmax,
    size=lambda rows: (f"{rows:,} × {_ELEMENTS // rows:,} float32", 8 * _ELEMENTS),
)
MATMUL = Sweep(
    name="matmul",
    launcher=steps.matmul,
    inputs=_matrices,
    choices={
        "BLOCK_M": [16, 64, 128],
        "BLOCK_N": [64, 128, 256],
        "num_warps": [4, 8],
        "num_stages": [1, 2, 3, 4],
        "shape": list(_PRODUCTS),
    },
    reference=benchmarks.exact_matmul,
    tolerance=HALF_TOLERANCE,
    peer=torch.matmul,
    size=_product_size,
)
ATTENTION = Sweep(
    name="attention",
    launcher=steps.attention,
    inputs=_heads,
    choices={
        "BLOCK_Q": [64, 128],
        "BLOCK_K": [32, 64, 128],
        "num_warps": [4, 8],
        "num_stages": [1, 2, 3],
        "D": [64, 128],
    },
    reference=benchmarks.exact_attention,
    tolerance=HALF_TOLERANCE,
    peer=benchmarks.torch_attention,
    size=lambda D: (
        f"({_BATCH}, {_HEADS}, {_TOKENS}, {D}) float16",
        8 * _BATCH * _HEADS * _TOKENS * D,
    ),
)
