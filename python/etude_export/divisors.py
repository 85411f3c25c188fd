"""Finds in a trace what a loss is a mean over, and makes that number the weight of a loss that has none."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree

from .tracing import Trace

_aten = torch.ops.aten
_MEAN = 1  # the value of an operator's `reduction`
_SUMS = {"add", "sub", "rsub"}
_SAME_NUMBER = {"neg", "to", "type_as", "clone", "squeeze", "unsqueeze", "view", "reshape", "mean", "sum", "nan_to_num"}
_OVER_LABELS = {"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"}
_OVER_ELEMENTS = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"}
_OVER_ELEMENTS |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}

Call = Callable[..., Any]
"""Takes an operator and its arguments, among which are nodes. It runs the operator, or adds it to the graph."""


@dataclasses.dataclass(frozen=True)
class Divisor:
    """The number that one summand of a loss is a mean over."""

    description: str
    compute: Callable[[Call], Any]
    sizes: Any = None
    """The product of the free sizes, if the number follows from sizes alone, so that padding counts too."""


def arguments_of(node: Node) -> dict[str, Any]:
    """An ATen operator's arguments by name, with their defaults."""
    formals = node.target._schema.arguments
    defaults = {each.name: each.default_value for each in formals}
    return defaults | dict(zip((each.name for each in formals), node.args, strict=False)) | dict(node.kwargs)


def output_nodes(trace: Trace) -> dict[str, Node]:
    """The node of each output, by the output's name."""
    nodes = trace.program.graph.output_node().args[0]
    return dict(zip(trace.outputs, nodes[-len(trace.outputs) :], strict=True))


def _input_nodes(trace: Trace) -> list[Node]:
    nodes, specs = trace.program.graph.find_nodes(op="placeholder"), trace.program.graph_signature.input_specs
    return [node for node, spec in zip(nodes, specs, strict=True) if spec.kind == InputKind.USER_INPUT]


def _free_part(size: Any) -> Any:
    return size.node.expr.as_coeff_Mul()[1] if isinstance(size, torch.SymInt) else 1


def _is_one_number(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, Tensor) and all(isinstance(size, int) and size == 1 for size in value.shape)


def _as_tensor(call: Call, size: Any) -> Any:
    return call(_aten.scalar_tensor.default, size, dtype=torch.float32)


def _elements(node: Node, without: int | None = None) -> Divisor:
    shape = node.meta["val"].shape
    free = [dim for dim, size in enumerate(shape) if isinstance(size, torch.SymInt) and dim != without]

    def compute(call: Call) -> Any:
        sizes = [_as_tensor(call, call(_aten.sym_size.int, node, dim)) for dim in free] or [_as_tensor(call, 1)]
        return functools.reduce(functools.partial(call, _aten.mul.Tensor), sizes)

    if free_unbacked_symbols(shape):  # as after `losses[mask]`
        return Divisor("the selected elements", compute)
    sizes = math.prod(_free_part(shape[dim]) for dim in free)
    return Divisor("all elements of a tensor, with any padding", compute, sizes)


def _labels(arguments: dict[str, Any]) -> Divisor:
    labels, ignored, class_weights = arguments["target"], arguments["ignore_index"], arguments["weight"]
    if labels.meta["val"].is_floating_point():  # the probabilities of the classes
        return _elements(labels, without=min(1, labels.meta["val"].dim() - 1))

    def compute(call: Call) -> Any:
        counts = call(_aten.ne.Scalar, labels, ignored)
        if class_weights is not None:
            classes = call(_aten.mul.Tensor, labels, counts)
            counts = call(_aten.mul.Tensor, call(_aten.take.default, class_weights, classes), counts)
        return call(_aten.sum.default, counts)

    return Divisor(f"the labels that are not {ignored}{'' if class_weights is None else ', by class weight'}", compute)


def _quotient(node: Node) -> Divisor:
    value = node.meta["val"]
    if isinstance(value, Tensor):
        return Divisor("the count that it is divided by", lambda call: call(_aten.sum.default, node))
    return Divisor("the size that it is divided by", lambda call: _as_tensor(call, node), _free_part(value))


def divisors_of(trace: Trace, output: str) -> list[Divisor]:
    """The divisor of each summand of an output, as far as the operators show it."""
    varying = set(_input_nodes(trace))
    for node in trace.program.graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    found, seen, pending = [], set(), [output_nodes(trace)[output]]
    while pending:
        node = pending.pop()
        if node in seen or not _is_one_number(node) or not isinstance(node.target, torch._ops.OpOverload):
            continue
        seen.add(node)
        name, arguments = node.target._opname.removesuffix("_"), arguments_of(node)
        operands = [each for each in node.args[:2] if isinstance(each, Node) and each in varying]
        if not operands:
            continue
        if name == "div" and node.args[1] in operands:
            found.append(_quotient(node.args[1]))
        elif name in _SUMS or (name in ("mul", "div") and len(operands) == 1):
            pending += reversed(operands)
        elif name in _SAME_NUMBER and _is_one_number(node.args[0]):
            pending.append(node.args[0])
        elif name in _OVER_LABELS and arguments["reduction"] == _MEAN:
            found.append(_labels(arguments))
        elif name == "mean" or (name in _OVER_ELEMENTS and arguments["reduction"] == _MEAN):
            found.append(_elements(node.args[0]))
    return found


def _rows(trace: Trace) -> Divisor:
    first = _input_nodes(trace)[0]
    shape = first.meta["val"].shape

    def compute(call: Call) -> Any:
        is_free = shape and isinstance(shape[0], torch.SymInt)
        return _as_tensor(call, call(_aten.sym_size.int, first, 0) if is_free else (*shape, 1)[0])

    return Divisor("the rows", compute, _free_part(shape[0]) if shape else 1)


def _other_than_rows(trace: Trace) -> Divisor | None:
    divisors = divisors_of(trace, "loss")
    if counted := [each for each in divisors if each.sizes is None]:
        return counted[0]
    sizes = {each.sizes for each in divisors}
    return divisors[0] if len(sizes) == 1 and sizes.isdisjoint({1, _rows(trace).sizes}) else None


def _with_weight(trace: Trace, divisor: Divisor) -> Trace:
    program, loss = trace.program, output_nodes(trace)["loss"]
    output = program.graph.output_node()

    def add(operator: Any, *args: Any, **kwargs: Any) -> Node:
        with program.graph.inserting_before(output), loss.meta["val"].fake_mode:
            node = program.graph.call_function(operator, args, kwargs)
            node.meta["val"] = operator(*torch.fx.map_arg(args, lambda each: each.meta["val"]), **kwargs)
        node.meta["nn_module_stack"] = {}
        return node

    weight = divisor.compute(add)
    output.args = ((*output.args[0], weight),)
    program.graph_signature.output_specs.append(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(weight.name), None))
    outputs = trace.outputs | {"weight": 0}
    program.module_call_graph[0].signature.out_spec = _pytree.tree_structure(tuple(outputs))
    return dataclasses.replace(trace, outputs=outputs)


def add_missing_weight(training: Trace, evaluation: Trace) -> tuple[Trace, Trace, str | None]:
    """Adds the output `weight` to a loss that has none and is no mean over rows, and says what the weight counts."""
    traces = (training, evaluation)
    if any(each.outputs.get("loss") != 0 or "weight" in each.outputs or each.scales for each in traces):
        return training, evaluation, None
    first, second = map(_other_than_rows, traces)
    if (found := first or second) is None:
        return training, evaluation, None
    return (
        _with_weight(training, first or _rows(training)),
        _with_weight(evaluation, second or _rows(evaluation)),
        found.description,
    )
