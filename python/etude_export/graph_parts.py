"""Cuts out of a graph the nodes that some of its outputs need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from .graph_json import SerializedGraph, all_nodes
from .graph_nodes import all_graphs, names_in, operator_of, overwritten, reads

Json = dict[str, Any]


def draws(node: Json) -> bool:
    """Whether a node, or one nested in it, may draw random numbers."""
    nested = (inner for graph in all_graphs({"nodes": [node]}) for inner in graph["nodes"])
    return any(torch.Tag.nondeterministic_seeded in getattr(operator_of(inner), "tags", ()) for inner in nested)


def view_bases(nodes: Sequence[Json]) -> dict[str, str]:
    """For each view, and each result of an operator in place, the tensor whose memory it shares."""
    bases: dict[str, str] = {}
    for node in nodes:
        function = operator_of(node)
        if function and any(result.alias_info for result in function._schema.returns):
            source = (overwritten(node) or reads(node))[0]
            bases |= dict.fromkeys(names_in(node["outputs"]), bases.get(source, source))
    return bases


def asserts(node: Json) -> bool:
    """Whether a node is there only to refuse some inputs."""
    return "._assert" in node["target"] or ".sym_constrain_range" in node["target"]


def _needed_nodes(nodes: Sequence[Json], outputs: list[Json], keep: Callable[[Json], bool]) -> list[Json]:
    """The nodes that the outputs depend on, among them any that writes to a needed tensor through a view."""
    needed, bases = set(names_in(outputs)), view_bases(nodes)
    memory = {bases.get(name, name) for name in needed}
    kept = []
    for node in reversed(nodes):
        writes_needed_memory = any(bases.get(name, name) in memory for name in overwritten(node))
        if keep(node) or writes_needed_memory or not needed.isdisjoint(names_in(node["outputs"])):
            kept.append(node)
            needed.update(reads(node))
            if node["target"] != "torch.ops.aten.sym_size.int":
                memory.update(bases.get(name, name) for name in reads(node))
    return kept[::-1]


def part_of(
    source: SerializedGraph, places: Sequence[int], keep: Callable[[Json], bool] = lambda _: False
) -> SerializedGraph:
    """A graph with the same inputs that gives only the outputs at these places. Nodes for which `keep` holds stay."""
    module = source.program["graph_module"]
    graph, signature = module["graph"], module["signature"]
    outputs = [graph["outputs"][place] for place in places]
    nodes = _needed_nodes(graph["nodes"], outputs, keep)
    used = {*names_in(outputs), *(name for node in nodes for name in (*reads(node), *names_in(node["outputs"])))}

    inputs, specs, constants = [], [], {}
    for argument, spec in zip(graph["inputs"], signature["input_specs"], strict=True):
        ((kind, fields),) = spec.items()
        if kind == "user_input" or not used.isdisjoint(names_in(argument)):
            inputs.append(argument)
            specs.append(spec)
            if (name := fields.get(f"{kind}_name")) in source.constants:
                constants[name] = source.constants[name]

    used.update(names_in(inputs))
    values = {
        kind: {name: value for name, value in graph[kind].items() if name in used}
        for kind in graph
        if kind.endswith("_values")
    }
    root, *calls = module["module_call_graph"]
    results = _pytree.treespec_dumps(_pytree.tree_structure(tuple(places)))
    part = module | {
        "graph": graph | values | {"inputs": inputs, "outputs": outputs, "nodes": nodes},
        "signature": {"input_specs": specs, "output_specs": [signature["output_specs"][place] for place in places]},
        "module_call_graph": [root | {"signature": root["signature"] | {"out_spec": results}}, *calls],
    }
    program = source.program | {"graph_module": part}
    lines = {id(node): line for node, line in zip(all_nodes(source.program), source.lines, strict=True)}
    return SerializedGraph(program, constants, [lines[id(node)] for node in all_nodes(program)])


def without_modules(source: SerializedGraph) -> SerializedGraph:
    """A copy whose nodes belong to no submodule, so that `recompute` and `graphed` leave the graph alone."""
    module = source.program["graph_module"]
    nodes = [node | {"metadata": {}} for node in module["graph"]["nodes"]]
    plain = module | {"graph": module["graph"] | {"nodes": nodes}, "module_call_graph": module["module_call_graph"][:1]}
    return SerializedGraph(source.program | {"graph_module": plain}, source.constants, source.lines)
