"""labkit's replacement for causal-conv1d. `labkit.dropin.install()` puts it on the import path."""

from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__version__ = "1.7.0"  # the version whose interface this is
__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
