"""The causal-conv1d package, version 1.7.0, on labkit's kernels.

Its functions have that package's arguments and meanings. So channels come before time here,
`(B, N, T)`, where the rest of labkit has `(B, T, N)`. The folder `site` holds them under that
package's own names, and `install` puts it on the import path.
"""

from labkit.dropin.convolve import causal_conv1d_fn
from labkit.dropin.installation import install
from labkit.dropin.update import causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "install"]
