"""labkit's stand-in for the causal-conv1d package. `labkit.dropin.install()` put it on the path."""

from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__version__ = "1.7.0"  # the version whose interface this is
__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
