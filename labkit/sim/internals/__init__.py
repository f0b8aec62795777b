"""Every use that the simulator makes of Triton's and PyTorch's private names.

A new release of either needs work here, and nowhere else in `labkit.sim`.
"""
