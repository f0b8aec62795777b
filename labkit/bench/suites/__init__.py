"""The benchmarks of the operations themselves, and the pieces that every benchmark is made of."""
