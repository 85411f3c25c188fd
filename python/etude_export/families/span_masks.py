"""The masks that wav2vec2, its relatives and Whisper draw inside the model, which transformers draws with numpy."""

import sys

import torch
from torch import Tensor
from torch.nn import functional

from ..draws import random_subset
from ..stand_ins import StandIns


def span_mask(
    shape: tuple[int, int], mask_prob: float, mask_length: int, attention_mask: Tensor | None = None, min_masks: int = 0
) -> Tensor:
    """Each row has spans that begin at different places. A batch that is shorter than a span gets none."""
    rows, size = shape
    width = torch.full((rows,), size)
    rounding = torch.rand((), dtype=torch.float64)

    def spans_in(lengths: Tensor) -> Tensor:
        count = (mask_prob * lengths.double() / mask_length + rounding).long().clamp_min(min_masks)
        return count.minimum(width // mask_length).minimum(lengths - (mask_length - 1)).clamp_min(0)

    lengths = width if attention_mask is None else attention_mask.sum(1)
    counts = spans_in(lengths)
    begun = random_subset(lengths - (mask_length - 1), counts, size).cumsum(1)
    ended = functional.pad(begun, (mask_length, 0)).narrow(1, 0, size)
    # The original fills a row without spans with the last place, if a row of the full width would have any.
    is_filled = (counts == 0) & (spans_in(width) > 0)
    return (begun > ended) | (is_filled[:, None] & (torch.arange(size) == size - 1))


def stand_ins_for(model: torch.nn.Module) -> StandIns:
    """Each of transformers' models has its own copy of the function."""
    files = (vars(sys.modules[name]) for name in {type(module).__module__ for module in model.modules()})
    return {file["_compute_mask_indices"]: span_mask for file in files if "_compute_mask_indices" in file}
