"""Exports tiny models, and makes one update of each in Python on a joined batch, for the C++ tests to compare with.

Usage: python split_references.py OUT_DIR CASE...

CASE.pt2 is the model. CASE.safetensors has in.ROWS.I.INPUT for part I of the batch in parts of 1, 2 and 4 rows,
stat.NAME for the joined batch's loss and terms, and final.NAME for each parameter after one step of plain SGD at
`rate`.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that the package need not be installed

import tiny_models
from etude_export.batches import fresh
from etude_export.steps import name_outputs
from references import learning_rate


def write(case: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        loaded, joined, _ = tiny_models.load_split_case(case, Path(scratch))
    # An update needs only the graphs for training and evaluation.
    description = dataclasses.replace(loaded.description, ctc=None, decoder=None)
    print(dataclasses.replace(loaded, description=description).export(folder / f"{case}.pt2"), flush=True)
    outputs = name_outputs(loaded.step(loaded.model, **fresh(joined)))
    outputs["loss"].backward()
    rate = learning_rate(case)
    torch.optim.SGD(loaded.model.parameters(), lr=rate).step()
    tensors = {f"stat.{name}": outputs[name] for name in ("loss", *outputs.scales)}
    tensors["rate"] = torch.tensor(rate, dtype=torch.float64)
    for rows in (1, 2, 4):
        for index in range(4 // rows):
            part = {name: value[index * rows : (index + 1) * rows] for name, value in joined.items()}
            part["text"] = part["text"][:, : int(part["text_lengths"].max())].contiguous()
            tensors |= {f"in.{rows}.{index}.{name}": value for name, value in part.items()}
    tensors |= {f"final.{name}": value for name, value in loaded.model.named_parameters()}
    save_file({name: value.detach().clone() for name, value in tensors.items()}, folder / f"{case}.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for each in sys.argv[2:]:
        write(each, Path(sys.argv[1]))
