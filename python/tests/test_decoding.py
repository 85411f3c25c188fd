"""The decoding graphs, for the options that references.py does not export, and what their check catches."""

from pathlib import Path
from typing import Any

import pytest
import torch

import etude_export
import tiny_models
from etude_export import ExportError, interpreter
from etude_export.archive import Archive
from etude_export.decoding import Decoder, DecodingGraphs, trace_decoder
from etude_export.decoding_check import check_decoder, join
from etude_export.families.speech import SpeechModel
from etude_export.stand_ins import Patcher

_ONE_LAYER = "encoder_conf.num_blocks=1"
_FSMN = ["decoder=FsmnDecoder", "decoder_conf={num_blocks: 2, att_layer_num: 1, kernel_size: 3}"]


def batches_of(loaded: SpeechModel) -> list[dict[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    return [loaded.batches.make(*shape, generator) for shape in ((2, 41, 2), (1, 30, 1))]


def traced(loaded: SpeechModel) -> DecodingGraphs:
    assert loaded.description.decoder is not None
    with Patcher(loaded.model, loaded.stand_ins).applied():
        return trace_decoder(loaded.model, loaded.description.decoder, batches_of(loaded), ())


def checked(loaded: SpeechModel, graphs: DecodingGraphs) -> DecodingGraphs:
    return check_decoder(graphs, loaded.model.state_dict(), batches_of(loaded))


@pytest.mark.parametrize(
    "overrides", [["decoder_conf={num_blocks: 2, normalize_before: false, concat_after: true}"], _FSMN]
)
def test_a_hybrid_decoder_gives_funasrs_scores(overrides: list[str], tmp_path: Path) -> None:
    loaded = tiny_models.load("transformer", tmp_path, [*overrides, "beam_size=4", "maxlenratio=-7"])
    graphs = traced(loaded)
    metadata = checked(loaded, graphs).metadata
    assert (metadata["ctc"], metadata["start_ids"], metadata["end_id"]) == (True, [1], 2)
    assert [metadata["search"][key] for key in ("beam_size", "ctc_weight", "max_length_ratio")] == [4, 0.5, -7]

    # The original reads the changed weight, and the graphs do not.
    weights = {name: value.clone() for name, value in loaded.model.state_dict().items()}
    loaded.model.decoder.decoders[0].src_attn.linear_q.weight.data *= 1.5
    with pytest.raises(ExportError, match="Against the model's own inference"):
        check_decoder(graphs, weights, batches_of(loaded))


def test_paraformer_counts_its_tokens_as_funasr_does(tmp_path: Path) -> None:
    overrides = [_ONE_LAYER, "predictor_conf={tail_threshold: 0, smooth_factor: 0.8, noise_threshold: 0.01}"]
    loaded = tiny_models.load("paraformer", tmp_path, overrides)
    graphs = traced(loaded)
    assert checked(loaded, graphs).metadata["ignores_padding"]

    loaded.model.predictor.cif_output.bias.data.fill_(-20)
    encode = checked(loaded, graphs).graphs["encode"]
    inputs = list(graphs.encode.select(batches_of(loaded)[0]).values())
    assert interpreter.run(encode.program, loaded.model.state_dict() | encode.constants, inputs)[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*_FSMN, "decoder_conf.sanm_shfit=0"], "sees later tokens"),
        (
            ["decoder=LightweightConvolutionTransformerDecoder", "decoder_conf.conv_kernel_length=[3]"],
            "not with LightweightConvolutionTransformerDecoder",
        ),
    ],
)
def test_a_decoder_without_steps_is_named(overrides: list[str], message: str, tmp_path: Path) -> None:
    with pytest.raises(ExportError, match=message):
        traced(tiny_models.load("transformer", tmp_path, overrides))


def running_sum(leak: float, error: float) -> Decoder:
    """Its state is the sum of the tokens' rows. `leak` lets the padded length in, and `error` is the original's."""

    def encode(model: Any, speech: torch.Tensor, speech_lengths: torch.Tensor) -> dict[str, Any]:
        heard = speech.sum(1) + leak * torch.ones_like(speech).sum(1)
        return {"frames": speech_lengths + 0, "memory": [heard], "state": [torch.zeros_like(heard)[:, None]]}

    def decode(model: Any, tokens: torch.Tensor, memory: Any, state: Any) -> Any:
        total = state[0] + model(tokens).sum(2)
        return (total * memory[0][:, None]).log_softmax(2), [total]

    def original(model: Any, speech: torch.Tensor, _: torch.Tensor, tokens: torch.Tensor) -> Any:
        return (model(tokens).cumsum(1) * (speech.sum(1) + leak * speech.size(1) + error)).log_softmax(2)

    return Decoder("autoregressive", encode, decode, original, {"end_id": 2})


@pytest.mark.parametrize(("leak", "error"), [(0.0, 0.0), (0.1, 0.0), (0.0, 0.1)])
def test_the_file_says_what_its_decoder_does(leak: float, error: float, tmp_path: Path) -> None:
    def step(model: Any, speech: torch.Tensor, speech_lengths: torch.Tensor) -> Any:
        return (speech @ model.weight).square().mean()

    batches = []
    for lengths in (torch.tensor([6, 4]), torch.tensor([9])):
        real = torch.arange(int(lengths[0])) < lengths[:, None]
        batches.append((torch.randn(*real.shape, 7) * real[..., None], lengths))
    model, path = torch.nn.Embedding(7, 7), tmp_path / "model.pt2"
    report = etude_export.export(model, path, batches, step=step, splittable=False, decoder=running_sum(leak, error))
    archive = Archive.read(path)
    if error:
        assert (set(archive.programs), "decoding" in archive.metadata) == ({"model", "eval"}, False)
        assert "no graphs for its decoder. Against the model's own inference" in str(report)
    else:
        assert set(archive.programs) == set(report.graphs) == {"model", "eval", "encode", "decode"}
        counts = {"kind": "autoregressive", "memory": 1, "state": 1, "ctc": False}
        assert archive.metadata["decoding"] == counts | {"end_id": 2, "ignores_padding": not leak}


def test_memories_are_joined_with_zeros() -> None:
    joined = join([{"mask": torch.ones(1, 1, 3).bool()}, {"mask": torch.ones(1, 1, 1).bool()}])
    assert joined["mask"].tolist() == [[[True, True, True]], [[True, False, False]]]
