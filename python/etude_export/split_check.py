"""Checks that the loss's weights make an update independent of how the rows are grouped into batches.

The check runs the evaluation graph, in which BatchNorm does not tie the rows together. Batches that are compared have
one shape and one seed, and each row keeps its place, so padding, dropout and rounding are the same on both sides.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind
from torch.fx import Node

from .batches import Batch, batched_inputs, describe, free_dimensions, fresh
from .divisors import Divisor, arguments_of, divisors_of, output_nodes
from .errors import ExportError
from .steps import weight_name
from .tracing import Trace

_LOSS_TOLERANCE, _GRADIENT_TOLERANCE, _WEIGHT_TOLERANCE = 1e-4, 1e-3, 1e-3
_LAST_PARAMETERS = 8
"""Only the parameters nearest to the loss get a gradient, which keeps the backward pass short."""
_ADVICE = (
    "Return {'loss': loss, 'weight': n}, where n is the count that the loss is a mean over, such as "
    "(labels != -100).sum(). If the loss adds means over different things, return a Term for each. If the rows depend "
    "on each other, as in a contrastive loss, pass splittable=False."
)


class _NotComparable(Exception):
    """The graph does not take a batch that the check has made up, or draws other random numbers for it."""


class _Runner(torch.fx.Interpreter):
    """Runs a graph, and keeps the values that the divisors need."""

    def __init__(self, trace: Trace, divisors: Sequence[Divisor]) -> None:
        super().__init__(trace.program.graph_module)
        self.extra_traceback = False
        self._kept: dict[Node, Any] = {}
        self._needed: set[Node] = set()
        for divisor in divisors:
            divisor.compute(lambda _, *args, **__: self._needed.update(x for x in args if isinstance(x, Node)))

    def run_node(self, n: Node) -> Any:
        if n.target is torch.ops.aten.batch_norm.default and arguments_of(n)["training"]:  # without running statistics
            value = self.env[arguments_of(n)["input"]].clone()
        elif str(n.target) == "etude.random_subset.default":  # a row's draws would depend on the rows before it
            with torch.random.fork_rng(devices=[]):
                value = torch.zeros_like(super().run_node(n))
        elif str(n.target) == "etude.end_branch.default":  # both ways have run
            condition, if_true, if_false = self.fetch_args_kwargs_from_env(n)[0]
            value = list(if_true if condition else if_false)
        else:
            value = super().run_node(n)
        if n in self._needed:
            self._kept[n] = value
        return value

    def value_of(self, divisor: Divisor) -> float:
        """Call after `run`."""

        def call(operator: Any, *args: Any, **kwargs: Any) -> Any:
            return operator(*torch.fx.map_arg(args, self._kept.__getitem__), **kwargs)

        with torch.no_grad():
            return float(divisor.compute(call))


@dataclasses.dataclass(frozen=True)
class _Result:
    """One batch's numbers, by term. A loss without terms is the one term 'loss'."""

    losses: dict[str, Tensor]
    weights: dict[str, float]
    divisors: dict[str, list[float]]
    next_draw: float
    """Differs if the batch has taken another count of random numbers."""


def _are_proportional(first: Sequence[float], second: Sequence[float]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(math.isclose(a * sum(second), b * sum(first), rel_tol=_WEIGHT_TOLERANCE) for a, b in pairs)


def _title(term: str) -> str:
    return "the loss" if term == "loss" else f"the term '{term}'"


class _SplitCheck:
    def __init__(self, trace: Trace, batches: Sequence[Batch]) -> None:
        self._trace, self._batches, self._batched = trace, batches, batched_inputs(batches)
        self._scales = trace.scales or {"loss": 1.0}
        self._divisors = {term: divisors_of(trace, term) for term in self._scales}
        program = trace.program
        stored = program.state_dict | program.constants
        self._specs = dict(
            zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        )
        self._stored = {node: stored[spec.target].detach() for node, spec in self._specs.items() if spec.target}
        used = dict.fromkeys(each for node in program.graph.nodes for each in node.all_input_nodes)
        trained = [node for node in used if node in self._stored and stored[self._specs[node].target].requires_grad]
        self._last = [self._stored[node].requires_grad_() for node in trained[-_LAST_PARAMETERS:]]

    def _run(self, batch: Batch, seed: int = 1) -> _Result:
        inputs = iter(fresh(batch).values())
        operands = [
            next(inputs) if spec.kind == InputKind.USER_INPUT else self._stored[node]
            for node, spec in self._specs.items()
        ]
        kinds = (spec.kind for spec in self._specs.values())
        operands = [x if kind == InputKind.PARAMETER else x.clone() for x, kind in zip(operands, kinds, strict=True)]
        runner = _Runner(self._trace, [each for own in self._divisors.values() for each in own])
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            try:
                results = runner.run(*operands)
            except (RuntimeError, AssertionError, IndexError, ValueError) as error:
                raise _NotComparable from error
            next_draw = float(torch.rand(()))
        outputs = dict(zip(output_nodes(self._trace), results[-len(self._trace.outputs) :], strict=True))
        rows = torch.tensor((*next(iter(batch.values())).shape, 1)[0])
        weights = {term: outputs.get("weight" if term == "loss" else weight_name(term), rows) for term in self._scales}
        return _Result(
            {term: outputs[term].squeeze() for term in self._scales},
            {term: float(weight.detach()) for term, weight in weights.items()},
            {term: list(map(runner.value_of, own)) for term, own in self._divisors.items()},
            next_draw,
        )

    def _rows_of(self, batch: Batch, rows: list[int]) -> Batch:
        return {name: value[rows] if name in self._batched else value for name, value in batch.items()}

    def _update(self, parts: Sequence[Batch]) -> tuple[dict[str, float], Tensor]:
        """Each term's mean and the gradient, as the trainer forms them from some batches."""
        with torch.enable_grad():
            results = list(map(self._run, parts))
            if len({each.next_draw for each in results}) > 1:
                raise _NotComparable
            means = {}
            for term in self._scales:
                total = sum(each.weights[term] for each in results)
                shares = (each.losses[term] * (each.weights[term] / total) for each in results if each.weights[term])
                means[term] = sum(shares, torch.zeros(()))
            loss = sum((means[term] * scale for term, scale in self._scales.items()), torch.zeros(()))
            has_gradient = loss.requires_grad and self._last
            gradients = torch.autograd.grad(loss, self._last, materialize_grads=True) if has_gradient else ()
        flat = torch.cat([torch.zeros(1), *(each.flatten() for each in gradients)])
        return {term: float(mean.detach()) for term, mean in means.items()}, flat

    def compare_divisors(self) -> None:
        """Finds a weight of rows for a mean over tokens even if all rows of each batch have equally many tokens."""
        if not any(self._divisors.values()):
            return
        results = list(map(self._run, self._batches))
        rows = [batch[self._batched[0]].size(0) if self._batched else 1 for batch in self._batches]
        for term, divisors in self._divisors.items():
            weights = [each.weights[term] for each in results]
            for place, divisor in enumerate(divisors):
                counts = [each.divisors[term][place] for each in results]
                # Where padding counts, only batches of one width can be joined, and for those the rows are right.
                by_rows = divisor.sizes is not None and _are_proportional(weights, rows)
                if not by_rows and not _are_proportional(weights, counts):
                    raise ExportError(
                        f"The weight of {_title(term)} is {', '.join(f'{each:g}' for each in weights)} on the batches, "
                        f"but {'a part of it' if len(divisors) > 1 else 'it'} is a mean over {divisor.description}: "
                        f"{', '.join(f'{each:g}' for each in counts)}. An update of split batches would differ from "
                        f"one of the joined batch.\n{_ADVICE}"
                    )

    def can_regroup(self, batch: Batch) -> bool:
        """Whether the batch has several rows, and each input that varies has one entry for each row."""
        varying = {name for name, _ in free_dimensions(self._batches)}
        return varying == set(self._batched) and batch[self._batched[0]].size(0) > 1

    def compare_doubled(self, batch: Batch) -> None:
        """A batch that is joined with itself has the same mean, and twice the weight."""
        once, other_seed = self._run(batch), self._run(batch, seed=2)
        twice = self._run(self._rows_of(batch, 2 * list(range(batch[self._batched[0]].size(0)))))
        for term in self._scales:
            loss, noisy, doubled = (float(each.losses[term]) for each in (once, other_seed, twice))
            weight, doubled_weight = once.weights[term], twice.weights[term]
            # Another batch size rounds and draws otherwise, so only a gross difference counts.
            if abs(doubled - loss) > 0.25 * abs(loss) + 10 * abs(noisy - loss) + 1e-3:
                raise ExportError(
                    f"With each row of the batch with {describe(batch)} given twice, {_title(term)} is {doubled:.5g} "
                    f"instead of {loss:.5g}, so it is no mean, and an update would depend on the batches' sizes.\n"
                    f"If it is a sum, divide it by {self._batched[0]}.size(0). {_ADVICE}"
                )
            is_random = weight != other_seed.weights[term]
            if not is_random and not math.isclose(doubled_weight, 2 * weight, rel_tol=_WEIGHT_TOLERANCE):
                raise ExportError(
                    f"With each row of the batch with {describe(batch)} given twice, the weight of {_title(term)} is "
                    f"{doubled_weight:g} instead of {2 * weight:g}, so it is no count.\n{_ADVICE}"
                )

    def compare_regrouped(self, batch: Batch, rounding: float) -> None:
        """With the halves P and Q of a batch, the batches PP and QQ must give the update that PQ and QP give."""
        rows = list(range(batch[self._batched[0]].size(0)))
        first, second = rows[: len(rows) // 2], rows[-(len(rows) // 2) :]
        # A model may cut the padding at the greatest length, so each batch gets the rows that have those lengths.
        lengths = (batch[name] for name in self._batched if batch[name].dim() == 1)
        longest = sorted({int(each.double().argmax()) for each in lengths})
        (means, gradient), (mixed_means, mixed_gradient) = (
            self._update([self._rows_of(batch, longest + part) for part in parts])
            for parts in ((first + first, second + second), (first + second, second + first))
        )
        differences = [
            f"{_title(term)} is {means[term]:.6g} instead of {mean:.6g}"
            for term, mean in mixed_means.items()
            if abs(means[term] - mean) > max(_LOSS_TOLERANCE, rounding) * max(abs(mean), 0.1)
        ]
        error, norm = float((gradient - mixed_gradient).norm()), float(mixed_gradient.norm())
        if error > max(_GRADIENT_TOLERANCE, rounding) * norm + 1e-6:
            differences.append(f"the gradient is off by {error / max(norm, 1e-6):.2g} of its norm")
        if differences:
            raise ExportError(
                f"When the rows of the batch with {describe(batch)} are split otherwise, {' and '.join(differences)}. "
                f"An update of split batches would differ from one of the joined batch.\n{_ADVICE}"
            )


def check_split(evaluation: Trace, batches: Sequence[Batch], rounding: float) -> bool:
    """Raises if a weight is not what its loss is a mean over. Gives whether any batch could be split."""
    check, was_split = _SplitCheck(evaluation, batches), False
    with torch.no_grad():
        with contextlib.suppress(_NotComparable):
            check.compare_divisors()
        for batch in filter(check.can_regroup, batches):
            with contextlib.suppress(_NotComparable):
                if not was_split:
                    check.compare_doubled(batch)
            with contextlib.suppress(_NotComparable):
                check.compare_regrouped(batch, rounding)
                was_split = True
    return was_split
