"""Writes fixtures/runs-544e3c4.tar.xz: runs that commit 544e3c4 stopped within an epoch, and the weights it ends with.

Usage: python make_runs.py CHECKOUT ETUDE_ASR, with a checkout of that commit and its program.
"""

import json
import math
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

checkout, program = (Path(argument).absolute() for argument in sys.argv[1:3])
archive = Path(__file__).absolute().parent / "fixtures/runs-544e3c4.tar.xz"
sys.path[:0] = [str(checkout / "python"), str(checkout / "python/tests")]
import tiny_models  # noqa: E402

os.chdir(tempfile.mkdtemp())
draws = random.Random(0)
rows = []
for number in range(24):
    frames = draws.randint(30, 70)
    with wave.open(f"{number}.wav", "wb") as audio:
        audio.setparams((1, 2, 16000, 0, "NONE", ""))
        period = [round(9000 * math.sin(2 * math.pi * place / (10 + number))) for place in range(10 + number)]
        audio.writeframes(b"".join(struct.pack("<h", period[i % len(period)]) for i in range(160 * frames)))
    # The stated lengths are not the true ones, so that an order by the true ones would differ.
    text = " ".join(draws.choices("ABC", k=draws.randint(2, 4)))
    rows.append({"key": f"u{number}", "source": f"{number}.wav", "target": text, "source_len": frames - number % 7})
unmeasured = [{key: row[key] for key in ("key", "source", "target")} for row in rows]
manifests = {"a": rows[:16], "b": rows[16:], "gap": [*unmeasured, {"key": "lost", "source": "lost.wav", "target": "A"}]}
for name, content in manifests.items():
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))

Path("hf").mkdir()
tiny_models.write_wav2vec2(Path("hf"))
Path("tokens.json").write_text(json.dumps(["<blank>", "<s>", "</s>", "A", "B", "C", "<unk>"]))
funasr = tiny_models.FUNASR_CONFIGS["transformer"] | {
    "frontend": "WavFrontend",
    "frontend_conf": {"n_mels": 20},
    "tokenizer": "CharTokenizer",
    "tokenizer_conf": {"token_list": "tokens.json"},
}
Path("funasr.yaml").write_text(json.dumps(funasr))
for family in (["funasr", "funasr.yaml", "funasr.pt2"], ["wav2vec2", "hf", "wav2vec2.pt2"]):
    changes = ["++layerdrop=0", "++apply_spec_augment=false"] if family[0] == "wav2vec2" else []
    subprocess.run(
        [sys.executable, "-m", "etude_export", *family, *changes], check=True, env={"PYTHONPATH": sys.path[0]}
    )
shutil.rmtree("hf")

own = {
    "frontend_conf": {"n_mels": 8},
    "encoder_conf": {"output_size": 8, "attention_heads": 2, "linear_units": 8, "num_blocks": 1}
    | {"cnn_module_kernel": 3, "subsampling_channels": 2},
}
runs = {
    "indexed": (own | {"train_data_set_list": "a.jsonl"}, {"index_above_mb": 0, "max_target_length": 6}),
    "listed": (own | {"train_data_set_list": "gap.jsonl"}, {"length_jitter": 0.1}),
    "funasr": ({"exported_model": "funasr.pt2", "train_data_set_list": ["a.jsonl", "b.jsonl"]}, {}),
    "wav2vec2": ({"exported_model": "wav2vec2.pt2", "train_data_set_list": "a.jsonl"}, {"index_above_mb": 0}),
}
for name, (model, data) in runs.items():
    config = model | {"valid_data_set_list": "b.jsonl", "output_dir": name, "device": "cpu", "ncpu": 1}
    config |= {"optim": "sgd", "optim_conf": {"lr": 0.01}, "scheduler": "constant"}
    config["dataset_conf"] = {"batch_type": "length", "batch_size": 160, "sort_size": 8, "num_workers": 0} | data
    config["train_conf"] = {"max_epoch": 2, "max_unreadable": 1, "use_tensorboard": False, "keep_nbest_models": 1}
    Path(f"{name}.run.yaml").write_text(json.dumps(config))
    train = [program, "train", "--config", f"{name}.run.yaml"]
    subprocess.run([*train, "++train_conf.max_update=3"], check=True)
    subprocess.run([*train, "++output_dir=whole"], check=True)
    shutil.move("whole/model.pt", f"{name}.expected.pt")
    shutil.rmtree("whole")
subprocess.run(["tar", "--numeric-owner", "-cJf", archive, "."], check=True)
