"""Compares etude with transformers on a tiny model of each kind that AutoModelForCTC loads.

Each model is exported with its random choices on. It must train alike in one process and on two ranks, and resume bit
for bit. Then, with those choices off, it is trained for 20 updates by etude-asr and by transformers, each with its own
front end and tokenizer. transformers loads etude's result, which must have the same weights to 1e-5, and must decode
as `etude-asr decode` does.
"""

import argparse
import json
import shutil
import subprocess
import sys
import wave
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "python"), str(ROOT / "python/tests")]

import tiny_ctc_models  # noqa: E402
from etude_export.families import ctc  # noqa: E402

UPDATES, BATCH, RATE, TOLERANCE = 20, 2, 0.0003, 1e-5
Utterance = tuple[Tensor, str]


def write_corpus(folder: Path) -> list[Utterance]:
    """Noise whose loudness changes, with random transcripts."""
    generator, utterances, rows = torch.Generator().manual_seed(0), [], []
    for index, text in enumerate(tiny_ctc_models.sentences(UPDATES * BATCH, seed=2)):
        count = 17000 + index * 997 % 5000
        loudness = torch.rand(count // 800 + 1, generator=generator).repeat_interleave(800)[:count]
        samples = (4000 * (loudness + 0.1) * torch.randn(count, generator=generator)).to(torch.int16)
        with wave.open(str(folder / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(samples.numpy().tobytes())
        utterances.append((samples / 32768, text))
        rows.append(json.dumps({"key": str(index), "source": str(folder / f"{index}.wav"), "target": text}) + "\n")
    (folder / "train.jsonl").write_text("".join(rows))
    (folder / "few.jsonl").write_text("".join(rows[:4]))
    return utterances


def randomness_off(settings: dict[str, Any], prefix: str = "") -> list[str]:
    """The overrides for a config.json."""
    overrides = []
    for key, value in settings.items():
        if isinstance(value, dict):
            overrides += randomness_off(value, f"{prefix}{key}.")
        elif "drop" in key or key in ("mask_time_prob", "mask_feature_prob"):
            overrides.append(f"{prefix}{key}=0")
    return overrides


def inputs_of(extractor: Any, recordings: list[Tensor]) -> list[Tensor]:
    """The model's input and any mask. Each recording has the frames that the extractor gives it alone."""
    is_masked = type(extractor) is not transformers.Wav2Vec2FeatureExtractor or extractor.return_attention_mask
    has_channel, rows = isinstance(extractor, transformers.OmniASRFeatureExtractor), []
    for samples in recordings:
        made = extractor(samples.numpy(), sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
        values, mask = (made[key][0] for key in extractor.model_input_names)
        rows.append((values[0] if has_channel else values)[mask.bool()])
    padded = pad_sequence(rows, batch_first=True)
    mask = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], batch_first=True)
    return [padded[:, None] if has_channel else padded, *([mask] if is_masked else [])]


def train_in_python(model: Any, processor: Any, utterances: list[Utterance]) -> None:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=RATE)
    for first in range(0, len(utterances), BATCH):
        recordings, texts = zip(*utterances[first : first + BATCH], strict=True)
        ids = [torch.tensor(processor.tokenizer(text, add_special_tokens=False).input_ids) for text in texts]
        labels = pad_sequence(ids, batch_first=True, padding_value=-100)
        model(*inputs_of(processor.feature_extractor, list(recordings)), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        optimizer.zero_grad()


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stdout[-1000:] + done.stderr[-1000:])
    return done.stdout


def train_in_etude(asr: Path, exported: Path, manifest: Path, *more: str, resume: bool = False) -> Path:
    """Gives the run's folder."""
    folder, recipe = exported.with_suffix(""), exported.with_suffix(".yaml")
    if not resume:
        shutil.rmtree(folder, ignore_errors=True)
    settings = {"exported_model": str(exported), "output_dir": str(folder), "train_data_set_list": str(manifest)}
    batches = {"batch_type": "example", "batch_size": BATCH, "shuffle": False}
    stepping = {"optim": "sgd", "optim_conf": {"lr": RATE}, "scheduler": "constant"}
    recipe.write_text(json.dumps(settings | stepping | {"dataset_conf": batches, "train_conf": {"max_epoch": 1}}))
    run(asr, "train", "--config", recipe, *more)
    return folder


def gap_over_layouts(asr: Path, exported: Path, manifest: Path) -> float:
    """One rank with two batches in an update, against two ranks with one. Raises unless a resumed run is exact."""

    def weights(*more: str, updates: int = 4, resume: bool = False) -> dict[str, Tensor]:
        limits = ("++ncpu=1", f"++train_conf.max_update={updates}")
        folder = train_in_etude(asr, exported, manifest, *limits, *more, resume=resume)
        state: dict[str, Tensor] = torch.load(folder / "model.pt", weights_only=True)["state_dict"]
        return state

    joined = "++train_conf.accum_grad=2"
    alone = weights(joined)
    weights(joined, updates=2)
    if not all(value.equal(alone[name]) for name, value in weights(joined, resume=True).items()):
        raise RuntimeError("the resumed run differs")
    # BatchNorm's statistics are those of one rank's batches.
    names = [name for name, value in alone.items() if value.is_floating_point() and ".running_" not in name]
    layouts = (weights("--nproc=2"), weights("--nproc=2", "++use_fsdp=true"))
    return max(float((layout[name] - alone[name]).abs().max()) for layout in layouts for name in names)


def transcripts(model: Any, processor: Any, utterances: list[Utterance]) -> list[str]:
    """As the models' cards decode, but without the frame of padding that an extractor may add to a lone recording."""
    texts = []
    for samples, _ in utterances:
        inputs = inputs_of(processor.feature_extractor, [samples])
        with torch.no_grad():
            if model.can_generate():
                texts += processor.batch_decode(model.eval().generate(*inputs), skip_special_tokens=True)
            else:
                texts += processor.batch_decode(model.eval()(*inputs).logits.argmax(2))
    return texts


def largest_gap(first: Any, second: Any) -> float:
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return max(float((one - other).abs().max()) for one, other in pairs if one.is_floating_point())


def compare(name: str, options: argparse.Namespace, utterances: list[Utterance]) -> tuple[bool, str]:
    folder = options.work / name
    source = str(tiny_ctc_models.write(name, folder / "source"))
    overrides = randomness_off(json.loads((folder / "source/config.json").read_text()))
    for stem, changes in (("random", []), ("plain", overrides)):
        if not (options.keep_exports and (folder / f"{stem}.pt2").exists()):
            ctc.load(source, changes).export(folder / f"{stem}.pt2")
    layouts = gap_over_layouts(options.asr, folder / "random.pt2", options.work / "train.jsonl")
    result = train_in_etude(options.asr, folder / "plain.pt2", options.work / "train.jsonl")

    trained, processor = (
        kind.from_pretrained(result) for kind in (transformers.AutoModelForCTC, transformers.AutoProcessor)
    )
    reference = transformers.AutoModelForCTC.from_pretrained(source, config=trained.config)
    moved = largest_gap(reference, trained)
    train_in_python(reference, processor, utterances)
    gap = largest_gap(reference, trained)

    decoded = json.loads(run(options.asr, "decode", "--model-dir", result, "--json", options.work / "few.jsonl"))
    ours = [decoded["hypotheses"][str(index)].split() for index in range(4)]
    theirs = [text.split() for text in transcripts(trained, processor, utterances[:4])]
    decoding = "the same transcripts" if ours == theirs and any(ours) else f"etude decodes {ours}, and not {theirs}"
    agrees = max(gap, layouts) < TOLERANCE < moved / 100 and ours == theirs and any(ours)
    return agrees, f"moved {moved:.1e}, off {gap:.1e}, over layouts {layouts:.1e}, {decoding}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=list(tiny_ctc_models.MODELS), help="[all; granite needs torchaudio]"
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder for the data, the models and the runs")
    parser.add_argument("--asr", type=Path, default=ROOT / "build/release/bin/etude-asr", help="[%(default)s]")
    parser.add_argument("--keep-exports", action="store_true", help="use the exports that the folder has")
    options = parser.parse_args()
    options.work, options.asr = options.work.absolute(), options.asr.absolute()
    options.work.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    utterances, failed = write_corpus(options.work), []
    for name in options.only or tiny_ctc_models.MODELS:
        try:
            agrees, outcome = compare(name, options, utterances)
        except Exception as error:  # the other models are still worth a look
            agrees, outcome = False, f"{type(error).__name__}: {error}"
        print(f"{name}: {outcome}", flush=True)
        failed += [] if agrees else [name]
    if failed:
        sys.exit(f"these differ from transformers: {', '.join(failed)}")


if __name__ == "__main__":
    main()
