"""Chapter 1's benchmark cases."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import labkit
from labkit.bench.cases import Call, Case, Method
from labkit.lessons._peers import calling, compiled
from labkit.lessons.conv1d import steps

CHAPTER = "conv1d"


def _step(name: str, kernel: Any, *sweep: Mapping[str, int]) -> Method:
    """A kernel from the chapter. The first of `sweep` is its default."""

    def prepare(x: torch.Tensor, w: torch.Tensor, config: Mapping[str, int] = sweep[0]) -> Call:
        return partial(steps.run, kernel, x, w, **config)

    return Method(name, "lesson", prepare, sweep)


def _conv1d(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None) -> Call:
    """The result stays in the layout that `F.conv1d` gives it: no copy back is charged."""
    length, channels = x.shape[-2:]
    filters = w.expand(channels, -1).unsqueeze(1).contiguous()

    def call() -> torch.Tensor:
        y = F.conv1d(x.mT, filters, bias, padding=w.shape[-1] - 1, groups=channels)[..., :length]
        return (y if bias is None else F.silu(y)).mT

    return call


def _banded_matmul(x: torch.Tensor, w: torch.Tensor) -> Call:
    band = labkit.reference.causal_conv1d(torch.eye(len(x), device=x.device), w)
    return partial(torch.matmul, band, x)


def _fla(gluon: bool, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> Call:
    """fla-core has a second set of kernels, in Gluon, behind an environment variable."""
    from fla.modules.causal_conv1d import causal_conv1d

    def call() -> torch.Tensor:
        before = os.environ.get("FLA_GLUON", "0")
        os.environ["FLA_GLUON"] = str(int(gluon))
        try:
            y: torch.Tensor = causal_conv1d(x, w, bias, activation="silu")[0]
        finally:
            os.environ["FLA_GLUON"] = before
        return y

    return call


def _labkit(blocks_t: tuple[int, ...], blocks_n: tuple[int, ...], **fixed: Any) -> Method:
    sweep = [{"BLOCK_T": t, "BLOCK_N": n, "num_warps": 4} for t in blocks_t for n in blocks_n]
    return Method("labkit", "labkit", calling(labkit.causal_conv1d, **fixed), sweep)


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
            Method("F.conv1d", "peer", _conv1d),
            Method("banded matmul", "peer", _banded_matmul),
        ],
        tolerance=1e-5,
        target=1.10,
    )


def per_channel(shape: tuple[int, int, int], name: str) -> Case:
    """The short convolution of a Mamba-style block."""
    reference = partial(labkit.reference.causal_conv1d, activation="silu")
    return Case(
        CHAPTER,
        name,
        f"bfloat16 {shape}, per channel, K = 4, bias, SiLU",
        bytes=2 * 2 * shape[0] * shape[1] * shape[2],
        inputs=lambda device: tuple(
            torch.randn(size, device=device, dtype=torch.bfloat16)
            for size in (shape, (shape[2], 4), shape[2:])
        ),
        expected=reference,
        methods=[
            _labkit((8, 16, 32, 128), (256, 512, 1024), activation="silu"),
            Method("fla-core", "peer", partial(_fla, False), package="fla-core"),
            Method("fla-core, Gluon", "peer", partial(_fla, True), package="fla-core"),
            Method(
                "torch.compile", "peer", compiled(labkit.reference.causal_conv1d, activation="silu")
            ),
            Method("F.conv1d", "peer", _conv1d),
        ],
        tolerance=2**-6,
        target=1.05,
    )


CASES = [
    *(shared_weights(1024, 65536, width, f"k{width}") for width in (4, 16, 32)),
    shared_weights(32, 2097152, 8, "short"),
    per_channel((8, 4096, 4096), "mamba"),
]
