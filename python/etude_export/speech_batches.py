"""Random batches in the form that etude-asr gives a speech model."""

import dataclasses
from collections.abc import Sequence

import torch

from .batches import Batch
from .description import Description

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

    def examples(self) -> list[Batch]:
        """The batches that an export is traced and checked with."""
        generator = torch.Generator().manual_seed(0)
        return [self.make(*shape, generator) for shape in _CHECKED_SHAPES]


def batch_maker_for(description: Description) -> BatchMaker:
    """With enough frames for the transcripts, by the description's alignment."""
    frontend, stride = description.frontend, description.alignment.stride if description.alignment else 1
    return BatchMaker(
        frontend.size,
        [token for token in range(description.tokens) if token != description.blank_id],
        description.pad_id,
        samples_per_frame=max(stride // 4, 1) if stride > 1 or frontend.size > 1 else 80,
        fixed_frames=frontend.frames,
        prefixes=[description.prefix_ids],
    )
