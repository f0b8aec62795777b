"""How an operation meets the rest of PyTorch.

A kernel takes raw addresses, of which PyTorch sees nothing. That is right only for plain tensors
with real storage, while no mode or transform is active. Any other call goes through PyTorch's
dispatcher, which unwraps, fills in or records it, or it is refused by name.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from labkit._runtime import checks, simulated

P = ParamSpec("P")
R = TypeVar("R")
Gradient = tuple[Callable[..., None], Callable[..., Any]]

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer expects to see this thread's operations."""
    return bool(
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the bits at the tensor's address are its elements."""
    return (
        type(tensor) in PLAIN_TYPES
        and checks.has_memory(tensor)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def operator(
    name: str,
    fake: Callable[..., Any],
    *,
    mutates: Sequence[str] = (),
    gradient: Gradient | None = None,
    tables: Sequence[str] = (),
    part_of: str | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function that launches kernels as `torch.ops.labkit.NAME`.

    Args:
        fake: Takes the same arguments, and returns empty results of the right shape and strides.
        mutates: The arguments that it writes. Each must be writable, and gets a new version.
        gradient: `(setup_context, backward)`, as in a `torch.autograd.Function`.
        tables: The arguments, or "result", of which it touches only the rows that indices name.
        part_of: For a backward pass: the public operation, which errors then name.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        operation = _Operator(name, function, fake, mutates, gradient, tables, part_of or name)
        dispatch = operation.dispatch

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            if torch.compiler.is_compiling():
                return dispatch(args)
            return operation.eager(args)

        return call  # type: ignore[return-value]

    return register


class _Operator:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        mutates: Sequence[str],
        gradient: Gradient | None,
        tables: Sequence[str],
        public_name: str,
    ) -> None:
        self._function, self._fake = function, fake
        self._tables, self._name = tables, public_name
        signature = inspect.signature(function)
        self._parameters = list(signature.parameters.values())
        self._tensor_positions = [
            position
            for position, parameter in enumerate(self._parameters)
            if parameter.annotation in (torch.Tensor, torch.Tensor | None)
        ]
        self._written = [i for i in self._tensor_positions if self._parameters[i].name in mutates]
        self._has_config = self._parameters[-1].name == "config"

        def dispatched(*args: Any) -> Any:
            for position in self._tensor_positions:
                if args[position] is not None:
                    checks.in_memory(self._parameters[position].name, args[position])
            return self._run(*self._from_dispatcher(args))

        listed = [
            p.replace(annotation=list[int]) if p.name == "config" else p for p in self._parameters
        ]
        vars(dispatched)["__signature__"] = signature.replace(parameters=listed)
        define: Any = functools.partial(torch.library.custom_op, mutates_args=mutates)
        # torch.compile's CUDA graphs cannot take a CPU tensor, such as indices for data on a GPU.
        # So a call on two devices goes to a second operator, which is left out of those graphs.
        self._op = define(f"labkit::{name}", dispatched)
        self._two_device_op = define(
            f"labkit_two_devices::{name}", dispatched, tags=[torch.Tag.cudagraph_unsafe]
        )
        for op in (self._op, self._two_device_op):
            op.register_fake(fake)
        self._with_gradient = gradient and self._register_gradient(name, *gradient)

    def eager(self, args: Sequence[Any]) -> Any:
        tensors = [args[i] for i in self._tensor_positions if args[i] is not None]
        if is_watched() or not all(map(is_plain, tensors)):
            self._refuse_transforms(tensors)
            return self.dispatch(args)
        if self._with_gradient and torch.is_grad_enabled():
            for tensor in tensors:
                if tensor.requires_grad:
                    return self._with_gradient(*args)
        return self._run(*args)

    def dispatch(self, args: Sequence[Any]) -> Any:
        """A schema has no named tuples, so there a config is a list, with 0 for None."""
        on_gpu = [args[i].is_cuda for i in self._tensor_positions if args[i] is not None]
        if self._has_config:
            args = (*args[:-1], [size or 0 for size in args[-1]])
        return (self._two_device_op if any(on_gpu) and not all(on_gpu) else self._op)(*args)

    def _run(self, *args: Any) -> Any:
        for position in self._written:
            checks.writable(self._parameters[position].name, args[position])
        try:
            if args[0].is_cpu:
                self._check_size(args)
            result = self._function(*args)
        except simulated.TooLarge as error:
            raise ValueError(
                f"labkit.{self._name} runs CPU tensors in the simulator, and this call is about "
                f"{error.times:,.1f} times its limit. Use CUDA tensors, a smaller input, or "
                f"labkit.reference.{self._name}, which gives the same result in plain PyTorch."
            ) from None
        for position in self._written:
            torch.autograd.graph.increment_version(args[position])
        return result

    def _check_size(self, args: Sequence[Any]) -> None:
        """Refuse a huge CPU call before its results are allocated, or its indices read."""
        if any(torch.is_tensor(arg) and arg.is_cuda for arg in args):
            return
        shapes = [torch.empty_like(a, device="meta") if torch.is_tensor(a) else a for a in args]
        results = self._fake(*shapes)
        named = [(self._parameters[i].name, args[i]) for i in self._tensor_positions]
        named += [("result", r) for r in (results if isinstance(results, tuple) else [results])]
        sizes = [t.numel() for name, t in named if t is not None and name not in self._tables]
        simulated.check_elements(max(sizes))

    def _refuse_transforms(self, tensors: Sequence[torch.Tensor]) -> None:
        if _is_tracing():
            problem = "cannot be traced by torch.jit.trace (torch.export can)"
        elif any(map(is_functorch_wrapped_tensor, tensors)):
            problem = "does not work under vmap, grad or the other torch.func transforms"
        elif any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            problem = "has no forward-mode derivative"
        else:
            return
        raise NotImplementedError(
            f"labkit.{self._name} {problem}; labkit.reference.{self._name} is plain PyTorch"
        )

    def _from_dispatcher(self, args: Sequence[Any]) -> Sequence[Any]:
        if not self._has_config:
            return args
        return *args[:-1], self._parameters[-1].annotation(*[size or None for size in args[-1]])

    def _register_gradient(
        self, name: str, setup: Callable[..., None], backward: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Returns an autograd function for plain tensors, at under half the dispatcher's cost."""

        def setup_dispatched(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            setup(ctx, self._from_dispatcher(inputs), output)

        def forward(ctx: Any, *args: Any) -> Any:
            setup(ctx, args, output := self._run(*args))
            return output

        for op in (self._op, self._two_device_op):
            op.register_autograd(backward, setup_context=setup_dispatched)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function = type(name, (torch.autograd.Function,), methods)
        # What `Function.apply` adds to its base is for torch.func, which never comes this way.
        base: Any = super(torch.autograd.Function, function)
        return base.apply  # type: ignore[no-any-return]
