"""Calls the decoding graphs as a search does, and compares their scores with the model's own inference."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from . import interpreter
from .batches import Batch, fresh
from .check import difference_of
from .decoding import DecodingGraphs
from .errors import ExportError, summarise
from .ranges import admit_small_sizes, input_ranges, outside_ranges
from .rounding import rounding_of

# Two hypotheses share a prompt of two tokens, and change places before their last token.
_TOKENS = torch.tensor([[1, 4, 3, 5, 6], [1, 4, 5, 3, 4]])
_PROMPT = 2


def join(utterances: Sequence[Batch]) -> Batch:
    """Makes one batch of what `encode` gave for each utterance."""
    joined = {}
    for name, first in utterances[0].items():
        parts = [utterance[name] for utterance in utterances]
        whole = first.new_zeros(len(parts), *(max(part.size(dim) for part in parts) for dim in range(1, first.dim())))
        for row, part in enumerate(parts):
            whole[(row, *map(slice, part.shape[1:]))] = part[0]
        joined[name] = whole
    return joined


def _alone(batch: Batch, row: int) -> Batch:
    """One row, without the padding of each input that comes with lengths."""
    own = {name: value[row : row + 1] for name, value in batch.items()}
    return {name: x[:, : own[f"{name}_lengths"]] if f"{name}_lengths" in own else x for name, x in own.items()}


def _compare(decoding: DecodingGraphs, what: str, actual: Tensor, expected: Tensor) -> None:
    offset = expected.mean() if expected.numel() else 0.0  # a large vocabulary's would hide an error
    rounding = rounding_of(decoding.graphs["decode"].program)
    if difference := difference_of(actual - offset, expected - offset, 1e-3, rounding):
        raise ExportError(f"Against {what}, their result {difference}.")


class _Search:
    """Runs the graphs from their JSON, and notes their inputs."""

    def __init__(self, decoding: DecodingGraphs, weights: Mapping[str, Tensor]) -> None:
        self._decoding, self._weights = decoding, weights
        self._state = [name for name in decoding.decode.inputs if name.startswith("state_")]
        self.calls: dict[str, list[Batch]] = {"encode": [], "decode": []}

    def _run(self, name: str, inputs: Batch) -> list[Tensor]:
        graph = self._decoding.graphs[name]
        self.calls[name].append({key: value.to("meta") for key, value in inputs.items()})
        return interpreter.run(graph.program, {**self._weights, **graph.constants}, list(fresh(inputs).values()))

    def encode(self, batch: Batch) -> Batch:
        kept = [name for name in self._decoding.decode.inputs if name.startswith(("memory_", "state_"))]
        return dict(zip([*self._decoding.leading, *kept], self._run("encode", batch), strict=True))

    def decode(self, values: Batch) -> list[Tensor]:
        return self._run("decode", self._decoding.decode.select(values))

    def scores(self, encoded: Batch) -> list[Tensor]:
        """For each utterance, the scores of its tokens, or those after the prompt and after each later token."""
        if self._decoding.decoder.kind == "parallel":
            counts = encoded["counts"].tolist()
            (scores,) = self.decode(encoded | {"queries": encoded["queries"][:, : max(*counts, 1)]})
            return [row[:count] for row, count in zip(scores, counts, strict=True)]
        rows, steps = encoded["frames"].size(0), []
        scores, *state = self.decode(encoded | {"tokens": _TOKENS[:1, :_PROMPT].expand(rows, -1, -1)})
        steps.append(scores.expand(-1, 2, -1))
        state = [part.repeat_interleave(2, 1) for part in state]
        for place in range(_PROMPT, _TOKENS.size(1)):
            order = [1, 0] if place == _TOKENS.size(1) - 1 else [0, 1]
            values = {name: part[:, order] for name, part in zip(self._state, state, strict=True)}
            scores, *state = self.decode(encoded | values | {"tokens": _TOKENS[order, place, None].expand(rows, 2, 1)})
            steps.append(scores[:, order])
        return list(torch.stack(steps, 2))

    def check_smallest_call(self, encoded: Batch) -> None:
        """One frame and one token, which torch.export has assumed away, against the function that was traced."""
        decode = self._decoding.decode
        one = torch.ones(1, dtype=torch.long)
        values = decode.select(encoded | {"counts": one, "tokens": one[None, None]})
        for name, sizes in input_ranges(self._decoding.graphs["decode"].program, decode.inputs).items():
            values[name] = values[name][tuple(slice(1 if size.symbol else None) for size in sizes)]
        _compare(
            self._decoding,
            "the decoder on one frame",
            self.decode(values)[0],
            decode.call_step(fresh(values))["log_probs"],
        )


def _check(decoding: DecodingGraphs, search: _Search, batch: Batch) -> bool:
    """Gives whether `encode` ignores padding."""
    decoder, model = decoding.decoder, decoding.encode.model
    rows = range(next(iter(batch.values())).size(0))
    # A model that takes one length only is given its padding.
    ranges = input_ranges(decoding.graphs["encode"].program, list(batch))
    is_padded = any(size.symbol for sizes in ranges.values() for size in sizes[1:])
    utterances = [_alone(batch, row) if is_padded else {k: x[row : row + 1] for k, x in batch.items()} for row in rows]
    encoded = [search.encode(utterance) for utterance in utterances]
    scores = search.scores(join(encoded))
    for utterance, actual in zip(utterances, scores, strict=True):
        if decoder.kind == "parallel":
            expected = decoder.original(model, *fresh(utterance).values())
        else:
            expected = decoder.original(model, *fresh(utterance).values(), _TOKENS)[:, _PROMPT - 1 :]
        _compare(decoding, "the model's own inference", actual, expected)
    search.check_smallest_call(encoded[0])

    together = search.encode(batch)
    return (
        decoder.may_ignore_padding
        and not any(
            difference_of(together[name][(slice(row, row + 1), *map(slice, value.shape[1:]))], value, 1e-3)
            for row in rows
            for name, value in encoded[row].items()
        )
        and not any(difference_of(a, b, 1e-3) for a, b in zip(search.scores(together), scores, strict=True))
    )


def check_decoder(decoding: DecodingGraphs, weights: Mapping[str, Tensor], batches: Sequence[Batch]) -> DecodingGraphs:
    """Raises if the graphs are wrong. Gives them with ranges that admit the checked sizes, and whole metadata."""
    search = _Search(decoding, weights)
    try:
        with decoding.encode.prepared(), torch.no_grad():
            ignores_padding = _check(decoding, search, decoding.encode.select(batches[0]))
    except ExportError:
        raise
    except interpreter.NodeError as error:
        raise ExportError(f"They fail in {error}: {summarise(error.__cause__ or error)}") from error
    except Exception as error:
        raise ExportError(f"The model's own inference fails: {summarise(error)}") from error
    graphs = {}
    for name, graph in decoding.graphs.items():
        program = admit_small_sizes(graph.program, search.calls[name])
        if reason := next(filter(None, (outside_ranges(program, call) for call in search.calls[name])), None):
            raise ExportError(f"In the graph '{name}', {reason}.")
        graphs[name] = dataclasses.replace(graph, program=program)
    metadata = decoding.metadata | {"ignores_padding": ignores_padding}
    return dataclasses.replace(decoding, graphs=graphs, metadata=metadata)
