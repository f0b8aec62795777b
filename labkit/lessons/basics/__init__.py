"""The opening chapter: a first kernel, its bytes and its time, and the GPU that runs it."""
