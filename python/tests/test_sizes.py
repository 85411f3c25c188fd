"""The sizes that a file takes are those that its report gives, whichever examples it was traced with."""

import math
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

from etude_export import Description, ExportError, export, frontends, interpreter, tokenizers
from etude_export.archive import Archive
from etude_export.graph_json import all_nodes
from small_modules import Projected, batches


def run_training(path: Path, x: Tensor) -> Tensor:
    archive = Archive.read(path)
    return interpreter.run(archive.programs["model"], archive.weights | archive.constants["model"], [x])[0]


def test_two_strides_and_their_mask_export_from_an_even_length(tmp_path: Path) -> None:
    def step(model: nn.Module, x: Tensor) -> Tensor:
        mask = (x[:, :, 0] > 0)[:, None]
        loss: Tensor = (model(x.transpose(1, 2)) * mask[:, :, 2::2][:, :, 2::2]).square().mean()
        return loss

    model = nn.Sequential(nn.Conv1d(4, 4, 3, 2), nn.Conv1d(4, 4, 3, 2))
    export(model, tmp_path / "m.pt2", batches((2, 90), (3, 131)), step=step, splittable=False)
    for frames in range(20, 24):
        x = torch.randn(2, frames, 4)
        torch.testing.assert_close(run_training(tmp_path / "m.pt2", x), step(model, x))


@pytest.mark.parametrize("count", [lambda n: math.ceil(n / 8), lambda n: math.floor(n * 0.3), lambda n: round(n / 4)])
def test_a_size_may_be_rounded(count: Callable[[int], int], tmp_path: Path) -> None:
    model = Projected(lambda y: (y.sum((1, 2)) * torch.arange(count(y.size(1))).sum()).mean())
    export(model, tmp_path / "m.pt2", batches((2, 50), (3, 81)))
    for frames in range(20, 29):
        x = torch.randn(2, frames, 4)
        torch.testing.assert_close(run_training(tmp_path / "m.pt2", x), model(x))
    nodes = all_nodes(Archive.read(tmp_path / "m.pt2").programs["model"])
    roundings = [node for node in nodes if node["target"].startswith(("math.", "builtins."))]
    assert {len(node["inputs"]) for node in roundings} == {1}  # as the C++ loader takes them


def test_a_size_that_is_rounded_to_digits_is_refused(tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=r"calls builtins\.round"):
        export(Projected(lambda y: y.mean() * round(y.size(1) / 7, 2)), tmp_path / "m.pt2", batches((2, 50), (3, 81)))


def padded(y: Tensor) -> Tensor:
    if (pad := -y.size(1) % 32) > 0:
        y = nn.functional.pad(y, (0, 0, 0, pad))
    return y.sum((1, 2)).mean()


def test_the_report_lists_a_branch_that_leaves_gaps(tmp_path: Path) -> None:
    report = export(Projected(padded), tmp_path / "m.pt2", batches((2, 70), (3, 131)))
    (gap,) = (note for note in report.notes if "only batches where" in note)
    assert "not x.size(1) = 64" in gap
    assert "if (pad :=" in gap
    with pytest.raises(interpreter.NodeError):
        run_training(tmp_path / "m.pt2", torch.randn(2, 64, 4))


def test_a_speech_model_may_have_no_such_gaps(tmp_path: Path) -> None:
    description = Description(frontends.fbank(4), tokenizers.characters("abc"))
    with pytest.raises(ExportError, match=r"may have speech.size\(1\) = 128.\n.*if \(pad :="):
        export(Projected(padded), tmp_path / "m.pt2", step=lambda m, speech, **_: m(speech), description=description)


def test_a_bound_on_a_derived_size_narrows_the_range(tmp_path: Path) -> None:
    def bounded(y: Tensor) -> Tensor:
        steps = ((y.size(1) - 1) // 2 - 1) // 2
        assert 3 <= steps <= 100
        return y[:, 0].mean()

    report = export(Projected(bounded), tmp_path / "m.pt2", batches((2, 70), (3, 131)))
    assert report.inputs == {"x": "[1.., 15..406, 4]"}
    assert "only batches where" not in str(report)


class Tripled(nn.Linear):
    """A batch of one is rounded in another order, as under a library's fast path."""

    def forward(self, x: Tensor) -> Tensor:
        y = 3 * super().forward(x) if x.size(0) > 1 else super().forward(x) + 2 * super().forward(x)
        return y.float().square().mean()


def test_a_model_in_bf16_keeps_its_batch_of_one_but_no_wrong_stand_in(tmp_path: Path) -> None:
    model, examples = Tripled(4, 32).bfloat16(), [x.bfloat16() for (x,) in batches((2, 40), (3, 51))]
    assert export(model, tmp_path / "m.pt2", examples).inputs == {"x": "[1.., 2.., 4]"}
    forward = Tripled.forward
    with pytest.raises(ExportError, match="differs from the model"):
        export(model, tmp_path / "m.pt2", examples, stand_ins={forward: lambda own, x: 1.1 * forward(own, x)})
