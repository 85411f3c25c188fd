"""What a node of a graph's JSON reads, writes and holds."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

Json = dict[str, Any]


def all_graphs(graph: Json) -> Iterator[Json]:
    """A graph and those nested in it."""
    yield graph
    for node in graph["nodes"]:
        for argument in node["inputs"]:
            if "as_graph" in argument["arg"]:
                yield from all_graphs(argument["arg"]["as_graph"]["graph"])


def names_in(argument: Any) -> Iterator[str]:
    """The tensors and the sizes that an argument or a result refers to."""
    if isinstance(argument, list):
        for part in argument:
            yield from names_in(part)
    elif isinstance(argument, dict):
        for kind, content in argument.items():
            if kind in ("name", "as_name"):
                yield content
            elif kind != "as_graph":
                yield from names_in(content)


def reads(node: Json) -> list[str]:
    """The values that a node takes."""
    return list(names_in([argument["arg"] for argument in node["inputs"]]))


def operator_of(node: Json) -> Any:
    """None for control flow and for arithmetic on sizes."""
    target = node["target"]
    if not target.startswith("torch.ops.") or target.startswith("torch.ops.higher_order."):
        return None
    return operator.attrgetter(target.removeprefix("torch.ops."))(torch.ops)


def overwritten(node: Json) -> list[str]:
    """The tensors that a node changes in place."""
    function = operator_of(node)
    parameters = function._schema.arguments if function else []
    written = {each.name for each in parameters if each.alias_info and each.alias_info.is_write}
    return list(names_in([argument["arg"] for argument in node["inputs"] if argument["name"] in written]))
