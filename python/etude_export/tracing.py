"""Traces one graph with torch.export, and turns its failures into advice."""

import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Iterator, Sequence

import torch
import torch._dynamo.config
from torch import Tensor
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .batches import Batch, batch_to_trace, batched_inputs, free_dimensions, fresh
from .errors import ExportError, line_of_exception, refusal, summarise
from .guards import Guards
from .operators import exportable_operators
from .steps import Graph

WRAPPED = "model"
"""The attribute under which the traced module holds the model. It is taken off all names in the file."""


@dataclasses.dataclass(frozen=True)
class Trace:
    """What torch.export made of a graph."""

    program: torch.export.ExportedProgram
    outputs: dict[str, int]
    """The name of each output, in order, with its number of dimensions."""
    guards: Guards


def _wrap(graph: Graph, batched: Sequence[str], guards: Guards, ranks: dict[str, int]) -> torch.nn.Module:
    class Traced(torch.nn.Module):
        def forward(self, **inputs: Tensor) -> tuple[Tensor, ...]:
            for name in batched[1:]:
                torch._check(inputs[name].size(0) == inputs[batched[0]].size(0))
            # The tracer names submodules by how they are reached from here, if the model has one under two names.
            reached = dataclasses.replace(graph, model=getattr(self, WRAPPED))
            with guards.recording(inputs):
                outputs = reached.call_step(inputs)
            ranks.update({name: value.dim() for name, value in outputs.items()})
            return tuple(outputs.values())

    traced = Traced()
    traced.add_module(WRAPPED, graph.model)
    return traced


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Holds back the partial graph and the log lines that torch.export prints on a failure."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def _quickly() -> Iterator[None]:
    """With free sizes, the cache of shapes costs more than it saves. And no pass needs a graph's Python source."""
    with torch._dynamo.config.patch(fake_tensor_cache_enabled=False), _use_lazy_graph_module(True):
        yield


def _explain(graph: Graph, error: Exception) -> ExportError:
    line = line_of_exception(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return refusal(
            f"The model branches on a tensor's value, or turns one into a Python number, and the {graph.title} cannot "
            "hold that.",
            line,
            "Use torch.where or a mask for an `if`, keep a number as a tensor instead of calling int() or float(), "
            "and give a mask the size of the tensor that it is for instead of the greatest length. If an option such "
            "as layer drop leads here, turn it off. If the code is not yours to change, give a stand-in for that "
            "function.",
        )
    return refusal(
        f"torch.export cannot trace the {graph.title}: {summarise(error)}",
        line,
        "Write this part with PyTorch's tensor operations, without numpy or packed sequences. If the code is not "
        "yours to change, give a stand-in for that function.",
    )


def trace(graph: Graph, batches: Sequence[Batch]) -> Trace:
    """Traces a graph, with every size free that differs between the batches."""
    example, free = fresh(batch_to_trace(batches)), free_dimensions(batches)
    shapes = torch.export.ShapesCollection()
    for name, value in example.items():
        shapes[value] = {dim: torch.export.Dim.AUTO for owner, dim in free if owner == name}
    guards = Guards()
    ranks: dict[str, int] = {}
    module = _wrap(graph, batched_inputs(batches), guards, ranks)
    try:
        with graph.prepared(), exportable_operators(), _quietly(), _quickly():
            program = torch.export.export(module, (), example, dynamic_shapes=shapes, strict=False)
    except ExportError:
        raise
    except Exception as error:
        raise _explain(graph, error) from error
    return Trace(program, ranks, guards)
