"""What the speech families share: the form of their batches, and how a loaded model is exported."""

import bisect
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..batches import Batch
from ..decoding import Decoder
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
class Alignment:
    """How many frames a transcript needs. A step is one of the encoder's outputs."""

    first_frames: int = 1
    """The frames that give one step."""
    stride: int = 1
    """The frames for each further step."""
    ctc: bool = False
    """CTC takes a step for each token, and one more between two equal tokens."""
    fires: bool = False
    """Paraformer's predictor fires at most one token in a step."""
    extra_tokens: int = 0
    """The tokens that the predictor fires after the transcript."""
    tags: int = 0
    """The tokens at the start of the text for which the model adds steps of its own."""


def fewest_frames(steps_of: Callable[[int], int]) -> tuple[int, int]:
    """An Alignment's `first_frames` and `stride`, from the steps that so many frames give. More frames give no less."""

    def fewest(steps: int) -> int:
        high = 1
        while steps_of(high) < steps:
            high *= 2
        return bisect.bisect_left(range(high), steps, lo=1, key=steps_of)

    second, third = fewest(2), fewest(3)  # an encoder may refuse the frames for a single step
    return max(2 * second - third, 1), third - second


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
    alignment: Alignment = dataclasses.field(default_factory=Alignment)
    notes: Sequence[str] = ()
    """Lines for the report, about the weights and the tokens."""
    decoder: Decoder | None = None

    def _ignores_padding(self) -> bool:
        """Whether the CTC head gives a short utterance the same scores in a batch as alone."""
        if "ctc" not in self.graphs or self.alignment.stride > 1:  # subsampling rounds only some lengths otherwise
            return False
        batch = self.batches.make(*_CHECKED_SHAPES[1], torch.Generator().manual_seed(0))
        speech, lengths = batch["speech"], batch["speech_lengths"]
        with torch.no_grad():
            scores, steps = self.graphs["ctc"](self.model.eval(), speech, lengths.clone()).values()
            for row in range(1, len(lengths)):
                own = speech[row : row + 1, : lengths[row]]
                alone, count = self.graphs["ctc"](self.model, own, lengths[row : row + 1].clone()).values()
                if count != steps[row] or not torch.allclose(alone[0], scores[row, : alone.size(1)], atol=1e-4):
                    return False
        return True

    def export(self, path: str | os.PathLike[str]) -> ExportReport:
        """Writes the file, and checks it on random batches."""
        generator = torch.Generator().manual_seed(0)
        fed = {
            "input_size": self.batches.input_size,
            "pad_id": self.batches.pad_id,
            "alignment": dataclasses.asdict(self.alignment),
            "ignores_padding": self._ignores_padding(),
        }
        defaults: dict[str, Any] = {"blank_id": None, "weight_names": None, "prefix_ids": [], "suffix_ids": []}
        report = export(
            self.model.train(),
            path,
            [self.batches.make(*shape, generator) for shape in _CHECKED_SHAPES],
            step=self.step,
            stand_ins=self.stand_ins,
            graphs=self.graphs,
            recipe=defaults | fed | {"specaug_in_graph": False} | self.recipe,
            files=self.files,
            decoder=self.decoder,
        )
        return dataclasses.replace(report, notes=[*self.notes, *report.notes])


def refuse_options(refused: Sequence[tuple[str, Any, str, str]]) -> None:
    """Raises if there are any. Each is an option's key, its value, why it has no stand-in, and a value that works."""
    if refused:
        reasons = [f"{key} is {value}, and cannot be exported: {reason}." for key, value, reason, _ in refused]
        overrides = " ".join(f"++{key}={other}" for key, _, _, other in refused)
        raise ExportError("\n".join([*reasons, f"To train without, add {overrides}"]))
