"""FunASR's SeacoParaformer, or paraformer-zh. A second decoder reads hotwords, and gives their tokens or NO_BIAS."""

from typing import Any

from funasr.models.seaco_paraformer.model import SeacoParaformer
from torch import Tensor

from ..errors import ExportError
from . import funasr_terms
from .funasr_config import Config
from .funasr_decoders import real_steps
from .funasr_family import Family
from .funasr_hotwords import encode_hotwords, hotword_inputs
from .funasr_stand_ins import add_sos_eos

_TIMESTAMP_PARTS = tuple(f"predictor.{name}." for name in ("upsample_cnn", "blstm", "self_attn", "cif_output2"))
_PACKED = "FunASR packs the hotwords, and a graph reads them padded"


def _step(
    model: Any,
    speech: Tensor,
    speech_lengths: Tensor,
    text: Tensor,
    text_lengths: Tensor,
    hotword_pad: Tensor,
    hotword_lengths: Tensor,
    seaco_label_pad: Tensor,
) -> Any:
    hotwords = {"hotword_pad": hotword_pad, "hotword_lengths": hotword_lengths, "seaco_label_pad": seaco_label_pad}
    with funasr_terms.recording(model.criterion_seaco) as biased, funasr_terms.recording(model.criterion_att) as plain:
        loss, stats, weight = model(speech.clone(), speech_lengths, text, text_lengths, **hotwords)
    stats["loss_seaco"] = funasr_terms.label_term(model.criterion_seaco, biased[0], 1.0)
    if model.train_decoder:
        stats["loss_att"] = funasr_terms.label_term(model.criterion_att, plain[0], model.seaco_weight)
        stats["acc"] = stats.pop("acc_att")  # the name that configs rank by
    return loss, stats, weight


def _forward(
    model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor, **hotwords: Tensor
) -> Any:
    """The original cuts the batch at its greatest lengths, and reads the hotwords' lengths on the host."""
    states, frames = model.encode(speech, speech_lengths)
    targets, counts = add_sos_eos(text, model.sos, model.eos, model.ignore_id)[1], text_lengths + 1
    acoustic = model.predictor(states, targets, real_steps(states, frames)[:, None], ignore_id=model.ignore_id)[0]
    decoded = model.decoder(states, frames, acoustic, counts, return_hidden=True)[0]
    embeddings = model.decoder.embed(hotwords["hotword_pad"])
    context, words = encode_hotwords(model, embeddings, hotwords["hotword_lengths"], speech.size(0))
    first, second = (model.seaco_decoder(context, words, queries, counts)[0] for queries in (acoustic, decoded))
    loss = model.criterion_seaco(model.hotword_output_layer((first + second)[:, :-1]), hotwords["seaco_label_pad"])
    stats = {}
    if model.train_decoder:
        loss_att, stats["acc_att"], *_ = model._calc_att_loss(states, frames, text, text_lengths)
        loss = loss + loss_att * model.seaco_weight
    return loss, stats, counts.sum() if model.length_normalized_loss else speech.size(0)


def _prepare(model: Any, config: Config) -> None:
    if not hasattr(model, "seaco_decoder") or model.predictor_bias != 1:
        raise ExportError("FunASR trains a SeacoParaformer only with a seaco_decoder and model_conf.predictor_bias=1.")
    if model.NO_BIAS not in range(model.vocab_size):
        raise ExportError(
            f"NO_BIAS is {model.NO_BIAS}, and the model has {model.vocab_size} tokens. Add ++model_conf.NO_BIAS=ID, "
            "with the id of a token that no transcript has."
        )
    if "seaco_id" in config.get("dataset_conf", {}):  # the same id once more, for FunASR's data set
        config["dataset_conf"]["seaco_id"] = model.NO_BIAS
    unused = _TIMESTAMP_PARTS if model.train_decoder else (*_TIMESTAMP_PARTS, "decoder.output_layer.")
    for name, parameter in model.named_parameters():
        if name.startswith(unused):  # the loss does not reach it
            parameter.requires_grad_(False)


FAMILY = Family(
    _step,
    lambda model: {SeacoParaformer.forward: _forward},
    lambda model: [hotword_inputs(model, model.NO_BIAS)],
    _prepare,
    fixed=[
        ("model_conf.bias_encoder_type", "lstm", "FunASR itself trains no other"),
        ("model_conf.bias_encoder_bid", False, _PACKED),
        ("model_conf.bias_encoder_dropout_rate", 0, _PACKED),
    ],
)
