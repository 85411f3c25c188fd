"""FunASR's Paraformers, SenseVoice, and hybrid CTC and attention models."""

import copy
import inspect
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from funasr import AutoModel
from funasr.models.bicif_paraformer.model import BiCifParaformer
from funasr.models.contextual_paraformer.model import ContextualParaformer
from funasr.models.lora.utils import mark_only_lora_as_trainable
from funasr.models.paraformer.model import Paraformer
from funasr.models.paraformer_streaming.model import ParaformerStreaming
from funasr.models.seaco_paraformer.model import SeacoParaformer
from funasr.models.sense_voice.model import SenseVoiceSmall
from funasr.models.transformer.model import Transformer
from funasr.models.transformer.utils import subsampling
from funasr.register import tables
from torch import Tensor

from ..description import Description, Frontend, Tokenizer
from ..errors import ExportError, summarise
from ..toolkits import FunAsr
from . import bicif_paraformer, contextual_paraformer, paraformer_streaming, seaco_paraformer
from .funasr_config import Config, carried_files, read_config, remove_unread_text
from .funasr_decoders import decoder_of
from .funasr_family import Family
from .funasr_stand_ins import stand_ins_for
from .funasr_weights import load_weights
from .speech import Alignment, BatchMaker, SpeechModel, fewest_frames, refuse_options

_PARTS = ("encoder", "decoder", "seaco_decoder", "predictor", "normalize", "specaug", "frontend", "tokenizer")
# Classes in FunASR's other modules download models, compile kernels, or evaluate their options as Python.
_PLAIN_MODULES = (
    *(f"funasr.models.{name}." for name in ("transformer", "conformer", "branchformer", "e_branchformer", "sa_asr")),
    *(f"funasr.models.{name}." for name in ("sanm", "scama", "paraformer", "e_paraformer", "bicif_paraformer")),
    *(f"funasr.models.{name}." for name in ("paraformer_v2_community", "sense_voice.model", "normalize", "specaug")),
    "funasr.models.contextual_paraformer.decoder.",
    *(f"funasr.{name}." for name in ("frontends.wav_frontend", "tokenizer.char_tokenizer")),
    "funasr.tokenizer.sentencepiece_tokenizer.",
)
_SENSE_VOICE_TAGS = 4  # language, emotion, event and style


def _known_classes(part: str) -> dict[str, Any]:
    classes: dict[str, Any] = getattr(tables, f"{part.removeprefix('seaco_')}_classes", {})
    return classes


def _family_of(kind: Any) -> Family | None:
    """A class is known by its forward, which computes the loss."""
    families = {
        Paraformer.forward: Family(),
        Transformer.forward: Family(),
        SenseVoiceSmall.forward: Family(ctc=_sense_voice_ctc),
        BiCifParaformer.forward: bicif_paraformer.FAMILY,
        ContextualParaformer.forward: contextual_paraformer.FAMILY,
        ParaformerStreaming.forward: paraformer_streaming.FAMILY,
        SeacoParaformer.forward: seaco_paraformer.FAMILY,
    }
    return families.get(getattr(kind, "forward", None))


def plain_classes(part: str) -> list[str]:
    """The names of the classes that the command builds for the model, or for one of its parts."""
    known = _known_classes(part)
    if part == "model":
        return sorted(name for name, kind in known.items() if _family_of(kind))
    return sorted(name for name, kind in known.items() if f"{kind.__module__}.".startswith(_PLAIN_MODULES))


def _covered_family(config: Config) -> Family:
    family = _family_of(_known_classes("model").get(config["model"]))
    if family is None:
        raise ExportError(
            f"model is {config['model']}, and the command covers {', '.join(plain_classes('model'))}. For another, "
            "build it in Python and call etude_export.export."
        )
    return family


def _refuse_unknown_classes(config: Config) -> None:
    for part in _PARTS:
        known, plain = _known_classes(part), plain_classes(part)
        name = config.get(part, (config["model_conf"] or {}).get(part))  # the model's constructor gets either
        if name is not None and str(name) not in known:
            raise ExportError(f"{part} is {name}, which FunASR lacks. Choose from {', '.join(plain)}.")
        if name is not None and name not in plain:
            raise ExportError(
                f"{part} is {name}, and the command builds only classes that are known to run and fetch nothing. "
                f"Choose from {', '.join(plain)}, or build the model in Python and call etude_export.export."
            )
    for part in ("encoder", "frontend", "tokenizer"):
        if config.get(part) is None:
            raise ExportError(f"The config has no {part}, and FunASR needs one to size the model. Add ++{part}=NAME.")
    options = config.get("tokenizer_conf") or {}
    if config["tokenizer"] == "CharTokenizer" and not options.get("token_list"):
        raise ExportError("The config has no list of tokens. Add ++tokenizer_conf.token_list=FILE.")


def _refuse_options(config: Config, family: Family) -> None:
    refused = []
    augments = "it needs SpecAugment inside the model, and etude's data set applies that"
    for key, works, reason in [
        ("model_conf.cr_ctc_weight", 0, augments),
        ("cr_ctc_weight", 0, augments),  # FunASR passes top-level keys to the model too
        ("ctc_conf.ctc_type", "builtin", "C++ has only PyTorch's own CTC loss"),
        ("ctc_conf.reduce", True, "the loss must be one number"),
        ("fp16", False, "the weights stay in float32, and train_conf.use_fp16 gives mixed precision"),
        ("bf16", False, "the weights stay in float32, and train_conf.use_bf16 gives mixed precision"),
        *family.fixed,
    ]:
        section, _, field = key.rpartition(".")
        value = (config.get(section) or {} if section else config).get(field, works)
        if any(each != works for each in (value if isinstance(value, list) else [value])):
            refused.append((key, value, reason, works if isinstance(works, str) else str(works).lower()))
    refuse_options(refused)


def _build(config: Config) -> tuple[torch.nn.Module, int]:
    """Gives the model, with random weights, and the width of its input."""
    settings = copy.deepcopy(config) | {"device": "cpu", "ncpu": torch.get_num_threads(), "init_param": None}
    try:
        model, built = AutoModel.build_model(**settings | {"model_conf": settings["model_conf"] or {}})
    except Exception as error:
        raise ExportError(f"FunASR cannot build the {config['model']} of this config: {summarise(error)}") from error
    if config.get("lora_only"):
        mark_only_lora_as_trainable(model, bias=config.get("lora_bias", "none"))
    model.specaug = None  # etude's data set applies it
    return model, built["input_size"]


def _sense_voice_ctc(model: SenseVoiceSmall, speech: Tensor, speech_lengths: Tensor) -> dict[str, Tensor]:
    """The frames of the transcript, with the queries that FunASR's inference uses by default."""
    if model.normalize is not None:
        speech, speech_lengths = model.normalize(speech.clone(), speech_lengths)
    queries = model.embed(speech_lengths.new_tensor([model.lid_dict["auto"], 1, 2, model.textnorm_dict["woitn"]]))
    inputs = torch.cat([queries.expand(speech.size(0), -1, -1), speech], 1)
    states, frames = model.encoder(inputs, speech_lengths + _SENSE_VOICE_TAGS)
    return {
        "log_probs": model.ctc.log_softmax(states[:, _SENSE_VOICE_TAGS:]),
        "frames": frames.long() - _SENSE_VOICE_TAGS,
    }


def _sense_voice_prefixes(model: SenseVoiceSmall) -> list[list[int]]:
    languages, styles = list(model.lid_int_dict), list(model.textnorm_int_dict)
    if model.vocab_size <= max(styles):
        raise ExportError(
            f"The tokenizer has {model.vocab_size} tokens, but SenseVoiceSmall has its tags at fixed ids up to "
            f"{max(styles)}. Give it SenseVoice's own, with ++tokenizer_conf.bpemodel=FILE."
        )
    emotion = model.emo_dict["neutral"]
    return [[language, emotion, emotion, styles[row % 2]] for row, language in enumerate([*languages[:2], 1])]


def _alignment(model: Any, input_size: int) -> Alignment:
    """Measures the encoder's input layer, which does all the subsampling."""
    layer: Any = getattr(model.encoder, "embed", None)

    def steps_of(frames: int) -> int:
        try:
            with torch.no_grad():
                return int(layer(torch.zeros(1, frames, input_size), torch.ones(1, 1, frames).bool())[1].sum())
        except RuntimeError:  # fewer frames than a kernel
            if frames > 1000:
                raise
            return 0

    is_paraformer = isinstance(model, Paraformer)
    return Alignment(
        *fewest_frames(steps_of) if type(layer).__module__ == subsampling.__name__ else (1, 1),
        ctc=model.ctc is not None,
        fires=is_paraformer,
        extra_tokens=int(is_paraformer and model.predictor_bias == 1),
        tags=_SENSE_VOICE_TAGS if isinstance(model, SenseVoiceSmall) else 0,
    )


def _words_in_code(model: torch.nn.Module, config: Config) -> set[str]:
    """Every word in the source of the model's classes, and so every option that they can read."""
    kinds = {type(module) for module in model.modules()}
    kinds |= {_known_classes(part)[config[part]] for part in _PARTS if config.get(part) is not None}
    modules = {inspect.getmodule(base) for kind in kinds for base in kind.__mro__}
    sources = (inspect.getsource(module) for module in modules if module and module.__name__.startswith("funasr."))
    return {word for source in sources for word in re.findall(r"\w+", source)}


def load(source: str | os.PathLike[str], overrides: Sequence[str] = ()) -> SpeechModel:
    """Builds the model of a config or a model folder. Each override is key=value, as FunASR takes them after ++."""
    config, folder = read_config(Path(source), overrides)
    if config["model"] == "LLMASR":
        from . import llm_asr  # which needs transformers

        return llm_asr.load(config)
    names, files = carried_files(config)
    family = _covered_family(config)
    _refuse_unknown_classes(config)
    _refuse_options(config, family)
    model, input_size = _build(config)
    is_sense_voice = isinstance(model, SenseVoiceSmall)
    if not is_sense_voice and model.decoder is None:
        raise ExportError(
            f"FunASR cannot train a {config['model']} without its decoder. Name a decoder, and keep "
            "model_conf.ctc_weight under 1."
        )
    notes, moved_ids = load_weights(model, config, folder)
    family.prepare(model, config)
    sections = [f"{part}_conf" for part in ("model", "ctc", *_PARTS)]
    unread = remove_unread_text(config, sections, _words_in_code(model, config))
    tokens = [token for token in range(1, model.vocab_size) if token != model.blank_id]
    prefixes = _sense_voice_prefixes(model) if is_sense_voice else [[]]
    alignment = _alignment(model, input_size)
    description = Description(
        Frontend(config["frontend"], input_size, config.get("frontend_conf") or {}),
        Tokenizer(config["tokenizer"], model.vocab_size, config.get("tokenizer_conf") or {}),
        ctc=None if model.ctc is None else family.ctc,
        decoder=None
        if is_sense_voice
        else decoder_of(model, config, alignment.stride > 1, family.encode, family.decode),
        blank_id=model.blank_id,
        pad_id=model.ignore_id,
        alignment=alignment,
        inputs=family.inputs(model),
        name=config["model"],
        pretrained=config.get("init_param") is not None,
        toolkit=FunAsr(config, names, None if folder is None else str(folder), unread, moved_ids),
    )
    return SpeechModel(
        model,
        family.step,
        BatchMaker(input_size, tokens, model.ignore_id, prefixes=prefixes),
        description,
        files=files,
        stand_ins={**stand_ins_for(model), **family.stand_ins(model)},
        notes=notes,
    )
