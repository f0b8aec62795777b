"""What chapter 3's explorer runs: the finished copy and transpose, at each of its settings."""

import torch
from torch import Tensor

import labkit
from labkit.bench.sweep import Sweep

_MATRICES = {f"{m} × {n}": (m, n) for m, n in [(32, 48), (28, 44), (31, 45)]}
_MORE = 4096  # rows, and columns, on a GPU


def _matrix(device: torch.device, matrix: str, operation: str) -> tuple[Tensor, bool]:
    shape = [side + (0 if device.type == "cpu" else _MORE) for side in _MATRICES[matrix]]
    return torch.randn(shape, device=device), operation == "transpose"


def _tiled(x: Tensor, turn: bool, addressing: str, **config: int) -> Tensor:
    if turn:
        return labkit.transpose(x, addressing=addressing, config=config)
    return labkit.copy_tiles(torch.empty_like(x), x, addressing=addressing, config=config)


def _matrix_size(matrix: str, operation: str) -> tuple[str, int]:
    rows, columns = (side + _MORE for side in _MATRICES[matrix])
    return f"{operation} {rows} × {columns} float32", 8 * rows * columns


SWEEP = Sweep(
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
