"""examples/asr's Conformer-CTC in PyTorch, operator for operator, with the same names for its weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

DEFAULTS = {
    "output_size": 256,
    "attention_heads": 4,
    "linear_units": 2048,
    "num_blocks": 12,
    "cnn_module_kernel": 15,
    "subsampling_channels": 256,
    "dropout_rate": 0.1,
    "macaron_style": True,
    "positional_encoding": True,
    "distance_penalty": 0,
}


def real_frames(lengths: Tensor, time: int) -> Tensor:
    return torch.arange(time, device=lengths.device) < lengths.unsqueeze(1)


def attention_bias(real: Tensor, heads: int, distance_penalty: float) -> Tensor:
    penalty = torch.zeros(1, device=real.device)
    if distance_penalty > 0:
        time = torch.arange(real.size(1), device=real.device, dtype=torch.float32)
        slopes = -distance_penalty * torch.arange(0, -heads, -1, device=real.device).exp2()
        penalty = slopes.view(-1, 1, 1) * (time - time.unsqueeze(1)).abs()
    bias = torch.where(real.view(real.size(0), 1, 1, -1), penalty, -math.inf)
    return bias.to(torch.get_autocast_dtype("cuda")) if bias.is_cuda and torch.is_autocast_enabled("cuda") else bias


class Subsampling(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channels, 3, 2, (1, 0))
        self.second = nn.Conv2d(channels, channels, 3, 2, (1, 0))
        self.out = nn.Linear(channels * 19, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, speech: Tensor, lengths: Tensor) -> Tensor:
        x = self.first(speech.unsqueeze(3).permute(0, 3, 1, 2))
        x.mul_(real_frames((lengths + 1) // 2, x.size(2)).view(-1, 1, x.size(2), 1)).relu_()
        return self.norm(self.out(self.second(x).relu_().permute(0, 2, 3, 1).flatten(2)))


class Branch(nn.Module):
    """A norm, a layer in and a layer out. `in` is a keyword, hence the look-up."""

    def __init__(self, width: int, after_in: int, before_out: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.add_module("in", nn.Linear(width, after_in))
        self.out = nn.Linear(before_out, width)

    def enter(self, x: Tensor) -> Tensor:
        return self._modules["in"](self.norm(x))


class FeedForward(Branch):
    def forward(self, x: Tensor) -> Tensor:
        return self.out(functional.silu(self.enter(x)))


class Attention(Branch):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, 3 * width, width)
        self.heads = heads

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        parts = self.enter(x).view(x.size(0), x.size(1), 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        return self.out(functional.scaled_dot_product_attention(*parts, bias).transpose(1, 2).flatten(2))


class Convolution(Branch):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__(width, 2 * width, width)
        self.depthwise = nn.Conv2d(width, width, (kernel, 1), padding=(kernel // 2, 0), groups=width, bias=False)
        self.batch_norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        gated = functional.glu(self.enter(x), -1) * real.unsqueeze(2)
        mixed = self.depthwise(gated.unsqueeze(2).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.out(functional.silu(self.batch_norm(mixed.reshape(-1, x.size(2))))).view(x.shape)


class Block(nn.Module):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        width, units = options["output_size"], options["linear_units"]
        self.dropout_rate = options["dropout_rate"]
        self.macaron = FeedForward(width, units, units) if options["macaron_style"] else None
        self.attention = Attention(width, options["attention_heads"])
        self.convolution = Convolution(width, options["cnn_module_kernel"])
        self.feed_forward = FeedForward(width, units, units)
        self.norm = nn.LayerNorm(width)

    def add(self, x: Tensor, branch: Tensor, share: float) -> Tensor:
        return x.add(torch.dropout(branch, self.dropout_rate, self.training), alpha=share)

    def forward(self, x: Tensor, real: Tensor, bias: Tensor) -> Tensor:
        if self.macaron:
            x = self.add(x, self.macaron(x), 0.5)
        x = self.add(x, self.attention(x, bias), 1)
        x = self.add(x, self.convolution(x, real), 1)
        return self.norm(self.add(x, self.feed_forward(x), 0.5 if self.macaron else 1))


class AsrModel(nn.Module):
    def __init__(self, encoder: dict[str, Any], interctc_weight: float, tokens: int) -> None:
        super().__init__()
        self.options: dict[str, Any] = DEFAULTS | encoder
        self.interctc_weight = interctc_weight
        self.subsampling = Subsampling(self.options["subsampling_channels"], self.options["output_size"])
        self.blocks = nn.ModuleList(Block(self.options) for _ in range(self.options["num_blocks"]))
        self.head = nn.Linear(self.options["output_size"], tokens)
        self.losses: list[Tensor] = []

    def scores(self, speech: Tensor, lengths: Tensor) -> list[Tensor]:
        """Log-probabilities at the top, and half-way up if those are used."""
        return self.encode(self.subsampling(speech, lengths), lengths)

    def encode(self, x: Tensor, lengths: Tensor) -> list[Tensor]:
        if self.options["positional_encoding"]:
            rates = (torch.arange(0, x.size(2), 2, device=x.device) * (-math.log(1e4) / x.size(2))).exp()
            angles = torch.arange(x.size(1), device=x.device).unsqueeze(1) * rates
            x = x + torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        real = real_frames((lengths + 3) // 4, x.size(1))
        bias = attention_bias(real, self.options["attention_heads"], self.options["distance_penalty"])
        middle = x
        for number, block in enumerate(self.blocks, 1):
            x = block(x, real, bias)
            middle = x if number == len(self.blocks) // 2 else middle
        taken = [x, middle] if self.interctc_weight > 0 else [x]
        return [self.head(states).log_softmax(-1, torch.float32).transpose(0, 1) for states in taken]

    def forward(
        self, speech: Tensor, lengths: Tensor, text: Tensor, sizes: list[int]
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The loss, the stats and the weight, as FunASR's trainer takes them."""
        frames, tokens = [(size + 3) // 4 for size in sizes], [size // 16 for size in sizes]
        losses = [
            functional.ctc_loss(scores, text, frames, tokens, reduction="sum") / len(sizes)
            for scores in self.scores(speech, lengths)
        ]
        loss = losses[0].lerp(losses[1], self.interctc_weight) if len(losses) > 1 else losses[0]
        self.losses.append(loss.detach())
        return loss, {}, torch.tensor(len(sizes))
