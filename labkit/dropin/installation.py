"""Makes `import causal_conv1d` give labkit's."""

import importlib.util
import sys
import warnings
from pathlib import Path
from typing import Any

# It is laid out as pip would leave it, so every way of looking for a package finds it.
_SITE = Path(__file__).parent / "site"
_ORIGIN = str(_SITE / "causal_conv1d" / "__init__.py")
_FUNCTIONS = {"causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_fwd_function"}


def install() -> None:
    """Make `causal_conv1d` and its submodules labkit's, in this process. Nothing is written.

    Call it before importing a model's code, which looks for the package as it is imported. A
    warning names any module that has looked already. A second call does nothing.

    If the real package is installed, labkit's takes its place, with a warning.

    Raises:
        RuntimeError: The real package has been imported. Nothing is changed then.
    """
    if (imported := sys.modules.get("causal_conv1d")) is not None:
        if getattr(imported, "__file__", None) == _ORIGIN:
            return
        raise RuntimeError(
            f"{imported!r} is already imported as causal_conv1d, and the code that imported it "
            "would go on using it, so labkit has changed nothing. Call labkit.dropin.install() "
            "before importing that package or any model."
        )
    other = importlib.util.find_spec("causal_conv1d")
    if other and other.origin == _ORIGIN:  # a child process inherits the path
        return
    sys.path.insert(0, str(_SITE))
    utilities = sys.modules.get("transformers.utils.import_utils")
    available: Any = getattr(utilities, "is_causal_conv1d_available", None)
    if hasattr(available, "cache_clear"):
        available.cache_clear()  # from version 5 on, transformers remembers its first answer

    if other and other.origin:
        warnings.warn(
            f"causal-conv1d is installed, at {other.origin}. In this process `import "
            "causal_conv1d` now gives labkit's instead.",
            stacklevel=2,
        )
    if early := [
        name for name, module in sys.modules.copy().items() if _went_without(name, module)
    ]:
        warnings.warn(
            f"These modules looked for causal_conv1d too early, and will not use labkit: "
            f"{', '.join(early)}. Call labkit.dropin.install() before importing them.",
            stacklevel=2,
        )


def _went_without(name: str, module: object) -> bool:
    """A module that misses the package leaves None in its place, or in transformers a fallback."""
    names = getattr(module, "__dict__", {})
    if name.startswith("transformers.models."):
        # In version 4, Mamba looks when its first layer is made.
        return bool(_FUNCTIONS & names.keys() or names.get("_causal_conv1d_cache"))
    return any(names.get(function, ...) is None for function in _FUNCTIONS)
