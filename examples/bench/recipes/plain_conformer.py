"""plain_conformer.hpp in Python, layer for layer, with the same names for its weights."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

BLOCKS = 12
WIDTH = 256
HEADS = 4
UNITS = 2048
KERNEL = 15
CLASSES = 4234
DROPOUT = 0.1


def make_feed_forward() -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(WIDTH), nn.Linear(WIDTH, UNITS), nn.SiLU(), nn.Dropout(DROPOUT), nn.Linear(UNITS, WIDTH)
    )


class Subsampling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, WIDTH, 3, 2), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, 2), nn.ReLU()
        )
        self.out = nn.Linear(WIDTH * 19, WIDTH)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, speech: Tensor) -> Tensor:
        x = self.out(self.convolutions(speech.unsqueeze(1)).transpose(1, 2).flatten(2))
        rates = (torch.arange(0, WIDTH, 2) * (-math.log(1e4) / WIDTH)).exp()
        angles = torch.arange(x.size(1)).unsqueeze(1) * rates
        return self.dropout(x * math.sqrt(WIDTH) + torch.stack([angles.sin(), angles.cos()], 2).flatten(1))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        normed = self.norm(x)

        def heads(layer: nn.Linear) -> Tensor:
            return layer(normed).unflatten(2, (HEADS, -1)).transpose(1, 2)

        scores = heads(self.query) @ heads(self.key).transpose(2, 3) / math.sqrt(WIDTH / HEADS)
        weights = scores.masked_fill(padding[:, None, None], -math.inf).softmax(3)
        return self.out((weights @ heads(self.value)).transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.expand = nn.Conv1d(WIDTH, 2 * WIDTH, 1)
        self.depthwise = nn.Conv1d(WIDTH, WIDTH, KERNEL, padding=KERNEL // 2, groups=WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.out = nn.Conv1d(WIDTH, WIDTH, 1)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        gated = functional.glu(self.expand(self.norm(x).transpose(1, 2)), 1).masked_fill(padding.unsqueeze(1), 0)
        return self.out(functional.silu(self.batch_norm(self.depthwise(gated)))).transpose(1, 2)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.macaron = make_feed_forward()
        self.attention = Attention()
        self.convolution = Convolution()
        self.feed_forward = make_feed_forward()
        self.norm = nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = x + 0.5 * self.dropout(self.macaron(x))
        x = x + self.dropout(self.attention(x, padding))
        x = x + self.dropout(self.convolution(x, padding))
        return self.norm(x + 0.5 * self.dropout(self.feed_forward(x)))


class Conformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.subsampling = Subsampling()
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor) -> tuple[Tensor]:
        """The mean loss of an utterance, in a tuple as FunASR's models give it."""
        x = self.subsampling(speech)
        frames = (speech_lengths - 3) // 4
        padding = torch.arange(x.size(1)) >= frames.unsqueeze(1)
        for block in self.blocks:
            x = block(x, padding)
        log_probs = self.head(x).log_softmax(2, torch.float32).transpose(0, 1)
        return (functional.ctc_loss(log_probs, text, frames, text_lengths, reduction="sum") / speech.size(0),)
