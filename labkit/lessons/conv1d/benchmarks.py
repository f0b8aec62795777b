"""Chapter 1's benchmark cases."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

import labkit
from labkit.bench.cases import Call, Case, Method, halving
from labkit.bench.suites.conv1d import dropin_cases, model_cases, peers
from labkit.bench.suites.methods import backward, calling, compiled, launching
from labkit.lessons.conv1d import steps

CHAPTER = "conv1d"


def _step(name: str, kernel: Any, *sweep: Mapping[str, int]) -> Method:
    """A kernel from the chapter. The first of `sweep` is its default."""
    return Method(name, "lesson", launching(steps.run, kernel, **sweep[0]), sweep)


def _banded_matmul(x: torch.Tensor, w: torch.Tensor) -> Call:
    band = labkit.reference.causal_conv1d(torch.eye(len(x), device=x.device), w)
    return partial(torch.matmul, band, x)


def _labkit(blocks_t: tuple[int, ...], blocks_n: tuple[int, ...], **fixed: Any) -> Method:
    sweep = [{"BLOCK_T": t, "BLOCK_N": n, "num_warps": 4} for t in blocks_t for n in blocks_n]
    return Method("labkit", "labkit", calling(labkit.causal_conv1d, **fixed), sweep)


@halving("channels")
def shared_weights(length: int, channels: int, width: int, name: str) -> Case:
    """The asker's problem: float32, with one set of weights for all channels."""
    tiles = [{"BLOCK_T": t, "BLOCK_N": n} for t in (8, 4, 16, 32) for n in (128, 256, 512)]
    columns = [{"BLOCK_N": n} for n in (128, 256, 512)]
    halos = [{"BLOCK_T": t, "BLOCK_N": 256, "UNROLL": u} for t in (256, 32) for u in (16, 4, 1)]
    return Case(
        CHAPTER,
        name,
        f"float32 ({length}, {channels}), shared weights, K = {width}",
        bytes=2 * 4 * length * channels,
        inputs=lambda device: (
            torch.randn(length, channels, device=device),
            torch.randn(width, device=device),
        ),
        expected=lambda x, w: labkit.reference.causal_conv1d(x.double(), w).float(),
        methods=[
            _labkit(tuple(t for t in (8, 32, 128, 512) if t <= length), (128, 256, 512)),
            _step("reload each tap", steps.reload_taps, *tiles),
            _step("tl.where ring", steps.where_ring, *columns),
            _step("register ring", steps.register_ring, *columns),
            _step("ring with halo", steps.halo_ring, *halos),
            Method("torch.compile", "peer", compiled(labkit.reference.causal_conv1d)),
            Method("F.conv1d", "peer", peers.torch_conv1d),
            Method("banded matmul", "peer", _banded_matmul),
        ],
        tolerance=1e-5,
        target=1.10,
    )


@halving("channels")
def shared_gradients(length: int, channels: int, width: int, name: str) -> Case:
    """The backward pass of the asker's problem."""
    shape, reference = (length, channels), labkit.reference.causal_conv1d

    def expected(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        exact = backward(calling(reference))(*(tensor.double() for tensor in inputs))()
        return tuple(gradient.float() for gradient in exact)

    ours = backward(calling(labkit.causal_conv1d))
    return Case(
        CHAPTER,
        name,
        f"backward of float32 {shape}, shared weights, K = {width}",
        bytes=3 * 4 * length * channels,
        inputs=lambda device: tuple(
            torch.randn(s, device=device) for s in (shape, shape, (width,))
        ),
        expected=expected,
        methods=[
            Method("labkit", "labkit", ours, scratch=4 * length * channels // 10),
            Method("torch.compile", "peer", backward(compiled(reference))),
        ],
        tolerance=1e-4,
        clock="held",
    )


CASES = [
    *(shared_weights(1024, 65536, width, f"k{width}") for width in (4, 16, 32)),
    shared_weights(32, 2097152, 8, "short"),
    shared_gradients(1024, 65536, 16, "k16-backward"),
    *model_cases.CASES,
    *dropin_cases.CASES,
]
