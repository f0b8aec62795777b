"""What each chapter adds to labkit: step-by-step kernels, benchmarks, explorers, exercises."""
