"""Loss terms and weights: the trainer's gradient from split batches, against the model's on the joined batch."""

from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.export.pt2_archive._package import load_pt2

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


def full(rows: int, tokens: int) -> Batch:
    """No label is ignored, so all rows have equally many tokens."""
    return {"x": torch.randn(rows, tokens, 4), "labels": torch.randint(4, (rows, tokens))}


def by_token(model: nn.Module, x: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return nn.functional.cross_entropy(model(x).flatten(0, 1), labels.flatten(), ignore_index=-1, **options)


def masked_mean(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return 0.5 * by_token(model, x, labels, reduction="sum") / (labels >= 0).sum().clamp_min(1)


@pytest.mark.parametrize(
    "step",
    [
        by_token,
        masked_mean,
        lambda model, x, labels: model(x)[labels > 0].square().mean(),
        lambda model, x, labels: by_token(model, x, labels, weight=torch.tensor([1.0, 2, 3, 9])),
        lambda model, x, labels: by_token(model, x, labels) + model.weight.square().mean(),
        lambda model, x, labels: nn.functional.mse_loss(model(x), x),
    ],
)
def test_a_loss_without_a_weight_is_weighed_by_what_it_is_a_mean_over(step: Any, tmp_path: Path) -> None:
    model, path, parts = nn.Linear(4, 4), tmp_path / "model.pt2", [full(8, 4), full(1, 60)]
    assert "x.size(0)" not in str(export(model, path, [full(2, 7), full(3, 9)], step=step))
    step(model, **{name: torch.cat([part[name].flatten(0, 1) for part in parts])[None] for name in parts[0]}).backward()
    assert_same_gradient(gradient_of_update(path, parts), model)
    assert len(load_pt2(str(path)).exported_programs["model"].module()(*parts[0].values())) == 2


def test_the_manuals_step_for_hugging_face_is_weighed_by_tokens(tmp_path: Path) -> None:
    import transformers

    def batch(rows: int, tokens: int) -> Batch:
        ids = torch.randint(20, (rows, tokens))
        return {"input_ids": ids, "labels": ids.clone()}

    def step(model: nn.Module, **inputs: Tensor) -> Any:
        return model(**inputs, use_cache=False).loss

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    path, parts = tmp_path / "model.pt2", [batch(8, 4), batch(1, 60)]
    assert "the labels that are not -100" in str(export(model, path, [batch(2, 7), batch(3, 9)], step=step))
    joined = {
        name: nn.utils.rnn.pad_sequence([row for part in parts for row in part[name]], True, padding)
        for name, padding in (("input_ids", 0), ("labels", -100))
    }
    step(model, **joined).backward()
    assert_same_gradient(gradient_of_update(path, parts), model)


def hidden_divisor(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return (by_token(model, x, labels, reduction="none") / (labels >= 0).sum()).sum()


def contrastive(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x[:, 0]) @ x[:, 1].T, torch.arange(x.size(0)))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda model, x, labels: {"loss": by_token(model, x, labels), "weight": x.size(0)}, "2, 3 .* not -1: 9, 20"),
        (lambda model, x, labels: {"a": Term(masked_mean(model, x, labels), x.size(0))}, "'a' is 2, 3 .*: 9, 20"),
        (lambda model, x, labels: by_token(model, x, labels) + model(x[:, 0]).square().mean(), "a part of it"),
        (lambda model, x, labels: by_token(model, x, labels, reduction="sum"), r"divide it by x.size\(0\)"),
        (lambda model, x, labels: {"loss": hidden_divisor(model, x, labels), "weight": 1}, "is 1 instead of 2"),
        (hidden_divisor, "are split otherwise"),
        (contrastive, "splittable=False"),
    ],
)
def test_a_wrong_weight_is_refused(step: Any, message: str, tmp_path: Path) -> None:
    examples = [full(2, 7), full(3, 9)]
    for batch in examples:
        batch["labels"][-1, 2:] = -1
    with pytest.raises(ExportError, match=message):
        export(nn.Linear(4, 4), tmp_path / "model.pt2", examples, step=step)
    assert not list(tmp_path.iterdir())


def test_a_loss_that_cannot_be_split_exports_when_it_is_declared(tmp_path: Path) -> None:
    report = export(nn.Linear(4, 4), tmp_path / "m.pt2", [full(2, 7), full(3, 9)], step=contrastive, splittable=False)
    assert "not splittable" in str(report)


def test_batch_norm_noise_and_unmasked_padding_are_no_wrong_weight(tmp_path: Path) -> None:
    def step(model: nn.Module, x: Tensor, lengths: Tensor) -> Tensor:
        kept = (torch.arange(x.size(1)) < lengths.max())[:, None]
        noisy = nn.functional.dropout(x * kept + torch.randn_like(x), 0.5)
        return model(noisy.transpose(1, 2)).mean(2).square().mean()

    model = nn.Sequential(nn.Conv1d(4, 4, 2), nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False))
    examples = [(torch.randn(rows, frames, 4), frames - 2 * torch.arange(rows)) for rows, frames in [(2, 7), (4, 9)]]
    report = export(model.append(nn.Conv1d(4, 1, 1)), tmp_path / "model.pt2", examples, step=step)
    assert "could be split" not in str(report)


def test_draws_that_depend_on_the_rows_are_no_wrong_weight(tmp_path: Path) -> None:
    def step(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
        chosen = model(x)[labels > 0]
        return (chosen + torch.randn_like(chosen)).square().mean()

    export(nn.Linear(4, 4), tmp_path / "model.pt2", [full(2, 7), full(3, 9)], step=step)
