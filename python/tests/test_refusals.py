"""What export refuses, and that it says where and what to do."""

import random
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import pytest
import torch
from torch import Tensor, nn

from etude_export import ExportError, archive, export
from small_modules import Projected, batches, run_from_manual

_library = torch.library.Library("test_refusals", "DEF")
_library.define("doubled(Tensor x) -> Tensor")
_library.impl("doubled", lambda x: x * 2, "CompositeImplicitAutograd")


def length_of_a_view(y: Tensor) -> Tensor:
    return y.sum() / len(y.flatten(0, 1))


def loop_over_rows(y: Tensor) -> Tensor:
    return torch.stack([row.mean() for row in y]).sum()


def branch_on_a_size(y: Tensor) -> Tensor:
    return y[:, 1:].mean() if y.size(1) % 2 else y.mean()


def branch_on_a_value(y: Tensor) -> Tensor:
    return y.mean() if y.max() > 0 else y.sum()


def python_random(y: Tensor) -> Tensor:
    gain = random.gauss(1, 0.1)
    return y.mean() * gain


def random_formula(y: Tensor) -> Tensor:
    return y.sum() if random.random() < 1e-9 else y.mean()


def numpy_random(y: Tensor) -> Tensor:
    gain = numpy.random.normal()
    return y.mean() * gain


def through_numpy(y: Tensor) -> Tensor:
    return y.mean() + torch.from_numpy(y.detach().numpy()).sum()


@pytest.mark.parametrize(
    ("finish", "problem", "advice"),
    [
        (length_of_a_view, "A size became a constant", "x.size(0) for len(x)"),
        (loop_over_rows, "x.size(0) == 2", "a loop over rows"),
        (branch_on_a_size, "holds only where", "one formula"),
        (branch_on_a_value, "branches on a tensor's value", "torch.where"),
        (python_random, "random number from Python or numpy", "torch.rand"),
        (numpy_random, "random number from Python or numpy", "torch.rand"),
        (random_formula, "does more there than to skip layers", "etude_export.branch"),
        (through_numpy, "cannot trace the training graph", "without numpy"),
    ],
)
def test_the_refusal_has_the_models_line(finish: Any, problem: str, advice: str, tmp_path: Path) -> None:
    with pytest.raises(ExportError) as raised:
        export(Projected(finish), tmp_path / "m.pt2", batches())
    first, place, last = str(raised.value).splitlines()
    assert problem in first
    assert place.startswith(f"  at {__file__}:{finish.__code__.co_firstlineno + 1}: ")
    assert advice in last
    assert not list(tmp_path.iterdir())


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return -gradient


def test_the_advice_for_a_branch_on_a_size_works(tmp_path: Path) -> None:
    def padded(y: Tensor) -> Tensor:
        return nn.functional.pad(y, (0, 0, 0, -y.size(1) % 4)).mean()

    export(Projected(padded), tmp_path / "m.pt2", batches((2, 6), (3, 8), (2, 9)))


def test_an_operator_that_cpp_lacks_is_refused_unless_it_is_listed(tmp_path: Path) -> None:
    class Foreign(Projected):
        def forward(self, x: Tensor) -> Tensor:
            return torch.ops.test_refusals.doubled(super().forward(x))

    with pytest.raises(ExportError, match=r"(?s)calls .*doubled.*: return torch.ops.test_refusals.*custom_operators"):
        export(Foreign(torch.mean), tmp_path / "m.pt2", batches())
    export(Foreign(torch.mean), tmp_path / "m.pt2", batches(), custom_operators=["test_refusals::doubled"])


def test_a_custom_backward_is_refused_and_its_advice_works(tmp_path: Path) -> None:
    class Adversary(Projected):
        def reverse(self, y: Tensor) -> Tensor:
            return Reversal.apply(y)

        def forward(self, x: Tensor) -> Tensor:
            return self.finish(self.reverse(x * self.scale).square())

    with pytest.raises(ExportError, match=r"(?s)gradient of 'scale'.*a backward pass of its own in Reversal"):
        export(Adversary(torch.mean), tmp_path / "m.pt2", batches())
    stand_ins = {Adversary.reverse: lambda self, x: x * -1 + (x - x * -1).detach()}
    export(Adversary(torch.mean), tmp_path / "m.pt2", batches(), stand_ins=stand_ins)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]


def test_packed_sequences_are_refused_and_the_manuals_stand_in_works(tmp_path: Path) -> None:
    examples = [(x, x.size(1) - torch.arange(x.size(0))) for (x,) in batches()]
    with pytest.raises(ExportError, match=r"(?s)packs its sequences.*self.lstm.packed.*the manual"):
        export(Recurrent(), tmp_path / "m.pt2", examples)
    example = run_from_manual("def unpacked", tmp_path)
    stand_ins = {Recurrent.forward: lambda self, x, lengths: example["unpacked"](self.lstm, x, lengths)}
    export(Recurrent(), tmp_path / "m.pt2", examples, stand_ins=stand_ins)


class Counting(Projected):
    calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return super().forward(x) * min(self.calls / 1000, 1)


def test_a_counter_in_python_is_refused(tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=r"(?s)changes 'calls'.*self\.calls \+= 1.*register_buffer"):
        export(Counting(torch.mean), tmp_path / "m.pt2", batches())


class WarmingUp(Projected):
    """Counts its calls in one of several places."""

    def __init__(self, count: Callable[[Any], Any]) -> None:
        super().__init__(torch.mean)
        self.count, self.calls, self.state = count, torch.zeros(()), {"calls": 0}
        self.history: list[str] = []
        self.schedule = types.SimpleNamespace(calls=0)

    def forward(self, x: Tensor) -> Tensor:
        self.count(self)
        return super().forward(x)


@pytest.mark.parametrize(
    ("count", "name"),
    [
        (lambda model: setattr(model, "calls", model.calls + 1), "calls"),
        (lambda model: model.calls.add_(1), "calls"),
        (lambda model: model.state.update(calls=model.state["calls"] + 1), "state['calls']"),
        (lambda model: model.history.append("call"), "len(history)"),
        (lambda model: setattr(model.schedule, "calls", model.schedule.calls + 1), "schedule.calls"),
    ],
)
def test_state_outside_buffers_is_refused_and_put_back(count: Any, name: str, tmp_path: Path) -> None:
    model = WarmingUp(count)
    with pytest.raises(ExportError, match=re.escape(f"Each call changes '{name}'")):
        export(model, tmp_path / "m.pt2", batches())
    assert (model.calls.item(), model.state, model.history, model.schedule.calls) == (0, {"calls": 0}, [], 0)


def test_a_result_that_is_only_kept_to_be_looked_at_is_no_state(tmp_path: Path) -> None:
    model = WarmingUp(lambda model: setattr(model, "last_mask", torch.rand(3)))
    export(model, tmp_path / "m.pt2", batches())
    assert not hasattr(model, "last_mask")


def test_a_generator_of_the_models_own_is_named(tmp_path: Path) -> None:
    model = WarmingUp(lambda model: torch.rand(3, generator=model.generator))
    model.generator = torch.Generator()
    with pytest.raises(ExportError, match="a generator of its own"):
        export(model, tmp_path / "m.pt2", batches())


def test_a_loop_over_steps_is_refused_and_exports_at_one_length(tmp_path: Path) -> None:
    model = Projected(lambda y: sum(y[:, step].tanh().mean() for step in range(y.size(1))))
    with pytest.raises(ExportError, match="padded to one length"):
        export(model, tmp_path / "m.pt2", batches())
    assert export(model, tmp_path / "m.pt2", batches((2, 6), (3, 6))).inputs == {"x": "[1.., 6, 4]"}


class Tracking(Projected):
    def __init__(self) -> None:
        super().__init__(torch.mean)
        self.register_buffer("seen", torch.zeros(()))

    def track(self, x: Tensor) -> Tensor:
        self.seen.add_(x.size(0))
        return x

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.track(x))


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        (lambda self, x: x, "training graph differs from the model: the buffer 'seen' is 0 instead of 2"),
        (lambda self, x: (self.seen.add_(x.size(0)), x * 1.001)[1], "training graph differs .* the output 'loss'"),
        (lambda self, x: (self.seen.add_(x.size(0)), x if self.training else -x)[1], "evaluation graph differs"),
    ],
)
def test_a_wrong_stand_in_is_found(stand_in: Any, message: str, tmp_path: Path) -> None:
    original, path = Tracking.track, tmp_path / "m.pt2"
    path.write_text("an earlier file")
    with pytest.raises(ExportError, match=message):
        export(Tracking(), path, batches(), stand_ins={Tracking.track: stand_in})
    assert Tracking.track is original
    assert path.read_text() == "an earlier file"


def test_the_check_runs_what_was_written(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    write = archive._bytes_of
    monkeypatch.setattr(archive, "_bytes_of", lambda tensor: write(tensor + 1))
    with pytest.raises(ExportError, match="differs from the model"):
        export(Projected(torch.mean), tmp_path / "m.pt2", batches())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"batches": batches((2, 6))}, "at least two batches"),
        (lambda: {"batches": batches((2, 6), (2, 6))}, "at least two batches"),
        (lambda: {"batches": batches((1, 6), (1, 9), (2, 1))}, "Add one whose batch size and lengths are 2 or more"),
        (lambda: {"batches": [*batches(), (torch.randn(2, 4),)]}, "Batch 2 has x .2-D"),
        (lambda: {"batches": [(x, 3) for (x,) in batches()]}, "'input_1' in batch 0 is of type int"),
        (lambda: {"batches": [(x[..., :3],) for (x,) in batches()]}, r"fails in plain PyTorch on .* x \[2, 6, 3\]"),
        (lambda: {"batches": [{"x-1": x} for (x,) in batches()]}, "'x-1' in batch 0 cannot be the name"),
        (lambda: {"model": Projected(lambda y: y.sum() / 0)}, "the loss is not finite in plain PyTorch"),
        (lambda: {"model": Projected(lambda y: (y - y).sqrt().sum())}, "the gradient of 'scale' is not finite"),
        (lambda: {"keep_in_eval": ["norm"]}, "keep_in_eval names 'norm'"),
        (lambda: {"model": torch.mean}, "must be a torch.nn.Module"),
        (lambda: {"path": "missing/m.pt2"}, "Cannot write missing/m.pt2"),
        (lambda: {"files": {"../a": b""}}, "plain file name"),
        (lambda: {"stand_ins": {Projected(torch.mean).forward: print}}, "nothing to replace"),
        (lambda: {"graphs": {"eval": lambda model, x: x}}, "cannot be called 'eval'"),
        (lambda: {"graphs": {"ctc": lambda model, y: y}}, "after the batches' inputs: x"),
        (lambda: {"step": lambda model, x: {"loss": x}}, "Reduce it to a scalar"),
        (lambda: {"step": lambda model, x: {"loss": model(x), "note": "text"}}, "'note' is of type str"),
        (lambda: {"step": lambda model, x: {str(model.training): model(x)}}, "True in training, but False in eval"),
        (lambda: {"model": Projected(torch.mean).to("meta")}, "'scale' is on meta"),
    ],
)
def test_a_misuse_is_named(changes: Callable[[], dict[str, Any]], message: str, tmp_path: Path) -> None:
    arguments: dict[str, Any] = {"model": Projected(torch.mean), "path": tmp_path / "m.pt2", "batches": batches()}
    with pytest.raises(ExportError, match=message):
        export(**arguments | changes())
