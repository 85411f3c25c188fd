"""Checks SeacoParaformer, BiCifParaformer, ContextualParaformer and ParaformerStreaming under etude-asr against FunASR.

Each model is FunASR's template.yaml at a tiny size, with random weights. `published` exports it with no override,
trains it, resumes it, and has AutoModel load the result. `steady` turns its randomness off, but for the hotwords, and
compares 20 updates with FunASR's own model, several layouts with each other, and the decoded text with FunASR's.
`real-size` only exports the template as it is, and trains two updates.
"""

import argparse
import copy
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy
import soundfile
import torch
from funasr import AutoModel
from funasr.datasets.audio_datasets.datasets import AudioDatasetHotword
from funasr.frontends.wav_frontend import WavFrontend
from omegaconf import OmegaConf
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "python"))
from etude_export import cli  # noqa: E402
from etude_export.families import funasr  # noqa: E402

MODELS = ("seaco_paraformer", "bicif_paraformer", "contextual_paraformer", "paraformer_streaming")
CHECKS = ("published", "steady", "real-size")
TOKENS = ["<blank>", "<s>", "</s>", *map(chr, range(0x4E00, 0x4E00 + 8400)), "<unk>"]
CMVN = (("AddShift", "-1 "), ("Rescale", "0.125 "))
UPDATES, RATE, TOLERANCE = 20, 0.02, 1e-5
SGD = ("optim=sgd", f"optim_conf.lr={RATE}", "scheduler=steplr", "scheduler_conf.step_size=1000")
Weights = dict[str, Tensor]
Row = dict[str, Any]


def require(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"{Path.cwd()}: {problem}")


def write_data() -> None:
    """Eight utterances of rising length, as audio with long transcripts and as stored features with short ones."""
    generator = numpy.random.default_rng(0)
    with open("audio.jsonl", "w") as audio, open("features.jsonl", "w") as features:
        for index in range(8):
            frames = 130 + 23 * index
            tones = numpy.sin(generator.uniform(0.05, 2, frames // 10).repeat(1600).cumsum())
            soundfile.write(f"{index}.wav", 0.3 * tones + generator.normal(0, 0.01, len(tones)), 16000)
            numpy.save(f"{index}.npy", generator.normal(size=(frames, 80)).astype("float32"))
            for file, suffix, length in ((audio, "wav", 1 + 2 * index), (features, "npy", 2 + (index % 3 > 0))):
                target = "".join(generator.choice(TOKENS[3:40], length))
                row = {"key": str(index), "source": f"{Path.cwd()}/{index}.{suffix}", "source_len": frames}
                print(json.dumps(row | {"target": target, "target_len": length}), file=file)


def rows_of(manifest: str) -> list[Row]:
    return [json.loads(line) for line in Path(manifest).read_text().splitlines()]


def write_model(template: Path, is_tiny: bool) -> None:
    """A model folder as FunASR publishes one."""
    config: Any = OmegaConf.load(template)
    sizes = {"output_size": 16, "idim": 16, "inner_dim": 16, "linear_units": 24, "num_blocks": 2, "att_layer_num": 2}
    for section in filter(OmegaConf.is_dict, config.values() if is_tiny else ()):
        section.update({key: size for key, size in sizes.items() if key in section})
    if is_tiny and "seaco_decoder_conf" in config:
        config.seaco_decoder_conf.att_layer_num = 1
    Path("model").mkdir()
    OmegaConf.save(config, "model/config.yaml")
    Path("model/tokens.json").write_text(json.dumps(TOKENS))
    Path("model/seg_dict").write_text("".join(f"{token} {token}\n" for token in TOKENS[3:-1]))
    parts = (f"<{name}> 560 560\n<LearnRateCoef> 0 [ {value * 560}]\n" for name, value in CMVN)
    Path("model/am.mvn").write_text("".join(parts))
    model = funasr.load("model/config.yaml", ["tokenizer_conf.token_list=model/tokens.json"]).model
    torch.save(model.state_dict(), "model/model.pt")


def run(asr: Path, *arguments: str) -> str:
    done = subprocess.run([asr, *arguments], capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"etude-asr {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def train(asr: Path, folder: str, updates: int, *changes: str, ranks: int = 1) -> Weights:
    """Trains model.pt2 with the config that it has inherited, and gives the last weights."""
    Path("run.yaml").write_text("exported_model: model.pt2\n")
    settings = [f"output_dir={folder}", f"train_conf.max_update={updates}", "device=cpu"]
    settings += ["ncpu=1", "dataset_conf.batch_size=2", "train_conf.log_interval=1", "train_conf.pretrained=false"]
    run(asr, "train", "--config", "run.yaml", "--nproc", str(ranks), *(f"++{each}" for each in (*settings, *changes)))
    weights: Weights = torch.load(f"{folder}/model.pt", weights_only=True)["state_dict"]
    return weights


def gap(first: Weights, second: Weights) -> float:
    return max(float((first[name] - value).abs().max()) for name, value in second.items())


def layouts(asr: Path, updates: int, *changes: str) -> dict[str, float]:
    """One rank with two batches in an update, against two ranks with one."""
    alone = train(asr, "1x2", updates, *changes, "train_conf.accum_grad=2")
    gaps = {
        name: gap(train(asr, name, updates, *changes, *more, ranks=2), alone)
        for name, more in (("ddp", ()), ("fsdp", ("use_fsdp=true",)))
    }
    require(max(gaps.values()) < TOLERANCE, f"the layouts differ by {gaps}")
    return gaps


def load_folder(folder: str) -> Any:
    loaded = AutoModel(model=folder, device="cpu", ncpu=1, disable_update=True, disable_pbar=True)
    saved = torch.load(f"{folder}/model.pt.recommended", weights_only=True)["state_dict"]
    require(gap(saved, loaded.model.state_dict()) == 0, f"AutoModel has not loaded the weights in {folder}")
    return loaded


def text_of(loaded: Any, row: Row, **options: Any) -> str:
    return "".join(loaded.generate(row["source"], **options)[0]["text"].split())


def published(asr: Path) -> dict[str, Any]:
    require(cli.main(["funasr", "model", "model.pt2"]) == 0, "the export failed")
    data = ("train_data_set_list=../../audio.jsonl", "dataset_conf.num_workers=2")
    whole = train(asr, "whole", 6, *data, "valid_data_set_list=../../audio.jsonl")
    for updates in (3, 6):
        resumed = train(asr, "resumed", updates, *data, "valid_data_set_list=../../audio.jsonl")
    require(gap(resumed, whole) == 0, "the resumed run differs")
    require(gap(torch.load("model/model.pt", weights_only=True), whole) > 0, "the weights have not moved")
    scores = [row for row in rows_of("whole/metrics.jsonl") if row["kind"] == "valid"][-1]
    loaded, row = load_folder("whole"), rows_of("../../audio.jsonl")[-1]
    texts = [text_of(loaded, row, **options) for options in ({}, {"hotword": row["target"][:3]})]
    require(all(texts), "AutoModel gives no text")
    if hasattr(loaded.model, "hotword_list"):
        expected = [TOKENS.index(token) for token in row["target"][:3]]
        require(loaded.model.hotword_list == [expected, [1]], "AutoModel has not read the hotword")
    # After one update, rounding decides differently whether a last token fires.
    return {"resumed": "equal", "cer": scores["cer"], "layouts": layouts(asr, 1, *data, *SGD)}


def untie(_: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """The predictor's weights sum to the number of tokens, so their last bit decides whether the last token fires."""
    if args[1] is None:
        return args, options
    return args, options | {"target_label_length": (args[1] != options["ignore_id"]).sum(1) + 0.01}


def possible_batches(model: Any, rows: list[Row]) -> list[dict[str, Tensor]]:
    """FunASR's batch of some utterances, for each way in which their hotwords can fall."""
    frontend, choices = WavFrontend(lfr_m=7, lfr_n=6, cmvn_file="model/am.mvn"), []
    for row in rows:
        stored, text = torch.from_numpy(numpy.load(row["source"])), torch.tensor(list(map(TOKENS.index, row["target"])))
        speech, frames = frontend.forward_lfr_cmvn(stored[None], [len(stored)])
        sample = {
            "speech": speech[0],
            "speech_lengths": frames,
            "text": text,
            "text_lengths": torch.tensor([len(text)]),
        }
        spans = [(-1,), *(itertools.combinations(range(len(text)), 2) if hasattr(model, "bias_encoder") else ())]
        choices.append([sample | {"hotword_indx": span, "seaco_id": getattr(model, "NO_BIAS", 0)} for span in spans])
    padding = SimpleNamespace(int_pad_value=-1, float_pad_value=0.0)
    return [AudioDatasetHotword.collator(padding, samples) for samples in itertools.product(*choices)]


def follow(model: Any, losses: list[float]) -> dict[str, Any]:
    """Trains FunASR's model on the run's batches. The run's loss tells which hotwords it has drawn."""
    optimizer, rows = torch.optim.SGD(model.train().parameters(), lr=RATE), rows_of("../../features.jsonl")
    errors, draws = [], set()
    for update, loss in enumerate(losses):
        batches = possible_batches(model, rows[2 * update % len(rows) :][:2])
        with torch.no_grad():
            gaps = [abs(float(model(**copy.deepcopy(batch))[0]) / loss - 1) for batch in batches]
        errors.append(min(gaps))
        draws.add(drawn := gaps.index(min(gaps)))
        model(**batches[drawn])[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    require(len(draws) > 4 or len(batches) == 1, "the hotwords hardly change")
    return {"loss": max(errors), "different draws": len(draws)}


def whole_utterance_text(loaded: Any, row: Row) -> str:
    """FunASR's streaming model on a whole recording, under the masks of its config's chunks."""
    model, samples = loaded.model.eval(), torch.from_numpy(soundfile.read(row["source"], dtype="float32")[0])
    with torch.no_grad():
        states, steps = model.encode(*loaded.kwargs["frontend"](samples[None], [len(samples)], is_final=True))
        queries, counts = model.calc_predictor(states, steps)[:2]
        ids = model.cal_decoder_with_predictor(states, steps, queries, counts.long())[0][0].argmax(1)
    return "".join(TOKENS[token] for token in ids if token > 2)


def steady(asr: Path) -> dict[str, Any]:
    config: Any = OmegaConf.load("model/config.yaml")
    quiet = ["model_conf.sampling_ratio=0", "specaug=null", "frontend_conf.dither=0", "train_conf.grad_clip=0"]
    for name, section in config.items():
        quiet += [f"{name}.{key}=0.0" for key in (section if OmegaConf.is_dict(section) else ()) if "dropout" in key]
    both_losses = ["model_conf.train_decoder=true", "model_conf.seaco_weight=0.5"] * ("seaco_decoder" in config)
    loaded = funasr.load("model", quiet + both_losses)
    loaded.model.predictor.register_forward_pre_hook(untie, with_kwargs=True)
    print(loaded.export("model.pt2"))
    data = ("train_data_set_list=../../features.jsonl", "dataset_conf.shuffle=false", *SGD)
    trained, start = train(asr, "followed", UPDATES, *data), copy.deepcopy(loaded.model.state_dict())
    losses = [row["loss"] for row in rows_of("followed/metrics.jsonl") if row["kind"] == "train"]
    require(len(losses) == UPDATES, f"the run has logged {len(losses)} updates")
    figures = follow(loaded.model, losses) | {"weights": gap(trained, loaded.model.state_dict())}
    figures["moved"] = gap(trained, start)
    require(
        max(figures["loss"], figures["weights"]) < TOLERANCE < figures["moved"] / 1000, f"against FunASR: {figures}"
    )

    train(asr, "short", 1, *data)  # after more updates on noise, a model may give nothing but the end token
    theirs, rows = load_folder("short"), rows_of("../../audio.jsonl")
    decode = whole_utterance_text if config.model == "ParaformerStreaming" else text_of
    decoded = json.loads(run(asr, "decode", "--model-dir", "short", "--json", "../../audio.jsonl"))
    ours = ["".join(decoded["hypotheses"][row["key"]].split()) for row in rows]
    expected = [decode(theirs, row) for row in rows]
    require(ours == expected and all(ours), f"etude-asr decodes {ours}, and FunASR {expected}")
    return figures | {"equal tokens": sum(map(len, ours)), "layouts": layouts(asr, UPDATES // 2, *data)}


def real_size(asr: Path) -> dict[str, Any]:
    require(cli.main(["funasr", "model", "model.pt2"]) == 0, "the export failed")
    train(asr, "run", 2, "train_data_set_list=../../audio.jsonl", "valid_data_set_list=../../audio.jsonl")
    return {"losses": [row["loss"] for row in rows_of("run/metrics.jsonl") if row["kind"] == "train"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--funasr", type=Path, required=True, help="a clone of FunASR, whose package lacks the templates"
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder for the data, the models and the runs")
    parser.add_argument("--asr", type=Path, default=ROOT / "build/release/bin/etude-asr", help="[%(default)s]")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="[all]")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS[:2], help="[published steady]")
    options = parser.parse_args()
    asr, work, templates = options.asr.absolute(), options.work.absolute(), options.funasr.absolute() / "funasr/models"
    torch.set_num_threads(1)
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    write_data()
    for model, name in itertools.product(options.models, options.checks):
        shutil.rmtree(folder := work / model / name, ignore_errors=True)
        folder.mkdir(parents=True)
        os.chdir(folder)
        write_model(templates / model / "template.yaml", is_tiny=name != "real-size")
        figures = dict(zip(CHECKS, (published, steady, real_size), strict=True))[name](asr)
        print(json.dumps({"model": model, "check": name} | figures), flush=True)


if __name__ == "__main__":
    main()
