"""What the families share about pretrained weights: rows that follow their tokens, and weights that do not fit."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import ExportError

Rows = Sequence[int | None]
"""For each token of the model, its row in the pretrained weights; None for a new token."""


def some_of(names: Sequence[str], most: int = 5) -> str:
    """The first few names."""
    return ", ".join([*names[:most], *(["..."] if len(names) > most else [])])


def rows_by_token(tokens: Sequence[str], pretrained: Sequence[str]) -> list[int | None]:
    """Matches the tokens by their text."""
    places = {token: row for row, token in enumerate(pretrained)}
    return [places.get(token) for token in tokens]


def appended_rows(size: int, pretrained_size: int) -> list[int | None]:
    """For a vocabulary that has grown at its end."""
    return [row if row < pretrained_size else None for row in range(size)]


def move_rows(pretrained: Tensor, rows: Rows, dim: int = 0) -> Tensor:
    """A new token starts as the mean of the known tokens, so that its score is never the highest before training."""
    pretrained = pretrained.float()
    with_mean = torch.cat([pretrained, pretrained.mean(dim, keepdim=True)], dim)
    return with_mean.index_select(dim, torch.tensor([pretrained.size(dim) if row is None else row for row in rows]))


def describe_rows(tokens: Sequence[str], rows: Rows) -> str:
    """The report's line about a changed vocabulary."""
    new = [repr(token) for token, row in zip(tokens, rows, strict=True) if row is None]
    return f"  tokens:  {len(rows) - len(new)} keep their weights, and " + (
        f"{len(new)} are new: {some_of(new, 40)}" if new else "none is new"
    )


def misfit(name: str, pretrained: Sequence[int], own: Sequence[int]) -> str:
    """Says that a tensor has another shape."""
    return f"{name} is {list(pretrained)} in the file and {list(own)} in the model"


def check_fit(source: str, unfit: Mapping[str, str], loaded: int, allowed: bool) -> list[str]:
    """Raises if tensors would stay random, unless the user has allowed that. Gives the report's lines about them.

    `unfit` says, by name, what is wrong with each tensor that the user has not excluded.
    """
    if not loaded:
        raise ExportError(f"No tensor of {source} fits the model. Name the weights that this model was trained to.")
    if unfit and not allowed:
        parts = ",".join(dict.fromkeys(name.split(".")[0] for name in unfit))
        raise ExportError(
            f"{source} does not fit the model, so {len(unfit)} tensors would stay random: "
            f"{some_of(list(unfit.values()), 3)}.\nUse the config that the weights were trained with. If these parts "
            f"are meant to be new, name them as in ++excludes={parts}, or add ++ignore_init_mismatch=true."
        )
    return [f"  random:  {len(unfit)} tensors that do not fit: {some_of(list(unfit))}"] if unfit else []
