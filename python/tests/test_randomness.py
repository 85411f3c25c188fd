"""Random choices inside a model: that they export, that the check sees both ways, and their distributions."""

import collections
import random
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy
import pytest
import torch
from scipy import stats
from torch import Tensor, nn
from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices

from etude_export import ExportError, branch, export, interpreter, randint
from etude_export.archive import Archive
from etude_export.draws import from_torch
from etude_export.families.span_masks import span_mask
from etude_export.graph_json import all_nodes
from small_modules import Projected, batches


def assert_same_distribution(first: Callable[[], Hashable], second: Callable[[], Hashable], draws: int) -> None:
    """By a chi-squared test of two samples, with seeded generators."""
    random.seed(0)
    numpy.random.seed(0)
    counts = [collections.Counter(draw() for _ in range(draws)) for draw in (first, second)]
    outcomes = list(counts[0] | counts[1])
    assert len(outcomes) > 1
    assert stats.chi2_contingency([[each[outcome] for outcome in outcomes] for each in counts]).pvalue > 1e-3


def runner(path: Path, *inputs: Tensor) -> Callable[[], list[Tensor]]:
    archive = Archive.read(path)
    return lambda: interpreter.run(archive.programs["model"], archive.weights | archive.constants["model"], inputs)


class Adding(nn.Module):
    """Adds a power of two, so a sum of several shows which have run. It may skip itself, as in stochastic depth."""

    def __init__(self, place: int, rate: float = 0) -> None:
        super().__init__()
        self.addend, self.rate = nn.Parameter(torch.tensor(2.0**place)), rate

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.rate > 0 and torch.rand(1).item() < self.rate:
            return x
        return x + self.addend


class Dropping(nn.Module):
    """Each layer is skipped in the words of another toolkit."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.layers, self.rate = nn.ModuleList(Adding(place, rate * (place > 3)) for place in range(5)), rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x.mean()
        skips = torch.rand([]) < self.rate
        if not skips:
            x = self.layers[0](x)
        if torch.empty(2).uniform_()[1] >= 2 * self.rate:
            x = self.layers[1](x)
        if numpy.random.random() > self.rate:
            x = self.layers[2](x)
        for layer in self.layers[3:]:
            if random.random() < self.rate:
                continue
            x = layer(x)
        return x.mean()


def test_layers_are_skipped_as_often_as_in_python_and_then_get_no_gradient(tmp_path: Path) -> None:
    model, zeros = Dropping(0.2), torch.zeros(2, 6, 4)
    export(model, tmp_path / "m.pt2", batches())
    run = runner(tmp_path / "m.pt2", zeros)
    assert_same_distribution(lambda: run()[0].item(), lambda: model(zeros).item(), 600)

    archive = Archive.read(tmp_path / "m.pt2")
    weights = list(archive.weights.values())
    for _ in range(10):
        loss = interpreter.run(archive.programs["model"], archive.weights, [zeros])[0]
        gradients = torch.autograd.grad(loss, weights, allow_unused=True) if loss.requires_grad else ()
        assert sum(2**place for place, each in enumerate(gradients) if each is not None) == loss.item()


def test_a_rate_of_zero_leaves_no_branch(tmp_path: Path) -> None:
    export(Dropping(0), tmp_path / "m.pt2", batches())
    nodes = all_nodes(Archive.read(tmp_path / "m.pt2").programs["model"])
    assert not {node["target"].split(".")[3] for node in nodes} & {"cond", "select", "lt", "gt", "ge"}


class RarelyWithout(nn.Module):
    """Without its layer, it adds nothing, which is not the layer's input."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = Adding(0)

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(2):
            if not self.training or torch.rand(()) > 1e-6:
                x = x + self.layer(x)
        return x.mean()


def test_the_check_takes_a_rare_way_and_its_advice_works(tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=r"(?s)training graph differs from the model.*etude_export.branch"):
        export(RarelyWithout(), tmp_path / "m.pt2", batches())

    def forward(model: RarelyWithout, x: Tensor) -> Tensor:
        def once(x: Tensor) -> Tensor:
            return branch(torch.rand(()) > 1e-6, lambda: x + model.layer(x), lambda: x)

        return (once(once(x)) if model.training else original(model, x)).mean()

    original = RarelyWithout.forward
    export(RarelyWithout(), tmp_path / "m.pt2", batches(), stand_ins={original: forward})


class Dependent(nn.Module):
    """With every layer or none, each of its styles gives what layer drop gives."""

    def __init__(self, style: str) -> None:
        super().__init__()
        self.layers, self.style = nn.ModuleList(map(Adding, range(2))), style

    def runs(self) -> bool:
        return not self.training or bool(torch.rand(()) > 0.01)

    def forward(self, x: Tensor) -> Tensor:
        for layer in [each for each in self.layers if self.style != "chosen first" or self.runs()]:
            if self.style == "early exit" and not self.runs():
                break
            if self.style != "two draws" or (self.runs() and self.runs()):
                x = layer(x)
        return x.mean()


@pytest.mark.parametrize("style", ["chosen first", "early exit", "two draws"])
def test_choices_that_are_not_one_draw_before_each_layer_are_refused(style: str, tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=r"(?s)training graph differs from the model.*etude_export.branch"):
        export(Dependent(style), tmp_path / "m.pt2", batches())


class Glitching(Adding):
    """It seldom runs, and then seldom adds."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and torch.rand(()) < self.rate:
            return x
        return x + self.addend * (self.training and random.randrange(1000) == 0)


def test_a_draw_of_pythons_is_found_in_a_layer_that_is_mostly_skipped(tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=r"(?s)would keep as a constant.*random\.randrange"):
        export(Glitching(0, 0.99), tmp_path / "m.pt2", batches(), step=lambda model, x: model(x).mean())


class Chunked(Projected):
    """Draws as WeNet's dynamic chunks do, and then one of three strides."""

    def chunk(self, frames: int) -> Tensor:
        size, left = int(torch.randint(1, frames, (1,))), 0
        if size > frames // 2:
            size = frames
        else:
            size = size % 3 + 1
            left = int(torch.randint(0, (frames - 1) // size, (1,)))
        return torch.tensor(100 * size + 10 * left)

    def thin(self, x: Tensor) -> Tensor:
        return x[:, :: random.choice([1, 2, 3])]

    def forward(self, x: Tensor) -> Tensor:
        return self.chunk(x.size(1)) + self.thin(x * self.scale).mean(0).sum()


def traced_chunk(_: Chunked, frames: int) -> Tensor:
    drawn = randint(1, frames)
    is_whole = drawn > frames // 2
    size = torch.where(is_whole, frames, drawn % 3 + 1)
    return 100 * size + 10 * randint(0, torch.where(is_whole, 0, (frames - 1) // size))


def traced_thin(_: Chunked, x: Tensor) -> Tensor:
    index = torch.randint(3, ())
    return branch(index == 0, lambda: x, lambda: branch(index == 1, lambda: x[:, ::2], lambda: x[:, ::3]))


def test_integers_and_branches_have_the_distributions_of_pythons(tmp_path: Path) -> None:
    model, ones = Chunked(torch.mean), torch.ones(1, 7, 4)
    nn.init.constant_(model.scale, 0.25)
    stand_ins = {Chunked.chunk: traced_chunk, Chunked.thin: traced_thin}
    export(model, tmp_path / "m.pt2", batches((2, 12), (3, 19), (1, 7)), stand_ins=stand_ins, splittable=False)
    run = runner(tmp_path / "m.pt2", ones)
    assert_same_distribution(lambda: run()[0].item(), lambda: model(ones).item(), 600)


def leaking(y: Tensor) -> Tensor:
    kept: list[Tensor] = [y]
    branch(torch.rand(()) < 0.5, lambda: kept.append(y.sin()), lambda: None)
    return kept[-1].mean()


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (leaking, "is used after that part"),
        (lambda y: branch(y.sum() > 0, y.sin, y.cos).mean(), "depends on the model's tensors or on the batch's values"),
        (lambda y: branch(torch.rand(()) < 0.5, y.sin, y.sum).mean(), "different kinds of result"),
        (lambda y: branch(torch.randint(10**9, ()) == 0, y.sin, y.cos).mean(), "was not taken in 100 tries"),
    ],
)
def test_a_misused_branch_is_refused(finish: Any, message: str, tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=message):
        export(Projected(finish), tmp_path / "m.pt2", batches())


@pytest.mark.parametrize(("share", "span", "fewest"), [(0.05, 10, 2), (0.3, 4, 0), (0.9, 7, 9), (0.02, 3, 0)])
def test_span_masks_are_transformers_for_the_same_draws(share: float, span: int, fewest: int) -> None:
    real = (torch.arange(40) < torch.tensor([[40], [23], [9], [2]])).long()
    for seed in range(20):
        options = ((4, 40), share, span, real if seed % 2 else None, fewest)
        torch.manual_seed(seed)
        with from_torch():
            expected = _compute_mask_indices(*options)
        torch.manual_seed(seed)
        assert span_mask(*options).tolist() == expected.tolist()


def test_span_masks_have_the_distribution_of_transformers() -> None:
    options = ((2, 9), 0.4, 3, (torch.arange(9) < torch.tensor([[9], [6]])).long())
    assert_same_distribution(
        lambda: tuple(span_mask(*options)[0].tolist()), lambda: tuple(_compute_mask_indices(*options)[0]), 1500
    )
    assert_same_distribution(
        lambda: tuple(span_mask(*options).sum(1).tolist()), lambda: tuple(_compute_mask_indices(*options).sum(1)), 1500
    )
