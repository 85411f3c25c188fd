"""Loss terms: the gradient that the trainer forms from split batches, against the model's on the joined batch."""

from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.export.pt2_archive._package import load_pt2

import tiny_models
from etude_export import ExportError, Term, export, interpreter
from etude_export.archive import Archive
from etude_export.batches import Batch, fresh
from etude_export.steps import name_outputs
from small_modules import read_json, run_from_manual


def gradient_of_update(path: Path, batches: list[Batch]) -> dict[str, Tensor]:
    """What the trainer computes from the file: each term's weights first, and then each batch's share."""
    archive = Archive.read(path)
    metadata = archive.metadata

    def run(graph: str, batch: Batch, tensors: dict[str, Tensor]) -> list[Tensor]:
        return interpreter.run(archive.programs[graph], tensors | archive.constants[graph], list(fresh(batch).values()))

    outputs = [dict(zip(metadata["outputs"], run("model", batch, archive.weights), strict=True)) for batch in batches]
    if terms := metadata.get("terms"):
        weights = [run("model_term_weights", batch, {}) for batch in batches]
    else:
        terms, weights = [{"name": "loss", "scale": 1}], [[output["weight"]] for output in outputs]
    shares = [
        output[term["name"]] * term["scale"] * own[place] / sum(each[place] for each in weights)
        for output, own in zip(outputs, weights, strict=True)
        for place, term in enumerate(terms)
        if own[place] > 0
    ]
    torch.stack(shares).sum().backward()
    return {name: value.grad for name, value in archive.weights.items() if value.grad is not None}


def assert_same_gradient(actual: dict[str, Tensor], model: nn.Module) -> None:
    expected = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    error = torch.cat([(actual[name] - value).flatten() for name, value in expected.items()]).norm()
    assert error <= 1e-5 * torch.cat([value.flatten() for value in expected.values()]).norm()


@pytest.mark.parametrize("case", tiny_models.SPLIT_CASES)
def test_split_batches_give_the_gradient_of_the_joined_batch(case: str, tmp_path: Path) -> None:
    loaded, joined, parts = tiny_models.load_split_case(case, tmp_path)
    loaded.export(tmp_path / "model.pt2")
    name_outputs(loaded.step(loaded.model, **fresh(joined)))["loss"].backward()
    assert_same_gradient(gradient_of_update(tmp_path / "model.pt2", parts), loaded.model)


def labelled(rows: int, frames: int) -> Batch:
    return {"x": torch.randn(rows, frames, 4), "labels": torch.randint(-1, 4, (rows, frames))}


def two_terms(model: nn.Module, x: Tensor, labels: Tensor) -> dict[str, Any]:
    counted = labels.clone()
    counted[:, 0] = -1  # a write through a view, which the weight has to follow
    scores = model(x)
    by_token = nn.functional.cross_entropy(scores.transpose(1, 2), counted, ignore_index=-1)
    by_row = scores[:, 0].square().sum() / x.size(0)
    return {"token": Term(by_token, (counted >= 0).sum(), 0.7), "row": Term(by_row, x.size(0), 0.3)}


def test_a_step_of_ones_own_returns_terms(tmp_path: Path) -> None:
    model, path, joined = nn.Linear(4, 4), tmp_path / "model.pt2", labelled(5, 9)
    joined["labels"][:3, 2:] = -1
    report = export(model, path, [labelled(2, 7), labelled(3, 9)], step=two_terms)
    assert "0.7 x token + 0.3 x row" in str(report)
    assert read_json(path, "extra/etude.json")["stats"] == ["token", "row"]
    name_outputs(two_terms(model, **joined))["loss"].backward()
    parts = [{name: value[rows] for name, value in joined.items()} for rows in (slice(0, 3), slice(3, 5))]
    assert_same_gradient(gradient_of_update(path, parts), model)
    weights = load_pt2(str(path)).exported_programs["model_term_weights"].module()(*joined.values())
    assert [int(weight) for weight in weights] == [int((joined["labels"][:, 1:] >= 0).sum()), 5]


def test_the_manuals_terms(tmp_path: Path) -> None:
    run_from_manual("etude_export.Term(", tmp_path)
    assert [term["name"] for term in read_json(tmp_path / "model.pt2", "extra/etude.json")["terms"]] == ["ctc", "tags"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda model, x, labels: {"a": Term(model(x).mean(), (model(x) > 0).sum())}, "depends on the parameter"),
        (lambda model, x, labels: {"a": Term(model(x).mean(), (torch.rand_like(x) > 0.5).sum())}, "a random number"),
        (lambda model, x, labels: {"a": Term(model(x).mean(), labels.add_(1).sum())}, "in place to 'labels'"),
        (lambda model, x, labels: {"a": Term(model(x).mean(), 1), "loss": model(x).sum()}, "sum of the terms is"),
        (lambda model, x, labels: {"a": Term(model(x).mean().detach(), 1), "loss": model(x).mean()}, "be detached"),
        (lambda model, x, labels: {"a": Term(model(x).mean(), 1, 1 + model.training)}, "same scales in both modes"),
        (lambda model, x, labels: {"a": Term(model(x).mean(), 1, x.mean())}, "must be a constant"),
        (lambda model, x, labels: {"a": Term(model(x), 1)}, "must be scalars"),
        (lambda model, x, labels: {"loss": Term(model(x).mean(), 1)}, "cannot be called 'loss'"),
        (lambda model, x, labels: [Term(model(x).mean(), 1)], "needs a name"),
    ],
)
def test_a_term_that_cannot_be_weighed_is_refused(step: Any, message: str, tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=message):
        export(nn.Linear(4, 4), tmp_path / "model.pt2", [labelled(2, 7), labelled(3, 9)], step=step)
