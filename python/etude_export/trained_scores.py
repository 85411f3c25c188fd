"""Checks that a decoder searches over the scores that the step trains, and that the step trains the end token."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .batches import Batch, fresh
from .check import TOLERANCE
from .decoding import Decoder
from .description import Description
from .errors import ExportError
from .steps import Graph, plain_failure

_TOKENS = 3
_DRAWS = 20  # for a step that draws in evaluation too, as WeNet's does its chunks
_MASKED = -1000.0  # a token with a lower score has been masked out, and its score would drown the others


class _LabelProbe(TorchFunctionMode):
    """Replaces the expected scores by zeros wherever they appear. The zeros' gradient is then least at each label."""

    def __init__(self, expected: Tensor, is_compared: Tensor, tolerance: float) -> None:
        """`expected` has a row for each place in the text, and a column for each token that `is_compared` marks."""
        super().__init__()
        self._expected, self._is_compared, self._tolerance = expected, is_compared, tolerance
        self._found: list[tuple[Tensor, Tensor]] = []  # rows of zeros, and each row's place in the text

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not (isinstance(result, Tensor) and result.is_floating_point() and result.numel()):
            return result
        tokens = len(self._is_compared)
        for dim in (dim for dim, size in enumerate(result.shape) if size >= tokens):  # a vocabulary may be padded
            scores = (
                result.detach().movedim(dim, -1)[None, ..., :tokens][..., self._is_compared].float().log_softmax(-1)
            )
            gaps, places = _distances(scores.flatten(0, -2), self._expected).nan_to_num(torch.inf).min(1)
            if (matches := gaps <= self._tolerance).any():
                zeros = result.new_zeros(int(matches.sum()), result.size(dim), requires_grad=True)
                self._found.append((zeros, places[matches]))
                if not (args and result is args[0]):  # the caller of an in-place operator may discard the result
                    result = result.clone()
                result.movedim(dim, -1)[None][matches.view(scores.shape[:-1])] = zeros
                break
        return result

    def has_found_scores(self) -> bool:
        """The last place does not count, since a step that lacks the end token may lack that place."""
        return {int(place) for _, places in self._found for place in places} >= set(range(len(self._expected) - 1))

    def gradients(self, loss: Tensor) -> Tensor:
        """The loss's gradient for each place and token."""
        sums = torch.zeros(len(self._expected), len(self._is_compared))
        gradients = torch.autograd.grad(loss, [zeros for zeros, _ in self._found], materialize_grads=True)
        for gradient, (_, places) in zip(gradients, self._found, strict=True):
            sums.index_add_(0, places, gradient[:, : sums.size(1)].float())
        return sums


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")  # matrix products round too much


def _label(gradient: Tensor, wanted: int) -> int | None:
    """None if the loss ignores the place. The wanted token need only be favoured, as a teacher may favour another."""
    spread = gradient.max() - gradient.min()
    if spread <= TOLERANCE * gradient.abs().max():  # a regulariser alone treats all tokens alike
        return None
    is_favoured = gradient[wanted : wanted + 1].lt(gradient.mean() - TOLERANCE * spread).any()
    return wanted if is_favoured else int(gradient.argmin())


def _ordinary_tokens(description: Description, marks: set[int | None]) -> list[int]:
    """From the middle of the vocabulary, since special tokens lie at its ends."""
    size = min(description.tokens, description.tokenizer.size)
    tokens = (token for token in itertools.chain(range(size // 2, size), range(size // 2)) if token not in marks)
    return list(itertools.islice(tokens, _TOKENS))


def _with_text(batch: Batch, text: list[int]) -> Batch:
    """The speech gets another mean and spread than the examples', so that a missing normalisation shows."""
    rows = len(batch["speech"])
    changed = {"text": torch.tensor(text).repeat(rows, 1), "text_lengths": torch.full((rows,), len(text))}
    return batch | changed | {"speech": 2 * batch["speech"] + (batch["speech"] != 0)}


def _gradients_of_step(step: Graph, batch: Batch, new_probe: Callable[[], _LabelProbe]) -> Tensor | None:
    """None if the step's draws keep its scores from being compared, or if evaluation turns gradients off."""
    losses = set()
    for seed in range(_DRAWS):
        state = torch.manual_seed(seed).get_state()
        try:
            with new_probe() as probe:
                loss = step.call_step(fresh(batch))["loss"]
        except Exception as error:
            raise plain_failure(error, batch, "A described model has to take transcripts of any length.") from error
        if probe.has_found_scores():
            return probe.gradients(loss) if loss.requires_grad else None
        losses.add(loss.item())
        if torch.get_rng_state().equal(state):
            break
    if len(losses) > 1:  # a draw alone excuses nothing: layer drop may draw in evaluation, and ignore the number
        return None
    raise ExportError(
        "In evaluation, the step does not compute the scores that the decoder gives for the same speech and tokens, "
        "so the run would decode otherwise than it trains.\nMake `encode` treat the speech as the step does, and let "
        "start_id be the token that the step puts before `text`. If the model is meant to decode otherwise, or its "
        "loss is fused with its output layer, give attention_decoder as_trained=False."
    )


def check_trained_scores(
    step: Graph, description: Description, decoder: Decoder, batch: Batch, rounding: float
) -> None:
    """Raises unless the evaluation step trains the decoder's scores towards a transcript and then the end token."""
    prompt, end = [*decoder.settings["start_ids"], *description.prefix_ids], decoder.settings["end_id"]
    suffix = description.suffix_ids
    ordinary = _ordinary_tokens(description, {*prompt, *suffix, end, description.blank_id, description.pad_id})
    if not ordinary:
        return
    transcript = [*ordinary, *itertools.takewhile(lambda token: token != end, suffix)]
    batch = _with_text(batch, [*description.prefix_ids, *ordinary, *suffix])
    row = batch["speech_lengths"].argmax()[None]
    with step.prepared():
        with torch.no_grad():
            inputs = batch["speech"][row], batch["speech_lengths"][row], torch.tensor([[*prompt, *transcript]])
            scores = decoder.original(step.model, *inputs)[0, len(prompt) - 1 :].float()
        is_compared = (scores > _MASKED).all(0)
        expected = scores[:, is_compared].log_softmax(1)
        spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1).max()
        tolerance = float(max(TOLERANCE, rounding) * spread + torch.finfo().eps * 4 * expected.norm(dim=1).max())
        if not (torch.pdist(expected) > 2 * tolerance).all():
            return  # an output layer that starts at zero scores all places alike
        gradients = _gradients_of_step(step, batch, lambda: _LabelProbe(expected, is_compared, tolerance))
    if gradients is None:
        return
    *labels, last = map(_label, gradients, [*transcript, end])
    if labels != transcript:
        raise ExportError(
            f"For the tokens {transcript}, the step trains the decoder's scores towards {labels}.\nThe scores "
            "after each token need the next token as their label, and a loss that counts."
        )
    if last != end:
        raise ExportError(
            f"After a transcript, the step trains the decoder towards {'nothing' if last is None else last}, and not "
            f"towards the end token {end}, so decoding would not stop.\nPass suffix_ids=[{end}], or add that label in "
            "the step, or correct end_id."
        )
