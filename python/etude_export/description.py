"""What etude-asr and etude::Recognizer need to know of a speech model: how to feed it, and how to decode with it."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .batches import Batch
from .decoding import Decoder
from .errors import ExportError
from .steps import Step
from .toolkits import FunAsr, Transformers

SPEECH_INPUTS = ("speech", "speech_lengths", "text", "text_lengths")
_SWITCHES = ("pretrained", "hears_padding", "validates_alone", "ignore_case_and_punctuation")


def require(name: str, value: Any, holds: bool, wanted: str) -> None:
    """Raises unless a value of a description is as wanted."""
    if not holds:
        raise ExportError(f"{name} is {value!r:.80}, but it must be {wanted}.")


def require_whole(name: str, value: Any, low: int, high: int) -> None:
    """Raises unless a value is a whole number from `low` to `high`."""
    require(name, value, type(value) is int and low <= value <= high, f"a whole number from {low} to {high}")


@dataclasses.dataclass(frozen=True)
class File:
    """A file that is packed with the model."""

    name: str
    content: bytes = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Frontend:
    """How audio becomes the input `speech`, [batch, frames, size]. The module `frontends` makes each kind."""

    name: str
    """The kind, as C++ knows it."""
    size: int
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    files: Mapping[str, File] = dataclasses.field(default_factory=dict)
    """By the option that C++ reads the file for."""
    frames: int | None = None
    """The one length to which all recordings are padded, if there is one."""


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """How a transcript becomes the input `text`, with ids under `size`. The module `tokenizers` makes each kind."""

    name: str
    """The kind, as C++ knows it."""
    size: int
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    files: Mapping[str, File] = dataclasses.field(default_factory=dict)
    """By the option that C++ reads the file for."""


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Inputs that follow `text_lengths`. etude-asr makes them for each batch, from the batch's seed."""

    kind: str
    """As etude-asr knows it."""
    names: Sequence[str]
    example: Callable[[Batch, torch.Generator], Batch]
    """Gives these inputs for an example batch."""
    per_utterance: Sequence[str] = ()
    """The names whose first dimension is the batch."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Alignment:
    """How many frames a transcript needs. A step is one of the encoder's outputs."""

    first_frames: int = 1
    """The frames that give one step."""
    stride: int = 1
    """The frames for each further step."""
    ctc: bool = False
    """CTC takes a step for each token, and one more between two equal tokens."""
    fires: bool = False
    """Paraformer's predictor fires at most one token in a step."""
    extra_tokens: int = 0
    """The tokens that the predictor fires after the transcript."""
    tags: int = 0
    """The tokens at the start of the text for which the model adds steps of its own."""


@dataclasses.dataclass(frozen=True)
class Description:
    """A speech model, whose step takes `speech`, `speech_lengths`, `text` and `text_lengths` by those names."""

    frontend: Frontend
    tokenizer: Tokenizer
    _: dataclasses.KW_ONLY
    ctc: Step | None = None
    """From (model, speech, speech_lengths) to a CTC head's scores [batch, steps, tokens] and each row's steps."""
    decoder: Decoder | None = None
    """A model that has a decoder is scored by that decoder. `attention_decoder` makes one."""
    blank_id: int | None = 0
    """CTC's blank."""
    pad_id: int = -1
    """What `text` is padded with."""
    prefix_ids: Sequence[int] = ()
    """The tokens before each transcript in `text`. A decoder is given these after its own start token."""
    suffix_ids: Sequence[int] = ()
    """The tokens after each transcript in `text`."""
    vocab_size: int | None = None
    """The model takes the ids under this. By default it is the tokenizer's size."""
    alignment: Alignment | None = None
    """By default it is measured with `ctc`."""
    inputs: Sequence[Inputs] = ()
    name: str | None = None
    """What messages call the model. By default it is the model's class."""
    pretrained: bool = True
    """Whether the weights have been trained. A run then has to beat them, and they decode without a run."""
    learning_rate: float | None = None
    """Adam's rate for a config that gives none."""
    hears_padding: bool = False
    """Whether more padding changes the loss, so that none may be added to make shapes repeat."""
    validates_alone: bool = False
    """Whether each utterance is validated in a batch of its own."""
    ignore_case_and_punctuation: bool = False
    """The default for error rates."""
    languages: Mapping[str, int] | None = None
    """For Whisper's prompt: each language's token, by its code and its names. Empty for an English-only model."""
    toolkit: FunAsr | Transformers | None = None
    """What is to load the run's folder. With None, the folder has model.pt for `load_state_dict`."""

    def __post_init__(self) -> None:
        kinds: list[tuple[str, Any, str]] = [
            ("frontend", Frontend, "from etude_export.frontends, such as frontends.fbank()"),
            ("tokenizer", Tokenizer, "from etude_export.tokenizers, such as tokenizers.characters(tokens)"),
            ("decoder", Decoder | None, "a Decoder, such as attention_decoder gives"),
            ("alignment", Alignment | None, "an Alignment"),
            ("toolkit", FunAsr | Transformers | None, "from etude_export.toolkits"),
            ("name", str | None, "text"),
        ]
        for name, kind, wanted in kinds + [(name, bool, "True or False") for name in _SWITCHES]:
            require(name, getattr(self, name), isinstance(getattr(self, name), kind), wanted)
        is_function = callable(self.ctc) and not isinstance(self.ctc, torch.nn.Module)
        require("ctc", self.ctc, self.ctc is None or is_function, "a function of (model, speech, speech_lengths)")
        rate = self.learning_rate
        require("learning_rate", rate, rate is None or (isinstance(rate, float) and 0 < rate < math.inf), "positive")
        require_whole("vocab_size", self.tokens, 2, 1 << 24)
        require_whole("pad_id", self.pad_id, -(1 << 24), 1 << 24)
        if self.ctc is not None or self.blank_id is not None:
            require_whole("blank_id", self.blank_id, 0, 1 << 24)
        for token in (*self.prefix_ids, *self.suffix_ids):
            require_whole("A token of prefix_ids or suffix_ids", token, 0, self.tokens - 1)
        if self.decoder and self.prefix_ids and self.prefix_ids[0] in self.decoder.settings.get("start_ids", ())[-1:]:
            raise ExportError(
                "prefix_ids begins with the decoder's start token, so decoding would start from that token twice. "
                "Leave the token out of prefix_ids, and put it before `text` in the step."
            )
        names = self.input_names
        require("The list of inputs", names, len(set(names)) == len(names), "without a repeated name")
        for each in self.inputs:
            require("per_utterance", each.per_utterance, set(each.per_utterance) <= set(each.names), "among the names")
        require("validates_alone", True, not (self.validates_alone and self.inputs), "False with further inputs")

    @property
    def tokens(self) -> int:
        """The number of ids that the model takes."""
        return self.tokenizer.size if self.vocab_size is None else self.vocab_size

    @property
    def input_names(self) -> list[str]:
        """The step's inputs, in the order in which C++ passes them."""
        return [*SPEECH_INPUTS, *(name for each in self.inputs for name in each.names)]

    def files(self) -> dict[str, File]:
        """The files of the front end and the tokenizer, by dotted option."""
        parts = {"frontend_conf": self.frontend.files, "tokenizer_conf": self.tokenizer.files}
        return {f"{section}.{key}": file for section, files in parts.items() for key, file in files.items()}

    def to_json(self) -> dict[str, Any]:
        """As the file stores it."""
        copied = ("blank_id", "pad_id", "prefix_ids", "suffix_ids", "learning_rate", "languages", *_SWITCHES)
        values = {name: getattr(self, name) for name in copied} | {
            "model": self.name,
            "frontend": self.frontend.name,
            "frontend_conf": dict(self.frontend.options),
            "input_size": self.frontend.size,
            "tokenizer": self.tokenizer.name,
            "tokenizer_conf": dict(self.tokenizer.options),
            "vocab_size": self.tokens,
            "prompt": None if self.languages is None else "whisper",
            "has_decoder": self.decoder is not None,
            "alignment": dataclasses.asdict(self.alignment or Alignment()),
            "inputs": [
                {key: getattr(each, key) for key in ("kind", "names", "per_utterance", "options")}
                for each in self.inputs
            ],
        }
        values |= self.toolkit.to_json() if self.toolkit else {}
        values["files"] = values.get("files", {}) | {key: file.name for key, file in self.files().items()}
        stored: dict[str, Any] = json.loads(json.dumps(values, default=str), parse_constant=str)  # JSON has no infinity
        return stored
