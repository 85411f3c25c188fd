"""Checks that a decoder searches over the scores that the step trains, and that the step trains the end token."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .batches import Batch, fresh
from .check import TOLERANCE
from .decoding import Decoder
from .description import Description
from .errors import ExportError
from .steps import Graph

_TOKENS = 3
_DRAWS = 20  # for a step that draws in evaluation too, as WeNet's does its chunks


class _LabelProbe(TorchFunctionMode):
    """Replaces the first tensor that holds the expected scores by zeros, whose gradient is then least at each label."""

    def __init__(self, expected: Tensor, tolerance: float) -> None:
        super().__init__()
        self._expected, self._tolerance = expected, tolerance
        self._found: tuple[Tensor, int, Tensor] | None = None  # the zeros, their dimension of tokens, and the rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._found is None and isinstance(result, Tensor) and result.is_floating_point() and result.numel():
            for dim in (dim for dim, size in enumerate(result.shape) if size == self._expected.size(1)):
                scores = _rows(result.detach(), dim).float().log_softmax(1)
                gaps, rows = _distances(self._expected, scores).nan_to_num(torch.inf).min(1)
                rows = rows[gaps <= self._tolerance]
                if gaps[:-1].max() <= self._tolerance:  # a step that lacks the end token may lack the last row
                    self._found = torch.zeros_like(result, requires_grad=True), dim, rows
                    return self._found[0].clone()
        return result

    def labels(self, loss: Tensor) -> list[int | None] | None:
        """For each expected row its label, or None if the loss ignores that row. None if no tensor held the rows."""
        if self._found is None:
            return None
        zeros, dim, rows = self._found
        gradient = torch.zeros_like(zeros)
        if loss.requires_grad:
            (gradient,) = torch.autograd.grad(loss, zeros, materialize_grads=True)
        labels = [int(row.argmin()) if row.any() else None for row in _rows(gradient, dim)[rows]]
        return labels + [None] * (len(self._expected) - len(labels))


def _rows(values: Tensor, dim: int) -> Tensor:
    return values.movedim(dim, -1).reshape(-1, values.size(dim))


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")  # which would round too much


def _with_text(batch: Batch, text: list[int]) -> Batch:
    """The speech gets another mean and spread than the examples', so that a missing normalisation shows."""
    rows = len(batch["speech"])
    changed = {"text": torch.tensor(text).repeat(rows, 1), "text_lengths": torch.full((rows,), len(text))}
    return batch | changed | {"speech": 2 * batch["speech"] + (batch["speech"] != 0)}


def _labels_of_step(step: Graph, batch: Batch, expected: Tensor, tolerance: float) -> list[int | None] | None:
    """None if the step's draws keep its scores from being compared."""
    for seed in range(_DRAWS):
        state = torch.manual_seed(seed).get_state()
        with _LabelProbe(expected, tolerance) as probe:
            loss = step.call_step(fresh(batch))["loss"]
        if (labels := probe.labels(loss)) is not None:
            return labels
        if torch.get_rng_state().equal(state):
            raise ExportError(
                "In evaluation, the step computes none of the scores that the decoder gives for the same speech and "
                "tokens, so the run would decode otherwise than it trains.\nMake `encode` treat the speech as the step "
                "does, and let start_id be the token that the step puts before `text`. If the model is meant to decode "
                "otherwise, give attention_decoder as_trained=False."
            )
    return None


def check_trained_scores(
    step: Graph, description: Description, decoder: Decoder, batch: Batch, rounding: float
) -> None:
    """Raises unless the evaluation step trains the decoder's scores towards a transcript and then the end token."""
    prompt, end = [*decoder.settings["start_ids"], *description.prefix_ids], decoder.settings["end_id"]
    marks = {*prompt, *description.suffix_ids, end, description.blank_id, description.pad_id}
    ordinary = (token for token in range(description.tokenizer.size) if token not in marks)
    transcript = list(itertools.islice(ordinary, _TOKENS))
    batch = _with_text(batch, [*description.prefix_ids, *transcript, *description.suffix_ids])
    row = batch["speech_lengths"].argmax()[None]
    with step.prepared():
        with torch.no_grad():
            inputs = batch["speech"][row], batch["speech_lengths"][row], torch.tensor([[*prompt, *transcript]])
            expected = decoder.original(step.model, *inputs)[0, len(prompt) - 1 :].float()
        spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1).max()
        tolerance = float(max(TOLERANCE, rounding) * spread + torch.finfo().eps * 4 * expected.norm(dim=1).max())
        if not transcript or not (torch.pdist(expected) > 2 * tolerance).all():
            return  # an output layer that starts at zero scores all places alike
        labels = _labels_of_step(step, batch, expected, tolerance)
    if labels is not None and labels[:-1] != transcript:
        raise ExportError(
            f"For the tokens {transcript}, the step trains the decoder's scores towards {labels[:-1]}.\nThe scores "
            "after each token need the next token as their label, and a loss that counts."
        )
    if labels is not None and labels[-1] != end:
        raise ExportError(
            f"After a transcript, the step trains the decoder towards {'nothing' if labels[-1] is None else labels[-1]}"
            f", and not towards the end token {end}, so decoding would not stop.\nPass suffix_ids=[{end}], or add that "
            "label in the step, or correct end_id."
        )
