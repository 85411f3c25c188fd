"""Reads a FunASR config or model folder as FunASR's trainer does, and finds the files that it names."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from funasr.download.download_model_from_hub import download_model
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import ExportError, summarise

Config = dict[str, Any]

_CARRIED_FILES = {  # under the names that FunASR looks for in a model folder
    "tokenizer_conf.token_list": "tokens.json",
    "tokenizer_conf.seg_dict": "seg_dict",
    "tokenizer_conf.seg_dict_file": "seg_dict",
    "tokenizer_conf.bpemodel": "bpe.model",
    "tokenizer_conf.non_linguistic_symbols": "non_linguistic_symbols.txt",
    "frontend_conf.cmvn_file": "am.mvn",
}


def _with_overrides(source: Path, overrides: Sequence[str]) -> Config:
    try:
        config = OmegaConf.create({"model": str(source)}) if source.is_dir() else OmegaConf.load(source)
        if not OmegaConf.is_dict(config):
            raise ExportError(f"{source} is not a FunASR config. It must be a mapping with 'model' and 'model_conf'.")
        config.merge_with_dotlist(list(overrides))
        return OmegaConf.to_container(config, resolve=True)
    except OSError as error:
        raise ExportError(
            f"Cannot read {source}: {error.strerror or error}. Name a config or a model folder."
        ) from error
    except (yaml.YAMLError, UnicodeDecodeError, OmegaConfBaseException) as error:
        raise ExportError(f"Cannot read {source} with its overrides: {' '.join(str(error).split())}") from error


def _from_folder(config: Config, source: Path) -> Config:
    """A config without model_conf names a pretrained model, and changes that model's own config."""
    folder = Path(str(config["model"])).resolve()
    if not folder.is_dir():
        raise ExportError(
            f"{source} has no model_conf, so its model '{config['model']}' must be a folder, and there is none. "
            "Download the model, and add ++model=FOLDER."
        )
    if not (folder / "config.yaml").is_file() and not (folder / "configuration.json").is_file():
        raise ExportError(f"{folder} is not a FunASR model folder: it has no config.yaml or configuration.json.")
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        resolved = download_model(**config | {"model": str(folder), "hub": "ms"})  # a folder is only read
    except Exception as error:
        raise ExportError(
            f"FunASR cannot read the model folder {folder}: {summarise(error)}. It needs config.yaml and model.pt."
        ) from error
    finally:
        logging.disable(disabled)
    if "init_param" in config:  # FunASR would fall back on the folder's weights if this file were missing
        resolved["init_param"] = config["init_param"]
    if not resolved.get("init_param") or "model_conf" not in resolved:
        raise ExportError(f"{folder} lacks its weights or its config. Download it again, or add ++init_param=FILE.")
    resolved["model_path"] = str(folder)
    return {key: value for key, value in resolved.items() if key not in ("hub", "config")}


def read_config(source: Path, overrides: Sequence[str]) -> Config:
    """Gives the whole config. Each override is key=value, with dots in the key. model_path is the model's folder."""
    config = _with_overrides(source, overrides)
    if not isinstance(config.get("model"), str):
        raise ExportError(f"{source} has no 'model'. Add one, such as ++model=Paraformer.")
    if config.get("trust_remote_code"):
        raise ExportError(
            "trust_remote_code is on, and the command runs no code from a model folder. Add ++trust_remote_code=false "
            "to use FunASR's own class, or build the model in Python and call etude_export.export."
        )
    for key, options in config.items():
        if str(key).endswith("_conf") and not isinstance(options, dict | None):
            raise ExportError(f"{key} must be a mapping of options, and is {options}.")
    if "model_conf" not in config:
        config = _from_folder(config, source)
    else:
        config.pop("model_path", None)
    weights = config.get("init_param")
    if weights is not None and not Path(str(weights)).is_file():
        raise ExportError(f"init_param names {weights}, which is not a file. Correct it, or add ++init_param=null.")
    return config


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
