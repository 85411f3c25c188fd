"""Compares a graph, as read back from the file, with the model that has no stand-ins."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from . import interpreter, term_weights
from .archive import Archive
from .batches import Batch, describe, fresh
from .draws import ExtremeUniforms, from_torch
from .errors import ExportError, refusal, summarise
from .graph_branches import random_ways
from .graph_json import all_nodes
from .guards import Guards
from .ranges import outside_ranges
from .rounding import RampedRelus, rounding_of
from .skips import BRANCH_ADVICE
from .steps import Graph, plain_failure, sum_of_terms, weight_name

TOLERANCE = 1e-4
"""The greatest error of a tensor, as a share of its norm, unless the graph computes in 16 bits."""
_SEED = 1


class ModelFailure(ExportError):
    """The model itself does not take a batch, so there is nothing to compare with."""


@dataclasses.dataclass(frozen=True)
class _Draws:
    """The random numbers of one comparison, and its derivative of ReLU."""

    seed: int = _SEED
    low: float | None = None
    """As ExtremeUniforms has it."""
    ramped: bool = False
    """Whether both backward passes run under RampedRelus."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.nullcontext() if self.low is None else ExtremeUniforms(self.low):
            torch.manual_seed(self.seed)
            yield


_FURTHER_DRAWS = [_Draws(low=0), _Draws(low=1), *(_Draws(seed, 0.5 if seed % 2 else None) for seed in range(2, 100))]
"""The first two run every layer and none."""
_MIXED_CHOICES = 12
"""So many layers are each skipped or run by the toss of a coin, in as many comparisons as that takes."""


@dataclasses.dataclass(frozen=True)
class _Result:
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]
    custom_backwards: list[str]


def _custom_backwards(objective: Tensor) -> list[str]:
    """The torch.autograd.Function classes that a value was computed with."""
    seen, pending = set(), [objective.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return sorted({node._forward_cls.__qualname__ for node in seen if hasattr(node, "_forward_cls")})


def _finish(
    outputs: dict[str, Tensor],
    loss: Tensor | None,
    parameters: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    ramped: bool,
) -> _Result:
    """Runs the backward pass from the loss, or without one from a fixed random mix of the outputs."""
    objective: Tensor | float
    if loss is not None:
        objective = loss
    else:
        generator = torch.Generator().manual_seed(_SEED)
        tracked = [value for value in outputs.values() if value.is_floating_point()]
        objective = sum(((value * torch.randn(value.shape, generator=generator)).sum() for value in tracked), 0.0)
    custom = []
    if isinstance(objective, Tensor) and objective.requires_grad:
        custom = _custom_backwards(objective)
        with RampedRelus() if ramped else contextlib.nullcontext():
            objective.backward()
    gradients = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for parameter in parameters.values():
        parameter.grad = None
    return _Result(
        {name: value.detach().clone() for name, value in outputs.items()},
        gradients,
        {name: value.detach().clone() for name, value in buffers.items()},
        custom,
    )


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().nan_to_num(0, 0, 0) * 1.0))


def difference_of(actual: Tensor, expected: Tensor, floor: float, rounding: float = 0.0) -> str | None:
    """Says how two tensors differ, unless they agree to the tolerance. A norm under `floor` counts as `floor`."""
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)} instead of {list(expected.shape)}"
    if expected.is_floating_point() or expected.is_complex():
        error, scale = _norm(actual - expected), max(_norm(expected), floor)
        if error <= max(TOLERANCE, rounding) * scale and torch.equal(actual.isfinite(), expected.isfinite()):
            return None
        if expected.numel() > 1:
            return f"is off by {error / scale:.2g} of its norm" if error else "is not finite in other places"
    elif torch.equal(actual, expected):
        return None
    return f"is {actual.item():.7g} instead of {expected.item():.7g}" if expected.numel() == 1 else "differs"


def _first_difference(
    kind: str, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], rounding: float
) -> str | None:
    floor = 1e-3
    if kind == "gradient of":  # one that is zero in theory, as a key's bias has, is all rounding error
        floor = max([1e-2 * _norm(value) for value in expected.values()] + [1e-30])
    for name, value in expected.items():
        if name not in actual:
            return f"the {kind} '{name}' is missing"
        if difference := difference_of(actual[name], value, floor, rounding):
            return f"the {kind} '{name}' {difference}"
    return None


@dataclasses.dataclass(frozen=True)
class Check:
    """The check of one graph."""

    graph: Graph
    outputs: list[str]
    scales: dict[str, float]
    guards: Guards
    lines: list[str | None]
    skipped_layers: int = 0

    @property
    def weight_outputs(self) -> list[str]:
        """The outputs that the trainer needs before forward: the weight of each term, and then that of the loss."""
        return [*map(weight_name, self.scales), *(name for name in self.outputs if name == "weight")]

    def _run_model(self, batch: Batch, draws: _Draws) -> _Result:
        model = self.graph.model
        with self.graph.prepared():
            try:
                with draws.applied():
                    outputs = self.graph.call_step(fresh(batch))
                parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
                result = _finish(outputs, outputs.get("loss"), parameters, buffers, draws.ramped)
            except Exception as error:
                advice = "The file is checked against the model, so give only batches that the model takes."
                raise ModelFailure(str(plain_failure(error, batch, advice))) from error
        compared = {"the loss": result.outputs["loss"]} if "loss" in result.outputs else {}
        compared |= {f"the gradient of '{name}'": value for name, value in result.gradients.items()}
        for what, value in compared.items():
            if not value.isfinite().all():
                raise ModelFailure(
                    f"On the batch with {describe(batch)}, {what} is not finite in plain PyTorch, so the file cannot "
                    "be checked on it.\nGive batches that the model can train on: CTC needs more frames than tokens."
                )
        return result

    def _forward(
        self, archive: Archive, batch: Batch, draws: _Draws, ran: set[int]
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Gives the file's outputs, and the tensors that it has run with."""
        stored = archive.weights | archive.constants[self.graph.name]
        copies = {
            id(value): value if isinstance(value, torch.nn.Parameter) else value.clone() for value in stored.values()
        }
        tensors = {name: copies[id(value)] for name, value in stored.items()}
        with torch.random.fork_rng(devices=[]), draws.applied():
            inputs = list(fresh(batch).values())
            return interpreter.run(archive.programs[self.graph.name], tensors, inputs, ran), tensors

    def _run_file(self, archive: Archive, batch: Batch, draws: _Draws, ran: set[int]) -> _Result:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            results, tensors = self._forward(archive, batch, draws, ran)
            parameters = {name: tensors[name] for name, _ in self.graph.model.named_parameters()}
            buffers = {name: tensors.get(name, value) for name, value in self.graph.model.named_buffers()}
            outputs = dict(zip(self.outputs, results, strict=True))
            loss = sum_of_terms(outputs, self.scales) if self.scales else outputs.get("loss")  # as the trainer has it
            return _finish(outputs, loss, parameters, buffers, draws.ramped)

    def _check_terms(self, archive: Archive, batch: Batch, expected: Mapping[str, Tensor]) -> None:
        rounding = rounding_of(archive.programs[self.graph.name])
        if difference := difference_of(sum_of_terms(expected, self.scales), expected["loss"], 1e-3, rounding):
            raise ExportError(
                f"On the batch with {describe(batch)}, the scaled sum of the terms {difference}, which is the step's "
                "loss. Return every part of the loss as a Term, with a scale that is the same for all batches."
            )
        name = term_weights.graph_name(self.graph.name)
        results = interpreter.run(archive.programs[name], archive.constants[name], list(fresh(batch).values()))
        for output, result in zip(self.weight_outputs, results, strict=True):
            if difference := difference_of(result, expected[output], 1e-3):
                raise ExportError(
                    f"On the batch with {describe(batch)}, '{output}' {difference} when it is computed before the "
                    "forward pass. Compute the weight from the batch alone, without operations in place."
                )

    def run(self, archive: Archive, batch: Batch) -> None:
        """Raises unless the outputs, the gradients and the buffers agree on a batch, on every way of each branch."""
        batch = self.graph.select(batch)
        ways = set(map(id, random_ways(archive.programs[self.graph.name]["graph_module"]["graph"])))
        ran: set[int] = set()
        self._run_with(archive, batch, _Draws(), ran)
        if self.skipped_layers > 1:  # with every layer or none, a choice that depends on another choice goes unseen
            for place in range(math.ceil(_MIXED_CHOICES / self.skipped_layers)):
                self._run_with(archive, batch, _Draws(100 + place, 0.5), ran)
        for draws in _FURTHER_DRAWS:
            if not ways <= ran and self._may_run_any(ways - ran, archive, batch, draws):
                self._run_with(archive, batch, draws, ran)
        if not ways <= ran:
            raise ExportError(
                f"On the batch with {describe(batch)}, one way of a random branch was not taken in "
                f"{len(_FURTHER_DRAWS)} tries, so it cannot be checked.\nWrite a rare condition as torch.rand(()) < p."
            )

    def _may_run_any(self, ways: set[int], archive: Archive, batch: Batch, draws: _Draws) -> bool:
        ran: set[int] = set()
        with torch.no_grad(), contextlib.suppress(interpreter.NodeError):  # the comparison explains such an error
            self._forward(archive, batch, draws, ran)
        return not ways.isdisjoint(ran)

    def _run_with(self, archive: Archive, batch: Batch, draws: _Draws, ran: set[int]) -> None:
        try:
            with from_torch() as called:
                self._require_equal(archive, batch, draws, ran)
        except ExportError as error:
            if not called:
                raise
            try:  # a stand-in may leave out a draw of Python's that has no effect
                self._require_equal(archive, batch, draws, ran)
            except ExportError:
                raise error from error.__cause__

    def _require_equal(self, archive: Archive, batch: Batch, draws: _Draws, ran: set[int]) -> None:
        # A stand-in's rounding can put a value on the other side of a kink. Among a large model's millions of ReLUs
        # that happens on many batches. Slightly other inputs miss the rarer kinks. A wrong gradient fails every try.
        if all(self._compare(archive, batch, each, ran) for each in (draws, dataclasses.replace(draws, ramped=True))):
            moved = {name: value * 0.99 if value.is_floating_point() else value for name, value in batch.items()}
            if error := self._compare(archive, moved, draws, ran):
                raise error

    def _compare(self, archive: Archive, batch: Batch, draws: _Draws, ran: set[int]) -> ExportError | None:
        """Gives the error if only gradients differ, and raises any other."""
        program = archive.programs[self.graph.name]
        expected = self._run_model(batch, draws)
        subject = f"On the batch with {describe(batch)}, the {self.graph.title}"
        if reason := outside_ranges(program, batch):
            raise self._blame(f"{subject} cannot run: {reason}.", batch)
        try:
            actual = self._run_file(archive, batch, draws, ran)
        except interpreter.NodeError as error:
            line = next(at for node, at in zip(all_nodes(program), self.lines, strict=True) if node is error.node)
            cause = "" if "._assert" in str(error) else f" in {error}: {summarise(error.__cause__ or error)}"
            raise self._blame(f"{subject} fails{cause}.", batch, line) from error
        except RuntimeError as error:
            raise self._blame(f"{subject} fails in its backward pass: {summarise(error)}.", batch) from error

        rounding = rounding_of(program)
        difference = _first_difference("output", actual.outputs, expected.outputs, rounding)
        if difference := difference or _first_difference("buffer", actual.buffers, expected.buffers, rounding):
            blamed = self._blame(f"{subject} differs from the model: {difference}.", batch)
            if random_ways(program["graph_module"]["graph"]):
                raise ExportError(f"{blamed} A random `if` may also do more than to skip layers. {BRANCH_ADVICE}")
            raise blamed
        if self.scales:
            self._check_terms(archive, batch, expected.outputs)
        if difference := _first_difference("gradient of", actual.gradients, expected.gradients, rounding):
            suspects = ", ".join(expected.custom_backwards)
            return refusal(
                f"{subject} gives the model's outputs, but {difference}.",
                None,
                (f"The model has a backward pass of its own in {suspects}. " if suspects else "")
                + ("The gradient comes from the terms, so none of them may be detached. " if self.scales else "")
                + "A file holds only the forward pass, without gradient hooks and without the backward of a "
                "torch.autograd.Function. Get the same gradient from plain operations, in the model or in a stand-in: "
                "x + (f(x) - x).detach() passes it through f unchanged, and x * k + (x - x * k).detach() scales it.",
            )
        return None

    def _blame(self, problem: str, batch: Batch, line: str | None = None) -> ExportError:
        return self.guards.explain(problem, batch) or refusal(
            problem,
            line,
            "Something in the trace is a constant that the model computes anew. Look for a random number from outside "
            "PyTorch, a tensor that is kept between calls but is no buffer, a branch on a size of 1, or a stand-in "
            "that differs from its original. With dropout, a stand-in must also draw the same random numbers.",
        )
