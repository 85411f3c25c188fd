"""Hugging Face's models with a CTC head: those that AutoModelForCTC loads."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from .. import frontends, tokenizers
from ..description import Description, Tokenizer
from ..errors import ExportError
from ..toolkits import Transformers
from . import huggingface, weights
from .ctc_stand_ins import blank_key, stand_ins_for, steps_for
from .piece_tokenizer import from_pieces
from .speech import Alignment, BatchMaker, SpeechModel, fewest_frames, refuse_options

_EXTRACTORS = [kind for kind in frontends.EXTRACTORS if kind != "Whisper"]


class _Steps:
    """The graphs. A model that was pretrained without an attention mask is given none, as its processor gives none."""

    def __init__(self, extractor: Any) -> None:
        self._kind = type(extractor).__name__.removesuffix("FeatureExtractor")
        if self._kind not in _EXTRACTORS:
            raise ExportError(
                f"The model's front end is {type(extractor).__name__}, which etude lacks. It has those of "
                f"{', '.join(_EXTRACTORS)}: name the model's own in preprocessor_config.json."
            )
        self.is_masked = self._kind != "Wav2Vec2" or bool(extractor.return_attention_mask)
        self.input_size: int = extractor.feature_size
        if self._kind == "SeamlessM4T":
            self.input_size = extractor.num_mel_bins * extractor.stride

    def _inputs(self, speech: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor | None]:
        mask = (
            (torch.arange(speech.size(1), device=speech.device) < lengths[:, None]).long() if self.is_masked else None
        )
        if self._kind == "OmniASR":
            return speech.transpose(1, 2), mask
        return speech.squeeze(2) if self._kind == "Wav2Vec2" else speech, mask

    def step(
        self, model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor
    ) -> dict[str, Any]:
        loss = model(*self._inputs(speech, speech_lengths), labels=text).loss
        if model.config.ctc_loss_reduction == "sum":  # etude wants a mean, and weighs it by what it is over
            loss = loss / speech.size(0)
        return {"loss": loss, "weight": speech.size(0)}

    def ctc(self, model: Any, speech: Tensor, speech_lengths: Tensor) -> dict[str, Tensor]:
        logits = model(*self._inputs(speech, speech_lengths)).logits
        return {"logits": logits, "frames": steps_for(model, speech_lengths)}

    def hears_padding(self, model: Any, batches: BatchMaker) -> bool:
        """Without a mask, CTC spans the padding. With one, a group norm or a convolution may still reach into it."""

        def changes_scores(frames: int) -> bool:
            batch = batches.make(1, frames, 1, torch.Generator().manual_seed(0))
            speech, lengths = batch["speech"], batch["speech_lengths"]
            scores, steps = self.ctc(model.eval(), speech, lengths).values()
            padded = self.ctc(model, torch.cat([speech, torch.zeros_like(speech)], 1), lengths)["logits"]
            return not torch.allclose(padded[0, : steps[0]], scores[0, : steps[0]], rtol=1e-3, atol=1e-3)

        with torch.no_grad():
            return not self.is_masked or any(map(changes_scores, (60, 61)))  # under a stride, only one may reach it


def _vocabulary(source: str, config: Any, tokenizer: Any, is_replaced: bool) -> huggingface.Vocabulary:
    """Sizes the config for the tokenizer. A tokenizer adds marks such as <s> and </s> itself, which need no row."""
    ids = tokenizer.get_vocab()
    marks = set(tokenizer.all_special_tokens) - {tokenizer.pad_token, tokenizer.unk_token}
    if isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        marks = {tokenizer.bos_token, tokenizer.eos_token}
    needed = 1 + max(value for token, value in ids.items() if token not in marks)
    config.vocab_size = needed if is_replaced else max(config.vocab_size or 0, needed)
    tokens = huggingface.tokens_of(tokenizer, config.vocab_size)
    head = [f"{'ctc_head' if config.sub_configs else 'lm_head'}.{name}" for name in ("weight", "bias")]
    if not is_replaced:
        return huggingface.Vocabulary(tokens, head)
    config.update(dict.fromkeys(["pad_token_id", blank_key(config)], tokenizer.pad_token_id))
    try:
        own = huggingface.from_pretrained(transformers.AutoTokenizer, source, "tokenizer")
    except ExportError:  # a model that was only pretrained has neither tokens nor an output layer
        return huggingface.Vocabulary(tokens, head, [None] * needed)
    known = huggingface.tokens_of(own, max(own.get_vocab().values()) + 1)
    # Published models have capitals, and the usual recipes make a vocabulary in lower case.
    rows = weights.rows_by_token([t if t in known or t.swapcase() in ids else t.swapcase() for t in tokens], known)
    for role in ("pad_token_id", "unk_token_id", "word_delimiter_token_id"):  # whatever their spelling
        if getattr(tokenizer, role, None) is not None:
            rows[getattr(tokenizer, role)] = getattr(own, role, None)
    return huggingface.Vocabulary(tokens, head, rows)


def _described(tokenizer: Any, tokens: Sequence[str]) -> Tokenizer:
    if isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        return tokenizers.wav2vec2(tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ExportError(
            f"The model's tokenizer is a {type(tokenizer).__name__}, which etude lacks. Pass --tokenizer with the "
            "folder of a Wav2Vec2CTCTokenizer, or of a tokenizer that has a tokenizer.json."
        )
    decoder = json.loads(tokenizer.backend_tokenizer.to_str())["decoder"] or {}
    if any(part.get("type") == "ByteLevel" for part in decoder.get("decoders", [decoder])):
        return tokenizers.hugging_face(tokenizer)
    return from_pieces(tokenizer, list(tokens))


def _prepare_for_training(model: Any) -> None:
    config, may_mask = model.config, getattr(model.config, "apply_spec_augment", True)
    config.architectures = [type(model).__name__]
    for module in model.modules():
        if hasattr(module, "masked_spec_embed") and not (may_mask and config.mask_time_prob > 0):
            module.masked_spec_embed.requires_grad_(False)  # only the masking reads it
        if hasattr(module, "_requires_grad"):
            module._requires_grad = False  # or the convolutions also compute the waveform's gradient


def load(source: str, overrides: Sequence[str] = (), *, seed: int = 0, tokens_from: str | None = None) -> SpeechModel:
    """Loads a model from a folder or the hub. Each override is key=value, for its config.

    `tokens_from` is the folder of a tokenizer that takes the place of the model's own.
    """
    config = huggingface.load_config(source, list(MODEL_FOR_CTC_MAPPING_NAMES), overrides)
    kind = getattr(transformers, MODEL_FOR_CTC_MAPPING_NAMES[config.model_type])
    if config.ctc_loss_reduction not in ("sum", "mean"):
        refuse_options([("ctc_loss_reduction", config.ctc_loss_reduction, "the loss must be one number", "mean")])
    tokenizer = huggingface.from_pretrained(transformers.AutoTokenizer, tokens_from or source, "tokenizer")
    # The run's folder lacks any language model of the source.
    tokenizer._set_processor_class(PROCESSOR_MAPPING_NAMES.get(config.model_type, "Wav2Vec2Processor"))
    vocabulary = _vocabulary(source, config, tokenizer, tokens_from is not None)
    blank = getattr(config, blank_key(config))
    if tokenizer.pad_token_id != config.pad_token_id:
        raise ExportError(
            f"The blank is token {tokenizer.pad_token_id} for the tokenizer, and {config.pad_token_id} for the model. "
            f"Add ++pad_token_id={tokenizer.pad_token_id}."
        )
    extractor = huggingface.from_pretrained(transformers.AutoFeatureExtractor, source, "feature extractor")
    steps = _Steps(extractor)
    torch.manual_seed(seed)
    has_head = kind.__name__ in (config.architectures or [])
    optional = [f"{kind.base_model_prefix}.masked_spec_embed", *(() if has_head else vocabulary.layers)]
    model, notes = huggingface.load_model(kind, source, config, overrides, vocabulary, optional)
    _prepare_for_training(model)
    alignment = Alignment(*fewest_frames(lambda frames: int(steps_for(model, torch.tensor(frames)))), ctc=True)
    tokens = [token for token in range(config.vocab_size) if token != blank]
    batches = BatchMaker(steps.input_size, tokens, huggingface.IGNORED_LABEL, max(alignment.stride // 2, 1))
    description = Description(
        frontends.hugging_face(extractor, steps.input_size),
        _described(tokenizer, vocabulary.tokens),
        ctc=steps.ctc,
        blank_id=blank,
        pad_id=huggingface.IGNORED_LABEL,
        vocab_size=config.vocab_size,
        alignment=alignment,
        learning_rate=1e-4,
        hears_padding=steps.hears_padding(model, batches),
        validates_alone=True,
        toolkit=Transformers(huggingface.describe_config(model.config)["config"]),
    )
    files = huggingface.saved_files(tokenizer.save_pretrained, extractor.save_pretrained, model.config.save_pretrained)
    return SpeechModel(model, steps.step, batches, description, files, stand_ins=stand_ins_for(model), notes=notes)
