"""The package's one exception, and how its messages find the line of the model that is at fault."""

import functools
import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import numpy
import sympy
import torch


class ExportError(Exception):
    """The model was not exported. The message says why, and what to change."""


@functools.cache
def is_model_code(filename: str) -> bool:
    """Tells the model's code, with its stand-ins, from that of Python, PyTorch and the exporter."""
    if filename.startswith("<"):
        return filename == "<stdin>"
    path = Path(filename)
    if path.parent == Path(__file__).parent:
        return False
    if any(path.is_relative_to(os.path.dirname(library.__file__)) for library in (torch, numpy, sympy)):
        return False
    installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return installed or not path.is_relative_to(sysconfig.get_path("stdlib"))


def format_line(filename: str, number: int) -> str:
    """Gives a place in the source together with its text."""
    text = linecache.getline(filename, number).strip()
    return f"{filename}:{number}: {text}" if text else f"{filename}:{number}"


def innermost_model_line(places: Iterable[tuple[str, int]]) -> str | None:
    """Picks the model's line from a call stack that is listed from the innermost call outwards."""
    return next((format_line(filename, number) for filename, number in places if is_model_code(filename)), None)


def line_of_frame(frame: FrameType) -> str | None:
    """The model's line that led to a running frame."""
    places: list[tuple[str, int]] = []
    for caller, number in traceback.walk_stack(frame):
        if caller.f_code.co_name == "call_step":  # beyond it lies the program that asked for the export
            return innermost_model_line(places)
        places.append((caller.f_code.co_filename, number))
    return None


def line_of_exception(error: BaseException) -> str | None:
    """The model's line that led to an exception."""
    places = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return innermost_model_line(reversed(places))


def summarise(error: BaseException) -> str:
    """The type and the first line of an exception. PyTorch's messages can run to pages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__


def refusal(problem: str, line: str | None, advice: str) -> ExportError:
    """Puts an error together from what is wrong, where, and what to do."""
    return ExportError("\n".join([problem, *([f"  at {line}"] if line else []), advice]))
