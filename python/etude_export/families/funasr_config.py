"""Reads a FunASR config or model folder, and finds the files that it names.

A folder is read as data. FunASR's own reader is not called, since it imports and installs what the folder asks for.
"""

import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import ExportError
from .folders import is_inside
from .secrets import is_secret, without_secrets

Config = dict[str, Any]

_CARRIED_FILES = {  # under the names that FunASR looks for in a model folder
    "tokenizer_conf.token_list": "tokens.json",
    "tokenizer_conf.seg_dict": "seg_dict",
    "tokenizer_conf.seg_dict_file": "seg_dict",
    "tokenizer_conf.bpemodel": "bpe.model",
    "tokenizer_conf.non_linguistic_symbols": "non_linguistic_symbols.txt",
    "frontend_conf.cmvn_file": "am.mvn",
}
_STATS_FILES = ("normalize_conf.stats_file", "model_conf.normalize_conf.stats_file")  # they become buffers
_FOLDER_FILES = [  # what FunASR takes from a folder without configuration.json; the later name wins
    ("init_param", "model.pt"),
    ("tokenizer_conf.token_list", "tokens.txt"),
    ("tokenizer_conf.token_list", "tokens.json"),
    ("tokenizer_conf.seg_dict", "seg_dict"),
    ("tokenizer_conf.bpemodel", "bpe.model"),
    ("frontend_conf.cmvn_file", "am.mvn"),
]

# They let weights stay random, which only the user may allow. In a trained model's config, they are about its start.
_USERS_KEYS = ("excludes", "ignore_init_mismatch")

_PARTS = "model encoder decoder seaco_decoder predictor normalize ctc specaug frontend tokenizer optim scheduler"
_KEPT_KEYS = {
    *(key for part in _PARTS.split() for key in (part, f"{part}_conf")),
    # LLMASR's parts and its decoding, and the sizes of a Whisper.
    *(key for part in ("audio_encoder", "audio_adaptor", "llm") for key in (part, f"{part}_conf")),
    *("prompt", "max_new_tokens", "num_beams", "length_penalty", "dims"),
    # The first weights, and which of them train.
    *("init_param", "scope_map", "excludes", "ignore_init_mismatch", "seed", "freeze_param", "lora_only", "lora_bias"),
    # FunASR hands the keys at the top to the model's constructor, and to its decoding.
    *("ctc_weight", "interctc_weight", "cr_ctc_weight", "lsm_weight", "length_normalized_loss", "share_embedding"),
    *("ignore_id", "blank_id", "sos", "eos", "predictor_weight", "predictor_bias", "sampling_ratio"),
    *("inner_dim", "NO_BIAS", "train_decoder", "seaco_weight", "seaco_lsm_weight", "use_decoder_embedding"),
    *("chunk_size", "encoder_chunk_look_back", "decoder_chunk_look_back", "clas_scale"),
    *("beam_size", "decoding_ctc_weight", "penalty", "nbest", "maxlenratio", "minlenratio", "pred_timestamp"),
    *("language", "use_itn", "text_norm", "ban_emo_unk", "output_timestamp"),
    # Training, with the keys that ESPnet's trainer has at the top.
    *("dataset", "optimizers", "recompute", "graphed", "fp16", "bf16", "max_epoch", "max_update", "patience"),
    *("accum_grad", "grad_clip", "grad_clip_type", "grad_noise", "use_amp", "log_interval", "keep_nbest_models"),
    *("nbest_averaging_interval", "best_model_criterion", "early_stopping_criterion", "val_scheduler_criterion"),
}
# These sections keep their numbers and switches. Text can be a program, an account or a path, so it has to be listed.
_KEPT_TEXT = {
    "dataset_conf": {"batch_type", "batch_sampler", "index_ds", "preprocessor_speech", "preprocessor_text"}
    | {"prompt", "preprocessor_text_conf"},
    "train_conf": {"avg_keep_nbest_models_type", "best_model_criterion", "early_stopping_criterion", "early_stopping"}
    | {"val_scheduler_criterion", "grad_clip_type"},
}

_NO_REFERENCE = re.compile(r"\$\{(?![\w.\[\]-]+\})")  # any interpolation but ${a.b}, such as ${oc.env:HOME}
_RESOLVER = "etude_calls_no_resolver"


def _without_resolvers(value: Any) -> Any:
    """Turns each call of a resolver into a reference to no key, which fails only if the export needs that value."""
    if isinstance(value, dict):
        return {key: _without_resolvers(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_without_resolvers(part) for part in value]
    return f"${{{_RESOLVER}}}" if isinstance(value, str) and _NO_REFERENCE.search(value) else value


def _as_data(config: Any) -> DictConfig:
    return OmegaConf.create(_without_resolvers(without_secrets(OmegaConf.to_container(config, resolve=False))))


def _load(path: Path) -> DictConfig:
    config = OmegaConf.load(path)
    if not OmegaConf.is_dict(config):
        raise ExportError(f"{path} is not a FunASR config. It must be a mapping with 'model' and 'model_conf'.")
    return _as_data(config)


def _listed_files(folder: Path) -> dict[str, Path]:
    """The files of a folder, by the key that each is for."""
    index = folder / "configuration.json"
    if not index.is_file():
        return {key: folder / name for key, name in _FOLDER_FILES if (folder / name).is_file()}
    try:
        listed = json.loads(index.read_bytes())["file_path_metas"]
    except (ValueError, KeyError, TypeError) as error:
        raise ExportError(f"{index} is damaged, or has no file_path_metas. Download it again, or remove it.") from error
    files = {}
    for key in ("config", "init_param", "normalize_conf.stats_file", *_CARRIED_FILES):
        name = listed
        for part in key.split("."):
            name = name.get(part) if isinstance(name, dict) else None
        if isinstance(name, str) and not is_inside((folder / name).parent, folder):
            raise ExportError(f"{index} names {name} for {key}, which is outside its folder. Correct that entry.")
        if isinstance(name, str) and (folder / name).is_file():
            files[key] = folder / name
    return files


def _part_with_keys(settings: Any, keys: Any) -> Any:
    """The part of some settings that has the keys of others, at any depth."""
    if not (isinstance(settings, dict) and isinstance(keys, dict)):
        return settings
    return {key: _part_with_keys(value, keys[key]) for key, value in settings.items() if key in keys}


def _refuse_outside_files(config: Any, given: DictConfig, folder: Path) -> None:
    """These files go into the export, so a folder may name only its own."""
    for key in (*_CARRIED_FILES, *_STATS_FILES):
        named = OmegaConf.select(config, key)
        if key.endswith("seg_dict_file") and isinstance(OmegaConf.select(config, key.removesuffix("_file")), str):
            continue  # it is not read
        is_given = OmegaConf.select(given, key, throw_on_resolution_failure=False)
        if isinstance(named, str) and not (is_inside(named, folder) or is_given):
            raise ExportError(
                f"The model in {folder} has {os.path.realpath(named)} for {key}, which is outside its folder. If that "
                f"file belongs to the model, add ++{key}={named}."
            )


def _refuse_random_start(config: Any, source: Path) -> None:
    """A trained model's own config seldom names the weights that lie beside it."""
    weights = _listed_files(source.parent).get("init_param")
    if weights is not None and not config.get("init_param"):
        raise ExportError(
            f"{source} has no init_param, so the model would start at random and not from {weights}. Name the folder "
            f"{source.parent} in place of its config, or add ++init_param=null."
        )


def _refuse_remote_code(config: Any) -> None:
    if config.get("trust_remote_code"):
        raise ExportError(
            "trust_remote_code is on, and the command runs no code from a model folder. Add ++trust_remote_code=false "
            "to use FunASR's own class, or build the model in Python and call etude_export.export."
        )


def _over_folder(given: DictConfig, folder: Path) -> Any:
    """A config without model_conf names a pretrained model, and changes that model's own config."""
    files = _listed_files(folder)
    path = files.pop("config", folder / "config.yaml")
    if not path.is_file():
        raise ExportError(f"{folder} is not a FunASR model folder: it has no config.yaml.")
    own = _load(path)
    own["init_param"] = None  # in a trained model's config, it names the weights that the training started from
    for key in _USERS_KEYS:
        own.pop(key, None)
    for key, file in files.items():
        OmegaConf.update(own, key, str(file))
    whole: Any = OmegaConf.merge(own, given)
    _refuse_remote_code(whole)
    # The folder's references may see only those of the user's keys that go into the export anyway.
    shared = _as_data(OmegaConf.create(_part_with_keys(_kept_settings(whole), OmegaConf.to_container(given))))
    config = OmegaConf.merge(own, shared, {"model": own.get("model")})
    if not config.get("init_param") or "model_conf" not in config:
        raise ExportError(f"{folder} lacks its weights or its config. Download it again, or add ++init_param=FILE.")
    _refuse_outside_files(config, shared, folder)
    return config


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not re.fullmatch(r"[\d.e+-]{1,12}", value)  # a number may be in quotes


def _resolved(section: DictConfig, key: Any) -> Any:
    value = section[key]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _kept_settings(config: DictConfig) -> Config:
    """The settings that describe the model and how it is trained, with their references resolved."""
    kept = {str(key): _resolved(config, key) for key in config if key in _KEPT_KEYS}
    for name, listed in _KEPT_TEXT.items():
        section = config.get(name)
        if not OmegaConf.is_dict(section):
            continue
        kept[name] = {}
        for key in section:
            try:
                value = _resolved(section, key)
            except OmegaConfBaseException as error:
                if key in listed or _RESOLVER not in str(error):
                    raise
                continue  # the export does without this key, so it need not refuse the resolver
            if key in listed or not _has_text(value):
                kept[name][key] = value
    return kept


def _read(source: Path, overrides: Sequence[str]) -> tuple[Config, Path | None]:
    config = OmegaConf.create({"model": str(source)}) if source.is_dir() else _load(source)
    plain = [override for override in overrides if not is_secret(override.partition("=")[0])]
    config.merge_with_dotlist(plain)
    config, folder = _as_data(config), None
    if not isinstance(config.get("model"), str):
        raise ExportError(f"{source} has no 'model'. Add one, such as ++model=Paraformer.")
    if source.is_file() and any((source.parent / name).exists() for name in ("model.pt", "configuration.json")):
        given = _as_data(OmegaConf.from_dotlist(plain))
        _refuse_outside_files(config, given, source.parent)  # it came with the model
        for key in _USERS_KEYS if source.name == "config.yaml" else ():
            if key not in given:
                config.pop(key, None)
        if source.name == "config.yaml" and "model_conf" in config and "init_param" not in given:
            _refuse_random_start(config, source)
    if source.is_dir() or "model_conf" not in config:
        folder = Path(config["model"]).resolve()
        if not folder.is_dir():
            raise ExportError(
                f"{source} has no model_conf, so its model '{config['model']}' must be a folder, and there is none. "
                "Download the model, and add ++model=FOLDER."
            )
        config = _over_folder(config, folder)
    else:
        _refuse_remote_code(config)
    return _kept_settings(config), folder


def read_config(source: Path, overrides: Sequence[str]) -> tuple[Config, Path | None]:
    """Gives the settings of the model and its training, without secrets, and the model's folder if there is one.

    Each override is key=value, with dots in the key.
    """
    try:
        config, folder = _read(source, overrides)
    except OSError as error:
        raise ExportError(
            f"Cannot read {error.filename or source}: {error.strerror or error}. Name a config or a model folder."
        ) from error
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        mark = error.problem_mark
        place = f", in line {mark.line + 1} of {mark.name}" if mark and mark.buffer is None else ""
        raise ExportError(f"Cannot read {source} with its overrides: {error.problem}{place}.") from None
    except (yaml.YAMLError, UnicodeDecodeError, OmegaConfBaseException) as error:
        if _RESOLVER in str(error):
            raise ExportError(
                f"{getattr(error, 'full_key', 'A key')} in the config of {source} calls a resolver such as oc.env, and "
                "the command runs none. Write the value in its place, or set it with ++key=value."
            ) from None
        raise ExportError(f"Cannot read {source} with its overrides: {' '.join(str(error).split())}") from error
    for key, options in config.items():
        if key.endswith("_conf") and not isinstance(options, dict | None):
            raise ExportError(f"{key} must be a mapping of options, and is {options}.")
        if "${" in str(options):  # FunASR would resolve it when it loads the trained model
            raise ExportError(f"{key} holds '${{' after its references have been resolved. Remove that text.")
    weights = config.get("init_param")
    if weights is not None and not Path(str(weights)).is_file():
        raise ExportError(f"init_param names {weights}, which is not a file. Correct it, or add ++init_param=null.")
    return config, folder


def settings_beside(folder: Path) -> Config:
    """What a folder itself says of its model's tokens, without any of the user's changes."""
    files = _listed_files(folder)
    path = files.pop("config", folder / "config.yaml")
    own = _load(path) if path.is_file() else OmegaConf.create({})
    for key, file in files.items():
        OmegaConf.update(own, key, str(file))
    keys = ("tokenizer", "tokenizer_conf", "model_conf", "sos", "eos", "NO_BIAS")
    return {key: _resolved(own, key) for key in keys if key in own}


def remove_unread_text(config: Config, sections: Sequence[str], words: Collection[str]) -> list[str]:
    """Removes each text whose key is none of the words, since it may be a secret. Gives those keys, with dots."""
    removed = []
    for name in sections:
        options = config.get(name) or {}
        for key in [key for key, value in options.items() if str(key) not in words and _has_text(value)]:
            del options[key]
            removed.append(f"{name}.{key}")
    return removed


def carried_files(config: Config) -> tuple[dict[str, str], dict[str, bytes]]:
    """The files that a trained model's folder needs: the name for each key of the config, and the contents by name."""
    names, contents = {}, {}
    for key, name in _CARRIED_FILES.items():
        section, _, field = key.partition(".")
        value = (config.get(section) or {}).get(field)
        if name in contents:  # FunASR reads seg_dict_file only where there is no seg_dict
            continue
        if isinstance(value, str):
            names[key] = "tokens.txt" if field == "token_list" and value.endswith(".txt") else name
            if field == "token_list" and not value.endswith((".txt", ".json")):
                raise ExportError(f"{key} names {value}, but FunASR reads only a .txt or a .json file. Rename it.")
            try:
                contents[names[key]] = Path(value).read_bytes()
            except OSError as error:
                raise ExportError(
                    f"Cannot read {value}, which {key} names: {error.strerror}. Add ++{key}=FILE."
                ) from error
        elif field == "token_list" and value is not None:
            names[key], contents[name] = name, json.dumps(value, ensure_ascii=False).encode()
    return names, contents
