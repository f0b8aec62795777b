"""What each chapter adds to labkit: step-by-step kernels, benchmarks, explorers, exercises.

A chapter's `steps` and `benchmarks` modules need no Jupyter package; its other modules do.
"""
