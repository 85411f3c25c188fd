"""Writes a PyTorch model to a file that etude trains in C++."""

from .branches import branch
from .draws import randint, random_subset
from .errors import ExportError
from .exporter import ExportReport, export
from .steps import Term

__all__ = ["ExportError", "ExportReport", "Term", "branch", "export", "randint", "random_subset"]
