"""FunASR's further Paraformers in plain PyTorch: their stand-ins, terms and decoding, against FunASR's own code.

scripts/paraformers.py exports them, and trains them under etude-asr.
"""

import copy
import json
from pathlib import Path
from typing import Any

import pytest
import torch
from funasr.models.scama.chunk_utilis import overlap_chunk
from torch import Tensor
from torch.nn import functional
from torch.testing import assert_close

import tiny_models
from etude_export import ExportError
from etude_export.batches import Batch, fresh
from etude_export.families import funasr
from etude_export.families.funasr_chunks import Chunks
from etude_export.families.speech import SpeechModel
from etude_export.stand_ins import Patcher
from etude_export.steps import name_outputs, sum_of_terms

_BY_LENGTH = "model_conf.length_normalized_loss=true"
_V3 = [
    "predictor=CifPredictorV3",
    "predictor_conf={upsample_times: 3, upsample_type: cnn_blstm, use_cif1_cnn: false, smooth_factor2: 0.25}",
]
_BIAS_DECODER = "{attention_heads: 2, linear_units: 8, att_layer_num: 2, num_blocks: 2, kernel_size: 3}"
MODELS = {
    "bicif": ["model=BiCifParaformer", *_V3],
    "seaco": [
        *("model=SeacoParaformer", *_V3, f"model_conf={{inner_dim: {tiny_models.WIDTH}, NO_BIAS: 28}}"),
        *("seaco_decoder=ParaformerSANMDecoder", f"seaco_decoder_conf={_BIAS_DECODER}"),
        "seaco_decoder_conf={use_output_layer: false, wo_input_layer: true}",
    ],
    "contextual": [
        *("model=ContextualParaformer", "decoder=ContextualParaformerDecoder"),
        *(f"model_conf.inner_dim={tiny_models.WIDTH}", "decoder_conf={num_blocks: 3, att_layer_num: 2}"),
    ],
    "streaming": [
        *("model=ParaformerStreaming", "encoder=SANMEncoderChunkOpt", "decoder_conf.sanm_shfit=2"),
        "encoder_conf={input_layer: pe_online, chunk_size: [6, 9], stride: [4, 6], encoder_att_look_back_factor: [2]}",
    ],
}
_OTHERWISE = ["model_conf={ctc_weight: 0.3, predictor_bias: 0, predictor_weight: 0.7}"]
CASES = [
    *((name, [_BY_LENGTH]) for name in MODELS),
    ("seaco", ["model_conf={train_decoder: false, seaco_length_normalized_loss: false}"]),
    ("bicif", [_BY_LENGTH, *_OTHERWISE]),
    ("contextual", [*_OTHERWISE, "model_conf={use_decoder_embedding: true, sampling_ratio: 0}"]),
    ("streaming", [*_OTHERWISE, "encoder_conf={pad_left: [1], decoder_att_look_back_factor: [2]}"]),
]


def load(name: str, folder: Path, *overrides: str) -> SpeechModel:
    return tiny_models.load("paraformer", folder, [*MODELS[name], *overrides])


def make_batch(loaded: SpeechModel, utterances: int, frames: int, tokens: int) -> Batch:
    generator = torch.Generator().manual_seed(frames)
    batch = loaded.batches.make(utterances, frames, tokens, generator)
    for inputs in loaded.description.inputs:
        batch |= inputs.example(batch, generator)
    return batch


def run(loaded: SpeechModel, batch: Batch, training: bool) -> dict[str, Tensor]:
    model = copy.deepcopy(loaded.model).train(training)
    torch.manual_seed(3)
    outputs = name_outputs(loaded.step(model, **fresh(batch)))
    sum_of_terms(outputs, outputs.scales).backward()
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return {name: value.detach().float() for name, value in outputs.items()} | gradients | {"next": torch.rand(1)}


@pytest.mark.parametrize(("name", "overrides"), CASES)
def test_the_stand_ins_and_the_terms_give_funasrs_loss(name: str, overrides: list[str], tmp_path: Path) -> None:
    loaded = load(name, tmp_path, *overrides)
    patcher = Patcher(loaded.model, loaded.stand_ins)
    # FunASR's own streaming model fails if it has one token to fire, and rounding leaves that token unfired.
    shortest = 2 if name == "streaming" and not loaded.model.predictor_bias else 1
    for batch in (make_batch(loaded, 1, 9, shortest), make_batch(loaded, 4, 41, 6)):
        for training in (True, False):
            expected = run(loaded, batch, training)
            with patcher.applied():
                assert_close(run(loaded, batch, training), expected, rtol=1e-4, atol=1e-5)
    torch.manual_seed(3)
    loss, _, weight = loaded.model.eval()(**fresh(batch))
    assert_close([expected["loss"], expected["weight"]], [loss[0].detach(), weight[0].float()])


@pytest.mark.parametrize("name", ["seaco", "contextual"])
def test_empty_hotwords_change_nothing(name: str, tmp_path: Path) -> None:
    loaded = load(name, tmp_path)
    batch = make_batch(loaded, 4, 41, 6)
    padded = batch | {
        "hotword_pad": functional.pad(batch["hotword_pad"], (0, 3, 0, 2)),
        "hotword_lengths": functional.pad(batch["hotword_lengths"], (0, 2)),
    }
    expected = run(loaded, batch, training=False)
    with Patcher(loaded.model, loaded.stand_ins).applied():
        assert_close(run(loaded, padded, training=False), expected, rtol=1e-4, atol=1e-5)


def test_streaming_follows_funasr_whichever_way_the_last_token_is_rounded(tmp_path: Path) -> None:
    loaded = load("streaming", tmp_path, "model_conf.sampling_ratio=0")
    patcher, batch = Patcher(loaded.model, loaded.stand_ins), make_batch(loaded, 3, 37, 6)
    batch["speech_lengths"] = batch["speech_lengths"].flip(0)  # the longest transcript is not the longest recording's
    for errors in ([-1, -1, -1], [1, -1, -1], [-1, 1, 1], [1, 1, 1]):

        def round_so(_: Any, args: Any, options: Any, errors: list[int] = errors) -> Any:
            counts = options["target_label_length"].flatten() + torch.tensor(errors) * 1e-3
            return args, options | {"target_label_length": counts}

        with loaded.model.predictor.register_forward_pre_hook(round_so, with_kwargs=True):
            for training in (True, False):
                expected = run(loaded, batch, training)
                with patcher.applied():
                    assert_close(run(loaded, batch, training), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("size", "stride", "left", "look_back"), [(12, 8, 0, 4), (7, 3, 2, 1), (4, 4, 0, 0)])
def test_the_chunks_are_funasrs(size: int, stride: int, left: int, look_back: int) -> None:
    settings = overlap_chunk((size,), (stride,), (left,), (look_back,), shfit_fsmn=2)
    chunks = Chunks.of(settings)
    for frames in (1, stride, stride + 1, 6 * stride + 2):
        x, lengths = torch.randn(1, frames, 3), torch.tensor([frames])
        masks = settings.gen_chunk_mask(lengths)
        expected, steps = settings.split_chunk(x, lengths, masks)
        assert_close([chunks.split(x), chunks.steps_of(lengths), chunks.frames_of(steps)], [expected, steps, lengths])
        assert_close(chunks.join(expected), x)
        assert_close(chunks.encoder_mask(expected).float(), settings.get_mask_att_chunk_encoder())
        assert_close(chunks.own(expected).float(), settings.get_mask_chunk_predictor().flatten())


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_decodes_as_funasr_decodes_each_utterance(name: str, tmp_path: Path) -> None:
    loaded = load(name, tmp_path)
    model, decoder, batch = loaded.model.eval(), loaded.description.decoder, make_batch(loaded, 3, 43, 2)
    assert decoder is not None
    with torch.no_grad(), Patcher(model, loaded.stand_ins).applied():
        encoded = decoder.encode(model, batch["speech"].clone(), batch["speech_lengths"])
        counts = encoded["counts"]
        scores = decoder.decode(model, counts, encoded["queries"][:, : counts.max()], encoded["memory"])
    assert counts.min() > 3
    for row, length in enumerate(batch["speech_lengths"]):
        with torch.no_grad():
            expected = decoder.original(model, batch["speech"][row : row + 1, :length].clone(), length[None])
        assert_close(scores[row, : counts[row]], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("train_decoder", [True, False])
def test_seaco_freezes_just_what_its_loss_does_not_reach(train_decoder: bool, tmp_path: Path) -> None:
    loaded = load("seaco", tmp_path, f"model_conf.train_decoder={train_decoder}")
    trainable = {name for name, value in loaded.model.named_parameters() if value.requires_grad}
    loaded.model.requires_grad_()
    assert {name for name in run(loaded, make_batch(loaded, 2, 20, 4), True) if "." in name} == trainable


def test_no_bias_and_the_hotword_layer_move_with_their_tokens(tmp_path: Path) -> None:
    trained, changed = tmp_path / "trained", tmp_path / "tokens.json"
    trained.mkdir()
    loaded = load("seaco", trained)
    assert loaded.description.toolkit is not None
    config = dict(loaded.description.toolkit.config)
    (trained / "config.yaml").write_text(json.dumps(config | {"dataset_conf": {"seaco_id": 28}}))
    torch.save(loaded.model.state_dict(), trained / "model.pt")
    tokens = json.loads((trained / "tokens.json").read_text())
    changed.write_text(json.dumps([*tokens[:3], "new", *tokens[3:]]))
    moved = funasr.load(trained, [f"tokenizer_conf.token_list={changed}"])
    description = moved.description.to_json()
    assert description["moved_ids"] == {"NO_BIAS": 29}
    assert description["inputs"][0]["options"]["no_bias_id"] == description["config"]["dataset_conf"]["seaco_id"] == 29
    assert_close(moved.model.hotword_output_layer.weight[29], loaded.model.hotword_output_layer.weight[28])


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("seaco", "model_conf.NO_BIAS=8377", "NO_BIAS is 8377, and the model has 30 tokens"),
        ("seaco", "model_conf.predictor_bias=0", "predictor_bias=1"),
        ("seaco", "model_conf.bias_encoder_bid=true", "model_conf.bias_encoder_bid=false"),
        ("seaco", "seaco_decoder=rnnt_decoder", "seaco_decoder is rnnt_decoder, and the command builds only"),
        ("streaming", "encoder=SANMEncoder", "encoder=SANMEncoderChunkOpt"),
    ],
)
def test_an_option_that_cannot_train_is_refused(name: str, override: str, message: str, tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=message):
        load(name, tmp_path, override)
