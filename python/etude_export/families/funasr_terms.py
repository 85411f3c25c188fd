"""The step of FunASR's models, which gives each term of the loss with the number that the term is a mean over."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from funasr.models.paraformer.model import Paraformer
from funasr.models.sense_voice.model import SenseVoiceSmall
from torch import Tensor

from ..steps import Term
from .funasr_stand_ins import ctc_utterances

Call = tuple[tuple[Tensor, ...], Tensor]
"""A criterion's arguments, and its loss."""


@contextlib.contextmanager
def recording(criterion: torch.nn.Module | None) -> Iterator[list[Call]]:
    """Collects a criterion's calls. FunASR's stats have the same losses, but without gradients."""
    calls: list[Call] = []
    with contextlib.ExitStack() as stack:
        if criterion is not None:
            stack.enter_context(criterion.register_forward_hook(lambda _, args, loss: calls.append((args, loss))))
        yield calls


def _ctc_terms(model: Any, calls: list[Call], intermediate: list[str], scale: float) -> dict[str, Term]:
    """The first call is for the encoder's last layer. Any others are for the layers of intermediate CTC."""
    if not calls:
        return {}
    (arguments, last), *others = calls
    utterances = ctc_utterances(model.ctc, *arguments[1:])
    share = model.interctc_weight if others else 0.0
    terms = {"loss_ctc": Term(last, utterances, scale * (1 - share))}
    for name, (_, loss) in zip(intermediate, others, strict=True):
        terms[name] = Term(loss, utterances, scale * share / len(others))
    return terms


def label_term(criterion: Any, call: Call, scale: float) -> Term:
    (_, labels), loss = call
    return Term(loss, (labels != criterion.padding_idx).sum() if criterion.normalize_length else labels.size(0), scale)


def predictor_term(model: Paraformer, call: Call, text_lengths: Tensor, scale: float) -> Term:
    tokens = text_lengths + 1 if model.predictor_bias == 1 else text_lengths
    return Term(call[1], tokens.sum() if model.criterion_pre.normalize_length else tokens.size(0), scale)


@contextlib.contextmanager
def recording_terms(model: Any, text_lengths: Tensor) -> Iterator[Callable[[list[str]], dict[str, Term]]]:
    """Gives a function for the terms of the loss that is computed within. It takes the names of intermediate CTC's."""

    def terms_of(intermediate: list[str]) -> dict[str, Term]:
        if isinstance(model, SenseVoiceSmall):
            return _ctc_terms(model, ctc, [], 1.0) | {"loss_rich": label_term(model.criterion_att, labels[0], 1.0)}
        terms = _ctc_terms(model, ctc, intermediate, model.ctc_weight)
        terms["loss_att"] = label_term(model.criterion_att, labels[0], 1 - model.ctc_weight)
        if isinstance(model, Paraformer):
            terms["loss_pre"] = predictor_term(model, predictor[0], text_lengths, model.predictor_weight)
        return terms

    with (
        recording(model.ctc) as ctc,
        recording(model.criterion_att) as labels,
        recording(getattr(model, "criterion_pre", None)) as predictor,
    ):
        yield terms_of


def step(model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor) -> Any:
    """The model's own loss, stats and weight. Each term takes the place of the stat that reports it."""
    own_speech = speech if model.normalize is None else speech.clone()  # FunASR normalises in place
    with recording_terms(model, text_lengths) as terms_of:
        loss, stats, weight = model(own_speech, speech_lengths, text, text_lengths)
    return loss, stats | terms_of([name for name in stats if name.startswith("loss_interctc_layer")]), weight
