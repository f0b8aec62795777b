"""Triton's interpreter, made to compute as a GPU does and to leave memory to a `Machine`."""
