"""One file per operation: its kernel, its launcher and its argument checks."""
