"""Runs a graph from its JSON, operator by operator under autograd, as the C++ loader does."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._export.serde import serialize as serde

Json = dict[str, Any]

SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        f"_operator.{name}": getattr(operator, name)
        for group in ("add sub mul truediv floordiv mod pow neg pos", "eq ne lt le gt ge and_ or_ lshift rshift")
        for name in group.split()
    },
    **{
        f"torch.{name}": getattr(torch, name)
        for name in ("sym_not", "sym_int", "sym_float", "sym_ite", "sym_max", "sym_min", "_sym_sqrt", "_sym_log2")
    },
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    "_operator.abs": abs,
    "builtins.round": round,
}
_OUTSIDE_TENSORS = {"from_file", "save", "_print", "manual_seed", "set_data", "record_stream"}
_ENUMS = {
    "as_scalar_type": serde._SERIALIZE_TO_TORCH_DTYPE,
    "as_layout": serde._SERIALIZE_TO_TORCH_LAYOUT,
    "as_memory_format": serde._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
}


class NodeError(Exception):
    """An operator of the graph raised the exception that is this one's cause."""

    def __init__(self, node: Json) -> None:
        super().__init__(node["target"])
        self.node = node


def _with_grad_mode(ran: set[int], enabled: bool, graph: Json, *operands: Any) -> list[Any]:
    with torch.set_grad_enabled(enabled):
        return _run(graph, operands, ran)


def _with_autocast(
    ran: set[int], device: str, dtype: Any, enabled: bool, cache: bool, graph: Json, *operands: Any
) -> list[Any]:
    with torch.autocast(device, dtype, enabled, cache):
        return _run(graph, operands, ran)


def _cond(ran: set[int], predicate: Any, if_true: Json, if_false: Json, tensors: list[Any], *sizes: Any) -> list[Any]:
    return _run(if_true if predicate else if_false, [*tensors, *sizes], ran)


_HIGHER_ORDER: dict[str, Callable[..., list[Any]]] = {
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_grad_mode,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.higher_order.cond": _cond,
}


def is_supported(target: str, custom_operators: Collection[str]) -> bool:
    """Whether the C++ loader has an operator, if the program registers some of its own, such as mylib::loss."""
    if "::".join(target.split(".")[2:4]) in custom_operators:
        return True
    if target.startswith(("torch.ops.aten.", "torch.ops.etude.")):
        return target.split(".")[3] not in _OUTSIDE_TENSORS
    return target in SIZE_OPERATORS or target in _HIGHER_ORDER


def _read(argument: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_read(part, values) for part in argument]
    if not isinstance(argument, dict):
        return argument
    ((kind, content),) = argument.items()
    if kind in ("name", "as_name"):
        return values[content]
    if kind in _ENUMS:
        return _ENUMS[kind][content]
    match kind:
        case "as_none":
            return None
        case "as_float":
            return float(content)  # infinities are strings
        case "as_floats":
            return [float(part) for part in content]
        case "as_complex":
            return complex(float(content["real"]), float(content["imag"]))
        case "as_device":
            return torch.device("cpu")
        case "as_graph":
            return content["graph"]
    return _read(content, values)


def _bind(argument: Any, value: Any, values: dict[str, Any]) -> None:
    if isinstance(argument, list):
        for part, item in zip(argument, value, strict=True):
            _bind(part, item, values)
    elif isinstance(argument, dict):
        ((kind, content),) = argument.items()
        if kind in ("name", "as_name"):
            values[content] = value
        else:
            _bind(content, value, values)


def _call(node: Json, values: Mapping[str, Any], ran: set[int]) -> Sequence[Any]:
    """Gives one result for each of the node's outputs."""
    target, outputs = node["target"], node["outputs"]
    arguments = [_read(argument["arg"], values) for argument in node["inputs"]]
    if target in SIZE_OPERATORS:
        return [SIZE_OPERATORS[target](*arguments)]
    if target in _HIGHER_ORDER:
        results = _HIGHER_ORDER[target](ran, *arguments)
        return [results] if len(outputs) == 1 and "as_tensors" in outputs[0] else results[: len(outputs)]
    if target == "torch.ops.aten.view.default":  # a branch's other way may leave other strides
        return [arguments[0].reshape(arguments[1])]
    function = operator.attrgetter(target.removeprefix("torch.ops."))(torch.ops)
    result = function(**{argument["name"]: value for argument, value in zip(node["inputs"], arguments, strict=True)})
    return [result] if len(outputs) == 1 else result or []


def _run(graph: Json, inputs: Sequence[Any], ran: set[int]) -> list[Any]:
    ran.add(id(graph))
    values: dict[str, Any] = {}
    _bind(graph["inputs"], inputs, values)
    for node in graph["nodes"]:
        try:
            _bind(node["outputs"], _call(node, values, ran), values)
        except NodeError:
            raise
        except Exception as error:
            raise NodeError(node) from error
    return [_read(output, values) for output in graph["outputs"]]


def run(
    program: Json, tensors: Mapping[str, torch.Tensor], inputs: Sequence[torch.Tensor], ran: set[int] | None = None
) -> list[torch.Tensor]:
    """Runs a program over its parameters, buffers and constants, which `tensors` has by name.

    `ran` gets the id of each graph that has run, among them the nested ones.
    """
    module, remaining = program["graph_module"], iter(inputs)
    operands = [
        next(remaining) if kind == "user_input" else tensors[fields[f"{kind}_name"]]
        for spec in module["signature"]["input_specs"]
        for kind, fields in spec.items()
    ]
    return _run(module["graph"], operands, set() if ran is None else ran)
