"""What Hugging Face's families share: loading with changed settings, and the files that from_pretrained reads."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import ExportError, summarise
from .folders import is_inside
from .secrets import without_secrets
from .speech import refuse_options

IGNORED_LABEL = -100


def from_pretrained(kind: Any, source: str, what: str, **options: Any) -> Any:
    """Loads one part of a model, from a folder or by its name on the hub. No code that comes with it is run."""
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:
        raise ExportError(
            f"Cannot load the {what} of {source}: {summarise(error)}\nName a model on the hub, or a folder that "
            "save_pretrained wrote for both the model and its processor."
        ) from error


def _refuse_outside_links(folder: Path) -> None:
    """transformers reads these files as text, and writes them again into what the export packs."""
    for pattern in ("*.json", "*.txt", "*.jinja", "additional_chat_templates/*"):
        for path in sorted(folder.glob(pattern)):
            if not is_inside(path, folder):
                raise ExportError(
                    f"{path} is a link to {os.path.realpath(path)}, which is outside its folder. If that file belongs "
                    "to the model, put a copy in the link's place."
                )


def load_config(source: str, model_type: str, overrides: Sequence[str]) -> Any:
    """The model's config. Each override is key=value, with a value in JSON or a bare word."""
    if os.path.isdir(source):
        _refuse_outside_links(Path(source))
    config = from_pretrained(transformers.AutoConfig, source, "config")
    if config.model_type != model_type:
        raise ExportError(
            f"{source} is a {config.model_type} model, and not {model_type}. For a family that has no command, build "
            "the model in Python and call etude_export.export."
        )
    if getattr(config, "quantization_config", None) is not None:
        raise ExportError(
            f"{source} is quantized, and transformers may fetch and run a kernel for that. Name the model in floating "
            "point that it was made from."
        )
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None  # any other may name a kernel on the hub, which transformers would run
    for override in overrides:
        key, _, text = override.partition("=")
        if key not in config.to_dict():
            raise ExportError(f"The config of {source} has no '{key}'. Its config.json lists the keys.")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        old = getattr(config, key)
        if isinstance(old, float) and type(value) is int:
            value = float(value)
        if old is not None and value is not None and type(value) is not type(old) and not isinstance(old, tuple):
            raise ExportError(f"'{key}' cannot be {text}. Give a value like its present one, {json.dumps(old)}.")
        setattr(config, key, value)
    return config


def refuse_random_options(config: Any, layer_drops: Sequence[str]) -> None:
    """Raises if layer drop or the masking inside the model is on."""
    refused = [
        (key, getattr(config, key), "whether a layer runs would depend on a random number", "0")
        for key in layer_drops
        if getattr(config, key) > 0
    ]
    if config.apply_spec_augment and (config.mask_time_prob > 0 or config.mask_feature_prob > 0):
        refused.append(("apply_spec_augment", "true", "its masks are drawn with numpy", "false"))
    refuse_options(refused)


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
    """The part of the recipe that comes from the config."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return {"vocab_size": config.vocab_size, "config": without_secrets(settings)}
