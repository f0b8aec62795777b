"""Checked, repeatable GPU measurements, and the lab book that stores them."""

from labkit.bench.cases import Case, Method
from labkit.bench.labbook.records import Record, append, read, recordings
from labkit.bench.runner import measure

__all__ = ["Case", "Method", "Record", "append", "measure", "read", "recordings"]
