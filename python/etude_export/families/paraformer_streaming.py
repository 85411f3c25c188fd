"""FunASR's ParaformerStreaming, which trains on whole utterances under masks that hide what a stream has not yet heard.

FunASR builds those masks with numpy, chunk by chunk. Here each mask is arithmetic on the places of the steps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from funasr.models.paraformer_streaming.model import ParaformerStreaming
from funasr.models.scama.chunk_utilis import overlap_chunk
from funasr.models.scama.encoder import SANMEncoderChunkOpt
from torch import Tensor

from ..stand_ins import StandIns
from . import funasr_terms
from .funasr_chunks import Chunks
from .funasr_decoders import fire_tokens, real_steps
from .funasr_family import Family
from .funasr_stand_ins import add_sos_eos, sampler, th_accuracy


def _step(model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor) -> Any:
    return funasr_terms.step(model, speech.clone(), speech_lengths, text, text_lengths)  # the encoder scales in place


def _draw_setting(settings: Any, training: bool, decoding_ind: None) -> int:
    """FunASR draws one of the config's chunk settings, but never hands it to the encoder, which takes the first."""
    if training and len(settings.chunk_size) > 1:
        torch.randint(len(settings.chunk_size), ())
    return 0


def _encoder_forward(encoder: Any, speech: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, None]:
    chunks, x = Chunks.of(encoder.overlap_chunk_cls), speech * encoder.output_size() ** 0.5
    x = x if encoder.embed is None else encoder.embed(x)
    x, lengths = chunks.split(x * real_steps(x, lengths)[..., None]), chunks.steps_of(lengths)
    masks = real_steps(x, lengths)[:, None], None, chunks.filled(x)[None, :, None].to(x.dtype), chunks.encoder_mask(x)
    x = encoder.encoders(encoder.encoders0(x, *masks)[0], *masks)[0]
    return encoder.after_norm(x) if encoder.normalize_before else x, lengths, None


def _join(settings: Any, states: Tensor, steps: Tensor, chunk_outs: None = None) -> tuple[Tensor, Tensor]:
    chunks = Chunks.of(settings)
    return chunks.join(states * real_steps(states, steps)[..., None]), chunks.frames_of(steps)


def _decoder_mask(model: Any, states: Tensor, steps: Tensor, alphas: Tensor, counts: Tensor, width: int) -> Tensor:
    """The mask of a transcript's tokens. Rounding may leave the last one unfired, and then FunASR has its own ways."""
    tokens, last_step = torch.arange(width, device=states.device), steps.max() - 1
    places = _places_of_tokens(alphas, torch.ones_like(alphas, dtype=torch.bool), width).minimum(last_step)
    mask = Chunks.of(model.encoder.overlap_chunk_cls).decoder_mask(states, places)
    if model.training:
        return mask & (tokens < counts[:, None])[..., None]
    fired = ((tokens < alphas.sum(1, keepdim=True).floor()) & (places < steps[:, None])).sum(1)
    mask = mask & (tokens < fired[:, None])[..., None]
    # If no row has all its tokens, the decoder repeats the last row of the mask but one.
    is_lacking = (tokens == fired.max()) & (fired.max() < counts.max())
    return mask.index_select(1, torch.where(is_lacking, (tokens - 2).clamp_min(0), tokens))


def _places_of_tokens(alphas: Tensor, real: Tensor, width: int) -> Tensor:
    """The step at which each token fires, or the number of real steps for a token that does not."""
    before = alphas.detach().cumsum(1)[:, None] < torch.arange(1, width + 1, device=alphas.device)[:, None]
    return (before & real[:, None]).sum(2)


def _losses(model: Any, states: Tensor, steps: Tensor, text: Tensor, counts: Tensor) -> Any:
    if model.predictor_bias == 1:
        text, counts = add_sos_eos(text, model.sos, model.eos, model.ignore_id)[1], counts + 1
    chunks, first_scores = Chunks.of(model.encoder.overlap_chunk_cls), None
    states = states * chunks.filled(states)[:, None]
    if model.ctc is not None:  # FunASR has then zeroed the padding in place, and the predictor's convolution reads it
        states = states * real_steps(states, steps)[..., None]
    queries, found, alphas, _ = model.predictor(
        states,
        text,
        real_steps(states, steps)[:, None],
        ignore_id=model.ignore_id,
        mask_chunk_predictor=chunks.own(states)[:, None],
        target_label_length=counts[:, None],
    )
    mask = _decoder_mask(model, states, steps, alphas.detach(), counts, text.size(1))
    if model.sampling_ratio > 0:
        queries, first_scores = sampler(model, states, steps, text, counts, queries, mask)
    scores = model.decoder(states, steps, queries, counts, mask)[0]
    accuracy = th_accuracy((scores if first_scores is None else first_scores).flatten(0, 1), text, model.ignore_id)
    loss_att, loss_pre = model.criterion_att(scores, text), model.criterion_pre(counts.type_as(found), found)
    return loss_att, accuracy, None, None, loss_pre, None


def _stand_ins(model: Any) -> StandIns:
    return {
        overlap_chunk.random_choice: _draw_setting,
        overlap_chunk.remove_chunk: _join,
        SANMEncoderChunkOpt.forward: _encoder_forward,
        ParaformerStreaming._calc_att_predictor_loss: _losses,
    }


def _ctc_of(model: Any, states: Tensor, steps: Tensor) -> dict[str, Tensor]:
    joined, frames = _join(model.encoder.overlap_chunk_cls, states, steps)
    return {"log_probs": model.ctc.log_softmax(joined), "frames": frames.long()}


def _encode(model: Any, speech: Tensor, speech_lengths: Tensor) -> dict[str, Any]:
    states, steps = model.encode(speech.clone(), speech_lengths)
    chunks, real = Chunks.of(model.encoder.overlap_chunk_cls), real_steps(states, steps)
    outputs = {} if model.ctc is None else _ctc_of(model, states, steps)
    states = states * (real & chunks.filled(states))[..., None]
    counts, queries, alphas = fire_tokens(model.predictor, states, steps, real & chunks.own(states))
    return outputs | {"counts": counts, "queries": queries, "memory": [states, real, alphas], "state": []}


def _decode(model: Any, counts: Tensor, queries: Tensor, memory: Sequence[Tensor]) -> Tensor:
    states, real, alphas = memory
    places = _places_of_tokens(alphas, real, queries.size(1))
    mask = Chunks.of(model.encoder.overlap_chunk_cls).decoder_mask(states, places)
    logits: Tensor = model.decoder(states, real.sum(1), queries, counts, mask)[0]
    return logits.log_softmax(2, torch.float32)


FAMILY = Family(
    _step,
    _stand_ins,
    ctc=lambda model, speech, speech_lengths: _ctc_of(model, *model.encode(speech.clone(), speech_lengths)),
    encode=_encode,
    decode=_decode,
    fixed=[
        ("encoder", "SANMEncoderChunkOpt", "FunASR streams with no other"),
        ("encoder_conf.input_layer", "pe_online", "FunASR streams with no other"),
        ("predictor", "CifPredictorV2", "FunASR streams with no other"),
        ("model_conf.decoder_attention_chunk_type", "chunk", "the decoder would hear the whole utterance"),
    ],
)
