"""Chapter 7: what limits a softmax, a matmul and attention."""
