"""Hugging Face's wav2vec2 with a CTC head, and its one stand-in."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from .. import frontends, tokenizers
from ..description import Description
from ..errors import ExportError
from ..toolkits import Transformers
from . import huggingface, span_masks, weights
from .speech import Alignment, BatchMaker, SpeechModel, fewest_frames, refuse_options

_forward = transformers.Wav2Vec2ForCTC.forward
_HEAD = ("lm_head.weight", "lm_head.bias")


def forward_with_padded_labels(
    model: Any, input_values: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None
) -> CausalLMOutput:
    """The original branches on the greatest label, and gathers the labels into a tensor whose size is their count."""
    logits = _forward(model, input_values, attention_mask=attention_mask).logits
    if labels is None:
        return CausalLMOutput(logits=logits)
    config = model.config
    torch._assert_async((labels < config.vocab_size).all(), "A label is outside the model's vocabulary.")
    if attention_mask is None:
        samples = labels.new_full((input_values.size(0),), input_values.size(1))
    else:
        samples = attention_mask.sum(1)
    unused = (labels < 0) | (labels == config.pad_token_id)
    loss = torch.nn.functional.ctc_loss(
        logits.log_softmax(2, dtype=torch.float32).transpose(0, 1),
        labels.gather(1, unused.long().argsort(dim=1, stable=True)),
        model._get_feat_extract_output_lengths(samples),
        (~unused).sum(1),
        blank=config.pad_token_id,
        reduction=config.ctc_loss_reduction,
        zero_infinity=config.ctc_zero_infinity,
    )
    return CausalLMOutput(loss=loss, logits=logits)


class _Steps:
    """The graphs. A model that was pretrained without an attention mask is given none, as its processor gives none."""

    def __init__(self, masked: bool) -> None:
        self._masked = masked

    def _mask(self, speech: Tensor, lengths: Tensor) -> Tensor | None:
        return (torch.arange(speech.size(1), device=speech.device) < lengths[:, None]).long() if self._masked else None

    def step(
        self, model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor
    ) -> dict[str, Any]:
        loss = model(speech.squeeze(2), attention_mask=self._mask(speech, speech_lengths), labels=text).loss
        if model.config.ctc_loss_reduction == "sum":  # etude wants a mean, and weighs it by what it is over
            loss = loss / speech.size(0)
        return {"loss": loss, "weight": speech.size(0)}

    def ctc(self, model: Any, speech: Tensor, speech_lengths: Tensor) -> dict[str, Tensor]:
        logits = model(speech.squeeze(2), attention_mask=self._mask(speech, speech_lengths)).logits
        return {"logits": logits, "frames": model._get_feat_extract_output_lengths(speech_lengths)}


def _vocabulary(source: str, config: Any, tokenizer: Any, is_replaced: bool) -> huggingface.Vocabulary:
    """Sizes the config for the tokenizer. A tokenizer adds <s> and </s> itself, which need no row."""
    ids = tokenizer.get_vocab()
    needed = 1 + max(value for token, value in ids.items() if token not in (tokenizer.bos_token, tokenizer.eos_token))
    if not is_replaced:
        config.vocab_size = max(config.vocab_size, needed)
        return huggingface.Vocabulary(huggingface.tokens_of(tokenizer, config.vocab_size), _HEAD)
    config.vocab_size, config.pad_token_id = needed, tokenizer.pad_token_id
    tokens = huggingface.tokens_of(tokenizer, needed)
    try:
        own = huggingface.from_pretrained(transformers.AutoTokenizer, source, "tokenizer")
    except ExportError:  # a model that was only pretrained has neither tokens nor an output layer
        return huggingface.Vocabulary(tokens, _HEAD, [None] * needed)
    known = huggingface.tokens_of(own, max(own.get_vocab().values()) + 1)
    # Published models have capitals, and the usual recipes make a vocabulary in lower case.
    rows = weights.rows_by_token([t if t in known or t.swapcase() in ids else t.swapcase() for t in tokens], known)
    for role in ("pad_token_id", "unk_token_id", "word_delimiter_token_id"):  # whatever their spelling
        if getattr(tokenizer, role, None) is not None:
            rows[getattr(tokenizer, role)] = getattr(own, role, None)
    return huggingface.Vocabulary(tokens, _HEAD, rows)


def load(source: str, overrides: Sequence[str] = (), *, seed: int = 0, tokens_from: str | None = None) -> SpeechModel:
    """Loads a wav2vec2 from a folder or the hub. Each override is key=value, for its config.

    `tokens_from` is the folder of a tokenizer that takes the place of the model's own.
    """
    config = huggingface.load_config(source, "wav2vec2", overrides)
    if config.ctc_loss_reduction not in ("sum", "mean"):
        refuse_options([("ctc_loss_reduction", config.ctc_loss_reduction, "the loss must be one number", "mean")])
    tokenizer = huggingface.from_pretrained(transformers.AutoTokenizer, tokens_from or source, "tokenizer")
    tokenizer._set_processor_class("Wav2Vec2Processor")  # the run's folder lacks any language model of the source
    vocabulary = _vocabulary(source, config, tokenizer, tokens_from is not None)
    if tokenizer.pad_token_id != config.pad_token_id:
        raise ExportError(
            f"The blank is token {tokenizer.pad_token_id} for the tokenizer, and {config.pad_token_id} for the model. "
            f"Add ++pad_token_id={tokenizer.pad_token_id}."
        )
    extractor = huggingface.from_pretrained(transformers.AutoFeatureExtractor, source, "feature extractor")
    torch.manual_seed(seed)
    has_head = "Wav2Vec2ForCTC" in (config.architectures or [])
    optional = ["wav2vec2.masked_spec_embed", *(() if has_head else _HEAD)]
    model, notes = huggingface.load_model(transformers.Wav2Vec2ForCTC, source, config, overrides, vocabulary, optional)
    model.config.architectures = [type(model).__name__]
    if hasattr(model.wav2vec2, "masked_spec_embed") and not (config.apply_spec_augment and config.mask_time_prob > 0):
        model.wav2vec2.masked_spec_embed.requires_grad_(False)  # only the masking reads it, which is off
    model.wav2vec2.feature_extractor._requires_grad = False  # or it also computes the waveform's gradient
    steps = _Steps(extractor.return_attention_mask)
    tokens = [token for token in range(config.vocab_size) if token != config.pad_token_id]
    description = Description(
        frontends.hugging_face(extractor),
        tokenizers.wav2vec2(tokenizer),
        ctc=steps.ctc,
        blank_id=config.pad_token_id,
        pad_id=huggingface.IGNORED_LABEL,
        vocab_size=config.vocab_size,
        alignment=Alignment(
            *fewest_frames(lambda samples: int(model._get_feat_extract_output_lengths(samples))), ctc=True
        ),
        learning_rate=1e-4,
        # Without an attention mask, CTC spans the padding. A group norm takes its statistics over the padding.
        hears_padding=not extractor.return_attention_mask or config.feat_extract_norm != "layer",
        validates_alone=True,
        toolkit=Transformers(huggingface.describe_config(model.config)["config"]),
    )
    return SpeechModel(
        model,
        steps.step,
        BatchMaker(1, tokens, huggingface.IGNORED_LABEL, samples_per_frame=max(math.prod(config.conv_stride) // 2, 1)),
        description,
        files=huggingface.saved_files(
            tokenizer.save_pretrained, extractor.save_pretrained, model.config.save_pretrained
        ),
        stand_ins={_forward: forward_with_padded_labels, **span_masks.stand_ins_for(model)},
        notes=notes,
    )
