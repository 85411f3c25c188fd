"""FunASR's inference as graphs: Paraformer's predictor and decoder, and the steps of a hybrid model's decoder."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from funasr.models.bicif_paraformer.cif_predictor import CifPredictorV3
from funasr.models.paraformer.cif_predictor import CifPredictor, CifPredictorV2
from funasr.models.paraformer.model import Paraformer
from funasr.models.sanm.attention import MultiHeadedAttentionSANMDecoder
from funasr.models.transformer.attention import MultiHeadedAttention
from torch import Tensor
from torch.nn import functional

from ..decoding import Decoder
from ..errors import ExportError
from ..steps import Step
from .cached_attention import attend_to_speech, attend_to_tokens, empty_cache, positions_and_mask, split_heads
from .funasr_config import Config
from .funasr_stand_ins import Cif

Tensors = Sequence[Tensor]


def encoder_states(model: Any, speech: Tensor, speech_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The encoder's last layer, and the number of its steps for each utterance."""
    states, frames = model.encode(speech if model.normalize is None else speech.clone(), speech_lengths)
    last = states[0] if isinstance(states, tuple) else states  # with intermediate CTC, it comes with other layers'
    return last, frames.long()


def real_steps(padded: Tensor, lengths: Tensor) -> Tensor:
    """The mask of the places in [batch, steps, ...] that are no padding."""
    return torch.arange(padded.size(1), device=padded.device) < lengths[:, None]


def ctc_scores(model: Any, speech: Tensor, speech_lengths: Tensor) -> dict[str, Tensor]:
    states, frames = encoder_states(model, speech, speech_lengths)
    return {"log_probs": model.ctc.log_softmax(states), "frames": frames}


def _encoded(model: Any, speech: Tensor, speech_lengths: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The encoder's states, the mask of those that are no padding, and the outputs of the graph `ctc`."""
    states, frames = encoder_states(model, speech, speech_lengths)
    outputs = {"frames": frames} | ({} if model.ctc is None else {"log_probs": model.ctc.log_softmax(states)})
    return states, real_steps(states, frames), outputs


def fire_tokens(predictor: Any, states: Tensor, frames: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The number of tokens, their queries, and each step's weight, which is 0 for a step that is not `counted`."""
    if not isinstance(predictor, CifPredictor | CifPredictorV2 | CifPredictorV3):
        raise ExportError(f"etude decodes with CifPredictor and its V2 and V3, and not {type(predictor).__name__}.")
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        hidden = states.float()
        context = predictor.cif_conv1d(predictor.pad(hidden.transpose(1, 2))).transpose(1, 2)
        context = context + hidden if isinstance(predictor, CifPredictor) else context
        weights = predictor.cif_output(context.relu()).squeeze(2).sigmoid()
        weights = (weights * predictor.smooth_factor - predictor.noise_threshold).relu() * counted
        is_tail = torch.arange(states.size(1) + 1, device=states.device) == frames[:, None]
        alphas = functional.pad(weights, (0, 1)) + is_tail * max(predictor.tail_threshold, 0.0)
        counts = alphas.sum(1).floor() if predictor.tail_threshold > 0 else alphas.sum(1).round()
        cif = Cif()
        cif.tokens = alphas.size(1) * max(math.ceil(predictor.smooth_factor - predictor.noise_threshold), 1)
        fire = cif.cif_v1 if isinstance(predictor, CifPredictorV2) else cif.cif
        return counts.long(), fire(functional.pad(hidden, (0, 0, 0, 1)), alphas, predictor.threshold)[0], weights


def paraformer_encode(model: Any, speech: Tensor, speech_lengths: Tensor) -> dict[str, Any]:
    states, real, outputs = _encoded(model, speech, speech_lengths)
    # FunASR lets padding into the convolution and the tail. With zeros there, an utterance gets what it gets alone.
    states = states * real[..., None]
    counts, queries, _ = fire_tokens(model.predictor, states, outputs["frames"], real)
    return outputs | {"counts": counts, "queries": queries, "memory": [states, real], "state": []}


def paraformer_decode(model: Any, counts: Tensor, queries: Tensor, memory: Tensors) -> Tensor:
    states, real = memory
    logits: Tensor = model.decoder(states, real.sum(1), queries, counts)[0]
    return logits.log_softmax(2, torch.float32)


def _paraformer_original(model: Any, speech: Tensor, speech_lengths: Tensor) -> Tensor:
    states, frames = model.encode(speech, speech_lengths)
    queries, counts = model.calc_predictor(states, frames)[:2]
    if counts.round() < 1:
        return states.new_zeros(0, model.vocab_size)
    log_probs: Tensor = model.cal_decoder_with_predictor(states, frames, queries, counts.round().long())[0]
    return log_probs[0]


def _is_fsmn(decoder: Any) -> bool:
    """Tells the two kinds of decoder that have steps, and raises for any other."""
    first = next((layer.self_attn for layer in decoder.decoders), None)
    if not isinstance(first, MultiHeadedAttention | MultiHeadedAttentionSANMDecoder):
        raise ExportError(f"etude decodes with attention and with FSMN blocks, and not with {type(decoder).__name__}.")
    return isinstance(first, MultiHeadedAttentionSANMDecoder)


def _fsmn_layers(decoder: Any) -> list[Any]:
    return [*decoder.decoders, *(decoder.decoders2 or ())]


def _hybrid_encode(model: Any, speech: Tensor, speech_lengths: Tensor) -> dict[str, Any]:
    decoder, is_fsmn = model.decoder, _is_fsmn(model.decoder)
    states, real, outputs = _encoded(model, speech, speech_lengths)
    memory, state = [], []
    for layer in decoder.decoders:
        cross = layer.src_attn
        parts = cross.linear_k_v(states).chunk(2, 2) if is_fsmn else (cross.linear_k(states), cross.linear_v(states))
        memory += [split_heads(part, cross.h).contiguous() for part in parts]
        state += [] if is_fsmn else [empty_cache(states, layer.self_attn.h, layer.size) for _ in parts]
    for layer in _fsmn_layers(decoder) if is_fsmn else ():
        if layer.self_attn.pad_fn.padding[1] > 0:
            raise ExportError("With this sanm_shfit, the decoder sees later tokens in training, so it cannot decode.")
        state.append(states.new_zeros(states.size(0), 1, layer.self_attn.kernel_size - 1, layer.size))
    return outputs | {"memory": [*memory, real[:, None, None]], "state": state}


def _cross_attention(layer: Any, x: Tensor, memory: Tensors, index: int) -> Tensor:
    attention = layer.src_attn
    attended = attend_to_speech(attention.linear_q(x), memory[2 * index], memory[2 * index + 1], memory[-1])
    result: Tensor = attention.linear_out(attended)
    return result


def _transformer_step(decoder: Any, tokens: Tensor, memory: Tensors, state: Tensors) -> tuple[Tensor, list[Tensor]]:
    def before(norm: Any, x: Tensor) -> Any:
        return norm(x) if decoder.normalize_before else x

    def after(norm: Any, x: Tensor) -> Any:
        return x if decoder.normalize_before else norm(x)

    positions, mask = positions_and_mask(tokens, state[0])
    (embed, encoding), following = decoder.embed, []
    x = embed(tokens) * encoding.xscale + functional.embedding(positions, encoding.pe[0])
    for index, layer in enumerate(decoder.decoders):
        own, y = layer.self_attn, before(layer.norm1, x)
        keys, values = state[2 * index : 2 * index + 2]
        z, keys, values = attend_to_tokens(own.linear_q(y), own.linear_k(y), own.linear_v(y), keys, values, mask)
        following += [keys, values]
        z = own.linear_out(z)
        x = after(layer.norm1, x + (layer.concat_linear1(torch.cat([y, z], 3)) if layer.concat_after else z))
        y = before(layer.norm2, x)
        z = _cross_attention(layer, y, memory, index)
        x = after(layer.norm2, x + (layer.concat_linear2(torch.cat([y, z], 3)) if layer.concat_after else z))
        x = after(layer.norm3, x + layer.feed_forward(before(layer.norm3, x)))
    return x, following


def _fsmn_step(decoder: Any, tokens: Tensor, memory: Tensors, state: Tensors) -> tuple[Tensor, list[Tensor]]:
    """A layer's state is the last inputs of its convolution."""

    def before(norm: Any, x: Tensor) -> Any:
        return norm(x) if decoder.normalize_before else x

    x, following = decoder.embed(tokens), []
    for index, layer in enumerate(_fsmn_layers(decoder)):
        y = before(layer.norm2, layer.feed_forward(before(layer.norm1, x)))
        window, kept = torch.cat([state[index], y], 2), layer.self_attn.kernel_size - 1
        following.append(window.narrow(2, tokens.size(2), kept))
        x = x + (layer.self_attn.fsmn_block(window.flatten(0, 1).transpose(1, 2)).transpose(1, 2).reshape(y.shape) + y)
        if layer.src_attn is not None:
            x = x + _cross_attention(layer, before(layer.norm3, x), memory, index)
    for layer in decoder.decoders3:
        x = layer.feed_forward(before(layer.norm1, x))
    return x, following


def _hybrid_decode(model: Any, tokens: Tensor, memory: Tensors, state: Tensors) -> tuple[Tensor, list[Tensor]]:
    decoder = model.decoder
    x, following = (_fsmn_step if _is_fsmn(decoder) else _transformer_step)(decoder, tokens, memory, state)
    last = decoder.after_norm(x[:, :, -1]) if decoder.normalize_before else x[:, :, -1]
    if decoder.output_layer is None:
        raise ExportError("The decoder has no output layer.")
    return decoder.output_layer(last).log_softmax(2, torch.float32), following


def _hybrid_original(model: Any, speech: Tensor, speech_lengths: Tensor, tokens: Tensor) -> Tensor:
    """The calls that FunASR's beam search makes."""
    states, scores = encoder_states(model, speech, speech_lengths)[0][0], []
    for hypothesis in tokens:
        state = model.decoder.init_state(states)
        for length in range(1, len(hypothesis) + 1):
            log_probs, state = model.decoder.score(hypothesis[:length], state, states)
            scores.append(log_probs)
    return torch.stack(scores).unflatten(0, tokens.shape)


def _search(model: Any, config: Config) -> dict[str, Any]:
    """AutoModel takes these from the top of the config."""

    def number(key: str, default: float) -> float:
        try:
            value = float(default if config.get(key) is None else config[key])
        except (TypeError, ValueError):
            value = math.nan
        if not math.isfinite(value):
            raise ExportError(f"{key} must be a number, and is {config[key]}. Add ++{key}={default}.")
        return value

    return {
        "style": "espnet",
        "beam_size": int(number("beam_size", 10)),
        "ctc_weight": 0.0 if model.ctc is None else number("decoding_ctc_weight", 0.5),
        "penalty": number("penalty", 0.0),
        "max_length_ratio": number("maxlenratio", 0.0),
        "min_length_ratio": number("minlenratio", 0.0),
    }


def decoder_of(model: Any, config: Config, subsamples: bool, encode: Step, decode: Step) -> Decoder:
    """For a Paraformer, with its `encode` and `decode`, or for a hybrid model.

    Subsampling gives some padded utterances one more step than alone.
    """
    parts = {} if model.ctc is None else {"ctc": ("log_probs", "frames")}
    settings: dict[str, Any] = {"drop_ids": sorted({model.blank_id, model.sos, model.eos})}
    if isinstance(model, Paraformer):
        return Decoder("parallel", encode, decode, _paraformer_original, settings, parts, not subsamples)
    table = next((part.pe for part in model.decoder.modules() if hasattr(part, "pe")), None)
    settings |= {
        "start_ids": [model.sos],
        "end_id": model.eos,
        "blank_id": None if model.ctc is None else model.blank_id,
        "suppress_ids": [],
        "begin_suppress_ids": [],
        "max_length": None if table is None else table.size(1),
        "search": _search(model, config),
    }
    return Decoder("autoregressive", _hybrid_encode, _hybrid_decode, _hybrid_original, settings, parts, not subsamples)
