"""Chapter 7's benchmark cases: each kernel beside PyTorch's own, at its default block sizes."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.bench.cases import Case, Clock, Method, halving
from labkit.bench.suites.methods import calling
from labkit.lessons.limits import steps

CHAPTER = "limits"
HALF_TOLERANCE = 2e-3  # a few roundings to float16
SIDE = 4096  # of the square matmul

torch_softmax = partial(torch.softmax, dim=-1)
torch_attention = partial(F.scaled_dot_product_attention, is_causal=True)


def written_out_softmax(x: Tensor) -> Tensor:
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def written_out_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    T, D = q.shape[-2:]
    future = torch.ones(T, T, dtype=torch.bool, device=q.device).triu(1)
    scores: Tensor = (q * D**-0.5 @ k.mT).masked_fill(future, -torch.inf)
    return scores.softmax(-1) @ v


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() @ b.float()).half()


def exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch_attention(q.float(), k.float(), v.float()).half()


def halves(device: torch.device | str, *shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    """A random float16 tensor of each shape."""
    return tuple(torch.randn(shape, dtype=torch.float16, device=device) for shape in shapes)


@halving("rows")
def _softmax(name: str, rows: int, columns: int, clock: Clock = "device", remark: str = "") -> Case:
    fused = [Method("row in a block", "lesson", calling(steps.softmax))]
    return Case(
        CHAPTER,
        name,
        f"softmax of {rows:,} × {columns:,} float32{remark}",
        bytes=8 * rows * columns,
        inputs=lambda device: (torch.randn(rows, columns, device=device),),
        expected=torch_softmax,
        methods=[
            *(fused if columns <= 2**14 else []),  # a longer row does not fit in the registers
            Method("online", "lesson", calling(steps.online_softmax)),
            Method("written out", "peer", calling(written_out_softmax)),
            Method("torch.softmax", "peer", calling(torch_softmax)),
        ],
        tolerance=1e-5,
        clock=clock,
    )


@halving("N")
def _matmul(name: str, M: int, N: int, K: int) -> Case:
    return Case(
        CHAPTER,
        name,
        f"matmul of {M:,} × {K:,} by {K:,} × {N:,} float16",
        bytes=2 * (M * K + K * N + M * N),
        inputs=lambda device: halves(device, (M, K), (K, N)),
        expected=exact_matmul,
        methods=[
            Method("tiled", "lesson", calling(steps.matmul)),
            Method("cuBLAS", "peer", calling(torch.matmul)),
        ],
        tolerance=HALF_TOLERANCE,
        memory_bound=False,
    )


@halving("heads")
def _attention(name: str, batch: int, heads: int, T: int, D: int) -> Case:
    return Case(
        CHAPTER,
        name,
        f"causal attention, ({batch}, {heads}, {T}, {D}) float16",
        bytes=8 * batch * heads * T * D,
        inputs=lambda device: halves(device, *[(batch, heads, T, D)] * 3),
        expected=exact_attention,
        methods=[
            Method("fused", "lesson", calling(steps.attention)),
            Method("written out", "peer", calling(written_out_attention)),
            Method("PyTorch's attention", "peer", calling(torch_attention)),
        ],
        tolerance=HALF_TOLERANCE,
        memory_bound=False,
    )


CASES = [
    _softmax("softmax", 8192, 4096),
    _softmax("softmax-long", 256, 131_072),
    _softmax("softmax-cold", 1024, 2048, "device", ", one call from a cold cache"),
    _softmax("softmax-warm", 1024, 2048, "graph", ", per call in a CUDA graph"),
    _matmul("matmul", SIDE, SIDE, SIDE),
    _matmul("matmul-small", 512, 512, 4096),
    _matmul("matmul-odd", 4095, 4095, 4095),
    _matmul("matmul-thin", 16, 16_384, 4096),
    _attention("attention", 4, 16, 4096, 64),
    _attention("attention-short", 16, 16, 1024, 64),
    _attention("attention-wide", 4, 16, 4096, 128),
]
