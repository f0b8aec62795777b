"""The one way that an operation reaches its kernel: compiled on a GPU, or simulated."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch

from labkit import _platform
from labkit._runtime import driver, simulated
from labkit._runtime.driver import Launcher, direct_launcher

P = ParamSpec("P")
R = TypeVar("R")
Tensors = Sequence[torch.Tensor | None]

REMEMBERED = 1024  # the most entries in a cache

# While repeat.py records a call, these list its launches, with the launcher of each that has one,
# and the tensors that it gets from `zeroed_scratch`.
launches_seen: ContextVar[list[tuple[Launcher | None, Tensors]] | None] = ContextVar(
    "launches_seen", default=None
)
scratch_seen: ContextVar[list[torch.Tensor] | None] = ContextVar("scratch_seen", default=None)


class Plan:
    """A launch with everything settled but its tensors, which are the kernel's first arguments.

    Triton inspects every argument of every launch to find the compiled kernel. A plan lets it do
    so once, and keeps what it found. The first tensors reach Triton through `wrappers`, if given,
    such as to change their type.
    """

    takes_addresses = True  # whether the compiled kernel can be launched on bare addresses
    _compiled: tuple[list[Any], Launcher] | None = None  # what it was compiled for, and the kernel

    def __init__(
        self,
        kernel: Any,
        programs: int,
        wrappers: Sequence[Callable[[Any], Any]] = (),
        /,
        **arguments: Any,
    ) -> None:
        self.programs = programs
        self.arguments = arguments
        self._kernel = kernel
        self._wrappers = wrappers

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """The first tensor decides the device; the others may be None."""
        first = tensors[0]
        assert first is not None
        if not self.programs:
            return
        launcher = None
        if simulated.takes(first):
            check_size([(self, tensors)])
            simulated.run(lambda: self._through_triton(tensors), first)
        else:
            launcher = self._on_gpu(first.get_device(), tensors)
        if (seen := launches_seen.get()) is not None:
            seen.append((launcher, tensors))

    def _on_gpu(self, device: int, tensors: Tensors) -> Launcher | None:
        addresses: list[int | None] = []
        specialised: list[Any] = [device]  # all that Triton compiles a kernel for
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                specialised.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                specialised += (tensor.dtype, address % 16 == 0)
        compiled_for, launcher = self._compiled or (None, None)
        if launcher and compiled_for == specialised:
            if device == current_device():
                launcher(addresses)
            else:
                with on_device(device):
                    launcher(addresses)
            return launcher
        with on_device(device):
            compiled = self._through_triton(tensors)
        if not self.takes_addresses:
            return None
        tail = [self.arguments[name] for name in self._kernel.arg_names[len(tensors) :]]
        launcher = direct_launcher(compiled, self.programs, device, tail)
        self._compiled = specialised, launcher
        return launcher

    def _through_triton(self, tensors: Tensors) -> Any:
        arguments, options = self._for_triton(tensors)
        return self._kernel[(self.programs,)](*arguments, **options)

    def _warm_up(self, tensors: Tensors) -> None:
        arguments, options = self._for_triton(tensors)
        self._kernel.warmup(*arguments, grid=(self.programs,), **options)

    def _for_triton(self, tensors: Tensors) -> tuple[list[Any], dict[str, Any]]:
        wrapped = (wrap(tensor) for wrap, tensor in zip(self._wrappers, tensors, strict=False))
        rest = tensors[len(self._wrappers) :]
        # Triton's default is about to change. And where float64's `exp2` is fused with the product
        # before it varies from kernel to kernel, which would change the last bit.
        fuse = tensors[0] is None or tensors[0].dtype != torch.float64
        options = self.arguments | {"enable_fp_fusion": fuse}
        if "launch_pdl" in options and not _can_launch_early(tensors[0]):
            del options["launch_pdl"]
        return [*wrapped, *rest], options


Launch = tuple[Plan, Tensors]


def launch_all(launches: Sequence[Launch]) -> None:
    """Launch in order. Kernels that are not yet compiled are first compiled side by side."""
    new = [(plan, tensors) for plan, tensors in launches if plan._compiled is None]
    if len(new) > 1 and (first := new[0][1][0]) is not None and not simulated.takes(first):
        with on_device(first.get_device()):
            driver.compile_together([functools.partial(plan._warm_up, t) for plan, t in new])
    for plan, tensors in launches:
        plan(*tensors)


def _can_launch_early(first: torch.Tensor | None) -> bool:
    """Whether `launch_pdl=True` applies. Its kernel must start with `wait_for_earlier_launch`."""
    assert first is not None
    return not simulated.takes(first) and torch.cuda.get_device_capability(first.device) >= (9, 0)


def zeroed_scratch(like: torch.Tensor, cells: int) -> torch.Tensor | None:
    """int64 zeros for kernels alone to use, or None for no `cells`. A replay allocates its own."""
    if not cells:
        return None
    scratch = like.new_zeros(cells, dtype=torch.int64)
    if (seen := scratch_seen.get()) is not None:
        seen.append(scratch)
    return scratch


def check_size(launches: Sequence[Launch]) -> None:
    """Refuse launches that together would take minutes to simulate. A plan checks its own."""

    def start() -> None:
        for plan, tensors in launches:
            if plan.programs:
                plan._through_triton(tensors)

    every_tensor = [tensor for _, tensors in launches for tensor in tensors]
    if every_tensor[0] is not None and simulated.takes(every_tensor[0]):
        simulated.check_size(start, sum(plan.programs for plan, _ in launches), every_tensor)


class Cache(dict[tuple[Any, ...], R]):
    """A dict that starts again when it is full, which is quicker than tracking use."""

    def remember(self, key: tuple[Any, ...], value: R) -> R:
        if simulated.fakes_a_gpu():
            return value
        if len(self) >= REMEMBERED:
            self.clear()
        self[key] = value
        return value


def traits(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a plan may depend on: everything but the values, and the rest of the address."""
    aligned = tensor.data_ptr() % 16 == 0
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), aligned


def planned(function: Callable[P, R]) -> Callable[P, R]:
    """Remember what a function made of its tensors' `traits` and of its other arguments."""
    known = Cache[R]()

    @functools.wraps(function)
    def call(*args: Any) -> R:
        key = tuple([traits(arg) if isinstance(arg, torch.Tensor) else arg for arg in args])
        return known.get(key) or known.remember(key, function(*args))  # type: ignore[call-arg]

    return call  # type: ignore[return-value]


def current_device() -> int:
    """A much quicker `torch.cuda.current_device`, for a caller that holds a CUDA tensor."""
    return torch._C._cuda_getDevice()


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make a GPU ready for Triton and for the CUDA driver."""
    _platform.refuse_amd()
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # a new thread has no CUDA context until something sets one
        yield


def processors(device: torch.device) -> int:
    """The SMs of a GPU."""
    if device.type == "cpu":
        return simulated.H100_SMS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def snug_block(length: int, widest: int, narrowest: int, part: int = 4) -> int:
    """`widest`, or fewer if the last block would hang over the end by more than `length / part`."""
    block = min(widest, power_of_two(length))
    while block > narrowest and -length % block > length // part:
        block //= 2
    return block


def warps_for(elements: int, per_warp: int) -> int:
    """The warps that share a block at `per_warp` elements each, within what a program can have."""
    return min(max(elements // per_warp, 1), 32)
