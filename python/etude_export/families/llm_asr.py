"""FunASR's LLMASR: Whisper's encoder, a projector, and a language model of Hugging Face's, with or without LoRA."""

import dataclasses
import json
import string
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from .. import tokenizers
from ..description import Alignment, Description, File, Frontend, Tokenizer, require, require_whole
from ..errors import ExportError, summarise
from ..toolkits import FunAsr
from . import huggingface
from .funasr_config import Config, remove_unread_text
from .llm_asr_encoder import WhisperEncoder, load_encoder, read_tensors
from .llm_asr_model import Projector, SpeechLlm, decoder_of, step
from .speech import BatchMaker, SpeechModel

_TEMPLATES = {"AudioLLMVicunaDataset": "USER: {}\n ASSISTANT:", "AudioLLMQwenAudioDataset": "{}"}
_PUNCTUATION = string.punctuation + "。？！，、；：“”‘’（）《》【】…—～·"  # noqa: RUF001
_CHOICES: dict[str, Sequence[Any]] = {  # None stands for a key that is left out
    "audio_encoder_conf.hub": ("ms", "hf"),
    "audio_adaptor": ("Linear",),
    "llm_conf.hub": ("hf", None),
    "frontend": ("WhisperFrontend",),
    "frontend_conf.fs": (16000, None),
    "frontend_conf.filters_path": (None,),
    "tokenizer": ("HuggingfaceTokenizer",),
    "dataset": tuple(_TEMPLATES),
    "dataset_conf.preprocessor_text": ("TextPreprocessRemovePunctuation", None),
    "dataset_conf.audio_encoder_downsample_rate": (2, None),
    "scope_map": (None,),
    "excludes": (None,),
    "fp16": (False, None),
    "bf16": (False, None),
}
_LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": ["q_proj", "v_proj"]}
_SECTIONS = [f"{part}_conf" for part in ("model", "audio_encoder", "audio_adaptor", "llm", "frontend", "tokenizer")]
_READ_TEXT = ("hub", "init_param_path", "lora_conf", "whisper_model")


@dataclasses.dataclass(frozen=True)
class _LlmAsr(FunAsr):
    adapter_names: Mapping[str, str] | None = None
    """Each tensor of a LoRA adapter, with its name in adapter_model.safetensors."""
    base_tensors: Sequence[str] = ()
    """The frozen tensors that the config's own models have, which a run's model.pt therefore leaves out."""

    def to_json(self) -> dict[str, Any]:
        values = super().to_json() | {"toolkit": "funasr_llm"}
        names = values.pop("adapter_names")
        return values | ({"weights_file": "adapter_model.safetensors", "weight_names": names} if names else {})


def _value(config: Config, key: str, default: Any = None) -> Any:
    section, _, field = key.rpartition(".")
    value = (config.get(section) or {} if section else config).get(field)
    return default if value is None else value


def _source(config: Config, key: str) -> str:
    source = _value(config, key)
    require(key, source, isinstance(source, str), "a model's folder or name")
    return str(source)


def _number(config: Config, key: str, default: int | None = None) -> int:
    require_whole(key, _value(config, key, default), 1, 1 << 20)
    return int(_value(config, key, default))


def _load_llm(source: str) -> Any:
    config = huggingface.load_config(source, None, [])
    config._attn_implementation = "sdpa"  # which is causal without a mask
    if getattr(config, "sliding_window", None):
        raise ExportError(f"{source} attends within a sliding window. Name a model that does not, such as a Qwen2.")
    return huggingface.load_whole(transformers.AutoModelForCausalLM, source, config)


def _require_plain_layers(model: SpeechLlm, source: str) -> None:
    """The graphs call the language model's layers one by one, so it must do nothing else between them."""
    advice = "Name a model that is built as Llama is, such as a SmolLM2 or a Qwen."
    try:
        with torch.no_grad():
            x = model.eval().llm.model.embed_tokens(model.prompt.repeat(1, 2))
            ours, theirs = model.logits_of(model.run_layers(x)), model.llm(model.prompt.repeat(1, 2)).logits
    except Exception as error:
        raise ExportError(
            f"The layers of {source} cannot be called one by one: {summarise(error)}\n{advice}"
        ) from error
    if not torch.allclose(ours, theirs, atol=1e-3):
        raise ExportError(f"{source} gives other logits than its layers do one by one. {advice}")


def _add_lora(llm: Any, options: Any, source: str) -> tuple[dict[str, str], dict[str, bytes]]:
    """Gives the adapter's names and its settings. The layers get the names that they have once FunASR loads it."""
    import peft

    is_known = isinstance(options, dict) and options.keys() <= _LORA.keys()
    require("llm_conf.lora_conf", options, is_known, f"a mapping with some of {', '.join(_LORA)}")
    try:
        settings = peft.LoraConfig(**_LORA | options, task_type="CAUSAL_LM", base_model_name_or_path=source)
        peft.inject_adapter_in_model(settings, llm)
    except (ValueError, TypeError) as error:
        raise ExportError(
            f"Cannot add LoRA: {summarise(error)}\nIn llm_conf.lora_conf, r must be positive, and the target_modules "
            "are layers such as q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj."
        ) from error
    trained = [name for name, _ in llm.named_parameters() if ".lora_" in name]
    names = {f"llm.{name}": f"base_model.model.{name.replace('.default', '')}" for name in trained}
    return names, huggingface.saved_files(dataclasses.replace(settings, inference_mode=True).save_pretrained)


def _load_init_param(model: SpeechLlm, path: str) -> set[str]:
    """Gives the tensors that the file has changed. It may lack any, as a run's model.pt lacks the frozen ones."""
    tensors, own = read_tensors(path), model.state_dict()
    # A file from before the adapter has its layers under their plain names.
    names = {name.replace(".base_layer", ""): name for name in own} | {name: name for name in own}
    for name, tensor in tensors.items():
        if name not in names or tensor.shape != own[names[name]].shape:
            raise ExportError(
                f"{path} has {name} of {list(tensor.shape)}, which the model lacks. Use the config that the weights "
                "were trained with."
            )
    changed = {names[name] for name, tensor in tensors.items() if not tensor.float().equal(own[names[name]])}
    model.load_state_dict({names[name]: tensor for name, tensor in tensors.items()}, strict=False)
    places = {own[name].data_ptr() for name in changed}
    return {name for name, tensor in own.items() if tensor.data_ptr() in places}  # with those that are tied to them


def _frontend(config: Config, encoder: WhisperEncoder, is_padded: bool) -> Frontend:
    is_large = _value(config, "frontend_conf.whisper_model") in ("large", "large-v3")
    n_mels = 128 if is_large else _value(config, "frontend_conf.n_mels", 80)
    require("The front end's number of mels", n_mels, n_mels == encoder.n_mels, f"the encoder's {encoder.n_mels}")
    require("The encoder's number of frames", encoder.max_frames, encoder.max_frames == 3000, "the front end's 3000")
    options = {"n_mels": n_mels, "do_pad_trim": is_padded}
    return Frontend("WhisperFrontend", n_mels, options, frames=encoder.max_frames if is_padded else None)


def _transcript_tokenizer(config: Config, tokenizer: Any) -> Tokenizer:
    """FunASR's data set changes a transcript before it is tokenized. Here the tokenizer's normalizers do that."""
    plain = tokenizers.hugging_face(tokenizer)
    settings = json.loads(plain.files["file"].content)
    if (settings.get("decoder") or {}).get("type") != "ByteLevel":
        raise ExportError(
            f"The tokenizer of {tokenizer.name_or_path} is not byte-level BPE, which is the kind that etude reads. "
            "Name a model that has that kind, such as a SmolLM2 or a Qwen."
        )
    removed = _PUNCTUATION if _value(config, "dataset_conf.preprocessor_text") else ""
    stages: list[Any] = [{"type": "Replace", "pattern": {"String": mark}, "content": ""} for mark in removed]
    own = settings.get("normalizer") or {"normalizers": []}
    stages += [{"type": "Lowercase"}, *own.get("normalizers", [own])]
    settings["normalizer"] = {"type": "Sequence", "normalizers": stages}
    return dataclasses.replace(plain, files={"file": File("tokenizer.json", json.dumps(settings).encode())})


def _build(config: Config, prompt: Sequence[int]) -> SpeechLlm:
    encoder = load_encoder(_source(config, "audio_encoder"), _value(config, "audio_encoder_conf.hub"))
    llm = _load_llm(_source(config, "llm_conf.init_param_path"))
    encoder.requires_grad_(not _value(config, "audio_encoder_conf.freeze", True))
    llm.requires_grad_(not _value(config, "llm_conf.freeze", True))
    rate, width = _number(config, "audio_adaptor_conf.downsample_rate"), llm.get_input_embeddings().embedding_dim
    for key, wanted in (("dataset_conf.audio_adaptor_downsample_rate", rate), ("audio_adaptor_conf.llm_dim", width)):
        require(key, _value(config, key), _value(config, key, wanted) == wanted, str(wanted))
    torch.manual_seed(_value(config, "seed", 0))
    projector = Projector(rate, encoder.width, width, _number(config, "audio_adaptor_conf.ffn_dim", 2048))
    return SpeechLlm(encoder, projector, llm, prompt, bool(_value(config, "frontend_conf.do_pad_trim", True)))


def _notes(config: Config, model: SpeechLlm) -> list[str]:
    start = (
        f"the tensors of {config['init_param']} over those" if config.get("init_param") else "the projector is random"
    )
    notes = [f"  weights: {config['audio_encoder']} and {_value(config, 'llm_conf.init_param_path')}; {start}"]
    if config.get("specaug"):
        notes.append("LLMASR never applies its specaug, so neither does a run.")
    if _value(config, "audio_encoder_conf.hub") == "hf" or not model.is_padded:
        notes.append("FunASR itself runs only audio_encoder_conf.hub=ms with do_pad_trim, so decode with etude-asr.")
    return notes


def load(config: Config) -> SpeechModel:
    """Builds the model of a config whose `model` is LLMASR. LoRA has the keys of FunASR's later speech LLMs."""
    for key, choices in _CHOICES.items():
        wanted = " or ".join("left out" if choice is None else str(choice) for choice in choices)
        require(key, _value(config, key), _value(config, key) in choices, f"{wanted} for an LLMASR")
    instruction = str(_value(config, "dataset_conf.prompt", "Transcribe speech to text."))
    # FunASR's inference reads the key at the top, and etude-asr knows a run's prompt by that key.
    stated = _value(config, "prompt", instruction)
    require("prompt", stated, stated == instruction, f"left out, or dataset_conf.prompt, which is {instruction!r}")
    tokens_from = _source(config, "tokenizer_conf.init_param_path")
    huggingface.refuse_outside_links(tokens_from)
    tokenizer = huggingface.from_pretrained(transformers.AutoTokenizer, tokens_from, "tokenizer")
    prompt, end_id = tokenizer.encode(_TEMPLATES[config["dataset"]].format(instruction)), tokenizer.eos_token_id
    require("dataset_conf.prompt", instruction, len(prompt) > 0, "at least one token")
    transcripts, model = _transcript_tokenizer(config, tokenizer), _build(config, prompt)
    size, source = model.llm.get_input_embeddings().num_embeddings, _source(config, "llm_conf.init_param_path")
    require("The tokenizer's size", transcripts.size, transcripts.size <= size, f"at most the {size} of {source}")
    _require_plain_layers(model, source)
    names: dict[str, str] | None = None
    files: dict[str, bytes] = {}
    if _value(config, "llm_conf.use_lora", False):
        names, files = _add_lora(model.llm, _value(config, "llm_conf.lora_conf", {}), source)
    changed = _load_init_param(model, config["init_param"]) if config.get("init_param") else set()
    base = [name for name, x in model.state_dict(keep_vars=True).items() if not x.requires_grad and name not in changed]

    config["prompt"] = instruction
    unread = remove_unread_text(config, _SECTIONS, _READ_TEXT)
    frontend, stride = _frontend(config, model.audio_encoder, model.is_padded), 2 * model.audio_adaptor.rate
    penalty = float(_value(config, "length_penalty", 1))
    description = Description(
        frontend,
        transcripts,
        decoder=decoder_of(model, end_id, _number(config, "max_new_tokens", 200), penalty),
        blank_id=None,
        pad_id=huggingface.IGNORED_LABEL,
        suffix_ids=[end_id],
        vocab_size=size,
        alignment=Alignment(stride - 1, stride),
        name="LLMASR",
        toolkit=_LlmAsr(config, unread_keys=unread, adapter_names=names, base_tensors=base),
    )
    batches = BatchMaker(
        frontend.size,
        range(transcripts.size),
        huggingface.IGNORED_LABEL,
        samples_per_frame=1 + stride // 32,
        fixed_frames=frontend.frames,
    )
    return SpeechModel(model, step, batches, description, files, notes=_notes(config, model))
