"""Finds what a trace would freeze without a sign: random numbers from outside PyTorch, and state outside buffers."""

import contextlib
import pickle
import random
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy
import torch

from . import attributes
from .batches import Batch, fresh
from .branches import both_ways
from .draws import uniforms_as_tensors
from .errors import ExportError, format_line, is_model_code, refusal
from .skips import skipping_nothing
from .steps import Graph, plain_failure


def _random_state(model: torch.nn.Module) -> Callable[[], bytes]:
    """Gives a function that reads the global generators of Python and numpy, and those that the modules hold."""
    kinds = (random.Random, numpy.random.RandomState, numpy.random.Generator)
    values = [value for module in model.modules() for value in vars(module).values()]
    held = [value for value in values if isinstance(value, kinds)]
    own = [value for value in values if isinstance(value, torch.Generator)]
    return lambda: pickle.dumps(
        (random.getstate(), numpy.random.get_state(), held, [each.get_state().numpy() for each in own])
    )


def _line_that_changes(observe: Callable[[], Any], graph: Graph, batch: Batch) -> str | None:
    """Steps through the model's lines until what is observed has changed."""
    before, last, found = observe(), None, None

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, found
        if found or not is_model_code(frame.f_code.co_filename):
            return None
        if last and observe() != before:
            found = format_line(*last)
        caller = frame.f_back if event == "return" else None
        current = caller if caller and is_model_code(caller.f_code.co_filename) else frame
        last = current.f_code.co_filename, current.f_lineno
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        graph.call_step(fresh(batch))
    finally:
        sys.settrace(previous)
    return found


def run_plainly(graph: Graph, batch: Batch) -> None:
    """Runs the step in plain PyTorch, and raises an ExportError if the step fails."""
    try:
        with warnings.catch_warnings():  # the check shows the model's own warnings, without those about stand-ins
            warnings.simplefilter("ignore")
            outputs = graph.call_step(fresh(batch))
    except ExportError:
        raise
    except Exception as error:
        raise plain_failure(error, batch, "Correct the batch, the step function or the stand-in.") from error
    for name in ("loss", "weight"):
        if name in outputs and outputs[name].dim() > 0:
            raise ExportError(f"The output '{name}' has the shape {list(outputs[name].shape)}. Reduce it to a scalar.")


def rehearse(graph: Graph, batch: Batch) -> list[str]:
    """Runs the step in plain PyTorch with every layer, and raises if it depends on anything that a graph cannot hold.

    Gives the buffers that the step assigns to, as opposed to updating them in place.
    """
    random_state = _random_state(graph.model)
    before = random_state()
    with graph.prepared():
        every_layer = (
            skipping_nothing(graph.model, lambda: run_plainly(graph, batch))
            if graph.training
            else contextlib.nullcontext
        )
    with graph.prepared(), uniforms_as_tensors(), both_ways(), every_layer():
        torch.manual_seed(0)
        run_plainly(graph, batch)  # the first call may fill caches
        if random_state() != before:
            raise refusal(
                f"The model draws a random number from Python or numpy, or from a generator of its own, which the "
                f"{graph.title} would keep as a constant.",
                _line_that_changes(random_state, graph, batch),
                "Draw it with torch.rand, etude_export.randint or etude_export.random_subset, and use it as a tensor. "
                "etude_export.branch chooses between two functions. If the code is not yours to change, give a "
                "stand-in for that function.",
            )
    # With the same buffers and random numbers, only what depends on its own past comes out differently.
    with graph.prepared(), uniforms_as_tensors(), both_ways(), every_layer():
        torch.manual_seed(0)
        first, buffers = attributes.snapshot(graph.model), dict(graph.model.named_buffers())
        run_plainly(graph, batch)
        second = attributes.snapshot(graph.model)
        if names := attributes.changed(first, second):
            raise refusal(
                f"Each call changes '{names[0]}', which is no buffer, so the {graph.title} would not follow it.",
                _line_that_changes(lambda: attributes.changed(second, attributes.snapshot(graph.model)), graph, batch),
                "Keep it in a buffer (register_buffer), and use it as a tensor. If it is only a log, leave it out.",
            )
        return [name for name, buffer in graph.model.named_buffers() if buffers.get(name, buffer) is not buffer]
