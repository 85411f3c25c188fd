"""Writes a PyTorch model to a file that etude trains in C++."""

from .errors import ExportError
from .exporter import ExportReport, export
from .steps import Term

__all__ = ["ExportError", "ExportReport", "Term", "export"]
