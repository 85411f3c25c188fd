"""Whisper's encoder for a speech LLM, under OpenAI's names, which FunASR's LLMASR has for it."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from ..errors import ExportError, summarise
from . import huggingface
from .cached_attention import split_heads
from .funasr_config import read_config

_OPENAI_NAMES = {  # for those of transformers
    r"^layers\.": "blocks.",
    r"^layer_norm\.": "ln_post.",
    r"^embed_positions\.weight": "positional_embedding",
    "self_attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = (split_heads(layer(x), self.heads) for layer in (self.query, self.key, self.value))
        y: Tensor = self.out(
            functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
        )
        return y


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn, self.attn_ln = _Attention(width, heads), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.mlp_ln = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.attn(self.attn_ln(x), mask)
        y: Tensor = x + self.mlp(self.mlp_ln(x))
        return y


class WhisperEncoder(nn.Module):
    """Unlike OpenAI's, it also takes fewer frames than it has positions for."""

    positional_embedding: Tensor

    def __init__(self, tensors: Mapping[str, Tensor], heads: int) -> None:
        super().__init__()
        self.width, self.n_mels = tensors["conv1.weight"].shape[:2]
        self.max_frames = 2 * len(tensors["positional_embedding"])
        self.conv1 = nn.Conv1d(self.n_mels, self.width, 3, padding=1)
        self.conv2 = nn.Conv1d(self.width, self.width, 3, stride=2, padding=1)
        self.register_buffer("positional_embedding", torch.empty(self.max_frames // 2, self.width))
        layers = sum(name.endswith(".attn_ln.weight") for name in tensors)
        self.blocks = nn.ModuleList(_Block(self.width, heads) for _ in range(layers))
        self.ln_post = nn.LayerNorm(self.width)
        self.load_state_dict(tensors)

    def forward(self, speech: Tensor, lengths: Tensor | None) -> Tensor:
        """From [batch, frames, mels] to [batch, half the frames, width]. Given lengths, padding changes nothing."""
        torch._check(speech.size(1) <= self.max_frames)
        x, mask = speech.transpose(1, 2), None
        if lengths is None:
            x = functional.gelu(self.conv1(x))
        else:
            is_real = torch.arange(speech.size(1), device=speech.device) < lengths[:, None, None]
            x = functional.gelu(self.conv1(x * is_real)) * is_real
        x = functional.gelu(self.conv2(x)).transpose(1, 2)
        places = torch.arange(x.size(1), device=x.device)
        if lengths is not None:
            mask = 2 * places < lengths[:, None, None, None]
        x = (x + functional.embedding(places, self.positional_embedding)).contiguous()
        for block in self.blocks:
            x = block(x, mask)
        y: Tensor = self.ln_post(x)
        return y


def read_tensors(path: str) -> dict[str, Tensor]:
    """A file of weights, in any of the forms that FunASR reads."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        for key in ("state_dict", "model_state_dict", "model"):
            state = state.get(key, state)
        return {name.removeprefix("module."): tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    except pickle.UnpicklingError as error:
        raise ExportError(
            f"{path} is damaged, or holds objects other than tensors, and loading those can run code. Name a file that "
            "has only the state dict."
        ) from error
    except Exception as error:
        raise ExportError(f"Cannot read the weights in {path}: {summarise(error)}") from error


def _from_funasr(source: str) -> tuple[dict[str, Tensor], Any]:
    if not Path(source).is_dir():
        raise ExportError(
            f"audio_encoder is {source}, and there is no such folder. Download that model and add "
            "++audio_encoder=FOLDER, or name a Whisper of Hugging Face's and add ++audio_encoder_conf.hub=hf."
        )
    config, _ = read_config(Path(source), [])
    dims = config.get("dims") or (config["model_conf"] or {}).get("dims") or {}
    found = (
        (re.fullmatch(r"(?:model\.)?encoder\.(.*)", name), x) for name, x in read_tensors(config["init_param"]).items()
    )
    return {match[1]: tensor for match, tensor in found if match}, dims.get("n_audio_head")


def _from_transformers(source: str) -> tuple[dict[str, Tensor], Any]:
    config = huggingface.load_config(source, "whisper", [])
    if config.activation_function != "gelu":
        raise ExportError(f"{source} has the activation {config.activation_function}. Name a Whisper that has gelu.")
    tensors = {}
    for name, tensor in huggingface.load_whole(transformers.WhisperModel, source, config).encoder.state_dict().items():
        renamed = name
        for theirs, ours in _OPENAI_NAMES.items():
            renamed = re.sub(theirs, ours, renamed)
        tensors[renamed] = tensor
    return tensors, config.encoder_attention_heads


def load_encoder(source: str, hub: str) -> WhisperEncoder:
    """From a folder of FunASR's Whisper if the hub is "ms", and from a Whisper of Hugging Face's if it is "hf"."""
    tensors, heads = _from_funasr(source) if hub == "ms" else _from_transformers(source)
    try:
        return WhisperEncoder(tensors, int(heads))
    except (KeyError, RuntimeError, TypeError) as error:
        raise ExportError(
            f"audio_encoder names {source}, which does not hold a whole encoder of Whisper's with its dims: "
            f"{summarise(error)}\nName a Whisper, which is the one encoder that LLMASR runs."
        ) from error
