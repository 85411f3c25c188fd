"""Each of FunASR's stand-ins against its original."""

import copy
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from funasr.losses.label_smoothing_loss import LabelSmoothingLoss
from funasr.metrics.compute_acc import th_accuracy
from funasr.models.ctc.ctc import CTC
from funasr.models.paraformer import cif_predictor
from funasr.models.scama.utils import sequence_mask
from funasr.models.transformer.utils.add_sos_eos import add_sos_eos
from funasr.models.transformer.utils.nets_utils import make_pad_mask
from torch import Tensor
from torch.testing import assert_close

import tiny_models
from etude_export.batches import Batch, fresh
from etude_export.families import funasr_stand_ins as stand_ins
from etude_export.families.speech import SpeechModel
from etude_export.stand_ins import Patcher
from etude_export.steps import name_outputs

LENGTHS = torch.tensor([3, 5, 1])
TEXT = torch.tensor([[4, 4, 5, -1, -1], [3, 6, 6, 6, 7], [5, -1, -1, -1, -1]])


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    leaves = [value.clone().requires_grad_() for value in inputs]
    result = function(*leaves)
    mix = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return [result, *torch.autograd.grad(result, leaves, mix)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"maxlen": 7},
        {"maxlen": LENGTHS.max()},
        {"xs": torch.ones(3, 2, 6)},
        {"xs": torch.ones(3, 6, 2), "length_dim": 1},
    ],
)
def test_masks(options: dict[str, Any]) -> None:
    sizes = stand_ins.PaddedSizes()
    assert_close(sizes.make_pad_mask(LENGTHS, **options), make_pad_mask(LENGTHS, **options))
    if "xs" not in options:
        assert_close(sizes.sequence_mask(LENGTHS, **options), sequence_mask(LENGTHS, **options))


def test_sentence_marks_and_accuracy() -> None:
    assert_close(stand_ins.add_sos_eos(TEXT, 1, 2, -1), add_sos_eos(TEXT, 1, 2, -1))
    scores = torch.nn.functional.one_hot(TEXT.clamp(4, 5).flatten(), 8).float()
    assert stand_ins.th_accuracy(scores, TEXT, -1).item() == pytest.approx(th_accuracy(scores, TEXT, -1))


@pytest.mark.parametrize(("smoothing", "normalize"), list(itertools.product([0.0, 0.1], [False, True])))
def test_label_smoothing(smoothing: float, normalize: bool) -> None:
    loss, scores = LabelSmoothingLoss(8, -1, smoothing, normalize), torch.randn(3, 5, 8)
    expected = with_gradients(lambda x: loss(x, TEXT), scores)
    assert_close(with_gradients(lambda x: stand_ins.label_smoothing(loss, x, TEXT), scores), expected)


@pytest.mark.parametrize("frames", [[9, 9, 4], [4, 7, 1], [3, 7, 1], [4, 6, 1], [3, 6, 9]])
def test_ctc_leaves_out_the_utterances_that_funasr_does(frames: list[int]) -> None:
    ctc, states, rest = CTC(8, 4), torch.randn(3, 9, 4), (torch.tensor(frames), TEXT, LENGTHS)
    expected = with_gradients(lambda x: ctc(x, *rest), states)
    assert expected[0].isfinite()
    assert_close(with_gradients(lambda x: stand_ins.ctc_forward(ctc, x, *rest), states), expected)
    with torch.no_grad():  # as in FunASR's validation, which leaves none out
        assert_close(stand_ins.ctc_forward(ctc.eval(), states, *rest), ctc(states, *rest))


@pytest.mark.parametrize(("name", "threshold"), [("cif_v1", 1.0), ("cif", 1.0), ("cif", 0.9)])
def test_cif(name: str, threshold: float) -> None:
    cif, counts, unfired = stand_ins.Cif(), torch.tensor([[5.0], [3.0], [2.0]]), 0
    cif.tokens = 5
    for _ in range(20):
        hidden, alphas = torch.randn(3, 12, 4), torch.rand(3, 12)
        alphas *= counts / alphas.sum(1, keepdim=True)
        expected = with_gradients(lambda *x: getattr(cif_predictor, name)(*x, threshold)[0], hidden, alphas)
        assert_close(with_gradients(lambda *x: getattr(cif, name)(*x, threshold)[0], hidden, alphas), expected)
        unfired += int(not expected[0][0, -1].any())
    assert 0 < unfired < 20 or threshold < 1, "the cases should include last tokens that fire and that do not"


def run(loaded: SpeechModel, batch: Batch, training: bool) -> dict[str, Tensor]:
    model = copy.deepcopy(loaded.model).train(training)
    torch.manual_seed(3)
    outputs = name_outputs(loaded.step(model, **fresh(batch)))
    outputs["loss"].backward()
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return {name: value.detach().float() for name, value in outputs.items()} | gradients | {"next": torch.rand(1)}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, []) for family in tiny_models.FUNASR_CONFIGS),
        ("paraformer", ["model_conf.share_embedding=true", "model_conf.ctc_weight=0.3", "model_conf.predictor_bias=0"]),
        ("paraformer", ["model_conf.sampling_ratio=0", "model_conf.length_normalized_loss=true"]),
        (
            "transformer",
            ["encoder_conf.num_blocks=2", "encoder_conf.interctc_layer_idx=[1]", "model_conf.interctc_weight=0.3"],
        ),
    ],
)
def test_a_whole_model_with_its_stand_ins(family: str, overrides: list[str], tmp_path: Path) -> None:
    loaded = tiny_models.load(family, tmp_path, overrides)
    batch = loaded.batches.make(4, 40, 6, torch.Generator().manual_seed(0))
    patcher = Patcher(loaded.model, loaded.stand_ins)
    for training in (True, False):
        expected = run(loaded, batch, training)
        with patcher.applied():
            assert_close(run(loaded, batch, training), expected, rtol=1e-4, atol=1e-5)


def test_paraformers_gradients_are_the_same_to_the_last_bit(tmp_path: Path) -> None:
    loaded = tiny_models.load("paraformer", tmp_path)
    batch = loaded.batches.make(3, 57, 6, torch.Generator().manual_seed(0))
    expected = run(loaded, batch, True)
    with Patcher(loaded.model, loaded.stand_ins).applied():
        actual = run(loaded, batch, True)
    assert [name for name in expected if "." in name and not torch.equal(actual[name], expected[name])] == []


def test_padding_beyond_the_longest_row_changes_nothing(tmp_path: Path) -> None:
    loaded = tiny_models.load("paraformer_cif", tmp_path, ["model_conf.sampling_ratio=0"])
    batch = loaded.batches.make(2, 30, 4, torch.Generator().manual_seed(0))
    padded = batch | {"text": torch.nn.functional.pad(batch["text"], (0, 3), value=-1)}
    expected = run(loaded, batch, False)["loss"]
    with Patcher(loaded.model, loaded.stand_ins).applied():
        assert_close(run(loaded, padded, False)["loss"], expected)


def test_sense_voice_refuses_a_transcript_without_its_tags(tmp_path: Path) -> None:
    model = tiny_models.load("sensevoice", tmp_path).model
    with pytest.raises(RuntimeError, match="withitn"):
        stand_ins.sense_voice_encode(model, torch.randn(3, 9, 20), LENGTHS, TEXT)
