"""Modules of a few operators, and batches for them."""

import json
import re
import runpy
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn


class Projected(nn.Module):
    """Scales its input by a parameter, and hands that to a function that gives the outputs."""

    def __init__(self, finish: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4))
        self.finish = finish

    def forward(self, x: Tensor) -> Any:
        return self.finish(x * self.scale)


def batches(*shapes: tuple[int, int]) -> list[tuple[Tensor]]:
    """Batches of [rows, frames, 4]."""
    return [(torch.randn(rows, frames, 4),) for rows, frames in shapes or [(2, 6), (3, 9)]]


def read_json(path: Path, record: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(f"archive/{record}"))


def run_from_manual(text: str, folder: Path) -> dict[str, Any]:
    """Runs the manual's example that holds a text, in a folder, and gives its variables."""
    manual = (Path(__file__).parents[2] / "docs" / "etude-export.md").read_text()
    (example,) = (block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if text in block)
    (folder / "example.py").write_text(example)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return runpy.run_path(str(folder / "example.py"), {"torch": torch})
