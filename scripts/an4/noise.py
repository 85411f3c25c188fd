"""Trains the demo's recipe with and without noise and reverberation, and scores both on a noisy copy of a split.

The noises are the town sounds in Debian's lincity-ng-data (GPL-2+): traffic, crowds, water and machines. Training, dev
and test each have their own kinds. The rooms are synthetic: decaying noise for training, and mirror images in a box
for the copies. numpy makes the copies, in which each utterance has noise at 5 to 15 dB, and every second one a room.
"""

import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import runs
import soundfile
from numpy.typing import NDArray
from scipy import signal

RATE = 16000
PACKAGE = "lincity-ng-data"
COPY_SNR = (5, 15)
AUGMENTATION = ("noise_list=noises.txt", "noise_prob=0.7", "noise_snr=[0, 20]", "rir_list=rooms", "rir_prob=0.4")


def noises_by_split() -> dict[str, list[Path]]:
    """A kind is the first word of a file's name, so Fire1 and FireStation2 are in one split. Clicks are left out."""
    if not Path(PACKAGE).exists():
        runs.measured("download", "/usr/bin/apt-get", "download", PACKAGE)
        runs.measured("unpack", "/usr/bin/dpkg", "--extract", next(Path().glob(f"{PACKAGE}_*.deb")), PACKAGE)
    paths = [path for path in sorted(Path(PACKAGE).rglob("sounds/*.wav")) if soundfile.info(path).duration >= 0.8]
    kinds = itertools.groupby(paths, lambda path: re.findall("[A-Z][a-z]*", path.stem)[0])
    splits: dict[str, list[Path]] = {"train": [], "dev": [], "test": []}
    for split, (_, members) in zip(itertools.cycle(("test", "train", "dev", "train")), kinds):
        splits[split] += [path for path in members if path.stem != "Water2"]  # the test's Harbor3 is the same sound
    return splits


def statistical_room(rng: np.random.Generator) -> NDArray[np.float64]:
    """A direct sound, and a tail that falls by 60 dB in 0.2 to 0.8 s."""
    length = int(rng.uniform(0.2, 0.8) * RATE)
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response[: rng.integers(30, 200)] = 0
    response *= 10 ** (-rng.uniform(-8, 8) / 20) / np.linalg.norm(response)
    response[0] = 1
    return response


def box_room(rng: np.random.Generator) -> NDArray[np.float64]:
    """Half a second of Allen and Berkley's image method, for a room of 3 to 8 m."""
    size = rng.uniform((3, 3, 2.5), (8, 8, 4))
    source, microphone = rng.uniform(0.5, size - 0.5, (2, 3))
    order = np.arange(-40, 41)
    axes = [
        order * side + np.where(order % 2, side - s, s) - m for side, s, m in zip(size, source, microphone, strict=True)
    ]
    distance = np.sqrt(np.sum(np.square(np.meshgrid(*axes)), axis=0)).ravel()
    reflections = np.sum(np.abs(np.meshgrid(order, order, order)), axis=0).ravel()
    response = np.bincount(np.rint(distance / 343 * RATE).astype(int), rng.uniform(0.6, 0.85) ** reflections / distance)
    return signal.sosfilt(signal.butter(2, 100, "highpass", fs=RATE, output="sos"), response[: RATE // 2])


def read_noise(path: Path) -> NDArray[np.float64]:
    samples, rate = soundfile.read(path, always_2d=True)
    return signal.resample_poly(samples[:, 0] - samples[:, 0].mean(), RATE, rate)


def write_noisy_copy(split: str, noises: list[Path]) -> str:
    """Gives the copy's manifest."""
    rng = np.random.default_rng(list(split.encode()))
    Path("copy").mkdir(exist_ok=True)
    rows = runs.rows_of(split)
    for number, row in enumerate(rows):
        speech = soundfile.read(row["source"])[0]
        level = np.linalg.norm(speech)
        if number % 2:
            room = box_room(rng)
            speech = signal.fftconvolve(speech, room)[np.argmax(room) :][: len(speech)]
            speech *= level / np.linalg.norm(speech)
        noise = read_noise(noises[rng.integers(len(noises))])
        noise = np.resize(np.roll(noise, rng.integers(len(noise))), len(speech))
        noise *= level / np.linalg.norm(noise) * 10 ** (-rng.uniform(*COPY_SNR) / 20)
        row["source"] = str(Path(f"copy/{row['key']}.wav").absolute())
        soundfile.write(row["source"], speech + noise, RATE, "FLOAT")
    manifest = f"data/{split}_noisy.jsonl"
    Path(manifest).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return manifest


def write_training_sounds(noises: list[Path]) -> None:
    Path("noises.txt").write_text("".join(f"{path}\n" for path in noises))
    Path("rooms").mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(200):
        soundfile.write(f"rooms/{number}.wav", statistical_room(rng), RATE, "FLOAT")


def score(asr: Path, run: str, manifest: str, rows: list[runs.Row]) -> dict[str, float]:
    done = subprocess.run([asr, "decode", "--model-dir", run, "--json", manifest], stdout=subprocess.PIPE, check=True)
    hypotheses = json.loads(done.stdout)["hypotheses"]
    return runs.error_rates(rows, [hypotheses[row["key"]] for row in rows])


def main() -> None:
    parser = runs.parser_for(__doc__)
    parser.add_argument("--train", nargs="*", choices=("plain", "augmented"), help="the others are only scored [both]")
    options = parser.parse_args()
    runs.enter_work(options)
    noises = noises_by_split()
    runs.report("noises", {split: len(paths) for split, paths in noises.items()})
    write_training_sounds(noises["train"])
    manifests = {
        "clean": f"data/{options.split}.jsonl",
        "noisy": write_noisy_copy(options.split, noises[options.split]),
    }
    rows = runs.rows_of(options.split)
    noisy_cer = {}
    for run, keys in (("plain", ()), ("augmented", AUGMENTATION)):
        if options.train is None or run in options.train:
            shutil.rmtree(run, ignore_errors=True)
            changes = [
                "train_data_set_list=data/train.jsonl",
                "valid_data_set_list=data/dev.jsonl",
                f"output_dir={run}",
            ]
            changes += [f"dataset_conf.{key}" for key in keys] + options.set
            command = ["train", f"--config={runs.CONFIGS / 'an4.yaml'}", *(f"++{change}" for change in changes)]
            runs.report(f"train {run}", runs.measured(run, options.asr, *command))
        scores = {name: score(options.asr, run, manifest, rows) for name, manifest in manifests.items()}
        runs.report(run, scores)
        noisy_cer[run] = scores["noisy"]["cer"]
    runs.report("noisy CER", {"falls by percent": round(100 * (1 - noisy_cer["augmented"] / noisy_cer["plain"]), 1)})


if __name__ == "__main__":
    main()
