"""The arithmetic of FunASR's LLMASR. Its language model reads the speech, then the prompt, and then the transcript."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..decoding import Decoder
from .cached_attention import positions_and_mask
from .huggingface import IGNORED_LABEL
from .llm_asr_encoder import WhisperEncoder


class Projector(nn.Module):
    """FunASR's adaptor Linear: it stacks `rate` steps into one, and drops the steps that are left over."""

    def __init__(self, rate: int, encoder_dim: int, llm_dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.rate = rate
        self.linear1, self.linear2 = nn.Linear(encoder_dim * rate, ffn_dim), nn.Linear(ffn_dim, llm_dim)

    def forward(self, x: Tensor) -> Tensor:
        """From the encoder's states to the language model's embeddings."""
        starts = torch.arange(x.size(1) // self.rate, device=x.device)[:, None] * self.rate
        y: Tensor = self.linear2(
            self.linear1(x[:, starts + torch.arange(self.rate, device=x.device)].flatten(2)).relu()
        )
        return y


class _Cache:
    """What transformers' attention hands its keys and values to. It puts those of the speech and of `state` first."""

    def __init__(self, memory: Sequence[Tensor] = (), state: Sequence[Tensor] = ()) -> None:
        self._memory, self._state = memory, state
        self.following: list[Tensor] = []

    def _joined(self, new: Tensor) -> Tensor:
        place = len(self.following)
        if not self._state:
            self.following.append(new)
            return new
        known = self._state[place]
        self.following.append(torch.cat([known, new.unflatten(0, known.shape[:2])], 3))
        speech = self._memory[place][:, None].expand(-1, known.size(1), -1, -1, -1)
        return torch.cat([speech, self.following[-1]], 3).flatten(0, 1)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._joined(keys), self._joined(values)


class SpeechLlm(nn.Module):
    """It has LLMASR's parameters under their names there."""

    def __init__(
        self, encoder: WhisperEncoder, projector: Projector, llm: Any, prompt: Sequence[int], is_padded: bool
    ) -> None:
        """If `is_padded`, the front end has filled each recording up with silence, which counts as speech."""
        super().__init__()
        self.audio_encoder, self.llm, self.audio_adaptor = encoder, llm, projector
        self.is_padded = is_padded
        self.prompt: Tensor
        self.register_buffer("prompt", torch.tensor(prompt), persistent=False)

    def embed_speech(self, speech: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the embeddings, and how many of them each utterance has."""
        heard = self.audio_adaptor(self.audio_encoder(speech, None if self.is_padded else lengths))
        counts = (lengths + 1) // (2 * self.audio_adaptor.rate)
        return heard, torch.full_like(lengths, heard.size(1)) if self.is_padded else counts

    def run_layers(
        self, x: Tensor, positions: Tensor | None = None, mask: Tensor | None = None, cache: _Cache | None = None
    ) -> Tensor:
        """Without a mask the attention is causal, which is all that padding at the end needs."""
        decoder = self.llm.model
        positions = torch.arange(x.size(1), device=x.device)[None] if positions is None else positions
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # under autocast, the projector gives 16 bits
        rotation = decoder.rotary_emb(x, positions)
        # transformers has renamed this argument.
        keyword = "cache" if "cache" in inspect.signature(decoder.layers[0].forward).parameters else "past_key_values"
        for layer in decoder.layers:
            x = layer(x, attention_mask=mask, position_embeddings=rotation, **{keyword: cache})
        return x

    def logits_of(self, states: Tensor) -> Tensor:
        """From the last layer's states."""
        logits: Tensor = self.llm.lm_head(self.llm.model.norm(states))
        return logits


def _picked(rows: Tensor, places: Tensor) -> Tensor:
    return rows.gather(1, places[:, :, None].expand(-1, -1, rows.size(2)))


def step(
    model: SpeechLlm, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor
) -> dict[str, Tensor]:
    """`text` is the transcript with the end token. Only the places before its tokens get logits."""
    heard, counts = model.embed_speech(speech, speech_lengths)
    tokens = torch.cat([model.prompt.expand(text.size(0), -1), text.clamp_min(0)], 1)
    both = torch.cat([heard, model.llm.model.embed_tokens(tokens)], 1)
    places = torch.arange(both.size(1) - 1, device=text.device)
    skipped = (places >= counts[:, None]) * (heard.size(1) - counts[:, None])  # the padding after the speech
    states = model.run_layers(_picked(both, (places + skipped).clamp_max(both.size(1) - 1)))
    before_text = counts[:, None] + torch.arange(text.size(1), device=text.device) + (len(model.prompt) - 1)
    logits, labels = model.logits_of(_picked(states, before_text).flatten(0, 1)), text.flatten()
    loss = functional.cross_entropy(logits, labels, ignore_index=IGNORED_LABEL)
    correct, count = (logits.argmax(1) == labels).sum(), (labels != IGNORED_LABEL).sum()
    return {"loss": loss, "weight": count, "acc": correct / count}


def _encode(model: SpeechLlm, speech: Tensor, speech_lengths: Tensor) -> dict[str, Any]:
    heard, counts = model.embed_speech(speech, speech_lengths)
    model.run_layers(heard, cache=(cache := _Cache()))
    memory = [part.contiguous() for part in cache.following]
    state = [part.new_zeros(part.size(0), 1, part.size(1), 0, part.size(3)) for part in memory]
    return {"frames": counts, "memory": [*memory, counts.clone()], "state": state}


def _decode(
    model: SpeechLlm, tokens: Tensor, memory: Sequence[Tensor], state: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    counts = memory[-1][:, None].expand(-1, tokens.size(1)).reshape(-1, 1)
    positions, sees_tokens = positions_and_mask(tokens, state[0])
    sees_speech = torch.arange(memory[0].size(2), device=tokens.device) < counts
    mask = torch.cat(
        [sees_speech[:, None].expand(-1, tokens.size(2), -1), sees_tokens.expand(counts.size(0), -1, -1)], 2
    )
    cache = _Cache(memory, state)
    x = model.run_layers(model.llm.model.embed_tokens(tokens.flatten(0, 1)), counts + positions, mask[:, None], cache)
    return model.logits_of(x[:, -1]).log_softmax(1, torch.float32).unflatten(0, tokens.shape[:2]), cache.following


def _original(model: SpeechLlm, speech: Tensor, speech_lengths: Tensor, tokens: Tensor) -> Tensor:
    heard = model.embed_speech(speech, speech_lengths)[0].expand(len(tokens), -1, -1)
    both = torch.cat([heard, model.llm.model.embed_tokens(tokens)], 1)
    logits: Tensor = model.llm(inputs_embeds=both, use_cache=False).logits
    return logits[:, heard.size(1) :].log_softmax(2)


def decoder_of(model: SpeechLlm, end_id: int, max_new_tokens: int, length_penalty: float) -> Decoder:
    """The speech's keys and values are the memory, and those of the prompt and the hypothesis are the state."""
    settings = {
        "start_ids": model.prompt.tolist(),
        "end_id": end_id,
        "drop_ids": [],
        "blank_id": None,
        "max_length": len(model.prompt) + max_new_tokens,
        "search": {"style": "transformers", "length_penalty": length_penalty},
    }
    return Decoder("autoregressive", _encode, _decode, _original, settings)
