"""The only code in labkit that touches Triton's private names."""
