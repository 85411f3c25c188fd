"""Turns a trace into the JSON of torch.export's schema, under the model's own names and without needless nodes."""

import dataclasses
import inspect
import json
import re
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import torch
from torch._export.serde import serialize as serde

from .errors import innermost_model_line, refusal, summarise
from .graph_branches import nest_branches
from .graph_nodes import all_graphs, names_in, reads
from .interpreter import SIZE_OPERATORS, is_supported
from .steps import Graph
from .tracing import WRAPPED, Trace

Json = dict[str, Any]
_ARITHMETIC = {f"torch.ops.aten.{name}.Tensor" for name in ("add", "sub", "mul")}
_CONDITIONS = {f"torch.ops.aten.{name}" for name in ("select.int", "lt.Scalar", "le.Scalar", "gt.Scalar", "ge.Scalar")}


@dataclasses.dataclass(frozen=True)
class SerializedGraph:
    """A graph as it goes into the file."""

    program: Json
    constants: dict[str, torch.Tensor]
    """Tensors that are not in the state dict, among them the buffers that are not persistent."""
    lines: list[str | None]
    """The model's line for each node, in the order of `all_nodes`."""


def all_nodes(program: Json) -> list[Json]:
    """The nodes of a program, with those of nested graphs."""
    return [node for graph in all_graphs(program["graph_module"]["graph"]) for node in graph["nodes"]]


def _unwrapped(name: str) -> str:
    return name.removeprefix(WRAPPED + ".")


def _module_stack(stack: str, model: torch.nn.Module) -> str:
    """Takes the wrapper out of a list of "key,path,class" entries."""
    entries = [f"L__self__,,{type(model).__module__}.{type(model).__qualname__}"]
    for entry in filter(None, stack.split(";")):
        key, path, kind = entry.split(",", 2)
        if path.startswith(WRAPPED + "."):
            call = "".join(key.partition("@")[1:])  # "@1" marks a module's second call
            entries.append(f"L__self__{_unwrapped(path)}{call},{_unwrapped(path)},{kind}")
    return ";".join(entries)


def _line(node: Json) -> str | None:
    places = re.findall(r'File "(.+)", line (\d+)', node["metadata"].get("stack_trace", ""))
    return innermost_model_line((filename, int(number)) for filename, number in reversed(places))


def _tensor_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if value.keys() == {"name"}:
            yield value["name"]
        elif "as_graph" not in value:
            yield from _tensor_names(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from _tensor_names(part)


def _drop_unread_conditions(graph: Json) -> None:
    """Layer drop at a rate of 0 compares a random number for each layer, and nothing reads the results."""
    needed, kept = set(names_in(graph["outputs"])), []
    for node in reversed(graph["nodes"]):
        if node["target"] in _CONDITIONS and needed.isdisjoint(names_in(node["outputs"])):
            del graph["tensor_values"][node["outputs"][0]["as_tensor"]["name"]]
        else:
            needed.update(reads(node))
            kept.append(node)
    graph["nodes"] = kept[::-1]


def _drop_needless_nodes(graph: Json) -> None:
    """Drops the assertions that pin the export's dtype and device, and each factor of 1 in `y + 1.0 * x`."""
    nodes = [node for node in graph["nodes"] if "._assert_tensor_metadata." not in node["target"]]
    uses: dict[str, int] = {}
    for name in _tensor_names([[node["inputs"] for node in nodes], graph["outputs"]]):
        uses[name] = uses.get(name, 0) + 1
    graph["nodes"] = []
    for node, following in zip(nodes, [*nodes[1:], None], strict=False):
        if node["target"] == "torch.ops.aten.mul.Tensor" and node["inputs"][1]["arg"] == {"as_float": 1.0}:
            source, product = node["inputs"][0]["arg"], node["outputs"][0]
            before, after = (graph["tensor_values"][each["as_tensor"]["name"]] for each in (source, product))
            # Only arithmetic that comes next cannot tell a copy from the tensor itself.
            takers = following["inputs"] if following and following["target"] in _ARITHMETIC else []
            taker = next((argument for argument in takers if argument["arg"] == product), None)
            if taker and uses[product["as_tensor"]["name"]] == 1 and before["dtype"] == after["dtype"]:
                taker["arg"] = source
                del graph["tensor_values"][product["as_tensor"]["name"]]
                continue
        graph["nodes"].append(node)


def _refuse_unsupported(graph: Graph, program: Json, custom_operators: Collection[str]) -> None:
    for node in all_nodes(program):
        rounds_to_digits = node["target"] == "builtins.round" and len(node["inputs"]) > 1
        if rounds_to_digits or not is_supported(node["target"], custom_operators):
            raise refusal(
                f"The {graph.title} calls {node['target']}, which etude does not run in C++.",
                _line(node),
                "Write this part with PyTorch's built-in tensor operations. If the code is not yours to change, give "
                "a stand-in for that function. If your C++ program registers the operator, list it in "
                "custom_operators.",
            )


def _serialize(graph: Graph, trace: Trace) -> Json:
    # The archive stores the tensors itself. Only newer versions of PyTorch can be told not to pickle them here.
    skipped = {name: False for name in inspect.signature(serde.serialize).parameters if name.startswith("serialize_")}
    try:
        with (
            mock.patch.object(serde, "canonicalize"),  # it takes most of the time, and its result is thrown away
            mock.patch.object(serde, "_SYM_OPS", {*serde._SYM_OPS, *SIZE_OPERATORS.values()}),  # which lack math.ceil
        ):
            program: Json = json.loads(serde.serialize(trace.program, **skipped).exported_program)
    except Exception as error:
        raise refusal(
            f"PyTorch cannot write the {graph.title}: {summarise(error)}",
            None,
            "An operator may take only tensors, numbers and strings, and no object such as a torch.Generator.",
        ) from error
    for node in all_nodes(program):
        if node["target"] == "builtins.round":  # which has no `ndigits` in C++
            node["inputs"] = [each for each in node["inputs"] if "as_none" not in each["arg"]]
    return program


def serialize_graph(graph: Graph, trace: Trace, custom_operators: Collection[str]) -> SerializedGraph:
    """Gives the JSON of a trace, or raises if C++ could not run it."""
    program = _serialize(graph, trace)
    _refuse_unsupported(graph, program, custom_operators)
    module = program["graph_module"]
    for each in list(all_graphs(module["graph"])):
        _drop_needless_nodes(each)
        _drop_unread_conditions(each)
        nest_branches(each, _line)
    lines = [_line(node) for node in all_nodes(program)]
    for node in all_nodes(program):
        node["metadata"] = {"nn_module_stack": _module_stack(node["metadata"].get("nn_module_stack", ""), graph.model)}
    for spec in module["signature"]["input_specs"]:
        for kind, fields in spec.items():
            if f"{kind}_name" in fields:
                fields[f"{kind}_name"] = _unwrapped(fields[f"{kind}_name"])
    module["module_call_graph"] = [
        entry | {"fqn": _unwrapped(entry["fqn"])} for entry in module["module_call_graph"] if entry["fqn"] != WRAPPED
    ]
    module["metadata"] = {}
    program["guards_code"] = []
    constants = {_unwrapped(name): value for name, value in trace.program.constants.items()}
    return SerializedGraph(program, constants, lines)
