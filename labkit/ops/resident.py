"""Launch a kernel whose programs wait for each other, so that all must be on the GPU at once."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton

from labkit._runtime import checks, simulated
from labkit._runtime.driver import programs_per_sm
from labkit._runtime.launch import on_device, processors

_COUNTER = "barrier_ptr"


def resident_programs(kernel: Any, /, *args: Any, **meta: Any) -> int:
    """How many programs of `kernel[grid](*args, **meta)` its device can hold at once.

    That depends on the kernel's warps, registers and shared memory, so it is compiled to find out.
    For CPU tensors it is the simulator's `resident`.
    """
    first, meta = _complete(kernel, args, meta)
    if simulated.takes(first):
        return simulated.resident_programs()
    with on_device(first.get_device()):
        compiled = kernel.warmup(*args, grid=(1,), **meta)
        return processors(first.device) * programs_per_sm(compiled)


def launch_resident(kernel: Any, grid: Any, /, *args: Any, **meta: Any) -> None:
    """`kernel[grid](*args, **meta)`, with every program resident, as `ll.grid_barrier` needs.

    If the kernel has an argument `barrier_ptr` and it is left out, it gets a new counter.

    Raises:
        ValueError: If the grid does not fit. The message says how many programs do.
    """
    first, meta = _complete(kernel, args, meta)
    if callable(grid):
        grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | meta)
    wanted, fit = math.prod(checks.grid(grid)), resident_programs(kernel, *args, **meta)
    if min(grid) < 0:
        raise ValueError(f"grid={tuple(grid)} must have no negative size")
    if wanted > fit:
        raise ValueError(
            f"grid={tuple(grid)} has {wanted:,} programs, and only {fit:,} of {kernel.__name__} "
            f"can be resident on {first.device}. Launch at most {fit:,}, and let each loop."
        )
    if simulated.takes(first):
        simulated.run(lambda: kernel[grid](*args, **meta), first, headroom=1)
    else:
        with on_device(first.get_device()):
            kernel[grid](*args, **meta)


def _complete(
    kernel: Any, args: Sequence[Any], meta: dict[str, Any]
) -> tuple[torch.Tensor, dict[str, Any]]:
    """The tensor that decides the device, and the keywords of the launch."""
    if not isinstance(kernel, triton.JITFunction):
        raise TypeError(
            f"kernel={kernel!r} must be a plain @triton.jit function. With @triton.autotune or "
            "@triton.heuristics, what fits would depend on the choice: pass kernel.fn and a config"
        )
    tensors = [value for value in (*args, *meta.values()) if isinstance(value, torch.Tensor)]
    if not tensors:
        raise TypeError(f"{kernel.__name__} got no tensor, so there is no device to launch it on")
    first = next((tensor for tensor in tensors if tensor.is_cuda), tensors[0])
    # A cooperative launch starts only when all of it has room, whatever else is running.
    meta = meta | {"launch_cooperative_grid": True}
    if _COUNTER in kernel.arg_names[len(args) :] and _COUNTER not in meta:
        meta[_COUNTER] = first.new_zeros(1, dtype=torch.int32)
    return first, meta
