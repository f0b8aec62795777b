"""What a case is, and the tables of settings that several cases share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Setting = dict[str, int]
Launch = Callable[..., Any]


class Tensors:
    """Makes a case's tensors. Indices are the same on every device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.host = torch.Generator().manual_seed(0)
        self.gpu = torch.Generator(device).manual_seed(0) if device != "cpu" else None

    def data(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Values that steer no address or branch: random on a GPU, and left unset on the CPU."""
        if self.gpu is None:
            return torch.empty(shape, dtype=dtype)
        if dtype.is_floating_point:
            return torch.randn(shape, generator=self.gpu, device=self.device).to(dtype)
        return torch.randint(-127, 128, shape, generator=self.gpu, device=self.device, dtype=dtype)

    def indices(self, *shape: int, below: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.randint(below, shape, generator=self.host, dtype=dtype).to(self.device)

    def permutation(self, n: int) -> torch.Tensor:
        return torch.randperm(n, generator=self.host).to(self.device)


@dataclass(frozen=True)
class Case:
    """One kernel at one shape. `launch(*inputs(device), **setting)` launches it once."""

    tensors: Callable[[Tensors], tuple[torch.Tensor, ...]]
    launch: Launch
    settings: list[Setting]
    held_out: bool

    def inputs(self, device: str) -> tuple[torch.Tensor, ...]:
        """The launch's tensors, its outputs among them."""
        return self.tensors(Tensors(device))


CASES: dict[str, Case] = {}


def case(
    tensors: Callable[[Tensors], tuple[torch.Tensor, ...]], settings: list[Setting]
) -> Callable[[Launch], Launch]:
    """Add the decorated launcher to CASES. Its module's name says whether it is held out."""

    def add(launch: Launch) -> Launch:
        CASES[launch.__name__] = Case(tensors, launch, settings, "held_out" in launch.__module__)
        return launch

    return add


def table(names: str, *rows: str) -> list[Setting]:
    """Settings from text: `table("BLOCK num_warps", "64 1, 1024 4")` gives two."""
    return [
        dict(zip(names.split(), map(int, row.split()), strict=True))
        for row in ",".join(rows).split(",")
    ]


FLAT = table(
    "BLOCK num_warps",
    "32 1, 64 4, 128 1, 128 4, 256 2, 256 8, 512 4, 1024 1, 1024 4, 1024 32, 2048 8",
    "4096 4, 8192 16, 16384 4",
)
# Dear arithmetic compiles slowly when a thread holds many elements, so these stop at 32.
FLAT_DEAR = table(
    "BLOCK num_warps",
    "32 1, 64 4, 128 1, 128 4, 256 2, 256 8, 512 1, 512 4, 1024 4, 1024 32, 2048 8",
    "4096 4, 8192 16, 16384 32",
)
TILES = table(
    "BM BN num_warps",
    "1 128 4, 1 1024 4, 4 16 1, 8 8 2, 4 256 4, 16 16 4, 16 64 2, 32 32 4, 64 4 4, 64 64 4",
    "64 64 16, 32 256 8, 128 128 4, 256 128 8",
)
TILES_DEAR = table(
    "BM BN num_warps",
    "1 128 4, 1 1024 4, 4 16 1, 8 8 2, 4 256 4, 16 16 4, 16 64 2, 32 32 4, 64 4 4, 64 64 4",
    "64 64 16, 32 256 8, 2 512 1, 128 128 8",
)
MATMUL = table(
    "BM BN BK num_warps num_stages",
    "16 16 32 1 2, 32 32 32 2 3, 32 128 64 4 3, 64 64 16 4 3, 64 64 32 4 1, 64 64 64 4 4",
    "64 128 64 4 3, 128 128 32 4 4, 128 128 64 4 1, 128 128 64 4 2, 128 128 64 8 4",
    "128 128 32 2 3, 128 256 64 8 3, 256 64 128 8 2",
)
MATMUL_8_BIT = [setting | {"BK": 2 * setting["BK"]} for setting in MATMUL]
