"""The two graphs with which C++ decodes: `encode` runs once for an utterance, and `decode` gives tokens' scores.

`encode` gives its leading outputs, then the memory, and then the state.

- The memory is constant for an utterance, and its first dimension is the batch. The memories of utterances that were
  encoded apart are joined by padding their other dimensions with zeros.
- The state belongs to a hypothesis, and its first dimensions are [batch, hypotheses]. It starts with one hypothesis.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .archive import check_storable
from .batches import Batch, fresh, parameter_names
from .check import Check
from .errors import ExportError, summarise
from .graph_json import SerializedGraph, serialize_graph
from .graph_parts import asserts, draws, part_of, without_modules
from .steps import Graph, Step
from .tracing import Trace, trace


@dataclasses.dataclass(frozen=True)
class Decoder:
    """How a model decodes. Each function takes the model first."""

    kind: Literal["autoregressive", "parallel"]
    encode: Step
    """Takes some of a batch's inputs by name, and gives a dict with the lists "memory" and "state".

    An autoregressive model adds "frames", and "log_probs" if it has a CTC head. A parallel model adds the "counts" of
    tokens, and their "queries".
    """
    decode: Step
    """If autoregressive, from (tokens [batch, hypotheses, new tokens], memory, state) to the log-probabilities of the
    next token and the new state. If parallel, from (counts, queries, memory) to those of all tokens."""
    original: Callable[..., Tensor]
    """The model's own inference, on `encode`'s inputs for one utterance. If autoregressive, it also takes `tokens`
    [hypotheses, length], and gives the log-probabilities after each. If parallel, it gives those of its tokens."""
    settings: Mapping[str, Any]
    """JSON for the search."""
    parts: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """For a further graph whose outputs `encode` also gives, their names. That graph then needs no trace of its own."""
    may_ignore_padding: bool = True
    """False if padding changes `encode`'s results for some lengths, which the check might not meet."""
    as_trained: bool = False
    """Whether a described model's step has to train the scores that `original` gives from the settings' "start_ids",
    and then their "end_id". The export then checks that."""


@dataclasses.dataclass(frozen=True)
class DecodingGraphs:
    """A decoder as it goes into the file."""

    decoder: Decoder
    encode: Graph
    decode: Graph
    leading: list[str]
    """The outputs of `encode` before the memory."""
    graphs: dict[str, SerializedGraph]
    metadata: dict[str, Any]
    source: tuple[Trace, SerializedGraph]
    """`encode` with the outputs that only other graphs have."""

    @property
    def parts(self) -> Collection[str]:
        """The names of the graphs that `part` gives."""
        return self.decoder.parts.keys()

    def part(self, graph: Graph) -> tuple[Check, SerializedGraph]:
        """A further graph with its check. It has the nodes that its own trace would have."""
        (traced, whole), outputs = self.source, list(self.decoder.parts[graph.name])
        part = part_of(whole, list(map(list(traced.outputs).index, outputs)), lambda node: asserts(node) or draws(node))
        return Check(graph, outputs, {}, traced.guards, part.lines), part


def _named(outputs: Collection[str], group: str) -> list[str]:
    return [name for name in outputs if name.startswith(f"{group}_")]


def _decode_graph(model: torch.nn.Module, decoder: Decoder, memory: list[str], state: list[str]) -> Graph:
    def autoregressive(model: torch.nn.Module, tokens: Tensor, *rest: Tensor) -> dict[str, Any]:
        log_probs, following = decoder.decode(model, tokens, rest[: len(memory)], rest[len(memory) :])
        return {"log_probs": log_probs, "state": following}

    def parallel(model: torch.nn.Module, counts: Tensor, queries: Tensor, *rest: Tensor) -> dict[str, Any]:
        return {"log_probs": decoder.decode(model, counts, queries, rest)}

    if decoder.kind == "parallel":
        return Graph("decode", model, parallel, False, False, ("counts", "queries", *memory))
    return Graph("decode", model, autoregressive, False, False, ("tokens", *memory, *state))


def _decode_examples(encode: Graph, decode: Graph, batches: Sequence[Batch]) -> list[Batch]:
    """Two calls of `decode` that differ in every free size. Only the first, which is traced, has no size under 2."""
    first, last = (encode.call_step(fresh(encode.select(batch))) for batch in (batches[0], batches[-1]))
    if "tokens" not in decode.inputs:
        for example, count in ((first, 3), (last, 1)):
            example["counts"] = torch.full_like(example["counts"], count)
            example["queries"] = example["queries"][:, :count]
        return [decode.select(first), decode.select(last)]

    def tokens(example: Batch, hypotheses: int, count: int) -> Batch:
        return {"tokens": torch.zeros(example["frames"].size(0), hypotheses, count, dtype=torch.long)}

    prompted = decode.call_step(decode.select(first | tokens(first, 1, 5)))
    state = {name: prompted[name].repeat_interleave(3, 1) for name in _named(prompted, "state")}
    return [decode.select(first | state | tokens(first, 3, 4)), decode.select(last | tokens(last, 1, 1))]


def trace_decoder(
    model: torch.nn.Module, decoder: Decoder, batches: Sequence[Batch], custom_operators: Collection[str]
) -> DecodingGraphs:
    """Traces `encode` and one call of `decode`. The first and the last batch must differ in every free size."""
    encode = Graph("encode", model, decoder.encode, False, False, tuple(parameter_names(decoder.encode)[1:]))
    encoded = trace(encode, [encode.select(batch) for batch in batches], [])
    memory, state = _named(encoded.outputs, "memory"), _named(encoded.outputs, "state")
    decode = _decode_graph(model, decoder, memory, state)
    try:
        with encode.prepared(), torch.no_grad():
            examples = _decode_examples(encode, decode, batches)
    except Exception as error:
        raise ExportError(f"The decoder fails in plain PyTorch: {summarise(error)}") from error
    decoded = trace(decode, examples, [])

    metadata = {"kind": decoder.kind, "memory": len(memory), "state": len(state), **decoder.settings}
    leading = ["counts", "queries"]
    if decoder.kind == "autoregressive":
        metadata["ctc"] = "log_probs" in encoded.outputs
        leading = ["frames", "log_probs"] if metadata["ctc"] else ["frames"]
    whole = serialize_graph(encode, encoded, custom_operators)
    graphs = {
        "encode": part_of(whole, list(map(list(encoded.outputs).index, [*leading, *memory, *state])), asserts),
        "decode": part_of(serialize_graph(decode, decoded, custom_operators), range(len(decoded.outputs)), asserts),
    }
    for graph in graphs.values():
        check_storable(graph.constants)
    plain = {name: without_modules(graph) for name, graph in graphs.items()}
    return DecodingGraphs(decoder, encode, decode, leading, plain, metadata, (encoded, whole))
