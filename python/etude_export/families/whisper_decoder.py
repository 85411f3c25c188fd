"""Whisper's decoder, one step at a time. It calls the model's own layers, so an adapter takes part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..decoding import Decoder
from .cached_attention import attend_to_speech, attend_to_tokens, empty_cache, positions_and_mask, split_heads


def _encode(model: Any, speech: Tensor, speech_lengths: Tensor) -> dict[str, Any]:
    states = model.get_encoder()(speech.transpose(1, 2)).last_hidden_state
    memory, state = [], []
    for layer in model.get_decoder().layers:
        attention = layer.encoder_attn
        for project in (attention.k_proj, attention.v_proj):
            memory.append(split_heads(project(states), attention.num_heads).contiguous())
            state.append(empty_cache(states, attention.num_heads, attention.embed_dim))
    return {"frames": torch.full_like(speech_lengths, states.size(1)), "memory": memory, "state": state}


def _decode(
    model: Any, tokens: Tensor, memory: Sequence[Tensor], state: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    decoder, following = model.get_decoder(), []
    positions, mask = positions_and_mask(tokens, state[0])
    x = decoder.embed_tokens(tokens) + functional.embedding(positions, decoder.embed_positions.weight)
    for index, layer in enumerate(decoder.layers):
        own, cross, y = layer.self_attn, layer.encoder_attn, layer.self_attn_layer_norm(x)
        keys, values = state[2 * index : 2 * index + 2]
        y, keys, values = attend_to_tokens(own.q_proj(y), own.k_proj(y), own.v_proj(y), keys, values, mask)
        following += [keys, values]
        x = x + own.out_proj(y)
        query = cross.q_proj(layer.encoder_attn_layer_norm(x))
        x = x + cross.out_proj(attend_to_speech(query, *memory[2 * index : 2 * index + 2]))
        x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
    logits = model.get_output_embeddings()(decoder.layer_norm(x[:, :, -1]))
    return logits.log_softmax(2, torch.float32), following


def _original(model: Any, speech: Tensor, speech_lengths: Tensor, tokens: Tensor) -> Tensor:
    states = model.get_encoder()(speech.transpose(1, 2)).last_hidden_state.expand(len(tokens), -1, -1)
    logits: Tensor = model(encoder_outputs=(states,), decoder_input_ids=tokens, use_cache=False).logits
    return logits.log_softmax(2)


def decoder_of(model: Any, end_id: int) -> Decoder:
    """With the settings that `generate` takes from the model's generation config."""
    config, generation = model.config, model.generation_config

    def known(ids: Sequence[int] | None) -> list[int]:
        return [token for token in ids or () if 0 <= token < config.vocab_size]

    penalty = 1.0 if generation.length_penalty is None else generation.length_penalty
    settings = {
        "start_ids": [config.decoder_start_token_id],
        "end_id": end_id,
        "drop_ids": [],
        "blank_id": None,
        "suppress_ids": known(generation.suppress_tokens),
        "begin_suppress_ids": known(generation.begin_suppress_tokens),
        "max_length": config.max_target_positions,
        "search": {"style": "transformers", "beam_size": generation.num_beams or 1, "length_penalty": penalty},
    }
    return Decoder("autoregressive", _encode, _decode, _original, settings)
