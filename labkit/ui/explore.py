"""`ui.explore`: checks what a reader passes, and makes an explorer of it."""

import inspect
import numbers
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from labkit.bench.cases import Result
from labkit.bench.labbook.entries import DEFAULT_BOOK
from labkit.bench.sweep import Setting, Sweep
from labkit.ui.kernel_explorer import KernelExplorer, start_of

_OWN_CONTROLS = ("picture", "arch")
_INPUTS = "lambda device: (torch.randn(4096 if device.type == 'cpu' else 2**24, device=device),)"


def explore(
    launcher: Callable[..., Any],
    inputs: Callable[..., Any],
    *,
    reference: Callable[..., Result] | None = None,
    tolerance: float | None = None,
    start: Setting | None = None,
    book: str | os.PathLike[str] = DEFAULT_BOOK,
    **choices: Iterable[Any],
) -> KernelExplorer:
    """An explorer for `launcher(*inputs(device), **setting)`, with a control for each keyword.

    Args:
        launcher: A Python function that launches your kernel, and returns its result.
        inputs: Gives the launcher's positional arguments on a `torch.device`. Those for the CPU are
            checked and drawn, so keep them small. Those for a GPU are estimated, and timed if there
            is one. If it has an argument with a control's name, it gets that control, and the
            launcher does not.
        reference: Gives the right result for the same arguments. A wrong one gets no time.
        tolerance: The largest error, over the largest right value. By default, a result is judged
            as `labkit.compare` judges it.
        start: The values to open on. By default, the first of each list.
        book: The lab book that the Save button adds to.
        choices: The values of each control, such as `BLOCK=[64, 128]`.
    """
    if not callable(launcher) or hasattr(launcher, "arg_names"):
        raise TypeError(
            f"launcher={launcher!r} must be a Python function that launches your kernel, "
            "such as lambda x, BLOCK: kernel[(triton.cdiv(len(x), BLOCK),)](x, len(x), BLOCK)"
        )
    _check_inputs(inputs, choices)
    if reference is not None and not callable(reference):
        raise TypeError("reference must be a function that takes the launcher's inputs")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise ValueError(f"tolerance={tolerance!r} must be a number, at least 0")
    if not choices:
        raise TypeError("there is nothing to explore: add a keyword, such as BLOCK=[64, 128]")
    sweep = Sweep(
        name=getattr(launcher, "__name__", "yours").strip("<>"),
        launcher=launcher,
        inputs=inputs,
        choices={name: _values_of(name, values) for name, values in choices.items()},
        reference=reference,
        tolerance=None if tolerance is None else float(tolerance),
        chapter="explore",
        role="reader",
    )
    arguments = sweep.arguments(torch.device("cpu"), start_of(sweep, start or {}))
    if reference:
        parts = result if isinstance(result := reference(*arguments), tuple) else (result,)
        if not parts or not all(isinstance(part, torch.Tensor) for part in parts):
            raise TypeError("reference must return a tensor, or a tuple of tensors")
    return KernelExplorer(sweep, start or {}, book=book)


def _check_inputs(inputs: Any, controls: Iterable[str]) -> None:
    if not callable(inputs):
        raise TypeError(f"inputs must be a function of the device, such as {_INPUTS}")
    signature = inspect.signature(inputs)
    names = [*signature.parameters]
    if not names or names[0] in controls:
        raise TypeError(f"inputs must take the device as its first argument, as in {_INPUTS}")
    try:
        signature.bind(torch.device("cpu"), **{name: None for name in controls if name in names})
    except TypeError as error:
        raise TypeError(
            f"inputs{signature} is called with the device, and then with the controls that it "
            f"names, but: {error}"
        ) from None


def _values_of(name: str, given: Iterable[Any]) -> list[Any]:
    if name in _OWN_CONTROLS:
        raise ValueError(f"the explorer has a control called {name} already; use another keyword")
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{name}={given!r} must be a list of values, such as [{given!r}]")
    values = list(map(_plain, given))
    if not values or len(set(map(str, values))) < len(values):
        raise ValueError(f"{name}={values!r} must have one value or more, all different")
    return values


def _plain(value: Any) -> Any:
    """Triton takes only Python's own numbers as constants, and not NumPy's or PyTorch's."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    is_scalar = isinstance(value, np.generic | np.ndarray | torch.Tensor) and not value.ndim
    return value.item() if is_scalar else value
