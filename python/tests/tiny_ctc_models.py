"""A tiny model of each kind that AutoModelForCTC loads, with its processor. Its random choices are on by default."""

import io
import json
import random
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import ParakeetConverter

LETTERS = "ABCDEFGHIJ"
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_WAVE = {"conv_dim": (8, 8, 8), "conv_stride": (5, 4, 4), "conv_kernel": (10, 8, 4)}
_WAVE_SIZES = _SIZES | _WAVE | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_STABLE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
_CONFORMER = _WAVE_SIZES | {"feat_extract_norm": "layer", "conv_depthwise_kernel_size": 3}
_BERT = _SIZES | {"feature_projection_input_dim": 32, "conv_depthwise_kernel_size": 3, "output_hidden_size": 16}
_SPECTRAL = _SIZES | {"num_mel_bins": 16, "conv_kernel_size": 3}
_SUBSAMPLED = {"encoder_config": _SPECTRAL | {"subsampling_conv_channels": 4}}
_GRANITE = {"context_size": 8, "max_position_embeddings": 16, "subsample_layers": [0], "vocab_size": 40}

MODELS: dict[str, tuple[str, dict[str, Any], str]] = {
    # The model's type, its config, and its feature extractor. "Masked" is wav2vec2's with an attention mask.
    "wav2vec2": ("wav2vec2", _WAVE_SIZES | {"mask_feature_prob": 0.2, "mask_feature_length": 2}, "Wav2Vec2"),
    "wav2vec2_adapter": ("wav2vec2", _WAVE_SIZES | _STABLE | {"add_adapter": True, "num_adapter_layers": 2}, "Masked"),
    "hubert": ("hubert", _WAVE_SIZES | _STABLE, "Masked"),
    "wavlm": ("wavlm", _WAVE_SIZES | {"num_buckets": 16, "max_bucket_distance": 40}, "Masked"),
    "data2vec": ("data2vec-audio", _WAVE_SIZES | {"num_conv_pos_embeddings": 2, "conv_pos_kernel_size": 5}, "Masked"),
    "conformer_relative": ("wav2vec2-conformer", _CONFORMER | {"position_embeddings_type": "relative"}, "Masked"),
    "conformer_rotary": ("wav2vec2-conformer", _CONFORMER | {"position_embeddings_type": "rotary"}, "Masked"),
    "unispeech": ("unispeech", _WAVE_SIZES, "Wav2Vec2"),
    "unispeech_sat": ("unispeech-sat", _WAVE_SIZES | _STABLE, "Masked"),
    "sew": ("sew", _WAVE_SIZES, "Masked"),
    "sew_d": ("sew-d", _WAVE_SIZES | {"position_buckets": 16, "max_position_embeddings": 32}, "Wav2Vec2"),
    "bert": ("wav2vec2-bert", _BERT, "SeamlessM4T"),
    "bert_adapter": ("wav2vec2-bert", _BERT | {"add_adapter": True}, "SeamlessM4T"),
    "parakeet": ("parakeet_ctc", _SUBSAMPLED, "Parakeet"),
    "lasr": ("lasr_ctc", _SUBSAMPLED, "Lasr"),
    "omniasr": ("omniasr_ctc", {"audio_config": _WAVE_SIZES}, "OmniASR"),
    "granite": ("granite_speech5_ctc", {"encoder_config": _SPECTRAL | _GRANITE}, "GraniteSpeech5"),  # needs torchaudio
}
_EXTRACTOR_OPTIONS: dict[str, dict[str, Any]] = {
    "Masked": {"return_attention_mask": True},
    "SeamlessM4T": {"feature_size": 16, "num_mel_bins": 16, "padding_value": 1},
    "Parakeet": {"feature_size": 16},
    "Lasr": {"feature_size": 16},
    "GraniteSpeech5": {"num_mel_bins": 16},
}


def sentences(count: int, seed: int = 0) -> list[str]:
    """Of two short words each."""
    draw = random.Random(seed)
    return [" ".join("".join(draw.choices(LETTERS, k=draw.randint(1, 3))) for _ in range(2)) for _ in range(count)]


def _pieces(folder: Path, kind: str, **options: Any) -> sentencepiece.SentencePieceProcessor:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(500)), model_writer=model, model_type=kind, minloglevel=2, **options
    )
    (folder / "trained.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def tokenizer_for(extractor: str, folder: Path) -> Any:
    """Of the kind that the published models with this front end have."""
    if extractor == "Lasr":
        pieces = _pieces(folder, "unigram", vocab_size=30, pad_id=0, bos_id=1, eos_id=2, unk_id=3)
        vocab = [(pieces.id_to_piece(each), pieces.get_score(each)) for each in range(len(pieces))]
        return transformers.LasrTokenizer(vocab=vocab, extra_ids=0)
    if extractor in ("Parakeet", "OmniASR"):
        _pieces(folder, "bpe", vocab_size=30, bos_id=0 if extractor == "OmniASR" else -1, eos_id=-1, unk_id=1)
        converted = ParakeetConverter(str(folder / "trained.model")).converted()
        return transformers.ParakeetTokenizer(tokenizer_object=converted, unk_token="<unk>", pad_token="<pad>")
    if extractor == "GraniteSpeech5":
        trained = tokenizers.ByteLevelBPETokenizer()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=40, special_tokens=["<blank>"], show_progress=False)
        trained._tokenizer.train_from_iterator(sentences(500), trainer)
        return transformers.ParakeetTokenizer(tokenizer_object=trained._tokenizer, pad_token="<blank>")
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *LETTERS]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))


def write(name: str, folder: Path) -> Path:
    """Writes a model and its processor, as save_pretrained does."""
    model_type, settings, kind = MODELS[name]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizer_for(kind, folder)
    extractor = getattr(transformers, f"{kind.replace('Masked', 'Wav2Vec2')}FeatureExtractor")
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "ctc_loss_reduction": "mean"}
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)), **tokens)
    torch.manual_seed(0)
    model = transformers.AutoModelForCTC.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # so that each layer matters, and the most likely token varies
            weight += 0.1 * torch.randn_like(weight)
        if kind == "Parakeet":
            model.ctc_head.bias[tokenizer.pad_token_id] -= 2  # or a few updates leave nothing but blanks
    for part in (model, tokenizer, extractor(**_EXTRACTOR_OPTIONS.get(kind, {}))):
        part.save_pretrained(folder)
    return folder
