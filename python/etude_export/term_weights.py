"""Cuts out of a graph the part that computes the weights of its loss terms.

The trainer needs the weights of all batches of an update before the first forward, so it runs this part alone, on the
host.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from .errors import ExportError, refusal
from .graph_json import SerializedGraph, all_graphs, all_nodes

Json = dict[str, Any]
_ADVICE = (
    "The trainer needs each weight before the forward pass. Compute the weight from the batch alone, as a count of its "
    "rows, frames or tokens."
)


def graph_name(graph: str) -> str:
    """The name in the file of the part of the training or the evaluation graph."""
    return f"{graph}_term_weights"


def _names(argument: Any) -> Iterator[str]:
    """The tensors and the sizes that an argument or a result refers to."""
    if isinstance(argument, list):
        for part in argument:
            yield from _names(part)
    elif isinstance(argument, dict):
        for kind, content in argument.items():
            if kind in ("name", "as_name"):
                yield content
            elif kind != "as_graph":
                yield from _names(content)


def _reads(node: Json) -> list[str]:
    return list(_names([argument["arg"] for argument in node["inputs"]]))


def _operator(node: Json) -> Any:
    """None for control flow and for arithmetic on sizes."""
    target = node["target"]
    if not target.startswith("torch.ops.") or target.startswith("torch.ops.higher_order."):
        return None
    return operator.attrgetter(target.removeprefix("torch.ops."))(torch.ops)


def _overwritten(node: Json) -> list[str]:
    function = _operator(node)
    parameters = function._schema.arguments if function else []
    written = {each.name for each in parameters if each.alias_info and each.alias_info.is_write}
    return list(_names([argument["arg"] for argument in node["inputs"] if argument["name"] in written]))


def _draws(node: Json) -> bool:
    nested = (inner for graph in all_graphs({"nodes": [node]}) for inner in graph["nodes"])
    return any(torch.Tag.nondeterministic_seeded in getattr(_operator(inner), "tags", ()) for inner in nested)


def _view_bases(nodes: Sequence[Json]) -> dict[str, str]:
    """For each view, and each result of an operator in place, the tensor whose memory it shares."""
    bases: dict[str, str] = {}
    for node in nodes:
        function = _operator(node)
        if function and any(result.alias_info for result in function._schema.returns):
            source = (_overwritten(node) or _reads(node))[0]
            bases |= dict.fromkeys(_names(node["outputs"]), bases.get(source, source))
    return bases


def _needed_nodes(nodes: Sequence[Json], outputs: list[Json], bases: dict[str, str]) -> list[Json]:
    """The nodes that the outputs depend on, among them any that writes to a needed tensor through a view."""
    needed = set(_names(outputs))
    memory = {bases.get(name, name) for name in needed}
    kept = []
    for node in reversed(nodes):
        writes_needed_memory = any(bases.get(name, name) in memory for name in _overwritten(node))
        if writes_needed_memory or not needed.isdisjoint(_names(node["outputs"])):
            kept.append(node)
            needed.update(_reads(node))
            if node["target"] != "torch.ops.aten.sym_size.int":
                memory.update(bases.get(name, name) for name in _reads(node))
    return kept[::-1]


def _refusal(source: SerializedGraph, node: Json | None, problem: str) -> ExportError:
    lines = (line for each, line in zip(all_nodes(source.program), source.lines, strict=True) if each is node)
    return refusal(f"The weight of the loss, or of one of its terms, {problem}.", next(lines, None), _ADVICE)


def cut_out(source: SerializedGraph, places: Sequence[int]) -> SerializedGraph:
    """A graph with the same inputs that gives only the outputs at these places. Raises if they need the model."""
    module = source.program["graph_module"]
    graph, signature = module["graph"], module["signature"]
    outputs = [graph["outputs"][place] for place in places]
    bases = _view_bases(graph["nodes"])
    nodes = _needed_nodes(graph["nodes"], outputs, bases)
    used = {*_names(outputs), *(name for node in nodes for name in (*_reads(node), *_names(node["outputs"])))}

    inputs, specs, constants = [], [], {}
    for argument, spec in zip(graph["inputs"], signature["input_specs"], strict=True):
        ((kind, fields),) = spec.items()
        (name,) = _names(argument)
        if kind != "user_input" and name not in used:
            continue
        if kind == "tensor_constant":
            constants[fields["tensor_constant_name"]] = source.constants[fields["tensor_constant_name"]]
        elif kind != "user_input":
            reader = next((node for node in nodes if name in _reads(node)), None)
            raise _refusal(source, reader, f"depends on the {kind} '{fields[f'{kind}_name']}'")
        for node in nodes:
            if any(bases.get(target, target) == name for target in _overwritten(node)):
                raise _refusal(source, node, f"depends on a change in place to '{name}'")
        inputs.append(argument)
        specs.append(spec)
    if drawing := next(filter(_draws, nodes), None):
        raise _refusal(source, drawing, "depends on a random number")

    used.update(_names(inputs))
    values = {
        kind: {name: value for name, value in graph[kind].items() if name in used}
        for kind in graph
        if kind.endswith("_values")
    }
    root = module["module_call_graph"][0]
    results = _pytree.treespec_dumps(_pytree.tree_structure(tuple(places)))
    part = module | {
        "graph": graph
        | values
        | {"inputs": inputs, "outputs": outputs, "nodes": [node | {"metadata": {}} for node in nodes]},
        "signature": {"input_specs": specs, "output_specs": [signature["output_specs"][place] for place in places]},
        "module_call_graph": [root | {"signature": root["signature"] | {"out_spec": results}}],
    }
    return SerializedGraph(source.program | {"graph_module": part}, constants, [])
