"""Attention for one step of a decoder, whose hidden states are [batch, hypotheses, new tokens, width]."""

import torch
from torch import Tensor
from torch.nn import functional


def split_heads(projected: Tensor, heads: int) -> Tensor:
    """From [..., length, width] to [..., heads, length, width / heads]."""
    return projected.unflatten(-1, (heads, -1)).transpose(-2, -3)


def empty_cache(states: Tensor, heads: int, width: int) -> Tensor:
    """The keys or the values of one hypothesis for each utterance, before its first token."""
    return states.new_zeros(states.size(0), 1, heads, 0, width // heads)


def positions_and_mask(tokens: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """The new tokens' positions, and which of all tokens each of them sees."""
    known = cache.size(3)
    everything = torch.arange(known + tokens.size(2), device=tokens.device)
    positions = torch.arange(tokens.size(2), device=tokens.device) + known
    return positions, everything <= positions[:, None]


def attend_to_tokens(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Self-attention. Gives its result, and the cached keys and values with those of the new tokens."""
    heads = keys.size(2)
    keys, values = torch.cat([keys, split_heads(key, heads)], 3), torch.cat([values, split_heads(value, heads)], 3)
    rows = (part.flatten(0, 1) for part in (split_heads(query, heads), keys, values))
    return functional.scaled_dot_product_attention(*rows, mask).transpose(1, 2).reshape(query.shape), keys, values


def attend_to_speech(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Cross-attention. An utterance's hypotheses are one sequence of queries, so they share its keys and values."""
    queries = split_heads(query.flatten(1, 2), keys.size(1))
    return functional.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).reshape(query.shape)
