"""The one way that every operation reaches its kernel: compiled, simulated or traced."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

from labkit.sim._triton.compiler import direct_launcher
from labkit.sim.machine import MAX_LANES, MAX_STEPS
from labkit.sim.simulation import RESIDENT, current_settings, run_on

P = ParamSpec("P")
R = TypeVar("R")
Launcher = Callable[[Sequence[Any]], None]  # takes the addresses of the tensors

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
PLANS = 1024  # how many shapes each operation remembers a plan for


# While `_shortcut` is learning a call: the launches that it makes on a GPU.
launches_seen: ContextVar[list[tuple[Launcher, Sequence[Any]]] | None] = ContextVar(
    "launches_seen", default=None
)


class Work(NamedTuple):
    """An upper estimate of what a launch asks of the simulator."""

    steps: int  # memory accesses, with each 8 arithmetic operations on blocks counted as one more
    lanes: int  # elements accessed, masked ones included


class Plan:
    """A launch with everything settled but its tensors, which are the kernel's first arguments.

    Triton inspects every argument of every launch to find its compiled kernel. An operation
    caches its plans by shape instead, so a repeated call looks only at the tensors. The first
    tensors reach Triton through `wrappers`, if given, such as to change their type.
    """

    def __init__(
        self,
        name: str,
        kernel: Any,
        programs: int,
        work: Work,
        wrappers: Sequence[Callable[[Any], Any]] = (),
        /,
        **arguments: Any,
    ) -> None:
        self._name = name
        self._kernel = kernel
        self._programs = programs
        self._work = work
        self._wrappers = wrappers
        self._arguments = arguments
        self._launchers: dict[tuple[Any, ...], Launcher] = {}

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """The first tensor decides the device; the others may be None."""
        first = tensors[0]
        assert first is not None
        if not self._programs:
            return
        if not first.is_cuda or current_settings():
            with run_on(first):
                self._through_triton(tensors)
        elif (device := first.get_device()) == torch.cuda.current_device():
            self._launch(device, tensors)
        else:
            with torch.cuda.device(device):
                self._launch(device, tensors)

    def check_size(self, device: torch.device, times: int = 1) -> None:
        """Refuse, before any output is allocated, a CPU call that would take minutes."""
        if device.type != "cpu":
            return
        settings = current_settings()
        steps, lanes = (
            (settings.max_steps, settings.max_lanes) if settings else (MAX_STEPS, MAX_LANES)
        )
        if (excess := times * max(self._work.steps / steps, self._work.lanes / lanes)) > 1:
            raise ValueError(
                f"labkit.{self._name} runs CPU tensors in the simulator, and this call is about "
                f"{excess:,.1f} times its limit. Use CUDA tensors, a smaller input, or "
                f"labkit.reference.{self._name}, which gives the same result in plain PyTorch."
            )

    def _through_triton(self, tensors: Sequence[torch.Tensor | None]) -> Any:
        wrapped = (wrap(tensor) for wrap, tensor in zip(self._wrappers, tensors, strict=False))
        rest = tensors[len(self._wrappers) :]
        # Triton's default is about to change. And where float64's `exp2` is fused with the product
        # before it varies from kernel to kernel, which would change the last bit.
        fuse = tensors[0] is None or tensors[0].dtype != torch.float64
        launch = self._kernel[(self._programs,)]
        return launch(*wrapped, *rest, enable_fp_fusion=fuse, **self._arguments)

    def _launch(self, device: int, tensors: Sequence[torch.Tensor | None]) -> None:
        pointers: list[int | None] = []
        traits: list[Any] = [device]  # all that Triton would specialise on
        for tensor in tensors:
            if tensor is None:
                pointers.append(None)
                traits.append(None)
            else:
                pointers.append(pointer := tensor.data_ptr())
                traits += (tensor.dtype, pointer % 16 == 0)
        if launcher := self._launchers.get(key := tuple(traits)):
            launcher(pointers)
        else:
            compiled = self._through_triton(tensors)
            tail = [self._arguments[name] for name in self._kernel.arg_names[len(tensors) :]]
            launcher = direct_launcher(compiled, self._programs, device, tail)
            self._launchers[key] = launcher
        if (seen := launches_seen.get()) is not None:
            seen.append((launcher, tensors))


def operator(
    name: str,
    fake: Callable[..., Any],
    mutates: Sequence[str] = (),
    gradient: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a launcher one opaque node under `torch.compile`. Eager calls go straight to it.

    `fake` takes the same arguments and returns outputs of the right shape and strides.
    `gradient` is `(setup_context, backward)`, as in a `torch.autograd.Function`.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        op = torch.library.custom_op(f"labkit::{name}", function, mutates_args=tuple(mutates))
        op.register_fake(fake)
        differentiable = None
        if gradient:
            op.register_autograd(gradient[1], setup_context=gradient[0])
            differentiable = _autograd_function(name, function, *gradient)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            run: Callable[..., R] = function
            # Tracing a backward pass does not count as compiling, but its tensors are fakes.
            if torch.compiler.is_compiling() or type(args[0]) not in PLAIN_TENSORS:
                run = op
            elif in_forward_mode() and any(map(_has_tangent, args)):
                raise NotImplementedError(
                    f"labkit.{name} has no forward-mode derivative; labkit.reference.{name} has"
                )
            elif differentiable and _needs_gradient(args):
                run = differentiable
            return run(*args, **kwargs)

        vars(call)["gradient"] = gradient and gradient[1]  # for a benchmark's fingerprint
        return call

    return register


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def _has_tangent(value: Any) -> bool:
    return torch.is_tensor(value) and forward_ad.unpack_dual(value).tangent is not None


def _needs_gradient(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)


def _autograd_function(
    name: str,
    function: Callable[..., Any],
    setup: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    def forward(ctx: Any, *args: Any) -> Any:
        setup(ctx, args, output := function(*args))
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply: Callable[..., Any] = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]
    return apply


@functools.cache
def processors(device: torch.device) -> int:
    """The SMs of a GPU. The simulator stands for an H100."""
    if device.type == "cpu":
        return RESIDENT
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def warps_for(elements: int, per_warp: int) -> int:
    """The warps that share a block at `per_warp` elements each, within what a program can have."""
    return min(max(elements // per_warp, 1), 32)
