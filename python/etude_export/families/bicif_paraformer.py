"""FunASR's BiCifParaformer, whose predictor counts the tokens a second time, at a finer rate, for timestamps."""

from typing import Any

from funasr.models.bicif_paraformer.model import BiCifParaformer
from torch import Tensor

from ..stand_ins import StandIns
from . import funasr_terms
from .funasr_family import Family
from .funasr_stand_ins import weighing_by_tokens


def _step(model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor) -> Any:
    with funasr_terms.recording(model.criterion_pre) as counts:
        loss, stats, weight = funasr_terms.step(model, speech, speech_lengths, text, text_lengths)
    finer = funasr_terms.predictor_term(model, counts[1], text_lengths, model.predictor_weight / 2)
    return loss, stats | {"loss_pre2": finer}, weight


def _stand_ins(model: Any) -> StandIns:
    forward = BiCifParaformer.forward
    return {forward: weighing_by_tokens(forward)} if model.length_normalized_loss else {}


FAMILY = Family(_step, _stand_ins)
