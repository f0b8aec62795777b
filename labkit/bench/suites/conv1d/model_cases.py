"""Benchmark cases for a Mamba-style block's short convolution: forward, backward and decoding."""

import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import labkit
from labkit.bench.cases import Call, Case, Clock, Method, halving
from labkit.bench.suites.conv1d import peers
from labkit.bench.suites.methods import backward, calling, compiled

CHAPTER = "conv1d"

Tensor = torch.Tensor
Shape = tuple[int, int, int]
_reference = partial(labkit.reference.causal_conv1d, activation="silu")
_ours = partial(calling, labkit.causal_conv1d, activation="silu")


def _random(device: torch.device, *shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes)


def _inputs(shape: Shape, by_time: bool, device: torch.device) -> tuple[Tensor, ...]:
    x, weight, bias = _random(device, shape, (shape[2], 4), shape[2:])
    return x.mT.contiguous().mT if by_time else x, weight, bias


def _packages(wrap: Callable[..., Any] = lambda prepare: prepare) -> list[Method]:
    return [
        Method("fla-core", "peer", peers.with_fla(False, wrap(peers.fla)), package="fla-core"),
        Method(
            "fla-core, Gluon", "peer", peers.with_fla(True, wrap(peers.fla)), package="fla-core"
        ),
        Method("causal-conv1d", "peer", wrap(peers.cuda), package="causal-conv1d"),
    ]


def _case(name: str, title: str, tensors: int, shape: Shape, **rest: Any) -> Case:
    moved = tensors * 2 * shape[0] * shape[1] * shape[2]
    return Case(CHAPTER, name, title, moved, tolerance=2**-6, needs_bfloat16=True, **rest)


@halving("shape")
def forward(name: str, shape: Shape, by_time: bool = False) -> Case:
    blocks = ((256, 1024, 4096), (1, 2, 4)) if by_time else ((8, 16, 32, 128), (256, 512, 1024))
    sweep = [{"BLOCK_T": t, "BLOCK_N": n, "num_warps": 4} for t, n in itertools.product(*blocks)]
    return _case(
        name,
        f"bfloat16 {shape}, per channel, K = 4, bias, SiLU" + ", time contiguous" * by_time,
        2,
        shape,
        inputs=partial(_inputs, shape, by_time),
        expected=_reference,
        methods=[
            Method("labkit", "labkit", _ours(), sweep),
            *_packages(),
            Method("torch.compile", "peer", compiled(_reference)),
            Method("F.conv1d", "peer", peers.torch_conv1d),
        ],
        target=1.05,
    )


@halving("shape")
def gradients(name: str, shape: Shape, by_time: bool = False) -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        x, *rest = _inputs(shape, by_time, device)
        return torch.randn_like(x), x, *rest

    return _case(
        name,
        f"backward of bfloat16 {shape}, K = 4, bias, SiLU" + ", time contiguous" * by_time,
        3,
        shape,
        inputs=inputs,
        expected=lambda *inputs: backward(calling(_reference))(*inputs)(),
        methods=[
            Method("labkit", "labkit", backward(_ours()), scratch=torch.Size(shape).numel() // 5),
            *_packages(backward),
            Method("torch.compile", "peer", backward(compiled(_reference))),
        ],
        target=1.25,
        clock="held",
    )


@halving("shape")
def packed(shape: Shape, shortest: int, longest: int) -> Case:
    steps, rng, offsets = shape[0] * shape[1], random.Random(0), [0]
    while offsets[-1] < steps:
        offsets.append(min(offsets[-1] + rng.randint(shortest, longest), steps))

    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        x, *rest = _inputs(shape, False, device)
        return x.flatten(0, 1), *rest, torch.tensor(offsets, dtype=torch.int32, device=device)

    def ours(label: str, check: bool) -> Method:
        def prepare(*inputs: Tensor) -> Call:
            return _ours(cu_seqlens=inputs[3], check=check)(*inputs[:3])

        return Method(label, "labkit", prepare, scratch=4 * steps)

    return _case(
        "packed",
        f"bfloat16 ({steps}, {shape[2]}), packed in lengths of {shortest} to {longest}",
        2,
        shape,
        inputs=inputs,
        expected=lambda *inputs: _reference(*inputs[:3], cu_seqlens=inputs[3]),
        methods=[ours("labkit", True), ours("labkit, check=False", False), *_packages()],
    )


def step(batch: int, channels: int, clock: Clock) -> Case:
    def inputs(device: torch.device) -> tuple[Tensor, ...]:
        shapes = (batch, 1, channels), (batch, 3, channels), (channels, 4), (channels,)
        x, ring, weight, bias = _random(device, *shapes)
        return x, ring, torch.randint(3, 999, (batch,), device=device).int(), weight, bias

    def own_ring(function: Callable[..., Tensor]) -> Callable[..., Call]:
        return lambda x, ring, *rest: partial(function, x, ring.clone(), *rest, activation="silu")

    def cuda(label: str, circular: bool) -> Method:
        return Method(label, "peer", partial(peers.cuda_step, circular), package="causal-conv1d")

    how = {"graph": "per call in a CUDA graph", "wall": "wall time per eager call"}[clock]
    return _case(
        f"step{batch}-{clock}",
        f"one step of bfloat16 ({batch}, {channels}), {how}",
        6,  # the input and the output, three rows of the ring read, and one written
        (batch, 1, channels),
        inputs=inputs,
        expected=lambda *inputs: own_ring(labkit.reference.causal_conv1d_step)(*inputs)(),
        methods=[
            Method("labkit", "labkit", own_ring(labkit.causal_conv1d_step)),
            Method("fla-core", "peer", peers.fla_step, package="fla-core"),
            cuda("causal-conv1d", circular=False),
            cuda("causal-conv1d, ring", circular=True),
            Method("torch.compile", "peer", peers.compiled_step),
        ],
        clock=clock,
        memory_bound=False,
    )


_SHAPE = (8, 4096, 4096)
CASES = [
    forward("mamba", _SHAPE),
    forward("mamba-time", _SHAPE, by_time=True),
    packed(_SHAPE, 16, 2048),
    gradients("backward", _SHAPE),
    gradients("backward-time", _SHAPE, by_time=True),
    *(step(batch, 4096, "graph") for batch in (1, 256)),
    *(step(batch, 4096, "wall") for batch in (1, 256)),
]
