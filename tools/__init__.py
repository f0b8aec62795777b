"""Scripts that measure, and that refresh what the repository ships."""
