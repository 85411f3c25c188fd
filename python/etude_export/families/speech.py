"""What the speech families share: the form of their batches, and how a loaded model is exported."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..batches import Batch
from ..errors import ExportError
from ..exporter import ExportReport, export
from ..stand_ins import StandIns
from ..steps import Step

_CHECKED_SHAPES = [(2, 131, 5), (3, 188, 8), (1, 97, 1)]  # utterances, frames and tokens; the first is traced


@dataclasses.dataclass(frozen=True)
class BatchMaker:
    """Makes random batches of (speech, speech_lengths, text, text_lengths) that a model takes."""

    input_size: int
    tokens: Sequence[int]
    """The ids that a transcript may hold."""
    pad_id: int
    samples_per_frame: int = 1
    """For a model of waveforms."""
    fixed_frames: int | None = None
    """For a model that takes only one length."""
    prefixes: Sequence[Sequence[int]] = ((),)
    """What transcripts begin with, in turn."""

    def make(self, utterances: int, frames: int, tokens: int, generator: torch.Generator) -> Batch:
        """The first utterance has the full lengths, and the others are shorter."""
        frames = self.fixed_frames or frames * self.samples_per_frame
        speech_lengths = torch.tensor([frames - row * frames // (3 * utterances) for row in range(utterances)])
        speech = torch.randn(utterances, frames, self.input_size, generator=generator)
        speech[torch.arange(frames) >= speech_lengths[:, None]] = 0
        transcripts = []
        for row in range(utterances):
            picks = torch.randint(len(self.tokens), (max(tokens - row, min(tokens, 2)),), generator=generator)
            ids = [*self.prefixes[row % len(self.prefixes)], *(self.tokens[pick] for pick in picks.tolist())]
            transcripts.append(torch.tensor(ids))
        return {
            "speech": speech,
            "speech_lengths": speech_lengths,
            "text": torch.nn.utils.rnn.pad_sequence(transcripts, batch_first=True, padding_value=self.pad_id),
            "text_lengths": torch.tensor([len(transcript) for transcript in transcripts]),
        }


@dataclasses.dataclass(frozen=True)
class SpeechModel:
    """A model of a known family, with all that its export needs."""

    model: torch.nn.Module
    step: Step
    batches: BatchMaker
    recipe: dict[str, Any]
    files: dict[str, bytes]
    stand_ins: StandIns = dataclasses.field(default_factory=dict)
    graphs: Mapping[str, Step] = dataclasses.field(default_factory=dict)

    def export(self, path: str | os.PathLike[str]) -> ExportReport:
        """Writes the file, and checks it on random batches."""
        generator = torch.Generator().manual_seed(0)
        fed = {"input_size": self.batches.input_size, "pad_id": self.batches.pad_id}
        defaults: dict[str, Any] = {"blank_id": None, "weight_names": None, "prefix_ids": [], "suffix_ids": []}
        return export(
            self.model.train(),
            path,
            [self.batches.make(*shape, generator) for shape in _CHECKED_SHAPES],
            step=self.step,
            stand_ins=self.stand_ins,
            graphs=self.graphs,
            recipe=defaults | fed | {"specaug_in_graph": False} | self.recipe,
            files=self.files,
        )


def refuse_options(refused: Sequence[tuple[str, Any, str, str]]) -> None:
    """Raises if there are any. Each is an option's key, its value, why it has no stand-in, and a value that works."""
    if refused:
        reasons = [f"{key} is {value}, and cannot be exported: {reason}." for key, value, reason, _ in refused]
        overrides = " ".join(f"++{key}={other}" for key, _, _, other in refused)
        raise ExportError("\n".join([*reasons, f"To train without, add {overrides}"]))
