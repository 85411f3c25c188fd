"""Exports a tiny model of each family, and trains it in Python without stand-ins, for the C++ tests to compare with.

Usage: python references.py OUT_DIR [FAMILY...]

FAMILY.pt2 is the model before training. FAMILY.safetensors has batch.I.INPUT for 20 batches; the losses and weights of
20 updates of plain SGD, each under the seed 1000 + I; their rate; final.NAME for each parameter and buffer; and
eval_loss, of batch 0 after training and under its seed. FAMILY.pairs.safetensors has losses, weights and final.NAME
after 10 updates, each with the weighted mean of the gradients of batches 2J and 2J + 1, as two ranks compute it.
FAMILY.no_dropout.safetensors has the same after 20 updates without dropout, whose masks etude's kernels draw otherwise.
FAMILY.decoded.safetensors, for a model with a decoder, has what `references` in toolkit_searches.py gives.
"""

import argparse
import contextlib
import copy
import dataclasses
import gc
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that the package need not be installed

import tiny_models
import toolkit_searches
from etude_export.batches import Batch, fresh
from etude_export.families.speech import SpeechModel
from etude_export.steps import name_outputs

UPDATES, FIRST_SEED = 20, 1000
UNTIED = "paraformer_untied"
PAIRED = ("paraformer", "paraformer_cif", "whisper_lora")


def learning_rate(family: str) -> float:
    """SenseVoice's loss rises at first under the others' rate, and such a run multiplies every rounding error."""
    return 0.001 if family == "sensevoice" else 0.01


def make_batches(family: str, loaded: SpeechModel) -> list[Batch]:
    """Batches of changing shape, some of one utterance."""
    # Rounding decides whether CifPredictorV2 fires its last token, so a run that is off by one bit soon differs by
    # far more. Weights that are equal powers of two within a pair make every way of averaging exact.
    sizes = [2, 2, 4, 4, 1, 1] if family == "paraformer" else [3, 2, 1, 4, 2]
    shortest = 15 if family == "sensevoice" else 50  # its frames are slow, with 25,055 tokens each
    generator = torch.Generator().manual_seed(1)
    return [
        loaded.batches.make(sizes[index % len(sizes)], shortest + index * 7 % shortest, 2 + index * 3 % 5, generator)
        for index in range(UPDATES)
    ]


def forward(loaded: SpeechModel, model: torch.nn.Module, batches: list[Batch], index: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(FIRST_SEED + index)
    return name_outputs(loaded.step(model, **fresh(batches[index])))


def train(loaded: SpeechModel, batches: list[Batch], per_update: int, rate: float) -> dict[str, torch.Tensor]:
    """Trains a copy of the model, with so many batches in each update."""
    model = copy.deepcopy(loaded.model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    losses, weights = [], []
    for first in range(0, len(batches), per_update):
        outputs = [forward(loaded, model, batches, index) for index in range(first, first + per_update)]
        losses += [output["loss"].item() for output in outputs]
        weights += [float(output["weight"]) for output in outputs]
        for output, weight in zip(outputs, weights[first:], strict=True):
            (output["loss"] * (weight / sum(weights[first:]))).backward()
        optimizer.step()
        optimizer.zero_grad()
    results = {f"final.{name}": value.clone() for name, value in model.state_dict().items()}
    with torch.no_grad():
        results["eval_loss"] = forward(loaded, model.eval(), batches, 0)["loss"]
    return results | {
        "losses": torch.tensor(losses),
        "weights": torch.tensor(weights),
        "rate": torch.tensor(rate, dtype=torch.float64),
    }


@contextlib.contextmanager
def without_dropout() -> Iterator[None]:
    attend = torch.nn.functional.scaled_dot_product_attention
    with mock.patch.multiple(
        torch.nn.functional,
        dropout=lambda x, *_, **__: x,
        scaled_dot_product_attention=lambda *args, **options: attend(*args, **options | {"dropout_p": 0.0}),
    ):
        yield


def untie(_: torch.nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """CifPredictorV2's weights sum to the number of tokens, so their last bit decides whether the last token fires.

    With a slightly greater sum it always fires, and a run that rounds otherwise can be compared with Python's.
    """
    tokens = (args[1] != options["ignore_id"]).sum(1, keepdim=True)
    return args, options | {"target_label_length": tokens + 0.01}


def write(family: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        loaded = tiny_models.load("paraformer" if family == UNTIED else family, Path(scratch))
    if family == UNTIED:
        loaded.model.predictor.register_forward_pre_hook(untie, with_kwargs=True)
        loaded = dataclasses.replace(loaded, description=dataclasses.replace(loaded.description, decoder=None))
    gc.freeze()  # or the collector goes through the imported libraries again and again
    print(loaded.export(folder / f"{family}.pt2"), flush=True)
    if loaded.description.decoder:
        save_file(toolkit_searches.references(loaded), folder / f"{family}.decoded.safetensors")
    batches = make_batches(family, loaded)
    inputs = {f"batch.{index}.{name}": value for index, batch in enumerate(batches) for name, value in batch.items()}
    save_file(inputs | train(loaded, batches, 1, learning_rate(family)), folder / f"{family}.safetensors")
    with without_dropout():
        save_file(train(loaded, batches, 1, learning_rate(family)), folder / f"{family}.no_dropout.safetensors")
    if family in PAIRED:
        save_file(train(loaded, batches, 2, learning_rate(family)), folder / f"{family}.pairs.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("families", nargs="*", help=f"of {', '.join(tiny_models.FAMILIES)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.families) - {*tiny_models.FAMILIES, UNTIED}:
        parser.error(f"unknown family: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    options.folder.mkdir(parents=True, exist_ok=True)
    for family in options.families or tiny_models.FAMILIES:
        write(family, options.folder)


if __name__ == "__main__":
    main()
