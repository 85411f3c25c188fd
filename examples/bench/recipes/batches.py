"""Seeded batches whose lengths vary as a corpus's do.

Batch 0 has the mean shape. The others come in pairs, one as much longer than batch 0 as the other is shorter. So no two
batches have the same shape, and yet any run of whole pairs has the mean arithmetic of batch 0.
"""

import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

Batch = dict[str, Tensor]

PAIRS = 24
CLASSES = {"conformer": 4234, "paraformer": 8404, "whisper": 51865, "plain-conformer": 4234}


def _stacked(features: Tensor) -> Tensor:
    """FunASR's low frame rate: 7 frames side by side, for every sixth frame."""
    return functional.pad(features, (0, 0, 3, 3)).unfold(0, 7, 6).transpose(1, 2).flatten(1)


def _lengths(model: str, offset: int, rng: random.Random) -> list[tuple[int, int]]:
    """Each utterance's frames and tokens. The first is the longest, and the others are near it, as after sorting."""
    if model == "whisper":
        tokens = 72 + 2 * offset
        return [(3000, tokens), (3000, round(tokens * rng.uniform(0.7, 1)))]
    # Six frames are enough to change the length after either model's subsampling. AISHELL has 3 tokens a second.
    frames, tokens = 500 + 6 * offset, 16 + round(offset / 5)
    others = [(round(frames * rng.uniform(0.9, 1)), round(tokens * rng.uniform(0.7, 1))) for _ in range(7)]
    return [(frames, tokens), *others]


def _make(model: str, offset: int, seed: int) -> Batch:
    lengths = _lengths(model, offset, random.Random(seed))
    generator = torch.Generator().manual_seed(seed)
    speech = [torch.randn(frames, 80, generator=generator) for frames, _ in lengths]
    if model == "paraformer":
        speech = [_stacked(features) for features in speech]
    # The first three ids are the blank and the marks of a sentence's start and end, and the last is <unk>.
    text = [torch.randint(3, CLASSES[model] - 1, (tokens,), generator=generator) for _, tokens in lengths]
    return {
        "speech": pad_sequence(speech, batch_first=True),
        "speech_lengths": torch.tensor([len(features) for features in speech]),
        "text": pad_sequence(text, batch_first=True, padding_value=-100 if model == "whisper" else -1),
        "text_lengths": torch.tensor([len(tokens) for tokens in text]),
    }


def write(model: str, folder: Path) -> None:
    """Writes all of a model's batches into its folder."""
    distances = random.Random(0).sample(range(1, PAIRS + 1), PAIRS)
    offsets = [0, *(sign * distance for distance in distances for sign in (1, -1))]
    (folder / "batches").mkdir(exist_ok=True)
    for number, offset in enumerate(offsets):
        save_file(_make(model, offset, number), folder / f"batches/{number}.safetensors")


def read(folder: Path, number: int) -> Batch:
    """The tensors are copied, so that no timed update has to fault a mapped file in."""
    return {name: tensor.clone() for name, tensor in load_file(folder / f"batches/{number}.safetensors").items()}
