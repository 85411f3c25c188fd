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
    """Descriptions whose files are in folders, with the ids of "bad cab"."""
    text = iter(["a bad cab", "dab a cad", "add a bad dad"])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=text, model_prefix="sp", vocab_size=10, minloglevel=2)
    model = sentencepiece.SentencePieceProcessor("sp.model")
    units = ["<blank>", *sorted(model.id_to_piece(piece) for piece in range(10)), "<sos/eos>"]
    cases = []
    for tokenizer, ids in [
        (tokenizers.characters("_ab?c ", unknown="?"), [2, 1, 3, 5, 4, 1, 2]),
        (tokenizers.funasr(["<unk>", *"abc"]), [2, 1, 0, 3, 1, 2]),
        (tokenizers.sentencepiece("sp.model"), model.encode("bad cab")),
        (tokenizers.sentencepiece("sp.model", units), list(map(units.index, model.encode("bad cab", out_type=str)))),
    ]:
        description, folder = Description(frontends.waveform(8000), tokenizer), Path(f"case{len(cases)}")
        folder.mkdir()
        for file in description.files().values():
            (folder / file.name).write_bytes(file.content)
        cases.append({"description": description.to_json(), "folder": str(folder), "ids": ids})
    return cases


os.chdir(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(0)
print(json.dumps({"hypotheses": trained(), "tokenizers": tokenizer_cases()}))
