"""The four models in Python. Each takes a batch's tensors by name, and gives a tuple that begins with its loss."""

import functools
from pathlib import Path
from typing import Any

import paraformer
import torch
from torch import Tensor

from . import plain_conformer

WHISPER = "openai/whisper-tiny"


class Whisper(torch.nn.Module):
    def __init__(self, config_file: Path | None = None) -> None:
        """With a config, the weights are left to the caller, and the hub is not asked."""
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        super().__init__()
        if config_file:
            self.whisper = WhisperForConditionalGeneration(WhisperConfig.from_json_file(config_file))
        else:
            self.whisper = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
        self.whisper.model.encoder.embed_positions.requires_grad_(False)  # fixed sinusoids, as in the export

    def forward(self, speech: Tensor, text: Tensor, **_lengths: Tensor) -> tuple[Tensor]:
        return (self.whisper(input_features=speech.transpose(1, 2), labels=text, use_cache=False).loss,)


def _repair_funasrs_autocast() -> None:
    """FunASR's `autocast` is for CUDA alone, which has two effects on the CPU.

    Its trainer would ignore `use_bf16`. And its predictor stays under autocast, where CIF fails to store fp32 sums in a
    tensor of the states' type. Giving CIF its states in fp32 leaves the predictor's layers in bf16, as in the export.
    """
    from funasr.models.paraformer import cif_predictor
    from funasr.train_utils import trainer_ds

    cif = cif_predictor.cif_v1
    cif_predictor.cif_v1 = lambda hidden, alphas, threshold: cif(hidden.float(), alphas, threshold)
    trainer_ds.autocast = functools.partial(torch.autocast, "cpu")


def build(folder: Path) -> Any:
    """The model that a folder is named after. Only FunASR's are built with the right weights."""
    if folder.name == "plain-conformer":
        return plain_conformer.Conformer()
    if folder.name == "whisper":
        return Whisper(folder / "config.json")
    _repair_funasrs_autocast()
    return paraformer.build(folder)


def load_weights(model: torch.nn.Module, folder: Path) -> None:
    model.load_state_dict(torch.load(folder / "weights.pt")["state_dict"])
