"""Runs Python's front ends, SpecAugment and tokenizers. It writes their files and tensors, and prints the cases."""

import json
import os
import random
import sys
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers
from funasr.frontends.wav_frontend import WavFrontend, WavFrontendOnline
from funasr.models.specaug.specaug import SpecAug, SpecAugLFR
from funasr.tokenizer.char_tokenizer import CharTokenizer
from funasr.tokenizer.sentencepiece_tokenizer import SentencepiecesTokenizer
from hotwords import hotword_cases
from safetensors.torch import save_file
from transformers import Qwen2Tokenizer, Wav2Vec2CTCTokenizer, Wav2Vec2FeatureExtractor, WhisperFeatureExtractor
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen3_5 import tokenization_qwen3_5

Case = dict[str, Any]
PARTS = [
    *("hello", "Hello", "THE", "cat", "it's", "we'll", "'", "don'T", "42", "٣", "²", "x1", "?!", "...", "\u2019"),
    *("你好", "語", "é", "e\u0301", "straße", "İ", "ΟΔΟΣ", "🙂", "<noise>", "<unk>", "<|en|>", "<|0.00|>", "|"),
    *(" ", " ", " ", " ", " ", "  ", "\t", "\n", "\u00a0", "\u3000", "\x1f"),
    *("12345", "'LL", "'\u017f", "\r\n", " \n", "नमस्ते", "\u0301"),
]
tensors: dict[str, torch.Tensor] = {}


def kept(tensor: torch.Tensor) -> str:
    tensors[name := str(len(tensors))] = tensor.clone().contiguous()
    return name


def chirp(samples: int) -> torch.Tensor:
    return 0.3 * (9000 * (torch.arange(samples) / 16000 % 1).square()).sin() + 0.01 * torch.randn(samples) + 0.05


def wav_frontend(signal: torch.Tensor, conf: Case, kind: Any = WavFrontend, **files: str) -> Case:
    features = kind(**conf, **files)(signal[None], [len(signal)], is_final=True)[0][0]
    return {"conf": conf, "signal": kept(signal), "features": kept(features), "tolerance": 2e-3, **files}


def frontends() -> list[Case]:
    shifts, scales = (" ".join(map(str, values.tolist())) for values in (torch.randn(560), torch.rand(560)))
    lines = ["<Nnet>", "<Splice> 560 560", "[ 0 ]", "<AddShift> 560 560", f"<LearnRateCoef> 0 [ {shifts} ]"]
    Path("am.mvn").write_text("\r\n".join([*lines, "<Rescale> 560 560", f"<LearnRateCoef> 0 [ {scales} ]", "</Nnet>"]))
    confs: list[Case] = [
        *({"window": window} for window in ("hamming", "povey", "hanning", "blackman", "rectangular")),
        {"fs": 8000, "n_mels": 23, "frame_length": 32, "frame_shift": 8},
        {"snip_edges": False},
        {"upsacle_samples": False},
    ]
    cases = [wav_frontend(chirp(5123), conf | {"dither": 0}) for conf in confs]
    for m, n in ((7, 6), (5, 1), (4, 3), (1, 2)):
        conf = {"lfr_m": m, "lfr_n": n, "dither": 0}
        cases += [wav_frontend(chirp(400 + 160 * more), conf, cmvn_file="am.mvn") for more in (0, 11, 12, 16)]
    published = {"lfr_m": 7, "lfr_n": 6, "dither": 0}  # on a whole utterance, the streaming front end gives the same
    for more in (0, 11, 12, 16):
        cases.append(wav_frontend(chirp(400 + 160 * more), published, WavFrontendOnline, cmvn_file="am.mvn"))
    for name, extractor, samples in (
        ("whisper", WhisperFeatureExtractor(), 20000),
        ("cut", WhisperFeatureExtractor(feature_size=128, chunk_length=1), 20000),
        ("wav2vec2", Wav2Vec2FeatureExtractor(), 999),
        ("raw", Wav2Vec2FeatureExtractor(do_normalize=False), 999),
    ):
        extractor.to_json_file(f"{name}.json")
        signal = chirp(samples)
        (values,) = extractor(signal.numpy(), sampling_rate=16000, return_tensors="pt").values()
        features = kept(values.view(-1, values.size(-1)).T)
        cases.append({"preprocessor": f"{name}.json", "signal": kept(signal), "features": features, "tolerance": 1e-4})
    return cases + masked_frontends()


def masked_frontends() -> list[Case]:
    """The front ends of the other CTC models, whose masks say which frames count."""
    other = {"feature_size": 20, "sampling_rate": 22050, "hop_length": 100, "n_fft": 256, "win_length": 201}
    cases = []
    for extractor, samples in (
        (transformers.ParakeetFeatureExtractor(), 8000),
        (transformers.ParakeetFeatureExtractor(preemphasis=None, **other), 5123),
        (transformers.LasrFeatureExtractor(), 8000),
        (transformers.LasrFeatureExtractor(**other), 5123),
        (transformers.SeamlessM4TFeatureExtractor(padding_value=1), 8000),
        (transformers.SeamlessM4TFeatureExtractor(), 8160),
        (transformers.OmniASRFeatureExtractor(), 999),
    ):
        extractor.to_json_file(name := f"masked{len(cases)}.json")
        signal, rate = chirp(samples) / 10, extractor.sampling_rate
        made = extractor(signal.numpy(), sampling_rate=rate, return_tensors="pt", return_attention_mask=True)
        values, mask = (made[key][0] for key in extractor.model_input_names)
        features = (values.T if extractor.feature_size == 1 else values)[mask.bool()]
        cases.append({"preprocessor": name, "signal": kept(signal), "features": kept(features), "tolerance": 2e-3})
    return cases


def specaug() -> list[Case]:
    cases: list[Case] = []
    for kind, conf in (
        (SpecAug, {"time_mask_width_range": [0, 9], "freq_mask_width_range": [2, 12]}),
        (SpecAug, {"time_warp_mode": "bilinear", "time_mask_width_ratio_range": [0.05, 0.3], "num_time_mask": 3}),
        (SpecAug, {"apply_time_warp": False, "time_mask_width_range": 90, "freq_mask_width_range": 70}),
        (SpecAugLFR, {"lfr_rate": 6, "freq_mask_width_range": [0, 4], "time_mask_width_range": [0, 12]}),
        (SpecAugLFR, {"lfr_rate": 3, "time_warp_window": 12, "time_mask_width_ratio_range": 0.2, "num_freq_mask": 1}),
    ):
        for lengths in ([40, 40], [23, 50, 10]):
            before = torch.nn.utils.rnn.pad_sequence([torch.randn(n, 42) for n in lengths], batch_first=True)
            torch.manual_seed(seed := len(cases))
            after = kind(**conf)(before.clone(), torch.tensor(lengths))[0]
            cases.append({"conf": conf, "lengths": lengths, "seed": seed, "before": kept(before), "after": kept(after)})
    return cases


def outcome(name: str, texts: list[str], size: int, encode: Any, decode: Any = None) -> Case:
    ids = [encode(text) for text in texts]
    return {"name": name, "size": size, "ids": ids} | ({"decoded": [decode(row) for row in ids]} if decode else {})


def funasr_tokenizers(texts: list[str]) -> list[Case]:
    tokens = ["<blank>", *"abcdehilostxTH124'你好語éς", "he@@", "llo", "cat", "οδος", "i\u0307", "<noise>", "<unk>"]
    Path("tokens.json").write_text(json.dumps(tokens))
    Path("tokens.txt").write_text("".join(f"{token} \r\n" for token in tokens))
    entries = [
        "hello x",
        "hello\the@@ llo",
        "the",
        *(f"{word} {word}" for word in (*"chit4你好", "cat", "οδος", "i\u0307")),
    ]
    Path("seg_dict").write_text("\n".join(entries))
    confs: list[Case] = [
        {"token_list": "tokens.json"},
        {"token_list": "tokens.txt", "non_linguistic_symbols": ["<noise>"]},
        {"token_list": "tokens.txt", "non_linguistic_symbols": ["<noise>"], "remove_non_linguistic_symbols": True},
        {"token_list": "tokens.json", "seg_dict": "seg_dict"},
    ]
    cases = []
    for conf in confs:
        tokenizer = CharTokenizer(**conf)
        decode = None if "seg_dict" in conf else tokenizer.decode  # FunASR's models join such tokens themselves
        cases.append(conf | outcome(str(conf), texts, len(tokens), tokenizer.encode, decode))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts[:40]), model_prefix="bpe", model_type="bpe", vocab_size=90, minloglevel=2
    )
    pieces = SentencepiecesTokenizer("bpe.model")
    return [*cases, {"bpemodel": "bpe.model"} | outcome("pieces", texts, 90, pieces.encode, pieces.decode)]


def hf_stages() -> dict[str, tuple[Any, Any]]:
    """Each kind's normalizer and pre-tokenizer."""
    pre, normalizers = tokenizers.pre_tokenizers, tokenizers.normalizers
    words, whole = pre.ByteLevel(add_prefix_space=False), pre.ByteLevel(add_prefix_space=False, use_regex=False)
    qwen = Qwen2Tokenizer().backend_tokenizer

    def split(regex: str) -> Any:
        return pre.Sequence([pre.Split(tokenizers.Regex(regex), "isolated"), whole])

    return {
        "plain": (None, words),
        "prefix": (None, pre.ByteLevel(add_prefix_space=True)),
        "whole": (None, whole),
        "smollm": (None, pre.Sequence([pre.Digits(individual_digits=True), words])),
        "numbers": (
            normalizers.Sequence([normalizers.Replace("..", "-"), normalizers.Lowercase(), normalizers.NFC()]),
            pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)]),
        ),
        "qwen2": (qwen.normalizer, qwen.pre_tokenizer),
        "qwen3.5": (None, split(tokenization_qwen3_5.PRETOKENIZE_REGEX)),
        "llama3": (None, split(TikTokenConverter().pattern)),
    }


def hf_tokenizers(texts: list[str]) -> list[Case]:
    cases = []
    for name, stages in hf_stages().items():
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=name == "prefix"))
        # Trained without the split into words, it has merges that show where the split falls.
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        bpe.train_from_iterator(
            texts, tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
        )
        bpe.normalizer, bpe.pre_tokenizer = stages
        bpe.decoder = tokenizers.decoders.ByteLevel()
        bpe.add_special_tokens(["<|en|>"])
        bpe.add_tokens(["<|0.00|>", tokenizers.AddedToken("<noise>", lstrip=True, rstrip=True)])
        bpe.save(f"{name}.json")
        result = outcome(name, texts, bpe.get_vocab_size(), lambda text, bpe=bpe: bpe.encode(text).ids, bpe.decode)
        cases.append({"tokenizer.json": f"{name}.json"} | result)
    Path("vocab.json").write_text(json.dumps({c: i for i, c in enumerate(["<pad>", "<unk>", *"|'ACEHLOSTÉΔΣ語"])}))
    for name in ("as-written", "lower"):
        ctc = Wav2Vec2CTCTokenizer("vocab.json", do_lower_case=name == "lower", clean_up_tokenization_spaces=False)
        ctc.add_tokens(["<noise>"])
        ctc.save_pretrained(name)
        result = outcome(name, texts, len(ctc), ctc.encode, lambda ids, ctc=ctc: ctc.decode(ids, group_tokens=False))
        cases.append({"vocab.json": f"{name}/vocab.json", "config": f"{name}/tokenizer_config.json"} | result)
    return cases


def main() -> None:
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    random.seed(0)
    texts = ["", *("".join(random.choices(PARTS, k=random.randint(1, 12))) for _ in range(150))]
    cases = {
        "frontends": frontends(),
        "dither": wav_frontend(torch.zeros(32000), {}),
        "specaug": specaug(),
        "hotwords": hotword_cases(),
        "texts": texts,
        "tokenizers": funasr_tokenizers(texts) + hf_tokenizers(texts),
    }
    save_file(tensors, "tensors.safetensors")
    print(json.dumps(cases))


if __name__ == "__main__":
    main()
