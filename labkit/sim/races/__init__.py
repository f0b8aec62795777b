"""Finds the races of a finished launch: between its programs, and between their warps."""
