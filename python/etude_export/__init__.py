"""Writes a PyTorch model to a file that etude trains in C++."""

from .errors import ExportError
from .exporter import ExportReport, export

__all__ = ["ExportError", "ExportReport", "export"]
