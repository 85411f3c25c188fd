"""Exports a model of no family, has etude-asr train it, and decodes with the trained weights in plain PyTorch."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import kaldi_native_fbank as kaldi
import sentencepiece
import soundfile
import torch

PACKAGE = Path(__file__).resolve().parents[2] / "python"
sys.path += [str(PACKAGE), str(PACKAGE / "tests")]
from etude_export import Description, export, frontends, tokenizers  # noqa: E402
from own_models import Hybrid, describe  # noqa: E402

TOKENS = ["a", "é", "語", "|", "x", "y", "<end>", "-"]  # torchaudio's models write the blank so


def transcribe(model: Hybrid, path: str) -> str:
    options = kaldi.FbankOptions()
    options.mel_opts.num_bins, options.frame_opts.dither = 20, 0
    fbank = kaldi.OnlineFbank(options)
    fbank.accept_waveform(16000, (soundfile.read(path)[0] * 32768).tolist())
    speech = torch.tensor([[list(fbank.get_frame(frame)) for frame in range(fbank.num_frames_ready)]])
    states, steps = model.encode(speech, torch.tensor([speech.size(1)]))
    ids = [model.end]
    while len(ids) == 1 or (ids[-1] != model.end and len(ids) <= int(steps)):
        ids.append(int(model.decode(states, steps, torch.tensor([ids]))[0, -1].argmax()))
    return " ".join("".join(TOKENS[each] for each in ids if each != model.end).replace("|", " ").split())


def trained() -> dict[str, str]:
    model = Hybrid(len(TOKENS))
    export(model, "own.pt2", description=describe(model, tokenizers.characters(TOKENS, space="|")))
    subprocess.run([sys.argv[2], "train", "--config", "own.yaml"], check=True)
    model.load_state_dict(torch.load("exp/model.pt", weights_only=True)["state_dict"])
    return {key: transcribe(model.eval(), f"audio/{key}.wav") for key in ("dev2", "dev4")}


def tokenizer_cases() -> list[dict[str, Any]]:
    """Descriptions whose files are in folders, each with a text, its ids, and the text to score against."""
    text = iter(["a bad cab", "dab a cad", "add a bad dad"])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=text, model_prefix="sp", vocab_size=10, minloglevel=2)
    model = sentencepiece.SentencePieceProcessor("sp.model")
    units = ["<blank>", *sorted(model.id_to_piece(piece) for piece in range(10)), "<sos/eos>"]
    text = iter(["A BAD CAB", "DAB A CAD", "ADD A SAD DAD"])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=text, model_prefix="up", vocab_size=11, minloglevel=2)
    capitals = sentencepiece.SentencePieceProcessor("up.model").encode("BAD BASS")
    languages = {"deu": {"<unk>": 0, "a": 1}, "eng": {token: i for i, token in enumerate(["<unk>", *"|dcba"])}}
    Path("vocab.json").write_text(json.dumps(languages))
    Path("tokenizer_config.json").write_text('{"target_lang": "eng"}')
    renumbered, plain = list(map(units.index, model.encode("bad cab", out_type=str))), "bad cab"
    cases = []
    for tokenizer, written, ids, scored in [
        (tokenizers.characters("_ab?c ", unknown="?"), plain, [2, 1, 3, 5, 4, 1, 2], plain),
        (tokenizers.characters("_ab▁", space="▁"), "a▁b a", [1, 3, 2, 3, 1], "a b a"),
        (tokenizers.funasr(["<unk>", *"abc"]), plain, [2, 1, 0, 3, 1, 2], "badcab"),
        (tokenizers.sentencepiece("sp.model"), plain, model.encode(plain), plain),
        (tokenizers.sentencepiece("sp.model", units), plain, renumbered, plain),
        (tokenizers.sentencepiece("up.model", upper_case=True), "Bad baß", capitals, "BAD BASS"),
        (tokenizers.wav2vec2("."), plain, [4, 5, 2, 1, 3, 5, 4], plain),
    ]:
        description, folder = Description(frontends.waveform(8000), tokenizer), Path(f"case{len(cases)}")
        folder.mkdir()
        for file in description.files().values():
            (folder / file.name).write_bytes(file.content)
        cases.append({"description": description.to_json(), "folder": str(folder)})
        cases[-1] |= {"text": written, "ids": ids, "scored": scored}
    return cases


os.chdir(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(0)
print(json.dumps({"hypotheses": trained(), "tokenizers": tokenizer_cases()}))
