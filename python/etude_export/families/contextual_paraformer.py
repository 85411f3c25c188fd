"""FunASR's ContextualParaformer, whose decoder attends to hotwords beside the speech."""

from collections.abc import Sequence
from typing import Any

import torch
from funasr.models.contextual_paraformer.decoder import ContextualParaformerDecoder
from funasr.models.contextual_paraformer.model import ContextualParaformer
from torch import Tensor

from ..stand_ins import StandIns
from . import funasr_terms
from .funasr_decoders import real_steps
from .funasr_family import Family
from .funasr_hotwords import encode_hotwords, hotword_inputs
from .funasr_stand_ins import add_sos_eos, sampler, th_accuracy


def _step(
    model: Any,
    speech: Tensor,
    speech_lengths: Tensor,
    text: Tensor,
    text_lengths: Tensor,
    hotword_pad: Tensor,
    hotword_lengths: Tensor,
) -> Any:
    """Calls the parts of the model's forward, which itself fails on a batch of one."""
    with funasr_terms.recording_terms(model, text_lengths) as terms_of:
        states, frames = model.encode(speech.clone(), speech_lengths)
        if model.ctc is not None:
            model.ctc(states, frames, text, text_lengths)
        accuracy = model._calc_att_clas_loss(states, frames, text, text_lengths, hotword_pad, hotword_lengths)[1]
    weight = (text_lengths + model.predictor_bias).sum() if model.length_normalized_loss else speech.size(0)
    return {"weight": weight, "acc": accuracy} | terms_of([])


def _context(model: Any, words: Tensor, lengths: Tensor, utterances: int) -> tuple[Tensor, Tensor]:
    embed = model.decoder.embed if model.use_decoder_embedding else model.bias_embed
    return encode_hotwords(model, embed(words), lengths, utterances)


def _losses(
    model: Any, states: Tensor, frames: Tensor, text: Tensor, counts: Tensor, words: Tensor, word_lengths: Tensor
) -> Any:
    if model.predictor_bias == 1:
        text, counts = add_sos_eos(text, model.sos, model.eos, model.ignore_id)[1], counts + 1
    queries, found = model.predictor(states, text, real_steps(states, frames)[:, None], ignore_id=model.ignore_id)[:2]
    context, word_counts = _context(model, words, word_lengths, states.size(0))
    real_words, first_scores = real_steps(context, word_counts).float()[:, None], None
    if model.sampling_ratio > 0:
        # This model's sampler takes the padding, up to the longest transcript, for tokens with the id 0.
        real, widest = real_steps(text, counts), real_steps(text, counts.max()[None])
        queries, first_scores = sampler(
            model, states, frames, text.masked_fill(widest & ~real, 0), counts, queries, context, real_words
        )
        queries = queries * real[..., None]
    scores = model.decoder(states, frames, queries, counts, context, real_words)[0]
    accuracy = th_accuracy((scores if first_scores is None else first_scores).flatten(0, 1), text, model.ignore_id)
    loss_att, loss_pre = model.criterion_att(scores, text), model.criterion_pre(counts.type_as(found), found)
    return loss_att, accuracy, None, None, loss_pre, None


def _decoder_forward(
    decoder: Any,
    states: Tensor,
    frames: Tensor,
    queries: Tensor,
    counts: Tensor,
    context: Tensor,
    real_words: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The original makes a mask of the number of hotwords, on the host, and takes no padding among them."""
    tokens, steps = real_steps(queries, counts).float()[..., None], real_steps(states, frames).float()[:, None]
    x = decoder.decoders(queries, tokens, states, steps)[0]
    own, heard = decoder.last_decoder(x, tokens, states, steps)[2:]
    biased = decoder.bias_decoder(own, tokens, context, real_words)[0]
    x = own + decoder.dropout(decoder.bias_output(torch.cat([heard, biased], 2).transpose(1, 2)).transpose(1, 2))
    for layers in (decoder.decoders2, decoder.decoders3):
        x = x if layers is None else layers(x, tokens, states, steps)[0]
    return decoder.output_layer(decoder.after_norm(x) if decoder.normalize_before else x), tokens.sum(1)


def _stand_ins(model: Any) -> StandIns:
    return {ContextualParaformer._calc_att_clas_loss: _losses, ContextualParaformerDecoder.forward: _decoder_forward}


def _decode(model: Any, counts: Tensor, queries: Tensor, memory: Sequence[Tensor]) -> Tensor:
    """Without hotwords, FunASR gives the decoder one that is only the token 1."""
    states, real = memory
    context = _context(model, counts.new_ones(1, 1), counts.new_ones(1), states.size(0))[0]
    logits: Tensor = model.decoder(states, real.sum(1), queries, counts, context)[0]
    return logits.log_softmax(2, torch.float32)


FAMILY = Family(
    _step,
    _stand_ins,
    lambda model: [hotword_inputs(model)],
    decode=_decode,
    fixed=[("model_conf.bias_encoder_type", "lstm", "FunASR itself trains no other")],
)
