"""The one way in which attributes of Triton and PyTorch are replaced, and put back."""

import threading
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
import triton

Replacements = dict[tuple[Any, str], Any]  # by owner and attribute

_INHERITED = object()


class Patch(AbstractContextManager[None]):
    """Attributes that are replaced from `apply` until `restore`, or inside a `with` block.

    Each must exist already, unless its name is among those that the patch `adds`. So a name that a
    new release has dropped is an error, and never a check that is left out in silence.
    """

    def __init__(self, replacements: Replacements, adds: Container[str] = ()) -> None:
        for owner, name in replacements:
            if not (name in adds or hasattr(owner, name) or name in vars(owner)):
                raise changed(f"{getattr(owner, '__name__', owner)} has no {name}")
        self._changes = [
            (owner, name, _own(owner, name), new) for (owner, name), new in replacements.items()
        ]

    def apply(self) -> None:
        for owner, name, _, new in self._changes:
            setattr(owner, name, new)

    def restore(self) -> None:
        """It does no harm to call this twice, or on a patch that was only partly applied."""
        for owner, name, original, _ in self._changes:
            if original is not _INHERITED:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)

    def __enter__(self) -> None:
        try:
            self.apply()
        except BaseException:
            self.restore()
            raise

    def __exit__(self, *_: object) -> None:
        despite_interrupt(self.restore)


def wrapped(wrappers: Replacements) -> Replacements:
    """Replacements for functions. Each calls its wrapper with the original, and its arguments."""

    def around(original: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return wrapper(original, *args, **kwargs)

        return call

    # For a name that is gone, the patch raises an error that says so.
    return {where: around(getattr(*where, None), each) for where, each in wrappers.items()}


def in_this_thread(owner: Any, name: str, replacement: Any) -> Patch:
    """Replaces a function for this thread only, since others may be compiling."""
    original, thread = getattr(owner, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    return Patch({(owner, name): either})


def _own(owner: Any, name: str) -> Any:
    """What to put back. A class's attribute is taken as it is stored, so that it is not bound."""
    if isinstance(owner, type):
        return vars(owner).get(name, _INHERITED)
    return getattr(owner, name, _INHERITED)


def despite_interrupt(clean_up: Callable[[], None]) -> None:
    """If Ctrl-C cuts `clean_up` short, run it again before the interrupt goes on."""
    try:
        clean_up()
    except KeyboardInterrupt:
        clean_up()
        raise


def changed(what: str) -> RuntimeError:
    """The error for a private name or behaviour that is no longer as the simulator expects."""
    return RuntimeError(
        f"labkit's simulator does not work with PyTorch {torch.__version__} and Triton "
        f"{triton.__version__}: {what}. Install a newer labkit, or versions that it supports."
    )
