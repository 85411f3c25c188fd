"""Hugging Face's Whisper, with or without LoRA. Its one stand-in is for its masks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import frontends, tokenizers
from ..description import Description
from ..errors import ExportError, summarise
from ..toolkits import Transformers
from . import huggingface, span_masks
from .speech import BatchMaker, SpeechModel
from .whisper_decoder import decoder_of
from .whisper_prompt import describe_prompt

_VOCABULARY_LAYERS = ("model.decoder.embed_tokens.weight", "proj_out.weight")
# These overrides change the base model without changing a shape. An adapter's files do not record them.
_BASE_KEYS = (
    *(f"{side}_{size}" for side in ("encoder", "decoder") for size in ("layers", "attention_heads")),
    *("excludes", "ignore_init_mismatch", "vocab_size", "activation_function", "scale_embedding"),
)


@dataclasses.dataclass(frozen=True)
class Lora:
    """The settings of peft's LoraConfig."""

    rank: int = 8
    alpha: int = 16
    dropout: float = 0.0
    targets: Sequence[str] = ("q_proj", "v_proj")


def _step(model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor) -> dict[str, Tensor]:
    if model.training and model.config.apply_spec_augment:
        speech = speech.clone()  # the model writes its masks into its input
    output = model(input_features=speech.transpose(1, 2), labels=text, use_cache=False)
    tokens = (text != huggingface.IGNORED_LABEL).sum()
    return {"loss": output.loss, "weight": tokens, "acc": (output.logits.argmax(2) == text).sum() / tokens}


def _with_lora(model: torch.nn.Module, lora: Lora) -> tuple[torch.nn.Module, dict[str, str]]:
    """Gives the wrapped model, and the name in adapter_model.safetensors of each tensor of the adapter."""
    import peft

    try:
        config = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=list(lora.targets)
        )
        model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise ExportError(
            f"Cannot add LoRA: {summarise(error)}\nThe rank must be positive, and the targets are layers such as "
            "q_proj, k_proj, v_proj, out_proj, fc1 and fc2."
        ) from error
    names = {tensor.data_ptr(): name for name, tensor in model.state_dict().items()}
    saved = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return model, {names[tensor.data_ptr()]: name for name, tensor in saved.items()}


def load(
    source: str,
    overrides: Sequence[str] = (),
    *,
    language: str | None = None,
    task: str = "transcribe",
    lora: Lora | None = None,
    seed: int = 0,
) -> SpeechModel:
    """Loads a Whisper from a folder or the hub. Each override is key=value, for its config."""
    for key, _, _ in (override.partition("=") for override in overrides):
        if lora is not None and key in _BASE_KEYS:
            raise ExportError(
                f"++{key} changes the base model, but a run with LoRA saves only the adapter, which is loaded onto "
                f"{source} as it is. Leave out that key, or the LoRA options."
            )
    config = huggingface.load_config(source, "whisper", overrides)
    tokenizer = huggingface.from_pretrained(transformers.AutoTokenizer, source, "tokenizer")
    extractor = huggingface.from_pretrained(transformers.AutoFeatureExtractor, source, "feature extractor")
    if lora is None:  # an adapter can neither train nor save the rows of new tokens
        config.vocab_size = max(config.vocab_size, max(tokenizer.get_vocab().values()) + 1)
    vocabulary = huggingface.Vocabulary(huggingface.tokens_of(tokenizer, config.vocab_size), _VOCABULARY_LAYERS)
    torch.manual_seed(seed)
    model, notes = huggingface.load_model(
        transformers.WhisperForConditionalGeneration, source, config, overrides, vocabulary
    )
    model.model.encoder.embed_positions.requires_grad_(False)  # fixed sinusoids, which loading can unfreeze
    settings, prompt = (
        huggingface.describe_config(model.config)["config"],
        describe_prompt(source, tokenizer, model, language, task),
    )
    savers = [transformers.WhisperProcessor(extractor, tokenizer).save_pretrained, extractor.save_pretrained]
    savers.append(model.generation_config.save_pretrained)
    decoder = decoder_of(model, tokenizer.eos_token_id)
    if lora is None:
        toolkit = Transformers(settings, "model.safetensors", huggingface.untied_names(model))
        savers.append(model.config.save_pretrained)
    else:
        model, names = _with_lora(model, lora)
        toolkit = Transformers(settings, "adapter_model.safetensors", names)
        savers.append(dataclasses.replace(model.peft_config["default"], inference_mode=True).save_pretrained)
    batches = BatchMaker(
        config.num_mel_bins,
        range(config.vocab_size),
        huggingface.IGNORED_LABEL,
        fixed_frames=2 * config.max_source_positions,
    )
    description = Description(
        frontends.hugging_face(extractor),
        tokenizers.hugging_face(tokenizer),
        decoder=decoder,
        blank_id=None,
        pad_id=huggingface.IGNORED_LABEL,
        suffix_ids=[tokenizer.eos_token_id],
        vocab_size=config.vocab_size,
        name=transformers.WhisperForConditionalGeneration.__name__,
        learning_rate=1e-5 if lora is None else None,
        ignore_case_and_punctuation=True,
        toolkit=toolkit,
        **prompt,
    )
    files, stand_ins = huggingface.saved_files(*savers), span_masks.stand_ins_for(model)
    return SpeechModel(model, _step, batches, description, files, stand_ins=stand_ins, notes=notes)
