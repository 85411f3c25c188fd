"""Writes and reads the .pt2 file: torch.export.save's layout, with several graphs over one set of tensors."""

import dataclasses
import json
import zipfile
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._export.serde import serialize as serde
from torch.export.pt2_archive import PT2ArchiveWriter

from .errors import ExportError

Json = dict[str, Any]
_FILE_PREFIXES = {"weights": "weight_", "constants": "tensor_"}
_STRIDED = 7


def _bytes_of(tensor: Tensor) -> bytes:
    flat = tensor.detach().resolve_conj().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def _tensor_meta(tensor: Tensor) -> Json:
    return {
        "dtype": int(serde._TORCH_TO_SERIALIZE_DTYPE[tensor.dtype]),
        "sizes": [{"as_int": size} for size in tensor.shape],
        "requires_grad": tensor.requires_grad,
        "device": {"type": "cpu", "index": None},
        "strides": [{"as_int": stride} for stride in torch.empty(tensor.shape, device="meta").stride()],
        "storage_offset": {"as_int": 0},
        "layout": _STRIDED,
    }


def check_storable(tensors: Mapping[str, Any]) -> None:
    """Raises unless each value is a dense tensor on the CPU. Anything else would need a pickle."""
    for name, value in tensors.items():
        if type(getattr(value, "data", None)) is not Tensor or value.layout != torch.strided or value.is_quantized:
            raise ExportError(
                f"'{name}' is not a plain dense tensor, so the file cannot hold it. Export the model before it is "
                "quantized or sharded."
            )
        if value.device.type != "cpu":
            raise ExportError(f"'{name}' is on {value.device}. Call model.cpu(): the file runs on any device.")


class _TensorFolder:
    """A folder of raw tensors. A tensor with several names, or in several graphs, is one file."""

    def __init__(self, writer: PT2ArchiveWriter, kind: str) -> None:
        self._writer, self._kind = writer, kind
        self._files: dict[Hashable, str] = {}

    def _file_of(self, tensor: Tensor) -> str:
        key = (tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride())
        if key not in self._files:
            self._files[key] = f"{_FILE_PREFIXES[self._kind]}{len(self._files)}"
            self._writer.write_bytes(f"data/{self._kind}/{self._files[key]}", _bytes_of(tensor))
        return self._files[key]

    def write_index(self, graph: str, tensors: Mapping[str, Tensor]) -> None:
        config = {
            name: {
                "path_name": self._file_of(tensor),
                "is_param": isinstance(tensor, torch.nn.Parameter),
                "use_pickle": False,
                "tensor_meta": _tensor_meta(tensor),
            }
            for name, tensor in tensors.items()
        }
        self._writer.write_string(f"data/{self._kind}/{graph}_{self._kind}_config.json", json.dumps({"config": config}))


@dataclasses.dataclass(frozen=True)
class Archive:
    """The contents of a file."""

    programs: dict[str, Json]
    weights: dict[str, Tensor]
    """The parameters and the persistent buffers."""
    constants: dict[str, dict[str, Tensor]]
    """The other tensors of each graph."""
    metadata: Json
    files: Mapping[str, bytes]

    def write(self, path: Path) -> None:
        """Writes the file."""
        with path.open("wb") as file, PT2ArchiveWriter(file) as writer:
            weights, constants = _TensorFolder(writer, "weights"), _TensorFolder(writer, "constants")
            for name, program in self.programs.items():
                writer.write_string(f"models/{name}.json", json.dumps(program, separators=(",", ":")))
                writer.write_bytes(f"data/sample_inputs/{name}.pt", b"")  # torch.export.load looks for it
                weights.write_index(name, self.weights)
                constants.write_index(name, self.constants[name])
            writer.write_string("extra/etude.json", json.dumps(self.metadata, indent=1, allow_nan=False))
            for name, content in self.files.items():
                writer.write_bytes(f"extra/files/{name}", content)

    @staticmethod
    def read(path: Path) -> "Archive":
        """Reads a file that `write` wrote."""
        with zipfile.ZipFile(path) as archive:
            records = {name.partition("/")[2]: name for name in archive.namelist()}
            loaded: dict[str, Tensor] = {}

            def read(name: str) -> bytes:
                return archive.read(records[name])

            def tensors(graph: str, kind: str) -> dict[str, Tensor]:
                config = json.loads(read(f"data/{kind}/{graph}_{kind}_config.json"))["config"]
                for entry in config.values():
                    if entry["path_name"] not in loaded:
                        loaded[entry["path_name"]] = _tensor_from(read(f"data/{kind}/{entry['path_name']}"), entry)
                return {name: loaded[entry["path_name"]] for name, entry in config.items()}

            def under(folder: str) -> list[str]:
                return [name.removeprefix(folder) for name in records if name.startswith(folder)]

            graphs = [name.removesuffix(".json") for name in under("models/")]
            return Archive(
                programs={name: json.loads(read(f"models/{name}.json")) for name in graphs},
                weights=tensors("model", "weights"),
                constants={name: tensors(name, "constants") for name in graphs},
                metadata=json.loads(read("extra/etude.json")),
                files={name: read(f"extra/files/{name}") for name in under("extra/files/")},
            )


def _tensor_from(content: bytes, entry: Json) -> Tensor:
    meta = entry["tensor_meta"]
    tensor = torch.empty(
        [size["as_int"] for size in meta["sizes"]], dtype=serde._SERIALIZE_TO_TORCH_DTYPE[meta["dtype"]]
    )
    if content:
        tensor.reshape(-1).view(torch.uint8).copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    return torch.nn.Parameter(tensor, meta["requires_grad"]) if entry["is_param"] else tensor
