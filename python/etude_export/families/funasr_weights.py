"""Loads a FunASR model's init_param. FunASR's own loading skips whatever does not fit, and says that all has."""

import contextlib
import functools
import io
import pickle
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from funasr.register import tables
from funasr.train_utils.load_pretrained_model import load_pretrained_model
from torch import Tensor

from ..errors import ExportError, summarise
from . import weights
from .funasr_config import Config, settings_beside

_OUTPUT_LAYERS = ("ctc.ctc_lo", "decoder.output_layer", "hotword_output_layer", "seaco_decoder.output_layer")
_INPUT_LAYERS = ("decoder.embed.0", "encoder.conditioning_layer", "bias_embed", "seaco_decoder.embed.0")
_MARKS = {"sos": 1, "eos": 2, "NO_BIAS": 8377}  # the keys that hold a token's id, with FunASR's defaults


def _neighbours(name: str) -> list[str]:
    """The names that a tensor would have in the next layer of each list, and the name of its LoRA adapter."""
    parts = name.split(".")
    later = [[*parts[:at], str(int(part) + 1), *parts[at + 1 :]] for at, part in enumerate(parts) if part.isdigit()]
    return [".".join(each) for each in (*later, [*parts[:-1], "lora_B"])]


class _Receiver:
    """Takes the model's place in FunASR's loader, and so gets the file's tensors under the model's names.

    It also asks for their neighbours, to find the trained layers and adapters that the model lacks.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        own = model.state_dict()
        self._own = {other: torch.empty(0) for name in own for other in _neighbours(name)} | own
        self.tensors: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._own)

    def load_state_dict(self, state: dict[str, Any], strict: bool) -> None:
        self.tensors = {name: value for name, value in state.items() if value is not self._own[name]}


def _items(value: Any) -> list[str]:
    return value.split(",") if isinstance(value, str) else [str(item) for item in value or []]


def _read(model: torch.nn.Module, config: Config, excludes: list[str]) -> dict[str, Tensor]:
    path, receiver = str(config["init_param"]), _Receiver(model)
    try:
        # FunASR leaves weights_only to PyTorch's default, which a variable in the environment can turn off.
        with (
            mock.patch.object(torch, "load", functools.partial(torch.load, weights_only=True)),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            scopes = _items(config.get("scope_map"))
            load_pretrained_model(path, receiver, ignore_init_mismatch=False, scope_map=scopes, excludes=excludes)
    except pickle.UnpicklingError as error:
        raise ExportError(
            f"{path} is damaged, or holds objects other than tensors, and loading those can run code. Name a file that "
            "has only the state dict, with ++init_param=FILE."
        ) from error
    except Exception as error:
        raise ExportError(f"FunASR cannot read the weights in {path}: {summarise(error)}") from error
    return receiver.tensors


def _vocabulary_dims(model: torch.nn.Module) -> dict[str, int]:
    """The tensors that have an entry for each token, with the dimension of the tokens."""
    dims = {}
    for name, layer in model.named_modules():
        if name in _INPUT_LAYERS and isinstance(layer, torch.nn.Embedding):
            dims[f"{name}.weight"] = 0
        elif name in _OUTPUT_LAYERS:
            dims |= {f"{name}.weight": 0, f"{name}.bias": 0}
        elif name in _INPUT_LAYERS and isinstance(layer, torch.nn.Linear):
            dims[f"{name}.weight"] = 1
    return dims


def _tokens_of(config: Config) -> list[str]:
    """The tokens of a config, as FunASR reads them."""
    options = config.get("tokenizer_conf") or {}
    if config.get("tokenizer") == "SentencepiecesTokenizer":
        pieces = tables.tokenizer_classes["SentencepiecesTokenizer"](bpemodel=options["bpemodel"]).sp
        return [pieces.IdToPiece(index) for index in range(pieces.GetPieceSize())]
    known = {key: options[key] for key in ("token_list", "unk_symbol") if key in options}
    return list(tables.tokenizer_classes["CharTokenizer"](**known).token_list)


def _pretrained_tokens(config: Config, folder: Path | None, size: int) -> tuple[list[str], Config] | None:
    """The tokens that the weights were trained with, and that model's settings, if a folder still has them."""
    for home in filter(None, [Path(config["init_param"]).parent, folder]):
        with contextlib.suppress(Exception):  # a folder need not be a model's
            settings = {"tokenizer": config["tokenizer"]} | settings_beside(home)
            if len(tokens := _tokens_of(settings)) == size:
                return tokens, settings
    return None


def _stated_id(config: Config, key: str) -> Any:
    """FunASR hands the keys at the top to the model too, and they win. None stands for the last token."""
    return config.get(key, (config.get("model_conf") or {}).get(key, _MARKS[key]))


def _move_marks(model: Any, config: Config, before: Config, rows: weights.Rows, size: int) -> dict[str, int]:
    """Keeps sos, eos and NO_BIAS on their tokens, unless the user has set them anew. Gives the changed ids."""
    moved = {}
    for key in (key for key in _MARKS if hasattr(model, key)):
        stated = _stated_id(before, key)
        row = size - 1 if stated is None else stated
        if stated == _stated_id(config, key) and row in rows and rows.index(row) != getattr(model, key):
            moved[key] = rows.index(row)
            setattr(model, key, moved[key])
    if model.ctc is not None and 0 in rows[1:]:
        raise ExportError(
            f"The blank has moved to place {rows.index(0) + 1} of the tokens, but FunASR's CTC takes the first token "
            "for the blank. Put it first."
        )
    return moved


def _fit_vocabulary(
    model: Any, config: Config, folder: Path | None, tensors: dict[str, Tensor]
) -> tuple[list[str], dict[str, int]]:
    dims = {name: dim for name, dim in _vocabulary_dims(model).items() if name in tensors and tensors[name].dim() > dim}
    sizes = {tensors[name].size(dim) for name, dim in dims.items()}
    if len(sizes) != 1:
        return [], {}
    size, tokens, notes = sizes.pop(), _tokens_of(config), []
    if found := _pretrained_tokens(config, folder, size):
        rows, before = weights.rows_by_token(tokens, found[0]), found[1]
    elif size < len(tokens):
        rows, before = weights.appended_rows(len(tokens), size), config
        if tokens[-1] in ((config.get("tokenizer_conf") or {}).get("unk_symbol", "<unk>"), "<sos/eos>"):
            rows[size - 1], rows[-1] = None, size - 1  # the shorter list had this token too, and ended with it
        notes.append(f"No list of {size} tokens is beside the weights, so the new tokens are taken to be at the end.")
    else:
        return [], {}
    if rows == list(range(size)):
        return [], {}
    for name, dim in dims.items():
        tensors[name] = weights.move_rows(tensors[name], rows, dim)
    return [weights.describe_rows(tokens, rows), *notes], _move_marks(model, config, before, rows, size)


def load_weights(model: torch.nn.Module, config: Config, folder: Path | None) -> tuple[list[str], dict[str, int]]:
    """Gives the report's lines about the weights, and the new ids of sos, eos and NO_BIAS if they have moved."""
    if config.get("init_param") is None:
        return ["  weights: random, since the config has no init_param"], {}
    source, excludes = str(config["init_param"]), _items(config.get("excludes"))
    tensors, allowed = _read(model, config, excludes), config.get("ignore_init_mismatch") is True
    lost = sorted(set(tensors) - set(model.state_dict()))
    if lost and not allowed:
        raise ExportError(
            f"{source} has trained layers that the model lacks, such as {lost[0]}.\nUse the config that the weights "
            "were trained with. To do without those layers, add ++ignore_init_mismatch=true."
        )
    tensors = {name: tensor for name, tensor in tensors.items() if name not in lost}
    notes, moved = _fit_vocabulary(model, config, folder, tensors)
    unfit = {}
    for name, own in model.state_dict().items():
        # An adapter is meant to start afresh, and the statistics of normalize have their own file.
        optional = "lora_" in name or name.startswith(("normalize.", *excludes)) or name.endswith("batches_tracked")
        if name in tensors and tensors[name].shape != own.shape:
            unfit[name] = weights.misfit(name, tensors.pop(name).shape, own.shape)
        elif name not in tensors and not optional:
            unfit[name] = f"{name} is not in the file"
    notes += weights.check_fit(source, unfit, len(tensors), allowed)
    model.load_state_dict(tensors, strict=False)
    return [f"  weights: {len(tensors)} of {len(model.state_dict())} tensors from {source}", *notes], moved
