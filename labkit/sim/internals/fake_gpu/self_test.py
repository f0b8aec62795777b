"""Tries, once in each process, that the fake GPU still reaches where it has to.

It hangs on private parts of PyTorch, which can keep their names and change their use. A backward
pass that then saw CPU tensors would take the program's CPU path, and leave its kernels unchecked.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from labkit.sim.internals.fake_gpu.state import Observer
from labkit.sim.internals.patching import changed


@cache
def run_once(opened: Callable[[str, Observer], AbstractContextManager[None]]) -> None:
    reached: set[str] = set()

    def note(place: str, tensor: torch.Tensor) -> None:
        if tensor.is_cuda:
            reached.add(place)

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, x: torch.Tensor) -> torch.Tensor:
            note("a forward pass", x)
            return x.clone()

        @staticmethod
        def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
            note("a backward pass", gradient)
            return gradient

    apply = Probe.apply  # as a program may bind it, before the fake GPU is in place
    with opened("sm_90", Observer()), torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(2, device="cuda", requires_grad=True)
        (2 * apply(x)).sum().backward()
        (thread := threading.Thread(target=note, args=("a thread", x))).start()
        thread.join()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(note, "a thread pool", x)
    if missed := {"a forward pass", "a backward pass", "a thread", "a thread pool"} - reached:
        raise changed(f"its fake GPU does not reach into {' or '.join(sorted(missed))}")
