"""The opening chapter's benchmark cases: one small kernel, at two sizes and on several clocks."""

import torch

from labkit.bench.cases import Case, Clock, Method, halving
from labkit.bench.suites.methods import calling, launching
from labkit.lessons.basics.steps import add_relu

CHAPTER = "basics"
FUSED = "one Triton kernel"


def _eager(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.relu(x + y)


@halving("n")
def _case(name: str, n: int, clock: Clock, remark: str = "") -> Case:
    sweep = [{"BLOCK": b, "num_warps": w} for b in (32, 128, 1024, 8192) for w in (1, 4, 16)]
    return Case(
        CHAPTER,
        name,
        f"relu(x + y), {n:,} float32{remark}",
        bytes=3 * 4 * n,
        inputs=lambda device: tuple(torch.randn(2, n, device=device)),
        expected=_eager,
        methods=[
            Method(FUSED, "lesson", launching(add_relu), sweep if clock == "device" else ()),
            Method("PyTorch, two kernels", "peer", calling(_eager)),
        ],
        clock=clock,
    )


CASES = [
    _case("large", 2**26, "device", ", device time"),
    _case("large-enqueue", 2**26, "enqueue", ", host clock without synchronising"),
    _case("large-wall", 2**26, "wall", ", host clock with synchronising"),
    _case("small", 2**12, "device", ", device time"),
    _case("small-wall", 2**12, "wall", ", host clock with synchronising"),
]
