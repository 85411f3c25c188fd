"""The layout in which FunASR's streaming encoder holds an utterance: overlapping chunks, one after the other."""

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

Length = TypeVar("Length", int, Tensor)


@dataclasses.dataclass(frozen=True)
class Chunks:
    """A chunk's steps are a gap of zeros, some frames before its own, its own frames, and some frames after them.

    The gap keeps the FSMN's convolution within one chunk. The last chunk ends with the last frame. Each mask is for a
    tensor [batch, steps, ...] in this layout.
    """

    gap: int
    left: int
    stride: int
    """The number of a chunk's own frames."""
    period: int
    """The steps of a whole chunk, with its gap."""
    encoder_look_back: int
    decoder_look_back: int

    @staticmethod
    def of(settings: Any) -> "Chunks":
        """From the first setting of an encoder's overlap_chunk_cls, which is the one that FunASR trains with."""
        return Chunks(
            settings.shfit_fsmn,
            settings.pad_left[0],
            settings.stride[0],
            settings.shfit_fsmn + settings.chunk_size[0],
            settings.encoder_att_look_back_factor[0],
            settings.decoder_att_look_back_factor[0],
        )

    def steps_of(self, frames: Length) -> Length:
        return frames + (frames - 1) // self.stride * (self.period - self.stride) + self.gap + self.left

    def frames_of(self, steps: Length) -> Length:
        after_start = steps - self.gap - self.left
        return after_start - (after_start - 1) // self.period * (self.period - self.stride)

    def _places(self, steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each step's chunk, and its place after that chunk's gap."""
        places = torch.arange(steps, device=device)
        return places // self.period, places % self.period - self.gap

    def split(self, x: Tensor) -> Tensor:
        """Lays the frames out as chunks."""
        chunk, place = self._places(self.steps_of(x.size(1)), x.device)
        frame = chunk * self.stride + place - self.left
        exists = (place >= 0) & (frame >= 0) & (frame < x.size(1))
        return functional.pad(x, (0, 0, 1, 0)).index_select(1, (frame + 1) * exists)

    def join(self, x: Tensor) -> Tensor:
        """Takes each frame from the chunk that owns it."""
        frames = torch.arange(1, self.frames_of(x.size(1)) + 1, device=x.device)
        return x.index_select(1, self.steps_of(frames) - 1)

    def filled(self, x: Tensor) -> Tensor:
        """The steps that are in no gap."""
        return self._places(x.size(1), x.device)[1] >= 0

    def own(self, x: Tensor) -> Tensor:
        """The steps that hold a chunk's own frames."""
        place = self._places(x.size(1), x.device)[1]
        return (place >= self.left) & (place < self.left + self.stride)

    def encoder_mask(self, x: Tensor) -> Tensor:
        """[1, steps, steps]. A step sees its chunk. A chunk's first `stride` steps also see those of earlier chunks."""
        chunk, place = self._places(x.size(1), x.device)
        back, filled, first = chunk[:, None] - chunk, place >= 0, (place >= 0) & (place < self.stride)
        earlier = (back > 0) & (back <= self.encoder_look_back) & first[:, None] & first
        return (((back == 0) & filled[:, None] & filled) | earlier)[None]

    def decoder_mask(self, x: Tensor, places: Tensor) -> Tensor:
        """[batch, tokens, steps]. A token sees the chunk in which it fires, and the own frames of earlier chunks."""
        back = (places // self.period)[..., None] - self._places(x.size(1), x.device)[0]
        return ((back == 0) & self.filled(x)) | ((back > 0) & (back <= self.decoder_look_back) & self.own(x))
