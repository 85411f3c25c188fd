"""Writes a PyTorch model to a file that etude trains in C++."""

from . import frontends, tokenizers, toolkits
from .attention_decoder import attention_decoder
from .branches import branch
from .decoding import Decoder
from .description import Alignment, Description
from .draws import randint, random_subset
from .errors import ExportError
from .exporter import ExportReport, export
from .steps import Term

__all__ = [
    "Alignment",
    "Decoder",
    "Description",
    "ExportError",
    "ExportReport",
    "Term",
    "attention_decoder",
    "branch",
    "export",
    "frontends",
    "randint",
    "random_subset",
    "tokenizers",
    "toolkits",
]
