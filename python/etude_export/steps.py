"""One graph of the file as Python computes it: a call of the model in one mode, with named inputs and outputs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .batches import Batch, describe
from .errors import ExportError, line_of_exception, refusal, summarise

Step = Callable[..., Any]
"""Takes the model and a batch's inputs, and gives the outputs."""

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


@dataclasses.dataclass(frozen=True)
class Term:
    """One term of a loss whose terms are means over different things. A step returns each under its own name."""

    loss: Tensor
    """The batch's mean."""
    weight: Tensor | float
    """What `loss` is a mean over: the batch's rows, frames or tokens. It may depend only on the batch."""
    scale: float = 1.0
    """The term's constant factor in the total loss."""


class Outputs(dict[str, Tensor]):
    """What a step has returned, by name."""

    def __init__(self, tensors: Mapping[str, Tensor], scales: Mapping[str, float] | None = None) -> None:
        super().__init__(tensors)
        self.scales = dict(scales or {})
        """The scale of each output that is a loss term."""


def weight_name(term: str) -> str:
    """The name of the output that holds a term's weight."""
    return f"{term}_weight"


def sum_of_terms(outputs: Mapping[str, Tensor], scales: Mapping[str, float]) -> Tensor:
    """The total loss."""
    first, *others = (outputs[name] * scale for name, scale in scales.items())
    return sum(others, first)


def _is_loss_stats_weight(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 3 and isinstance(result[1], Mapping)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, _NUMBERS):
        yield name, torch.scalar_tensor(value, dtype=torch.float32)
    elif isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}_{key}" if name else str(key), part)
    elif isinstance(value, Term):
        raise ExportError(f"The Term '{name}' needs a name. Return it in the step's dict, as in {{'ctc': Term(...)}}.")
    elif value is not None:
        raise ExportError(
            f"The output '{name}' is of type {type(value).__name__}, and a file's outputs are tensors. Pass a step "
            "function that returns only what is needed, such as {'loss': output.loss}."
        )


def _named(result: Mapping[Any, Any]) -> Outputs:
    """Each term's loss keeps its place, and the terms' weights come last."""
    terms = {str(name): value for name, value in result.items() if isinstance(value, Term)}
    outputs = dict(_leaves("", {name: each.loss if isinstance(each, Term) else each for name, each in result.items()}))
    for name, term in terms.items():
        if name in ("", "loss", "weight") or weight_name(name) in outputs:
            raise ExportError(
                f"A term cannot be called '{name}'. Choose a name other than 'loss' and 'weight', and leave the output "
                f"'{weight_name(name)}' for the term's weight."
            )
        if not isinstance(term.scale, int | float) or not math.isfinite(term.scale):
            raise ExportError(f"The scale of the term '{name}' must be a constant: give a finite Python number.")
        outputs.update(_leaves(weight_name(name), term.weight))
        if any(part not in outputs or outputs[part].dim() > 0 for part in (name, weight_name(name))):
            raise ExportError(f"The term '{name}' and its weight must be scalars. Reduce each to one number.")
    scales = {name: float(term.scale) for name, term in terms.items()}
    if scales and "loss" not in outputs:
        outputs = {"loss": sum_of_terms(outputs, scales)} | outputs
    return Outputs(outputs, scales)


def name_outputs(result: Any) -> Outputs:
    """Flattens what a step returns. A lone scalar is the loss, and (loss, stats, weight) is FunASR's and ESPnet's."""
    if _is_loss_stats_weight(result):
        loss, stats, weight = result
        own = {"loss": loss, "weight": weight}
        outputs = _named(own | {name: value for name, value in stats.items() if name not in own})
        squeezed = {name: value.squeeze() for name, value in outputs.items()}  # they come as [1], for DataParallel
        return Outputs(squeezed, outputs.scales)
    if isinstance(result, Tensor) and result.dim() == 0:
        return Outputs({"loss": result})
    outputs = _named(result if isinstance(result, Mapping) else {"output": result})
    if not outputs:
        raise ExportError("The model returned no tensor. Pass a step function that returns the loss.")
    return outputs


def plain_failure(error: Exception, batch: Batch, advice: str) -> ExportError:
    """The error for a step that has failed without the exporter's help."""
    if isinstance(error, IndexError) and "text" in batch and (batch["text"] < 0).any():
        advice = (
            f"`text` is padded with {int(batch['text'].min())}. Replace the padding before an embedding, and pad with "
            "what the loss ignores: for transformers, give the description pad_id=-100."
        )
    problem = f"The model fails in plain PyTorch on the batch with {describe(batch)}: {summarise(error)}"
    return refusal(problem, line_of_exception(error), advice)


@dataclasses.dataclass(frozen=True)
class Graph:
    """A graph that is to be written."""

    name: str
    """Its name in the file."""
    model: torch.nn.Module
    step: Step
    training: bool
    by_keyword: bool
    """Whether the step takes the inputs by keyword or by position."""
    inputs: tuple[str, ...]
    keep_in_eval: tuple[torch.nn.Module, ...] = ()

    @property
    def title(self) -> str:
        """What messages call it."""
        return {"model": "training graph", "eval": "evaluation graph"}.get(self.name, f"graph '{self.name}'")

    def select(self, batch: Batch) -> Batch:
        """The part of a batch that this graph takes."""
        return {name: batch[name] for name in self.inputs}

    def call_step(self, batch: Batch) -> Outputs:
        """Runs the step on the model as it is."""
        result = self.step(self.model, **batch) if self.by_keyword else self.step(self.model, *batch.values())
        return name_outputs(result)

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Puts the model into this graph's mode. Its modes, buffers and gradients are restored afterwards."""
        modes = [(module, module.training) for module in self.model.modules()]
        buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        gradients = [(parameter, parameter.grad) for parameter in self.model.parameters()]
        try:
            self.model.zero_grad(set_to_none=True)
            self.model.train(self.training)
            for part in self.keep_in_eval:
                part.eval()
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                yield
        finally:
            for module, training in modes:
                module.training = training
            for module, name, buffer, value in buffers:
                buffer.data.copy_(value)
                module._buffers[name] = buffer
            for parameter, gradient in gradients:
                parameter.grad = gradient
