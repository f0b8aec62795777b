"""Figures, tables and widgets for notebooks. Needs the `lab` extra, and knows no chapter."""

from labkit.sim import explain_missing_gpu
from labkit.ui.benchmarks import BenchmarkExplorer, errors, growth, speeds
from labkit.ui.book_view import LabBookView
from labkit.ui.contention import contention
from labkit.ui.explore import explore
from labkit.ui.explorer import Explorer
from labkit.ui.footprint import touched
from labkit.ui.limits import limits
from labkit.ui.request import request
from labkit.ui.text import counts, fails, instructions, source, table
from labkit.ui.threads import threads
from labkit.ui.timeline import timeline

__all__ = [
    "BenchmarkExplorer",
    "Explorer",
    "LabBookView",
    "contention",
    "counts",
    "errors",
    "explore",
    "fails",
    "growth",
    "instructions",
    "limits",
    "request",
    "source",
    "speeds",
    "table",
    "threads",
    "timeline",
    "touched",
]

explain_missing_gpu()  # every notebook imports this package
