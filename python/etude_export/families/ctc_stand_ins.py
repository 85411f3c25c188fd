"""Exportable forms of the functions of Hugging Face's CTC models that branch on a value or a size, or keep a cache."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import CausalLMOutput

from ..stand_ins import StandIns
from . import span_masks

Function = Callable[..., Any]


def blank_key(config: Any) -> str:
    """The config's key for CTC's blank."""
    return "blank_token_id" if hasattr(config, "blank_token_id") else "pad_token_id"


def steps_for(model: Any, lengths: Tensor) -> Tensor:
    """The number of the encoder's outputs for inputs of these lengths."""
    count = getattr(model, "_get_feat_extract_output_lengths", None) or model._get_subsampling_output_length
    return count(lengths).long()


def with_padded_labels(forward: Function) -> Function:
    """The original branches on the greatest label, and gathers the labels into a tensor whose size is their count."""

    def padded(model: Any, inputs: Tensor, mask: Tensor | None = None, labels: Tensor | None = None) -> CausalLMOutput:
        logits = forward(model, inputs, mask).logits
        if labels is None:
            return CausalLMOutput(logits=logits)
        config, blank = model.config, getattr(model.config, blank_key(model.config))
        torch._assert_async((labels < config.vocab_size).all(), "A label is outside the model's vocabulary.")
        lengths = labels.new_full((inputs.size(0),), inputs.size(1)) if mask is None else mask.sum(1)
        unused = (labels < 0) | (labels == blank)
        loss = functional.ctc_loss(
            logits.log_softmax(2, dtype=torch.float32).transpose(0, 1),
            labels.gather(1, unused.long().argsort(dim=1, stable=True)),
            steps_for(model, lengths),
            (~unused).sum(1),
            blank=blank,
            reduction=config.ctc_loss_reduction,
            zero_infinity=config.ctc_zero_infinity,
        )
        return CausalLMOutput(loss=loss, logits=logits)

    return padded


def without_cache(forward: Function) -> Function:
    """For the rotary embeddings, which keep their result for the last length."""

    def computed(embedding: Any, hidden_states: Tensor) -> Any:
        embedding.cached_sequence_length = None
        result = forward(embedding, hidden_states)
        embedding.cached_sequence_length = embedding.cached_rotary_positional_embedding = None
        return result

    return computed


def squeezing(encoder: type[torch.nn.Module], upsampling: type[torch.nn.Module]) -> StandIns:
    """SEW's encoder pads its result only if the upsampling has given too few frames. Here the upsampling pads."""
    encode, upsample, frames = encoder.forward, upsampling.forward, []

    def noting_frames(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        frames.append(hidden_states.size(1))
        return encode(module, hidden_states, *args, **kwargs)

    def padding(module: Any, hidden_states: Tensor) -> Tensor:
        upsampled = upsample(module, hidden_states)
        return functional.pad(upsampled, (0, 0, 0, frames.pop() - upsampled.size(1)))

    return {encode: noting_frames, upsample: padding}


def in_whole_blocks(forward: Function) -> Function:
    """For Granite's attention, which pads its last block only if that block is not full."""

    def attend(module: Any, hidden_states: Tensor, attention_mask: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        frames, block = hidden_states.size(1), module.context_size
        rest = (frames + block - 1) // block * block - frames
        padded, mask = functional.pad(hidden_states, (0, 0, 0, rest)), functional.pad(attention_mask, (0, rest))
        return forward(module, padded, attention_mask=mask, **kwargs)[0].narrow(1, 0, frames), None

    return attend


def masked_softmax(_: Any, scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    """For SEW-D's XSoftmax, which writes to the softmax's result, since it has a backward pass of its own."""
    hidden = ~mask.bool()
    return scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(dim).masked_fill(hidden, 0)


def stand_ins_for(model: torch.nn.Module) -> StandIns:
    """All that a model of AutoModelForCTC needs."""
    stand_ins = {type(model).forward: with_padded_labels(type(model).forward), **span_masks.stand_ins_for(model)}
    for module in model.modules():
        if hasattr(module, "cached_rotary_positional_embedding"):
            stand_ins[type(module).forward] = without_cache(type(module).forward)
        if hasattr(module, "rel_pos_emb") and hasattr(module, "context_size"):
            stand_ins[type(module).forward] = in_whole_blocks(type(module).forward)
        if hasattr(module, "upsample") and hasattr(module, "pool"):
            stand_ins |= squeezing(type(module), type(module.upsample))
    if softmax := getattr(sys.modules[type(model).__module__], "XSoftmax", None):
        stand_ins[softmax.forward] = masked_softmax
    return stand_ins
