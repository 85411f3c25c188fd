"""Exports tiny models, and makes one update of each in Python on a joined batch, for the C++ tests to compare with.

Usage: python split_references.py OUT_DIR CASE...

CASE.pt2 is the model. CASE.safetensors has part.I.INPUT for the two parts of the batch, stat.NAME for the joined
batch's loss and stats, and final.NAME for each parameter after one step of plain SGD at the rate 0.01.
"""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that the package need not be installed

import tiny_models


def write(case: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        loaded, joined, parts = tiny_models.load_split_case(case, Path(scratch))
    loaded.export(folder / f"{case}.pt2")
    loss, stats, _ = loaded.model(**joined)
    loss.backward()
    torch.optim.SGD(loaded.model.parameters(), lr=0.01).step()
    tensors = {f"part.{index}.{name}": value for index, part in enumerate(parts) for name, value in part.items()}
    tensors |= {f"stat.{name}": value for name, value in stats.items() if name.startswith("loss")}
    tensors |= {f"final.{name}": value for name, value in loaded.model.named_parameters()}
    save_file({name: value.detach().clone() for name, value in tensors.items()}, folder / f"{case}.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for each in sys.argv[2:]:
        write(each, Path(sys.argv[1]))
