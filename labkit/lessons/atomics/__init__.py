"""Chapter 4: atomics."""
