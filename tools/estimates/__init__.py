"""The measurements against which `labkit.estimate` is held, and the tools that take them."""
