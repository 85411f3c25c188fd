"""The toolkits whose folders etude-asr writes, so that the toolkit loads a run's result."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .errors import ExportError
from .families.secrets import without_secrets


@dataclasses.dataclass(frozen=True)
class FunAsr:
    """A folder for FunASR's AutoModel. The run inherits its settings from `config`."""

    config: Mapping[str, Any]
    file_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The packed file for each dotted key of the config."""
    folder: str | None = None
    """The pretrained model's folder, which a run's config may name as its `model`."""
    unread_keys: Sequence[str] = ()
    """The dotted keys that were left out of the config, since FunASR reads none of them."""
    moved_ids: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Options such as `sos` that have moved with their tokens."""

    def to_json(self) -> dict[str, Any]:
        """Its part of the description."""
        values = dataclasses.asdict(self)
        return {"toolkit": "funasr", "files": values.pop("file_names"), **values}


@dataclasses.dataclass(frozen=True)
class Transformers:
    """A folder for `from_pretrained`. It gets the packed files that `from_pretrained` reads, and the weights."""

    config: Mapping[str, Any]
    """The model's config.json."""
    weights_file: Literal["model.safetensors", "adapter_model.safetensors"] = "model.safetensors"
    weight_names: Mapping[str, str] | None = None
    """The tensors to write, each with its name in that file. By default, all tensors under their own names."""

    def __post_init__(self) -> None:
        if not isinstance(self.config, Mapping):
            raise ExportError(f"config is a {type(self.config).__name__}, but it must be a dict, as to_dict() gives.")

    def to_json(self) -> dict[str, Any]:
        """Its part of the description."""
        return {"toolkit": "transformers", **dataclasses.asdict(self), "config": without_secrets(dict(self.config))}
