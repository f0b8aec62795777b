"""Turns a function, its backward pass or a CUDA kernel into the `prepare` of a `Method`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._functorch import config as functorch_config

from labkit.bench.cases import Call, Result

CUPY = f"cupy-cuda{(torch.version.cuda or '13').split('.')[0]}x"  # it has a package per CUDA


def calling(function: Callable[..., Result], **fixed: Any) -> Callable[..., Call]:
    """A method that needs no set-up."""
    return lambda *inputs, **config: partial(function, *inputs, **fixed, **config)


def launching(launcher: Callable[..., Any], *leading: Any, **default: Any) -> Callable[..., Call]:
    """A method whose config is the launcher's keywords. `leading` comes before the inputs."""
    return lambda *inputs, config=(): partial(launcher, *leading, *inputs, **default | dict(config))


def compiled(function: Callable[..., torch.Tensor], **fixed: Any) -> Callable[..., Call]:
    """`torch.compile` of `function`, for the exact shapes of the case."""

    def prepare(*inputs: Any) -> Call:
        call = partial(torch.compile(function, fullgraph=True, dynamic=False), *inputs, **fixed)
        # Past a few shapes of one function, torch.compile would give up on it.
        with torch.compiler.config.patch(recompile_limit=256):  # type: ignore[attr-defined]
            call()
        return call

    return prepare


def backward(forward: Callable[..., Call]) -> Callable[..., Call]:
    """The backward pass of a method, alone. Its first input is the gradient of the output."""

    def prepare(grad: torch.Tensor, *inputs: torch.Tensor) -> Call:
        given = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        leaves = [tensor for tensor in given if tensor.requires_grad]
        # A compiled backward may otherwise overwrite what was saved, and could not be repeated.
        with functorch_config.patch(donated_buffer=False):
            output = forward(*given)()
            call = partial(torch.autograd.grad, output, leaves, grad, retain_graph=True)
            call()
        return call

    return prepare


def cuda_kernel(source: Path, name: str, cooperative: bool = False) -> Callable[..., None]:
    """A CUDA kernel, compiled by CuPy: `kernel(blocks, threads, shared_bytes, *arguments)`.

    It runs on PyTorch's current stream, and takes tensors and 32-bit integers.
    """
    import cupy

    kernel = cupy.RawKernel(source.read_text(), name, enable_cooperative_groups=cooperative)

    def launch(blocks: int, threads: int, shared: int, *arguments: Any) -> None:
        raw = (np.intp(a.data_ptr()) if torch.is_tensor(a) else np.int32(a) for a in arguments)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            kernel((blocks,), (threads,), tuple(raw), shared_mem=shared)

    return launch
