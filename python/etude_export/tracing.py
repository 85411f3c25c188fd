"""Traces one graph with torch.export, and turns its failures into advice."""

import contextlib
import dataclasses
import inspect
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
import torch._dynamo.config
from torch import Tensor
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.symbolic_shapes import DimConstraints, GuardOnDataDependentSymNode
from torch.nn.utils.rnn import PackedSequence

from .autocast import scopes_as_asked
from .batches import Batch, batch_to_trace, batched_inputs, free_dimensions, fresh
from .draws import uniforms_as_tensors
from .errors import ExportError, line_of_exception, refusal, summarise
from .guards import Guards
from .operators import exportable_operators
from .python_state import run_plainly
from .skips import Skips, find_skips
from .steps import Graph

WRAPPED = "model"
"""The attribute under which the traced module holds the model. It is taken off all names in the file."""


@dataclasses.dataclass(frozen=True)
class Trace:
    """What torch.export made of a graph."""

    program: torch.export.ExportedProgram
    outputs: dict[str, int]
    """The name of each output, in order, with its number of dimensions."""
    scales: dict[str, float]
    """The scale of each output that is a loss term."""
    guards: Guards
    skipped_layers: int = 0
    """How many layers the model's own `if`s may skip."""


@contextlib.contextmanager
def _copying_back(model: torch.nn.Module, assigned: Sequence[str]) -> Iterator[None]:
    """Turns `self.buffer = value` into an update in place. torch.export drops such an assignment in a submodule."""
    places = []
    for path, _, name in (each.rpartition(".") for each in assigned):
        buffers = model.get_submodule(path)._buffers
        places.append((buffers, name, buffers[name]))
        buffers[name] = buffers[name].clone()  # the backward pass may need the old value
    yield
    for buffers, name, stored in places:
        buffers[name] = stored.copy_(buffers[name].detach())


def _wrap(
    graph: Graph,
    batched: Sequence[str],
    assigned: Sequence[str],
    skips: Skips | None,
    guards: Guards,
    ranks: dict[str, int],
    scales: dict[str, float],
) -> torch.nn.Module:
    class Traced(torch.nn.Module):
        def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
            inputs = dict(zip(graph.inputs, values, strict=True))
            for name in batched[1:]:
                torch._check(inputs[name].size(0) == inputs[batched[0]].size(0))
            # The tracer names submodules by how they are reached from here, if the model has one under two names.
            reached = dataclasses.replace(graph, model=getattr(self, WRAPPED))
            skipping = skips.following(graph.model) if skips else contextlib.nullcontext()
            with guards.recording(inputs), _copying_back(graph.model, assigned), uniforms_as_tensors(), skipping:
                outputs = reached.call_step(inputs)
            ranks.update({name: value.dim() for name, value in outputs.items()})
            scales.update(outputs.scales)
            return tuple(outputs.values())

    # torch.export names the graph's inputs after the signature.
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *graph.inputs)]
    vars(Traced.forward)["__signature__"] = inspect.Signature(parameters)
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


def _without_solving() -> contextlib.AbstractContextManager[object]:
    """torch.export solves its guards only to suggest ranges, and sympy throws on those of two strides."""
    return mock.patch.object(DimConstraints, "solve", lambda _: None)


def _explain(graph: Graph, error: Exception) -> ExportError:
    line = line_of_exception(error)
    values = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    if any(isinstance(value, PackedSequence) for value in values):
        return refusal(
            f"The model packs its sequences, which the {graph.title} cannot hold.",
            line,
            "Run the layer on the padded tensor, and mask its output. In one direction, that gives the same result. "
            "With two, the backward one then starts in the padding; the manual shows how to avoid that.",
        )
    if isinstance(error, GuardOnDataDependentSymNode):
        return refusal(
            f"The model branches on a tensor's value, or turns one into a Python number, and the {graph.title} cannot "
            "hold that.",
            line,
            "Use torch.where or a mask for an `if`, keep a number as a tensor instead of calling int() or float(), "
            "and give a mask the size of the tensor that it is for instead of the greatest length. For a random "
            "choice, use etude_export.randint or etude_export.branch. If a check of the labels leads here, call the "
            "model without them and compute the loss in the step. If the code is not yours to change, give a stand-in "
            "for that function.",
        )
    problem = f"torch.export cannot trace the {graph.title}: {summarise(error)}"
    if not any(frame.f_code.co_name == "call_step" for frame, _ in traceback.walk_tb(error.__traceback__)):
        return refusal(problem, None, "That happened outside the model's code. Try batches of other sizes.")
    return refusal(
        problem,
        line,
        "Write this part with PyTorch's tensor operations, without numpy. If the code is not "
        "yours to change, give a stand-in for that function.",
    )


def trace(graph: Graph, batches: Sequence[Batch], assigned: Sequence[str]) -> Trace:
    """Traces a graph, with every size free that differs between the batches. The step assigns to some buffers."""
    example, free = fresh(batch_to_trace(batches)), free_dimensions(batches)
    shapes = tuple({dim: torch.export.Dim.AUTO for owner, dim in free if owner == name} for name in example)
    guards = Guards()
    ranks: dict[str, int] = {}
    scales: dict[str, float] = {}
    try:
        with graph.prepared(), _quietly():
            skips = find_skips(graph.model, lambda: run_plainly(graph, example)) if graph.training else None
        module = _wrap(graph, batched_inputs(batches), assigned, skips, guards, ranks, scales)
        with graph.prepared(), exportable_operators(), scopes_as_asked(), _quietly(), _quickly(), _without_solving():
            program = torch.export.export(module, tuple(example.values()), dynamic_shapes=shapes, strict=False)
    except ExportError:
        raise
    except Exception as error:
        raise _explain(graph, error) from error
    return Trace(program, ranks, scales, guards, skips.marked if skips else 0)
