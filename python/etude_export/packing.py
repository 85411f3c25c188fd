"""Reads the files that a front end or a tokenizer is made from."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from .description import File, require
from .errors import ExportError
from .families.secrets import without_secrets


def read_file(path: str | os.PathLike[str], name: str) -> File:
    """A file to pack under `name`. A folder stands for its file of that name."""
    path = Path(path) / name if os.path.isdir(path) else Path(path)
    try:
        return File(name, path.read_bytes())
    except OSError as error:
        raise ExportError(f"Cannot read {path}: {error.strerror}. Name the file, or a folder with {name}.") from error


def settings_of(file: File) -> dict[str, Any]:
    """A file's JSON object."""
    try:
        settings = json.loads(file.content)
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise ExportError(f"{file.name} is not a JSON object. Give the file that save_pretrained wrote.")
    return settings


def saved_file(source: Any, name: str) -> File:
    """One of Hugging Face's files, from a path or from an object's save_pretrained. Settings lose their secrets."""
    if isinstance(source, str | os.PathLike):
        file = read_file(source, name)
    else:
        require("The source", source, hasattr(source, "save_pretrained"), "a path, or have save_pretrained")
        with tempfile.TemporaryDirectory() as folder:
            source.save_pretrained(folder)
            if not (Path(folder) / name).exists():
                advice = ", such as tokenizers.sentencepiece(path, tokens)" if name == "tokenizer.json" else ""
                raise ExportError(f"A {type(source).__name__} saves no {name}, so choose another kind{advice}.")
            file = read_file(folder, name)
    if name.endswith("config.json") and (clean := without_secrets(settings_of(file))) != settings_of(file):
        return File(name, json.dumps(clean, indent=2).encode())
    return file
