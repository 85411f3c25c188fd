"""Turns the marks of a trace's branches into torch.cond nodes, whose conditions are computed on the host.

So the way that is not taken costs nothing and leaves no gradient, and no device is waited for.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .errors import ExportError, refusal
from .graph_nodes import all_graphs, names_in, overwritten, reads

Json = dict[str, Any]
LineOf = Callable[[Json], str | None]

_BEGIN, _END = (f"torch.ops.etude.{name}_branch.default" for name in ("begin", "end"))
_SIZE = "torch.ops.aten.sym_size.int"
_WAY = "random_way_"  # C++ tells a random branch from a torch.cond on values by this name
_TABLES = {
    "tensor_values": lambda name: {"as_tensor": {"name": name}},
    "sym_int_values": lambda name: {"as_sym_int": {"as_name": name}},
    "sym_bool_values": lambda name: {"as_sym_bool": {"as_name": name}},
    "sym_float_values": lambda name: {"as_sym_float": {"as_name": name}},
}


def random_ways(graph: Json) -> list[Json]:
    """The nested graphs that run at random."""
    arguments = (each["arg"] for inner in all_graphs(graph) for node in inner["nodes"] for each in node["inputs"])
    nested = (argument["as_graph"] for argument in arguments if "as_graph" in argument)
    return [each["graph"] for each in nested if each["name"].startswith(_WAY)]


def _results(nodes: Iterable[Json]) -> set[str]:
    return {name for node in nodes for name in names_in(node["outputs"])}


def _makers(nodes: Iterable[Json]) -> dict[str, Json]:
    return {name: node for node in nodes for name in names_in(node["outputs"])}


def _rename(argument: Any, names: Mapping[str, str]) -> None:
    if isinstance(argument, list):
        for part in argument:
            _rename(part, names)
    elif isinstance(argument, dict):
        for kind, content in argument.items():
            if kind in ("name", "as_name"):
                argument[kind] = names.get(content, content)
            elif kind != "as_graph":
                _rename(content, names)


def _leave_modules(node: Json) -> None:
    """`recompute` and `graphed` leave out a node that belongs to no submodule."""
    node["metadata"] = node["metadata"] | {"nn_module_stack": ""}


def _draw_on_host(graph: Json, line_of: LineOf) -> None:
    """A node without a device runs on the host, and the export's device stands for the run's."""
    tensors, makers = graph["tensor_values"], _makers(graph["nodes"])
    on_host: set[str] = set()
    for begin in (node for node in graph["nodes"] if node["target"] == _BEGIN):
        pending = reads(begin)
        while pending:
            name = pending.pop()
            if name not in makers:
                raise refusal(
                    "The condition of a random branch depends on the model's tensors or on the batch's values.",
                    line_of(begin),
                    "Make it from torch.rand or torch.randint, Python numbers and sizes. For a choice by values, use "
                    "torch.where or torch.cond.",
                )
            on_host.add(name)
            pending += [each for each in reads(makers[name]) if each in tensors and each not in on_host]
    for node in graph["nodes"]:
        taken = [name for name in reads(node) if name in tensors]
        if not on_host.isdisjoint(names_in(node["outputs"])) or (taken and on_host.issuperset(taken)):
            if node["target"] != _BEGIN:
                on_host.update(names_in(node["outputs"]))
            node["inputs"] = [each for each in node["inputs"] if each["name"] != "device"]
            node["target"] = node["target"].replace("aten.to.device", "aten.to.dtype")
            _leave_modules(node)
        elif any(name in on_host and tensors[name]["sizes"] for name in taken):
            problem = "The random numbers of a branch's condition are also used with the model's tensors."
            raise refusal(problem, line_of(node), "They stay on the host, so use each as a tensor without dimensions.")


def _read_size_outside(node: Json, graph: Json, known: set[str]) -> bool:
    """Has a node take its size from one of the known tensors, if one has that size."""
    (name,) = names_in(node["outputs"])
    for tensor, meta in graph["tensor_values"].items():
        if tensor in known and graph["sym_int_values"][name] in meta["sizes"]:
            node["inputs"][0]["arg"] = _TABLES["tensor_values"](tensor)
            node["inputs"][1]["arg"] = {"as_int": meta["sizes"].index(graph["sym_int_values"][name])}
            return True
    return False


def _take_out_sizes(way: list[Json], needed: set[str], graph: Json, known: set[str], line_of: LineOf) -> list[Json]:
    """A trace computes a size once, where it first needs that size. Takes those out of a way that are needed later."""
    inside = _results(way)
    taken: list[Json] = []
    for node in reversed(way):
        if needed.isdisjoint(names_in(node["outputs"])):
            continue
        if node["target"] == _SIZE:
            can_leave = inside.isdisjoint(reads(node)) or _read_size_outside(node, graph, known)
        else:
            can_leave = graph["tensor_values"].keys().isdisjoint([*reads(node), *names_in(node["outputs"])])
        if not can_leave:
            raise refusal(
                "A value is computed in a part of the model that runs at random, and is used after that part.",
                line_of(node),
                "Compute it before that part, or make it a result of both functions of etude_export.branch.",
            )
        needed = needed | set(reads(node))
        _leave_modules(node)
        taken.insert(0, node)
    way[:] = [node for node in way if not any(node is each for each in taken)]
    return taken


def _nested(name: str, nodes: list[Json], inputs: list[str], outputs: list[str], graph: Json) -> Json:
    own = _results(nodes)
    tables = {kind: {each: meta for each, meta in graph.get(kind, {}).items() if each in own} for kind in _TABLES}
    arguments = []
    for each in inputs:
        kind = next(kind for kind in _TABLES if each in graph.get(kind, {}))
        tables[kind][each] = graph[kind][each]
        arguments.append(_TABLES[kind](each))
    for kind in _TABLES:
        graph[kind] = {each: meta for each, meta in graph.get(kind, {}).items() if each not in own}
    body = {"inputs": arguments, "outputs": list(map(_TABLES["tensor_values"], outputs)), "nodes": nodes}
    body |= tables | {"is_single_tensor_return": False, "custom_obj_values": {}}  # type: ignore[arg-type]
    return {"as_graph": {"name": name, "graph": body}}


def _nest(graph: Json, end: Json, line_of: LineOf) -> None:
    """For a branch that has no marks inside."""
    nodes, makers = graph["nodes"], _makers(graph["nodes"])
    turn = makers[reads(end)[0]]
    begin = makers[reads(turn)[0]]
    first, middle, last = (next(i for i, node in enumerate(nodes) if node is mark) for mark in (begin, turn, end))
    before, ways, after = nodes[:first], [nodes[first + 1 : middle], nodes[middle + 1 : last]], nodes[last + 1 :]

    # After a write in place, the trace goes on with the write's result, which is the tensor itself.
    names: dict[str, str] = {}
    for node in nodes[first:last]:
        if len(written := overwritten(node)) == 1 and len(results := list(names_in(node["outputs"]))) == 1:
            names[results[0]] = names.get(written[0], written[0])
    _rename([graph["outputs"], *(each["arg"] for node in nodes[first:] for each in node["inputs"])], names)

    known = _results(before) | set(names_in(graph["inputs"]))
    needed = {name for node in after for name in reads(node)} | set(names_in(graph["outputs"]))
    sizes = _take_out_sizes(ways[1], needed, graph, known, line_of)
    needed |= {name for node in (*sizes, *ways[1]) for name in reads(node)}
    sizes = _take_out_sizes(ways[0], needed, graph, known, line_of) + sizes

    outputs = [list(names_in(each["arg"])) for each in end["inputs"][1:]]
    used = [name for node in (*ways[0], *ways[1]) for name in reads(node)] + outputs[0] + outputs[1]
    inside = _results((*ways[0], *ways[1]))
    inputs = [name for name in dict.fromkeys(used) if name not in inside]
    tensors = [name for name in inputs if name in graph["tensor_values"]]
    numbers = [name for name in inputs if name not in tensors]
    nested = [
        _nested(f"{_WAY}{reads(turn)[0]}_{place}", way, tensors + numbers, results, graph)
        for place, (way, results) in enumerate(zip(ways, outputs, strict=True))
    ]
    operands = [{"as_tensors": [{"name": name} for name in tensors]}]
    operands += nested[0]["as_graph"]["graph"]["inputs"][len(tensors) :]
    cond = {
        "target": "torch.ops.higher_order.cond",
        "inputs": [{"name": "", "arg": each, "kind": 1} for each in (begin["inputs"][0]["arg"], *nested, *operands)],
        "outputs": list(map(_TABLES["tensor_values"], names_in(end["outputs"]))),
        "metadata": begin["metadata"],
    }
    for mark in (reads(turn)[0], reads(end)[0]):
        del graph["tensor_values"][mark]
    graph["nodes"] = [*before, *sizes, cond, *after]


def nest_branches(graph: Json, line_of: LineOf) -> None:
    """Rewrites one graph, without the graphs that it has inside. `line_of` gives the model's line for a node."""
    _draw_on_host(graph, line_of)
    for end in [node for node in graph["nodes"] if node["target"] == _END]:
        _nest(graph, end, line_of)
    if any(node["target"] == _BEGIN for node in graph["nodes"]):
        raise ExportError(
            "A random branch ends in another no_grad or autocast scope than it begins in. Move the scope."
        )
