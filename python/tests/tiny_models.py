"""A tiny model of each family, with dropout on. Each is loaded from files, as the command line loads one."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from etude_export.batches import Batch
from etude_export.families.speech import SpeechModel

WIDTH = 16
FAMILIES = (
    "paraformer",
    "paraformer_cif",
    "sensevoice",
    "conformer",
    "transformer",
    "whisper",
    "whisper_lora",
    "wav2vec2",
)

_LAYERS = {"attention_heads": 2, "linear_units": 24, "dropout_rate": 0.1}
_ENCODER = _LAYERS | {"output_size": WIDTH, "attention_dropout_rate": 0.1}
_PARAFORMER = {
    "model": "Paraformer",
    "model_conf": {
        "ctc_weight": 0.0,
        "lsm_weight": 0.1,
        "predictor_weight": 1.0,
        "predictor_bias": 1,
        "sampling_ratio": 0.75,
    },
    "encoder": "SANMEncoder",
    "encoder_conf": _ENCODER | {"num_blocks": 3, "input_layer": "pe", "kernel_size": 5},
    "decoder": "ParaformerSANMDecoder",
    "decoder_conf": _LAYERS | {"num_blocks": 1, "att_layer_num": 1, "kernel_size": 5},
    "predictor": "CifPredictorV2",
    "predictor_conf": {"idim": WIDTH, "l_order": 1, "r_order": 1, "tail_threshold": 0.45},
}
_HYBRID = {"decoder": "TransformerDecoder", "decoder_conf": _LAYERS | {"num_blocks": 1}}
FUNASR_CONFIGS: dict[str, dict[str, Any]] = {
    "paraformer": _PARAFORMER,
    # With a threshold of 1, rounding decides whether the last token fires. Just under 1, it always does, so this model
    # can be compared with a run that sums its gradients in another order.
    "paraformer_cif": _PARAFORMER
    | {
        "model_conf": _PARAFORMER["model_conf"] | {"length_normalized_loss": True},  # type: ignore[operator]
        "encoder_conf": _ENCODER | {"num_blocks": 2, "input_layer": "pe", "kernel_size": 5},
        "predictor": "CifPredictor",
        "predictor_conf": {"idim": WIDTH, "l_order": 1, "r_order": 1, "threshold": 0.9999},
    },
    "sensevoice": {
        "model": "SenseVoiceSmall",
        "model_conf": {"length_normalized_loss": True},
        "encoder": "SenseVoiceEncoderSmall",
        "encoder_conf": _ENCODER | {"num_blocks": 1, "tp_blocks": 1, "kernel_size": 5},
    },
    "conformer": _HYBRID
    | {
        "model": "Conformer",
        "model_conf": {"ctc_weight": 0.3, "lsm_weight": 0.1},
        "encoder": "ConformerEncoder",
        "encoder_conf": _ENCODER
        | {"num_blocks": 1, "macaron_style": True, "use_cnn_module": True, "cnn_module_kernel": 5}
        | {"pos_enc_layer_type": "rel_pos", "selfattention_layer_type": "rel_selfattn"},
    },
    "transformer": _HYBRID
    | {
        "model": "Transformer",
        "model_conf": {"ctc_weight": 0.3, "lsm_weight": 0.1, "length_normalized_loss": True},
        "encoder": "TransformerEncoder",
        "encoder_conf": _ENCODER | {"num_blocks": 1, "input_layer": "linear"},
        "normalize": "UtteranceMVN",
        "normalize_conf": {},
    },
}


def write_funasr_config(family: str, folder: Path) -> Path:
    """Writes the config of a FunASR family with its list of tokens, and gives the config's path."""
    size = 25055 if family == "sensevoice" else 30  # SenseVoice has its tags at fixed ids
    tokens = ["<blank>", "<s>", "</s>", *(f"t{index}" for index in range(size - 4)), "<unk>"]
    (folder / "tokens.json").write_text(json.dumps(tokens))
    config = FUNASR_CONFIGS[family] | {
        "frontend": "WavFrontend",
        "frontend_conf": {"n_mels": 20},
        "tokenizer": "CharTokenizer",
        "tokenizer_conf": {"token_list": str(folder / "tokens.json")},
    }
    (folder / "config.yaml").write_text(json.dumps(config))  # JSON is YAML
    return folder / "config.yaml"


def write_whisper(folder: Path) -> Path:
    """Writes a Whisper with its processor, as save_pretrained does."""
    import transformers

    words = [*"abcdefghijklmnopqrstuvwxyz", "Ġ"]
    marks = ["endoftext", "startoftranscript", "en", "zh", "translate", "transcribe", "startofprev", "notimestamps"]
    special = [f"<|{mark}|>" for mark in marks]
    vocabulary = {token: index for index, token in enumerate(words + special)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], additional_special_tokens=special[1:])
    end, start = vocabulary[special[0]], vocabulary[special[1]]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        | {"decoder_layers": 1, "d_model": WIDTH, "num_mel_bins": 20, "vocab_size": len(vocabulary)}
        | {"max_source_positions": 50, "max_target_positions": 32, "dropout": 0.1, "attention_dropout": 0.1}
        | {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
        | {"begin_suppress_tokens": None, "init_std": 0.2}
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **{"decoder_start_token_id": start, "eos_token_id": end, "pad_token_id": end, "is_multilingual": True},
        **{"max_length": 32, "suppress_tokens": [*range(start, len(vocabulary))], "begin_suppress_tokens": [26, end]},
    )
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)):
        part.save_pretrained(folder)
    return folder


def write_wav2vec2(folder: Path) -> Path:
    """Writes a wav2vec2 with its processor. Like the published ones, it has layer drop and masking on."""
    import transformers

    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJ"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    config = transformers.Wav2Vec2Config(
        **{"vocab_size": len(tokens), "hidden_size": WIDTH, "intermediate_size": 24, "ctc_loss_reduction": "mean"},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2},
        **{"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)},
        **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
    )
    torch.manual_seed(0)
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    for part in (transformers.Wav2Vec2ForCTC(config), tokenizer, extractor):
        part.save_pretrained(folder)
    return folder


def load(family: str, folder: Path, overrides: Sequence[str] = ()) -> SpeechModel:
    """Writes a family's files into a folder, and loads the model from them."""
    if family in FUNASR_CONFIGS:
        from etude_export.families import funasr

        return funasr.load(write_funasr_config(family, folder), overrides)
    if family == "wav2vec2":
        from etude_export.families import ctc

        return ctc.load(str(write_wav2vec2(folder)), ["layerdrop=0", "apply_spec_augment=false", *overrides])
    from etude_export.families import whisper

    lora = whisper.Lora(rank=4, dropout=0.1) if family == "whisper_lora" else None
    return whisper.load(str(write_whisper(folder)), overrides, language="en", lora=lora)


_BY_LENGTH, _BY_ROW = (f"model_conf.length_normalized_loss={value}" for value in ("true", "false"))
_NO_SAMPLER = "model_conf.sampling_ratio=0"
_INTERCTC = ["encoder_conf.num_blocks=3", "encoder_conf.interctc_layer_idx=[1,2]", "model_conf.interctc_weight=0.4"]
_KEEP_NAN = "ctc_conf.ignore_nan_grad=false"
SPLIT_CASES: dict[str, tuple[str, list[str], bool]] = {
    # The family, its overrides, and whether an utterance is too short for CTC.
    "paraformer": ("paraformer_cif", [_BY_LENGTH, _NO_SAMPLER, "model_conf.ctc_weight=0.3", _KEEP_NAN], False),
    "paraformer_by_row": ("paraformer_cif", [_BY_ROW, _NO_SAMPLER, "model_conf.ctc_weight=0.3"], True),
    "sensevoice": ("sensevoice", [_BY_LENGTH], True),
    "conformer": ("conformer", [_BY_LENGTH, "encoder_conf.use_cnn_module=false", *_INTERCTC], True),
    "transformer": ("transformer", [_BY_ROW, _KEEP_NAN], False),
    "whisper": ("whisper", [], False),
    "wav2vec2": ("wav2vec2", ["ctc_loss_reduction=sum"], False),
}


def load_split_case(case: str, folder: Path) -> tuple[SpeechModel, Batch, list[Batch]]:
    """A model that draws no random numbers, a batch of 1, 2, 9 and 12 tokens, and that batch in two parts."""
    family, overrides, has_short = SPLIT_CASES[case]
    loaded = load(family, folder, overrides)
    for module in loaded.model.modules():
        for name in ("p", "dropout", "dropout_rate"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    if family == "sensevoice":  # it hides the language at random, but only one that it knows
        loaded.model.lid_int_dict = dict.fromkeys(loaded.model.lid_int_dict, 0)
    joined = loaded.batches.make(4, 80, 15, torch.Generator().manual_seed(1))
    joined["text_lengths"] = torch.tensor([1, 2, 9, 12]) + len(loaded.batches.prefixes[0])
    joined["speech_lengths"][2] = joined["speech_lengths"][0]  # FunASR pads each batch to its longest utterance
    if has_short:
        joined["speech_lengths"][3] = 10
    joined["text"][torch.arange(joined["text"].size(1)) >= joined["text_lengths"][:, None]] = loaded.batches.pad_id

    def rows(first: int, last: int) -> Batch:
        batch = {name: value[first:last].clone() for name, value in joined.items()}
        return batch | {"text": batch["text"][:, : int(batch["text_lengths"].max())].contiguous()}

    return loaded, rows(0, 4), [rows(0, 2), rows(2, 4)]
