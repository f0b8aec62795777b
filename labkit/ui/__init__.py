"""Figures, tables and widgets for notebooks. Needs the `lab` extra, and knows no chapter."""

from labkit.ui.benchmarks import BenchmarkExplorer, speeds
from labkit.ui.explorer import Explorer
from labkit.ui.footprint import touched
from labkit.ui.text import counts, fails, source, table
from labkit.ui.timeline import timeline

__all__ = [
    "BenchmarkExplorer",
    "Explorer",
    "counts",
    "fails",
    "source",
    "speeds",
    "table",
    "timeline",
    "touched",
]
