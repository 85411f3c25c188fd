"""The hotwords that SeacoParaformer and ContextualParaformer train on. etude-asr draws them from the transcripts."""

from typing import Any

import torch
from torch import Tensor

from ..batches import Batch
from ..description import Inputs

_SHORTEST = 2


def hotword_inputs(model: Any, no_bias_id: int | None = None) -> Inputs:
    """A batch's hotwords, of which the last is sos alone. With `no_bias_id`, also a label for each token."""
    labels = () if no_bias_id is None else ("seaco_label_pad",)

    def example(batch: Batch, generator: torch.Generator) -> Batch:
        text, words = batch["text"], []
        in_word = torch.zeros_like(text, dtype=torch.bool)
        for row, length in enumerate(batch["text_lengths"].tolist()):
            if length >= _SHORTEST:
                start = int(torch.randint(length // 2, (), generator=generator))
                end = start + max(length // 2, _SHORTEST)
                words.append(text[row, start:end])
                in_word[row, start:end] = True
        words.append(torch.tensor([model.sos]))
        return {
            "hotword_pad": torch.nn.utils.rnn.pad_sequence(words, batch_first=True),
            "hotword_lengths": torch.tensor([len(word) for word in words]),
        } | {name: text.masked_fill(~in_word & (text != model.ignore_id), no_bias_id or 0) for name in labels}

    options = {"last_id": model.sos} | ({} if no_bias_id is None else {"no_bias_id": no_bias_id})
    return Inputs("hotwords", ("hotword_pad", "hotword_lengths", *labels), example, labels, options)


def encode_hotwords(model: Any, embeddings: Tensor, lengths: Tensor, utterances: int) -> tuple[Tensor, Tensor]:
    """For each utterance, the bias encoder's state at each hotword's last token, and the number of real hotwords.

    etude-asr pads the list with hotwords of length 0, so that a CUDA graph serves all batches of one size.
    """
    states: Tensor = model.bias_encoder(embeddings)[0]
    last = (lengths - 1).clamp_min(0)[:, None, None].expand(-1, 1, states.size(2))
    count = (lengths > 0).sum(0, keepdim=True)
    return states.gather(1, last).transpose(0, 1).repeat(utterances, 1, 1), count.repeat(utterances)
