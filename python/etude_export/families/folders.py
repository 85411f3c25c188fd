"""Tells a model folder's own files from those that it only points to."""

import os
from pathlib import Path


def is_inside(path: str | Path, folder: Path) -> bool:
    """Whether a path is in the folder once all links are followed, or in the store of the hub's cache that has it."""
    folder = folder.resolve()
    homes = [folder]
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            homes += [parent.parent / "blobs", parent.parent.parent / "blobs"]  # the model's, and the shared one
    return any(map(Path(os.path.realpath(path)).is_relative_to, homes))
