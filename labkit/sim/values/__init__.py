"""Finds values that cannot be trusted, such as those of memory that nothing has written."""
