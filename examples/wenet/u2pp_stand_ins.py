"""WeNet's functions that loop over rows or read a tensor's value, written for whole batches."""

import typing
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from etude_export import randint

# WeNet imports these two names from a module of PyTorch's that no longer has them.
vars(torch.nn.modules.conv).update(Optional=typing.Optional, Union=typing.Union)

from wenet.models.transformer.label_smoothing_loss import LabelSmoothingLoss  # noqa: E402
from wenet.utils import common, mask  # noqa: E402


def chunk_mask(
    xs: Tensor,
    masks: Tensor,
    dynamic: bool,
    dynamic_left: bool,
    decoding_size: int,
    static_size: int,
    left_chunks: int,
    enable_full_context: bool = True,
    max_chunk_size: int = 25,
) -> Tensor:
    steps = xs.size(1)
    size: Any = decoding_size if dynamic else static_size
    left: Any = steps if left_chunks < 0 else left_chunks
    if dynamic and decoding_size == 0:
        drawn = randint(1, steps)
        is_whole = (drawn > steps // 2) & enable_full_context
        size, left = torch.where(is_whole, steps, drawn % max_chunk_size + 1), steps
        if dynamic_left:
            left = randint(0, torch.where(is_whole, 0, (steps - 1) // size))
    elif size <= 0:
        return masks
    chunks = torch.arange(steps) // size
    behind = chunks[:, None] - chunks
    seen: Tensor = masks & (behind >= 0) & (behind <= left)
    return seen


def with_ends(text: Tensor, sos: int, eos: int, ignore_id: int) -> tuple[Tensor, Tensor]:
    is_padding = text == ignore_id
    before = functional.pad(text.masked_fill(is_padding, eos), (1, 0), value=sos)
    after = functional.pad(text, (0, 1), value=ignore_id)
    return before, after.scatter(1, (~is_padding).sum(1, keepdim=True), eos)


def reversed_rows(text: Tensor, lengths: Tensor, pad_value: float) -> Tensor:
    places = lengths[:, None] - 1 - torch.arange(text.size(1))
    return text.gather(1, places.clamp_min(0)).masked_fill(places < 0, int(pad_value))


def accuracy(scores: Tensor, labels: Tensor, ignore_label: int) -> Tensor:
    return (scores.argmax(1) == labels.flatten()).sum() / (labels != ignore_label).sum()


def smoothed_loss(loss: Any, scores: Tensor, labels: Tensor) -> Tensor:
    is_label = labels != loss.padding_idx
    wanted = torch.full_like(scores, loss.smoothing / (loss.size - 1))
    wanted = wanted.scatter(2, (labels * is_label)[:, :, None], loss.confidence)
    divergence = functional.kl_div(scores.log_softmax(2), wanted, reduction="none").sum(2) * is_label
    return divergence.sum() / (is_label.sum() if loss.normalize_length else scores.size(0))


STAND_INS: dict[Any, Any] = {
    mask.add_optional_chunk_mask: chunk_mask,
    common.add_sos_eos: with_ends,
    common.reverse_pad_list: reversed_rows,
    common.th_accuracy: accuracy,
    LabelSmoothingLoss.forward: smoothed_loss,
}
