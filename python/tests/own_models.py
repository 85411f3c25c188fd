"""Small speech models that belong to no family, with their descriptions."""

from typing import Any

import torch
from torch import Tensor, nn

from etude_export import Description, Term, attention_decoder, frontends
from etude_export.description import Tokenizer

WIDTH = 24


class Hybrid(nn.Module):
    """A convolution with a stride of 4, under a CTC head and one layer of attention. The last token is the blank."""

    def __init__(self, tokens: int, size: int = 20) -> None:
        super().__init__()
        self.blank, self.end = tokens - 1, tokens - 2
        self.norm, self.conv = nn.LayerNorm(size), nn.Conv1d(size, WIDTH, 7, stride=4)
        self.head, self.embed = nn.Linear(WIDTH, tokens), nn.Embedding(tokens, WIDTH)
        self.history, self.output = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.Linear(2 * WIDTH, tokens)

    def encode(self, speech: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.conv(self.norm(speech).transpose(1, 2)).transpose(1, 2).tanh(), (lengths - 3) // 4

    def decode(self, states: Tensor, steps: Tensor, tokens: Tensor) -> Tensor:
        queries = self.history(self.embed(tokens))[0]
        is_padding = torch.arange(states.size(1)) >= steps[:, None, None]
        shares = (queries @ states.transpose(1, 2)).masked_fill(is_padding, -1e9).softmax(2)
        logits: Tensor = self.output(torch.cat([queries, shares @ states], 2))
        return logits

    def ctc(self, speech: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        states, steps = self.encode(speech, lengths)
        return self.head(states), steps

    def forward(self, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor) -> dict[str, Any]:
        states, steps = self.encode(speech, speech_lengths)
        scores = self.head(states).log_softmax(2).transpose(0, 1)
        ctc = nn.functional.ctc_loss(scores, text, steps, text_lengths, self.blank)
        before = nn.functional.pad(text.clamp_min(0), (1, 0), value=self.end)
        labels = nn.functional.pad(text, (0, 1), value=-1).scatter(1, text_lengths[:, None], self.end)
        attention = nn.functional.cross_entropy(
            self.decode(states, steps, before).transpose(1, 2), labels, ignore_index=-1
        )
        return {"ctc": Term(ctc, speech.size(0)), "attention": Term(attention, (labels >= 0).sum())}


def describe(model: Hybrid, tokenizer: Tokenizer, **changes: Any) -> Description:
    """With both of the model's ways to decode."""
    decoder = attention_decoder(
        Hybrid.encode, Hybrid.decode, start_id=model.end, end_id=model.end, ctc_head=lambda own, x: own.head(x)
    )
    fields: dict[str, Any] = {"ctc": Hybrid.ctc, "decoder": decoder, "blank_id": model.blank, "pretrained": False}
    return Description(frontends.fbank(20), tokenizer, **fields | changes)
