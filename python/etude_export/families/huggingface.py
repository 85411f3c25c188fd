"""What Hugging Face's families share: loading with changed settings, and the files that from_pretrained reads."""

import contextlib
import copy
import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import ExportError, summarise
from . import weights
from .folders import is_inside
from .secrets import without_secrets

IGNORED_LABEL = -100
_LOADING_KEYS = ("excludes", "ignore_init_mismatch")  # overrides that are not for the config


def from_pretrained(kind: Any, source: str, what: str, **options: Any) -> Any:
    """Loads one part of a model, from a folder or by its name on the hub. No code that comes with it is run."""
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:
        raise ExportError(
            f"Cannot load the {what} of {source}: {summarise(error)}\nName a model on the hub, or a folder that "
            "save_pretrained wrote for both the model and its processor."
        ) from error


def refuse_outside_links(source: str) -> None:
    """transformers reads a folder's files as text, and writes them again into what the export packs."""
    folder = Path(source)
    for pattern in ("*.json", "*.txt", "*.jinja", "additional_chat_templates/*"):
        for path in sorted(folder.glob(pattern)):
            if not is_inside(path, folder):
                raise ExportError(
                    f"{path} is a link to {os.path.realpath(path)}, which is outside its folder. If that file belongs "
                    "to the model, put a copy in the link's place."
                )


def _refuse_adapter(source: str) -> None:
    """transformers would wrap the layers and freeze them all, and the trained weights would not load again."""
    with contextlib.suppress(OSError, ValueError):  # loading the config says what is wrong with such a name
        if transformers.utils.find_adapter_config_file(source) is not None:
            raise ExportError(
                f"{source} holds a LoRA adapter. Merge the adapter into its base model with peft's merge_and_unload, "
                "save that model and its processor to a new folder, and export that folder."
            )


def _override(config: Any, source: str, key: str, text: str) -> None:
    """A dotted key is one of a part's config, as in encoder_config.layerdrop."""
    *parts, name = key.split(".")
    for part in parts:
        config = getattr(config, part, None)
    if not isinstance(config, transformers.PretrainedConfig) or name not in config.to_dict():
        raise ExportError(f"The config of {source} has no '{key}'. Its config.json lists the keys.")
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        value = text
    old = getattr(config, name)
    if isinstance(old, float) and type(value) is int:
        value = float(value)
    if old is not None and value is not None and type(value) is not type(old) and not isinstance(old, tuple):
        present = json.dumps(old, default=str)
        raise ExportError(f"'{key}' cannot be {text}. Give a value like its present one, {present}.")
    setattr(config, name, value)


def load_config(source: str, model_type: str | Sequence[str] | None, overrides: Sequence[str]) -> Any:
    """The config of a model of such a type. Each override is key=value, with a value in JSON or a bare word."""
    types = [model_type] if isinstance(model_type, str) else model_type
    refuse_outside_links(source)
    _refuse_adapter(source)
    config = from_pretrained(transformers.AutoConfig, source, "config")
    if types is not None and config.model_type not in types:
        raise ExportError(
            f"{source} is a {config.model_type} model, and not {' or '.join(types)}. For a family that has no "
            "command, build the model in Python and call etude_export.export."
        )
    if getattr(config, "quantization_config", None) is not None:
        raise ExportError(
            f"{source} is quantized, and transformers may fetch and run a kernel for that. Name the model in floating "
            "point that it was made from."
        )
    for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        if part._attn_implementation not in ("eager", "sdpa"):
            part._attn_implementation = None  # any other may name a kernel on the hub, which transformers would run
    for override in overrides:
        key, _, text = override.partition("=")
        if key not in _LOADING_KEYS:
            _override(config, source, key, text)
    return config


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The tokens of the model to train."""

    tokens: Sequence[str]
    layers: Sequence[str]
    """The tensors that have a row for each token."""
    rows: weights.Rows | None = None
    """Where each token is in the pretrained weights. By default, any new tokens are at the end."""


def tokens_of(tokenizer: Any, size: int) -> list[str]:
    """The text of each id up to `size`. An output layer may be wider than its tokenizer."""
    known = {value: token for token, value in tokenizer.get_vocab().items()}
    return [known.get(value, f"<unused {value}>") for value in range(size)]


def _load_fitting(kind: Any, source: str, config: Any) -> tuple[Any, set[str], dict[str, Sequence[int]]]:
    """The model, the tensors that the file lacks, and the file's shape for each tensor that has another."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its own report advises options that this command does not have
    try:
        options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
        model, found = from_pretrained(kind, source, "weights", config=config, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    return model, set(found["missing_keys"]), {name: shape for name, shape, _ in found["mismatched_keys"]}


def load_whole(kind: Any, source: str, config: Any) -> Any:
    """A model that has every tensor from its file."""
    model, missing, shapes = _load_fitting(kind, source, config)
    if unfit := sorted({*missing, *shapes}):
        raise ExportError(f"The weights of {source} have no {unfit[0]} that fits its config. Download it again.")
    return model


def _with_vocabulary(
    kind: Any, source: str, config: Any, vocabulary: Vocabulary
) -> tuple[Any, set[str], dict[str, Sequence[int]], list[str]]:
    """As _load_fitting, but known tokens keep their rows. It also gives the report's line about the tokens."""
    model, missing, shapes = _load_fitting(kind, source, config)
    size = next((shapes[name][0] for name in vocabulary.layers if name in shapes), config.vocab_size)
    rows = vocabulary.rows or weights.appended_rows(config.vocab_size, size)
    rows = [row if row is not None and row < size else None for row in rows]
    is_cut = vocabulary.rows is None and size > config.vocab_size  # nothing says which tokens have gone
    if rows == list(range(size)) or is_cut or vocabulary.layers[0] in missing:
        return model, missing, shapes, []
    pretrained_config = copy.deepcopy(config)
    pretrained_config.update({"vocab_size": size, "pad_token_id": 0})
    pretrained, _, other_shapes = _load_fitting(kind, source, pretrained_config)
    with torch.no_grad():
        for name in set(vocabulary.layers) - missing - set(other_shapes):
            model.get_parameter(name).copy_(weights.move_rows(pretrained.get_parameter(name), rows))
            shapes.pop(name, None)
    return model, missing, shapes, [weights.describe_rows(vocabulary.tokens, rows)]


def load_model(
    kind: Any, source: str, config: Any, overrides: Sequence[str], vocabulary: Vocabulary, optional: Sequence[str] = ()
) -> tuple[Any, list[str]]:
    """Gives the model, and the report's lines about its weights. The file may lack the `optional` tensors."""
    given = dict(override.partition("=")[::2] for override in overrides)
    excludes = tuple(filter(None, (part.strip() for part in given.get("excludes", "").strip("[]").split(","))))
    model, missing, shapes, notes = _with_vocabulary(kind, source, config, vocabulary)
    state = model.state_dict()
    if unknown := [part for part in excludes if not any(name.startswith(part) for name in state)]:
        raise ExportError(
            f"excludes has '{unknown[0]}', and no tensor's name starts so. Name a part such as {next(iter(state))}."
        )
    excluded = {name for name in state if name.startswith(excludes)}
    if excluded:
        fresh = kind(config).state_dict()
        model.load_state_dict({name: fresh[name] for name in excluded}, strict=False)
    unfit = {name: f"{name} is not in the file" for name in sorted(missing - excluded - set(optional))}
    unfit |= {name: weights.misfit(name, shapes[name], state[name].shape) for name in sorted(set(shapes) - excluded)}
    loaded = len(set(state) - missing - set(shapes) - excluded)
    notes += weights.check_fit(source, unfit, loaded, given.get("ignore_init_mismatch", "").lower() == "true")
    if vocabulary.layers[0] in missing - set(unfit):
        notes.append("  tokens:  all are new, since the weights have no output layer")
    return model, [f"  weights: {loaded} of {len(state)} tensors from {source}", *notes]


def saved_files(*savers: Callable[[str], Any]) -> dict[str, bytes]:
    """The files that some save_pretrained methods write, without the secrets in their settings."""
    with tempfile.TemporaryDirectory() as folder:
        for save in savers:
            save(folder)
        for path in Path(folder).glob("*config.json"):
            settings = json.loads(path.read_bytes())
            if without_secrets(settings) != settings:
                path.write_text(json.dumps(without_secrets(settings), indent=2))
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}


def untied_names(model: torch.nn.Module) -> dict[str, str]:
    """The names for model.safetensors, which holds a tied weight only under its first name."""
    first: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), name)
    return {name: name for name in first.values()}


def describe_config(config: Any) -> dict[str, Any]:
    """The part of the description that comes from the config."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return {"vocab_size": config.vocab_size, "config": without_secrets(settings)}
