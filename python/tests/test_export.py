"""What export writes for a model that it takes."""

import copy
import zipfile
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.export.pt2_archive._package import load_pt2

from etude_export import ExportError, export, interpreter
from etude_export.archive import Archive
from etude_export.graph_json import all_nodes
from small_modules import Projected, batches, read_json, run_from_manual


def run_file(path: Path, graph: str, *inputs: Tensor) -> list[Tensor]:
    archive = Archive.read(path)
    return interpreter.run(archive.programs[graph], archive.weights | archive.constants[graph], inputs)


class Mixed(nn.Module):
    """Has each kind of tensor that a file holds, and a module under two names."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.tied, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(1, 1)
        self.tied.weight = self.first.weight
        self.tied.bias.requires_grad_(False)
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.again = self.dropout
        self.register_buffer("offset", torch.randn(4), persistent=False)
        self.table = torch.randn(4)

    def forward(self, x: Tensor) -> dict[str, Any]:
        y = self.norm(self.tied(self.dropout(self.first(x))).transpose(1, 2)).transpose(1, 2)
        with torch.no_grad():
            peak = y.max()
        loss = ((self.again(y) + self.offset) * self.table).square().mean()
        return {"loss": loss, "weight": x.size(0), "peak": peak, "absent": None, "y": y}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory: pytest.TempPathFactory) -> tuple[Mixed, Mixed, Path]:
    """A model after its export, a copy from before, and the file."""
    model = Mixed().eval()
    before, path = copy.deepcopy(model), tmp_path_factory.mktemp("mixed") / "model.pt2"
    export(model, path, batches(), files={"notes.txt": b"kept"}, recipe={"family": "test"})
    return model, before, path


def test_the_file_names_its_inputs_and_outputs(mixed: tuple[Mixed, Mixed, Path]) -> None:
    assert read_json(mixed[2], "extra/etude.json") == {
        "version": 1,
        "inputs": ["x"],
        "outputs": ["loss", "weight", "peak", "y"],
        "loss": "loss",
        "weight": "weight",
        "stats": ["peak"],
        "min_batch": 1,
        "min_eval_batch": 1,
        "recipe": {"family": "test"},
    }
    assert Archive.read(mixed[2]).files == {"notes.txt": b"kept"}


def test_both_graphs_share_the_weights_under_the_models_names(mixed: tuple[Mixed, Mixed, Path]) -> None:
    model, _, path = mixed
    index = read_json(path, "data/weights/model_weights_config.json")["config"]
    assert index == read_json(path, "data/weights/eval_weights_config.json")["config"]
    assert list(index) == list(model.state_dict())
    assert index["tied.weight"]["path_name"] == index["first.weight"]["path_name"]
    assert [index[name]["tensor_meta"]["requires_grad"] for name in ("first.bias", "tied.bias")] == [True, False]
    with zipfile.ZipFile(path) as archive:
        assert sum("/weight_" in name for name in archive.namelist()) == len(index) - 1


def test_nodes_keep_their_modules_and_lose_their_source_lines(mixed: tuple[Mixed, Mixed, Path]) -> None:
    nodes = all_nodes(read_json(mixed[2], "models/model.json"))
    paths = [node["metadata"]["nn_module_stack"].split(",")[-2] for node in nodes]
    assert [path for path in dict.fromkeys(paths) if path] == ["first", "dropout", "tied", "norm", "again"]
    assert __file__.encode() not in mixed[2].read_bytes()


def test_the_model_is_left_as_it_was(mixed: tuple[Mixed, Mixed, Path]) -> None:
    model, before, path = mixed
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not any(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert list(path.parent.iterdir()) == [path]


def test_pytorch_loads_the_file_and_agrees(mixed: tuple[Mixed, Mixed, Path]) -> None:
    model, _, path = mixed
    x = torch.randn(5, 3, 4)
    program = load_pt2(str(path)).exported_programs["eval"]
    torch.testing.assert_close(program.module()(x)[0], model(x)["loss"], rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc_loss_needs_no_stand_in(reduction: str, tmp_path: Path) -> None:
    def step(model: nn.Module, x: Tensor, text: Tensor, frames: Tensor, tokens: Tensor) -> Tensor:
        return nn.CTCLoss(reduction=reduction)(model(x).transpose(0, 1), text, frames, tokens)

    def batch(rows: int, frames: int, tokens: int) -> tuple[Tensor, ...]:
        text, shortened = torch.randint(1, 4, (rows, tokens)), torch.arange(rows) % 2
        return torch.randn(rows, frames, 4), text, frames - shortened, tokens - shortened

    model = Projected(lambda y: y.log_softmax(2))
    export(model, tmp_path / "m.pt2", [batch(2, 9, 3), batch(3, 12, 4)], step=step, splittable=reduction == "mean")
    other = batch(5, 20, 6)
    torch.testing.assert_close(run_file(tmp_path / "m.pt2", "model", *other)[0], step(model, *other))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_keeps_its_length_free(kind: Any, tmp_path: Path) -> None:
    model = kind(4, 3, num_layers=2, dropout=0.2, bidirectional=kind is nn.LSTM, batch_first=True)
    report = export(model, tmp_path / "m.pt2", batches())
    assert report.inputs == {"input": "[1.., 2.., 4]"}
    assert read_json(tmp_path / "m.pt2", "extra/etude.json")["loss"] is None
    x = torch.randn(4, 20, 4)
    torch.testing.assert_close(run_file(tmp_path / "m.pt2", "eval", x)[0], model.eval()(x)[0])


def test_a_transformer_with_a_causal_mask_needs_no_stand_in(tmp_path: Path) -> None:
    def step(model: nn.Module, x: Tensor) -> Tensor:
        return model(x, mask=nn.Transformer.generate_square_subsequent_mask(x.size(1)))[..., 0].mean()

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    export(model, tmp_path / "m.pt2", batches(), step=step)
    x = torch.randn(4, 20, 4)
    torch.testing.assert_close(run_file(tmp_path / "m.pt2", "eval", x)[0], step(model.eval(), x))


def test_an_assignment_to_a_buffer_becomes_an_update(tmp_path: Path) -> None:
    class Averaging(Projected):
        level: Tensor

        def forward(self, x: Tensor) -> Tensor:
            y = super().forward(x) * self.level
            self.level = 0.5 * self.level + y.detach()
            return y

    model = Averaging(torch.mean)
    model.register_buffer("level", torch.ones(()))
    export(nn.Sequential(model), tmp_path / "m.pt2", batches())
    archive, x = Archive.read(tmp_path / "m.pt2"), torch.randn(4, 3, 4)
    for _ in range(2):
        torch.testing.assert_close(interpreter.run(archive.programs["model"], archive.weights, [x])[0], model(x))
    torch.testing.assert_close(archive.weights["0.level"], model.level)


def test_a_branch_on_a_size_that_no_batch_took_is_asserted_in_the_graph(tmp_path: Path) -> None:
    def halves(y: Tensor) -> Tensor:
        if y.size(1) % 2:
            y = y[:, 1:]
        return y.mean()

    export(Projected(halves), tmp_path / "m.pt2", batches((2, 6), (3, 8)))
    run_file(tmp_path / "m.pt2", "model", torch.randn(2, 10, 4))
    with pytest.raises(interpreter.NodeError) as raised:
        run_file(tmp_path / "m.pt2", "model", torch.randn(2, 7, 4))
    assert "if y.size(1) % 2:" in str(raised.value.__cause__)


def test_a_model_that_differs_on_one_row_gets_a_file_that_refuses_it(tmp_path: Path) -> None:
    model = Projected(lambda y: y.sum() if y.size(0) == 1 else y.mean())
    report = export(model, tmp_path / "m.pt2", batches())
    assert report.inputs == {"x": "[2.., 2.., 4]"}
    assert "refuses a batch of one" in str(report)
    assert read_json(tmp_path / "m.pt2", "extra/etude.json")["min_batch"] == 2


def per_row(y: Tensor) -> Tensor:
    return torch.stack([row.mean() for row in y]).mean()


def test_a_stand_in_lasts_only_for_the_export(tmp_path: Path) -> None:
    original = per_row
    model = Projected(lambda y: per_row(y))
    export(model, tmp_path / "m.pt2", batches(), stand_ins={per_row: lambda y: y.mean((1, 2)).mean()})
    assert per_row is original
    x = torch.randn(7, 5, 4)
    torch.testing.assert_close(run_file(tmp_path / "m.pt2", "model", x)[0], model(x))


def test_rounding_at_a_kink_does_not_fail_the_check(tmp_path: Path) -> None:
    model, examples = Projected(nn.Sequential(nn.Threshold(0.5, 0.5), nn.Flatten(0))), batches()
    nn.init.ones_(model.scale)
    examples[0][0][0, 0, 0] = 0.5
    export(model, tmp_path / "m.pt2", examples, stand_ins={nn.Threshold.forward: lambda _, x: x.clamp_min(0.4999999)})


def test_a_relu_that_is_at_its_kink_on_every_try_passes_unless_its_gradient_is_wrong(tmp_path: Path) -> None:
    model, examples = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), batches()
    nn.init.zeros_(model.get_parameter("0.bias"))
    examples[0][0][0, 0] = 0
    export(model, tmp_path / "m.pt2", examples, stand_ins={nn.ReLU.forward: lambda _, x: (x + 1e-7).relu()})
    wrong = {nn.ReLU.forward: lambda _, x: (0.99 * x + 0.01 * x.detach()).relu()}
    with pytest.raises(ExportError, match=r"the gradient of '0\.weight' is off by 0\.01 "):
        export(model, tmp_path / "m.pt2", examples, stand_ins=wrong)


@pytest.mark.parametrize(
    "after",
    [lambda y: (y * 1e-6).relu() * 1e6, lambda y: torch.cond(y.sum() > 0, lambda z: z.relu(), lambda z: z.cos(), (y,))],
    ids=["a ReLU of tiny values", "torch.cond"],
)
def test_smoothing_relu_hides_no_wrong_gradient(after: Any, tmp_path: Path) -> None:
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity(), Projected(after))
    wrong = {nn.Identity.forward: lambda _, x: 0.99 * x + 0.01 * x.detach()}
    with pytest.raises(ExportError, match=r"the gradient of '0\.weight' is off by 0\.01 "):
        export(model, tmp_path / "m.pt2", batches(), stand_ins=wrong)


def test_a_submodule_runs_in_torch_cond_beside_layer_drop(tmp_path: Path) -> None:
    class Choosing(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.dropped, self.chosen = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x: Tensor) -> Any:
            if not self.training or torch.rand(()) < 0.5:
                x = self.dropped(x)
            return torch.cond(x.sum() > 0, lambda y: self.chosen(y), lambda y: y.cos(), (x,))

    model = Choosing()
    nn.init.eye_(model.dropped.weight)  # so that the inputs' sign chooses the way
    export(model, tmp_path / "m.pt2", batches())
    for x in (torch.ones(2, 7, 4), -torch.ones(2, 7, 4)):
        torch.testing.assert_close(run_file(tmp_path / "m.pt2", "eval", x)[0], model.eval()(x))


def test_a_further_graph_takes_some_inputs_by_name(tmp_path: Path) -> None:
    model = Projected(lambda y: y)
    examples = [{"target": torch.randn_like(x), "x": x} for (x,) in batches()]
    export(
        model,
        tmp_path / "m.pt2",
        examples,
        step=lambda model, x, target: (model(x) - target).square().mean(),
        graphs={"best": lambda model, x: model(x).argmax(2)},
    )
    x = torch.randn(4, 3, 4)
    assert torch.equal(run_file(tmp_path / "m.pt2", "best", x)[0], model(x).argmax(2))


def test_a_factor_of_one_is_dropped_unless_its_copy_matters(tmp_path: Path) -> None:
    def finish(y: Tensor) -> Tensor:
        copied = y * 1.0
        copied += 1
        return y + 1.0 * copied.sin()

    export(Projected(finish), tmp_path / "m.pt2", batches())
    targets = [node["target"] for node in all_nodes(read_json(tmp_path / "m.pt2", "models/model.json"))]
    assert targets.count("torch.ops.aten.mul.Tensor") == 2  # by the parameter, and the copy


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_an_autocast_scope_is_written_as_the_model_asks_for_it(tmp_path: Path) -> None:
    @torch.autocast("cuda", dtype=torch.float16)
    def decorated(y: Tensor) -> Tensor:
        return y.tanh()

    def finish(y: Tensor) -> Tensor:
        with torch.autocast("cuda", dtype=torch.bfloat16):
            y = y.sin()
        with torch.autocast("cuda"):
            y = y.cos()
        with torch.autocast("cuda", enabled=False):
            y = y.exp()
        result: Tensor = decorated(y)
        return result

    export(Projected(finish), tmp_path / "m.pt2", batches())
    for program in Archive.read(tmp_path / "m.pt2").programs.values():
        scopes = [node["inputs"][:3] for node in all_nodes(program) if node["target"].endswith("wrap_with_autocast")]
        assert [[interpreter._read(each["arg"], {}) for each in scope] for scope in scopes] == [
            ["cuda", torch.bfloat16, True],
            ["cuda", None, True],
            ["cuda", None, False],
            ["cuda", torch.float16, True],
        ]


def test_a_part_in_evaluation_mode_is_asked_about_and_can_stay_so(tmp_path: Path) -> None:
    model, path = Mixed(), tmp_path / "m.pt2"
    model.norm.eval()
    with pytest.raises(ExportError, match=r"call model.train\(\) first.*keep_in_eval=\['norm'\]"):
        export(model, path, batches())
    export(model, path, batches(), keep_in_eval=["norm"])
    x = torch.randn(2, 5, 4)
    torch.manual_seed(1)
    loss = run_file(path, "model", x)[0]
    torch.manual_seed(1)
    torch.testing.assert_close(loss, model(x)["loss"])


def test_a_model_that_cannot_train_on_one_row_is_still_evaluated_on_it(tmp_path: Path) -> None:
    model = nn.Sequential(Projected(lambda y: y.mean(1)), nn.BatchNorm1d(4))
    report = export(model, tmp_path / "m.pt2", batches())
    assert [note.partition(".")[0] for note in report.notes] == ["The file refuses a batch of one in training"]
    metadata = read_json(tmp_path / "m.pt2", "extra/etude.json")
    assert (metadata["min_batch"], metadata["min_eval_batch"]) == (2, 1)


def test_the_report_says_what_stands_for_a_missing_weight(tmp_path: Path) -> None:
    model = Projected(lambda y: y[:, 0].mean())
    assert "a mean over x.size(0)" in str(export(model, tmp_path / "m.pt2", batches()))


def test_the_manuals_first_example(tmp_path: Path) -> None:
    report = run_from_manual("class Recogniser", tmp_path)["report"]
    assert str(report) in (Path(__file__).parents[2] / "docs" / "etude-export.md").read_text()
