"""A Decoder from the two functions that an encoder-decoder model trains with."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .decoding import Decoder
from .description import require_whole


def attention_decoder(
    encode: Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]],
    decode: Callable[[Any, Tensor, Tensor, Tensor], Tensor],
    *,
    start_id: int,
    end_id: int,
    ctc_head: Callable[[Any, Tensor], Tensor] | None = None,
    max_tokens: int | None = None,
    as_trained: bool = True,
) -> Decoder:
    """Decodes token by token. Each step runs the decoder on all tokens so far; a Decoder of your own can keep a cache.

    Args:
        encode: From (model, speech, speech_lengths) to the states [batch, steps, width] and each row's steps.
        decode: From (model, states, steps, tokens [batch, length]) to the logits after each token. It must mask the
            states beyond a row's steps.
        start_id: The token that the decoder starts from.
        end_id: The token that ends a transcript.
        ctc_head: From (model, states) to a CTC head's logits, which a beam search then adds with a weight of 0.3.
        max_tokens: The longest transcript. By default it has as many tokens as the encoder has steps.
        as_trained: Whether the step, in evaluation, computes the scores that `encode` and `decode` give. The export
            checks that, and that the step's labels end in `end_id`.
    """
    require_whole("start_id", start_id, 0, 1 << 24)
    require_whole("end_id", end_id, 0, 1 << 24)
    if max_tokens is not None:
        require_whole("max_tokens", max_tokens, 1, 1 << 16)

    def encoded(model: Any, speech: Tensor, speech_lengths: Tensor) -> dict[str, Any]:
        states, steps = encode(model, speech, speech_lengths)
        scores = {} if ctc_head is None else {"log_probs": ctc_head(model, states).log_softmax(2)}
        no_tokens = speech_lengths.new_zeros(states.size(0), 1, 0)
        return {"frames": steps.long(), **scores, "memory": [states, steps.clone()], "state": [no_tokens]}

    def step(model: Any, tokens: Tensor, memory: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Tensor, Any]:
        so_far = torch.cat([state[0], tokens], 2)
        rows, hypotheses = so_far.size(0), so_far.size(1)
        owners = torch.arange(rows * hypotheses, device=tokens.device) // hypotheses
        logits = decode(model, memory[0][owners], memory[1][owners], so_far.flatten(0, 1))
        return logits[:, -1].log_softmax(1).unflatten(0, (rows, hypotheses)), [so_far]

    def original(model: Any, speech: Tensor, speech_lengths: Tensor, tokens: Tensor) -> Tensor:
        states, steps = encode(model, speech, speech_lengths)
        owners = tokens.new_zeros(tokens.size(0))
        return decode(model, states[owners], steps[owners], tokens).log_softmax(2)

    search = {"style": "espnet", "ctc_weight": 0.0 if ctc_head is None else 0.3, "max_length_ratio": -(max_tokens or 0)}
    settings = {"start_ids": [start_id], "end_id": end_id, "search": search}
    # Subsampling gives only some padded lengths another step, and the check might not meet such a length.
    return Decoder("autoregressive", encoded, step, original, settings, may_ignore_padding=False, as_trained=as_trained)
