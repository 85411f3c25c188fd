#!/usr/bin/env python3
"""Runs the shell commands of the README and the manual, on a little of AN4 and with tiny models.

Each page gets a folder with the files that its commands name. It needs a built build/release with the targets
etude-bench and etude-finetune, ETUDE_AN4_DIR, mpirun, and to be run by a Python with the packages in
tests/peers/requirements.txt. Three pages download a model.
Usage: scripts/manual.py [PAGE...]
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / "build/release/bin"
# A command with one of these in it is a check of its own, or is run by the script that is named.
RUN_ELSEWHERE = {
    "cmake --workflow": ".ci/run",
    "cmake --preset": ".ci/run",
    "export PATH=": "the tutorial's test",
    "cmake --install": "scripts/consumers.sh",
    "cpack ": "scripts/consumers.sh",
    "scripts/gpu.sh": "itself",
    "scripts/an4/": "itself",
    "u2pp": "scripts/runtimes/wenet_u2pp.py",
    "--into served.onnx": "scripts/runtimes/check.py",
}
# What makes a command fit one small machine.
SMALLER = {
    "pip install ": "pip install --no-deps --target site ",
    "--nproc 8": "--nproc 2",
    "--nproc-per-node 8": "--nproc-per-node 2",
    "-np 8": "-np 2",
    "--nnodes 2": "--nnodes 1",
    "first-host": "localhost",
    "build/tuned \\": "build/tuned --updates 2 \\",
    "an4_whisper.yaml": "an4_whisper.yaml ++train_conf.max_update=2",
    "an4_transducer.yaml": "an4_transducer.yaml ++train_conf.max_epoch=2",
    "recipes --python": "recipes --models paraformer --precisions fp32 --threads 2 --rounds 1 --no-compile --python",
    "--rounds 7": "--rounds 1 --no-compile",
}
DATA = {"train_data_set_list": "train.jsonl", "valid_data_set_list": "dev.jsonl", "device": "cpu"}
TRAINING = {"dataset_conf": {"batch_size": 4}, "train_conf": {"max_epoch": 2}}
ENCODER = {"output_size": 16, "attention_heads": 2, "linear_units": 16, "num_blocks": 1}
FILES = {
    "recipe.yaml": json.dumps(DATA | TRAINING | {"encoder_conf": ENCODER | {"subsampling_channels": 4}}),
    "config.yaml": json.dumps(
        DATA
        | TRAINING
        | {"model": "Transformer", "model_conf": {"ctc_weight": 0.5}}
        | {"encoder": "TransformerEncoder", "encoder_conf": ENCODER | {"input_layer": "linear"}}
        | {"decoder": "TransformerDecoder", "decoder_conf": {"attention_heads": 2, "num_blocks": 1}}
        | {"frontend": "WavFrontend", "frontend_conf": {"n_mels": 20}}
        | {"tokenizer": "CharTokenizer", "tokenizer_conf": {"token_list": "tokens.json"}}
    ),
    "tokens.json": json.dumps(["<blank>", "<s>", "</s>", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ", "<unk>"]),
    "my_trainer": "#!/bin/sh\nexec etude-asr train --config recipe.yaml\n",
    "bin/etude-export": '#!/bin/sh\nexec python -m etude_export "$@"\n',
    "bin/srun": '#!/bin/sh\nshift\nexec "$@"\n',  # stands in for Slurm's, with one task
}
# Each of these is the first block of its language on its page.
FILES_ON_PAGES = {
    "CMakeLists.txt": ("docs/your-project.md", "cmake"),
    "main.cpp": ("README.md", "cpp"),
    "shards.yaml": ("docs/corpora.md", "yaml"),
    "adapt.yaml": ("docs/serving.md", "yaml"),
}


def blocks_of(page: Path, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.DOTALL)


def commands_of(page: Path) -> list[str]:
    """A block that is a script counts as one command."""
    commands: list[str] = []
    for block in blocks_of(page, "sh"):
        commands += [block] if block.startswith("#!") else re.split(r"(?<!\\)\n", block.strip())
    return commands


def write_shards(folder: Path) -> None:
    (folder / "shards").mkdir()
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    for shard in range(2):
        with tempfile.TemporaryDirectory() as members:
            for number, row in enumerate(rows[shard::2]):
                stem = Path(members) / f"utterance{shard}{number}"
                shutil.copy(row["source"], stem.with_suffix(Path(row["source"]).suffix))
                stem.with_suffix(".txt").write_text(row["target"])
            archive = folder / f"shards/train-{shard:03}.tar"
            subprocess.run(["tar", "--sort=name", "-cf", archive, "-C", members, "."], check=True)


def fill(folder: Path, manifests: Path) -> None:
    demo = folder / "build/release/demo/data"
    demo.mkdir(parents=True)
    for name, count in (("train.jsonl", 16), ("dev.jsonl", 4), ("test.jsonl", 4)):
        rows = "".join((manifests / name).read_text().splitlines(keepends=True)[:count])
        (folder / name).write_text(rows)
        (demo / name).write_text(rows)
    write_shards(folder)
    for name, (page, language) in FILES_ON_PAGES.items():
        (folder / name).write_text(blocks_of(ROOT / page, language)[0])
    (folder / "etude").symlink_to(ROOT)
    (folder / "bin").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    shutil.copytree(ROOT / "python", folder / "python")  # pip builds inside it
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "downloads").mkdir()
    (folder / "downloads/an4").symlink_to(Path(os.environ["ETUDE_AN4_DIR"]).resolve())
    (folder / "build/release/bin").symlink_to(PROGRAMS)


def passes(command: str, folder: Path) -> bool:
    for large, small in SMALLER.items():
        command = command.replace(large, small)
    path = [str(folder / "bin"), str(PROGRAMS), str(Path(sys.executable).parent), os.environ["PATH"]]
    settings = {"PATH": os.pathsep.join(path), "PYTHONPATH": str(folder / "python"), "GLOO_SOCKET_IFNAME": "lo"}
    settings |= dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
    settings |= {"OMPI_MCA_rmaps_base_oversubscribe": "1"}
    done = subprocess.run(
        ["bash", "-c", command], cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=1200
    )
    if done.returncode != 0:
        print(done.stdout[-2000:], done.stderr[-2000:])
    return done.returncode == 0


def main() -> int:
    if "--help" in sys.argv or "ETUDE_AN4_DIR" not in os.environ:
        sys.exit(__doc__)
    pages = [Path(name) for name in sys.argv[1:]] or [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        manifests = Path(scratch) / "manifests"
        an4 = Path(os.environ["ETUDE_AN4_DIR"]).resolve()
        subprocess.run([PROGRAMS / "etude-asr", "prepare", "an4", an4, manifests], check=True, capture_output=True)
        for page in pages:
            folder = Path(scratch) / page.stem
            fill(folder, manifests)
            for command in commands_of(page):
                by = next((runner for words, runner in RUN_ELSEWHERE.items() if words in command), None)
                outcome = f"is run by {by}" if by else "passed" if passes(command, folder) else "FAILED"
                failures += outcome == "FAILED"
                print(f"{page.name}: {command.splitlines()[0].split('  ')[0]}: {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
