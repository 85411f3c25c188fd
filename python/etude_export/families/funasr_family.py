"""What sets one of FunASR's model classes apart in an export."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ..description import Inputs
from ..stand_ins import StandIns
from ..steps import Step
from . import funasr_decoders, funasr_terms
from .funasr_config import Config


@dataclasses.dataclass(frozen=True)
class Family:
    """The defaults are those of Paraformer, SenseVoice and the hybrid models."""

    step: Step = funasr_terms.step
    stand_ins: Callable[[Any], StandIns] = lambda model: {}
    """A model's stand-ins beyond those of all FunASR's models, or in their place."""
    inputs: Callable[[Any], Sequence[Inputs]] = lambda model: ()
    """What the step takes after the speech and the text."""
    prepare: Callable[[Any, Config], None] = lambda model, config: None
    """Is called on the loaded model. It may refuse the model, freeze some of it, and correct the config."""
    ctc: Step = funasr_decoders.ctc_scores
    encode: Step = funasr_decoders.paraformer_encode
    """For a Paraformer, as in Decoder."""
    decode: Step = funasr_decoders.paraformer_decode
    """For a Paraformer, as in Decoder."""
    fixed: Sequence[tuple[str, Any, str]] = ()
    """The options that can have only one value: each one's dotted key, that value, and the reason."""
