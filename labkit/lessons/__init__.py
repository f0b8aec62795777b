"""What each chapter adds to labkit: step-by-step kernels, benchmarks, explorers, exercises.

A chapter's `steps` and `benchmarks` modules need no Jupyter package; its other modules do.
"""

import warnings

CHAPTERS = ("basics", "conv1d", "gather", "tiles", "atomics", "barriers", "tuning", "limits")
BENCHMARKED = tuple(chapter for chapter in CHAPTERS if chapter != "tuning")

# Triton 3.9 says this at a process's first launch on a GPU. No chapter depends on the setting.
warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION is unset")
