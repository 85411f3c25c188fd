"""Cuts out of a graph the part that computes the weights of its loss terms.

The trainer needs the weights of all batches of an update before the first forward, so it runs this part alone, on the
host.
"""

from collections.abc import Sequence
from typing import Any

from .errors import ExportError, refusal
from .graph_json import SerializedGraph, all_nodes
from .graph_nodes import names_in, overwritten, reads
from .graph_parts import draws, part_of, view_bases, without_modules

Json = dict[str, Any]
_ADVICE = (
    "The trainer needs each weight before the forward pass. Compute the weight from the batch alone, as a count of its "
    "rows, frames or tokens."
)


def graph_name(graph: str) -> str:
    """The name in the file of the part of the training or the evaluation graph."""
    return f"{graph}_term_weights"


def _refusal(source: SerializedGraph, node: Json | None, problem: str) -> ExportError:
    lines = (line for each, line in zip(all_nodes(source.program), source.lines, strict=True) if each is node)
    return refusal(f"The weight of the loss, or of one of its terms, {problem}.", next(lines, None), _ADVICE)


def cut_out(source: SerializedGraph, places: Sequence[int]) -> SerializedGraph:
    """A graph with the same inputs that gives only the outputs at these places. Raises if they need the model."""
    part = part_of(source, places)
    module = part.program["graph_module"]
    nodes, bases = module["graph"]["nodes"], view_bases(source.program["graph_module"]["graph"]["nodes"])
    for argument, spec in zip(module["graph"]["inputs"], module["signature"]["input_specs"], strict=True):
        ((kind, fields),) = spec.items()
        (name,) = names_in(argument)
        if kind not in ("user_input", "tensor_constant"):
            reader = next((node for node in nodes if name in reads(node)), None)
            raise _refusal(source, reader, f"depends on the {kind} '{fields[f'{kind}_name']}'")
        for node in nodes:
            if any(bases.get(target, target) == name for target in overwritten(node)):
                raise _refusal(source, node, f"depends on a change in place to '{name}'")
    if drawing := next(filter(draws, nodes), None):
        raise _refusal(source, drawing, "depends on a random number")
    return without_modules(part)
