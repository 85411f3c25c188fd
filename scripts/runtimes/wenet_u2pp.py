"""Checks examples/wenet/u2pp.py against WeNet: its updates, its augmentation, its decoding and its TorchScript.

Run it with a Python that has wenet and jiwer.
"""

import argparse
import copy
import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import soundfile
import torch
import yaml
from torch import Tensor

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / folder) for folder in ("scripts/an4", "python", "examples/wenet")]
import runs  # noqa: E402
import u2pp  # noqa: E402
from wenet.dataset import processor  # noqa: E402
from wenet.utils.init_model import init_model  # noqa: E402
from wenet.utils.init_tokenizer import init_tokenizer  # noqa: E402
from wenet.utils.scheduler import WarmupLR  # noqa: E402

Config = dict[str, Any]
UPDATES, BATCH_SIZE = 20, 2


def require(holds: bool, name: str, figures: dict[str, Any]) -> None:
    runs.report(name, figures)
    if not holds:
        sys.exit(f"{name} differs from WeNet")


def sample_of(row: runs.Row, config: Config) -> dict[str, Any]:
    samples, rate = soundfile.read(row["source"], dtype="float32")
    sample = {"key": row["key"], "wav": torch.from_numpy(samples)[None], "sample_rate": rate, "txt": row["target"]}
    sample = processor.compute_fbank(sample, **config["dataset_conf"]["fbank_conf"] | {"dither": 0.0})
    return processor.tokenize(sample, init_tokenizer(config)) | {"lang": "en", "task": "transcribe"}


def on_an4(published: Config, rows: list[runs.Row], real_sizes: bool) -> Config:
    """The published config with AN4's characters and statistics."""
    config = copy.deepcopy(published)
    tokens = ["<blank>", "<unk>", "<sos/eos>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    Path("units.txt").write_text("".join(f"{token} {place}\n" for place, token in enumerate(tokens)))
    config["tokenizer"] = "char"
    config["tokenizer_conf"] |= {"symbol_table_path": "units.txt", "non_lang_syms_path": None}
    frames = torch.cat([sample_of(row, config)["feat"] for row in rows]).double()
    sums = {"mean_stat": frames.sum(0).tolist(), "var_stat": frames.square().sum(0).tolist(), "frame_num": len(frames)}
    Path("global_cmvn").write_text(json.dumps(sums))
    config["cmvn_conf"] = {"cmvn_file": "global_cmvn", "is_json_cmvn": True}
    if not real_sizes:
        config["encoder_conf"] |= {"output_size": 16, "attention_heads": 2, "linear_units": 24, "num_blocks": 1}
        config["decoder_conf"] |= {"attention_heads": 2, "linear_units": 24, "num_blocks": 1, "r_num_blocks": 1}
    return config | {"input_dim": config["dataset_conf"]["fbank_conf"]["num_mel_bins"], "output_dim": len(tokens)}


def without_randomness(published: Config) -> Config:
    """With a rate that moves the weights. Adam's usual eps would blow up the rounding of gradients that are zero."""
    config = copy.deepcopy(published)
    for part in ("encoder_conf", "decoder_conf"):
        config[part] |= {key: 0.0 for key in config[part] if key.endswith("dropout_rate")}
    config["encoder_conf"] |= {"use_dynamic_chunk": False, "static_chunk_size": 8}
    data = config["dataset_conf"]
    data |= dict.fromkeys(("speed_perturb", "spec_aug", "spec_sub", "shuffle", "sort"), False)
    data["fbank_conf"]["dither"], data["batch_conf"] = 0.0, {"batch_type": "static", "batch_size": BATCH_SIZE}
    updates = {"optim_conf": {"lr": 0.002, "eps": 1e-3}, "scheduler_conf": {"warmup_steps": 5}}
    return config | updates | {"accum_grad": 1}


def model_of(config: Config, weights: dict[str, Tensor] | None = None) -> Any:
    model, _ = init_model(argparse.Namespace(jit=True), copy.deepcopy(config))
    if weights is not None:
        model.load_state_dict(weights)
    return model


def train_in_etude(asr: Path, name: str, config: Config) -> tuple[Any, Any]:
    """Gives the model before and after an epoch."""
    torch.manual_seed(0)
    base = model_of(config)
    torch.save(base.state_dict(), f"{name}-base.pt")
    Path(f"{name}-wenet.yaml").write_text(yaml.safe_dump(config))
    export = [u2pp.__file__, f"{name}-wenet.yaml", f"{name}.pt2", f"--checkpoint={name}-base.pt"]
    runs.report(f"{name} export", runs.measured(f"{name}-export", sys.executable, *export))
    shutil.rmtree(name, ignore_errors=True)
    keys = ["train_data_set_list=few.jsonl", "valid_data_set_list=valid.jsonl", f"output_dir={name}", "device=cpu"]
    keys += ["max_epoch=1", "train_conf.log_interval=1"]
    runs.measured(f"{name}-train", asr, "train", f"--config={name}.yaml", *(f"++{key}" for key in keys))
    return base, model_of(config, torch.load(f"{name}/model.pt", weights_only=True)["state_dict"]).eval()


def check_updates(base: Any, trained: Any, config: Config, rows: list[runs.Row]) -> None:
    model, losses = copy.deepcopy(base).train(), []
    optimizer = torch.optim.Adam(model.parameters(), **config["optim_conf"])
    scheduler = WarmupLR(optimizer, **config["scheduler_conf"])
    for first in range(0, len(rows), BATCH_SIZE):
        batch = processor.padding([sample_of(row, config) for row in rows[first : first + BATCH_SIZE]])
        (loss := model(batch, torch.device("cpu"))["loss"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["grad_clip"])
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    records = map(json.loads, Path("exact/metrics.jsonl").read_text().splitlines())
    logged = [record["loss"] for record in records if record["kind"] == "train"]

    def gap(other: Any) -> float:
        return max(float((value - other.state_dict()[name]).abs().max()) for name, value in model.state_dict().items())

    loss_gap = max(abs(own / theirs - 1) for own, theirs in zip(logged, losses, strict=True))
    figures = {"updates": len(losses), "loss_gap": loss_gap, "weight_gap": gap(trained), "moved": gap(base)}
    require(loss_gap < 1e-5 and gap(trained) < 1e-5 and gap(base) > 1e-3, "updates", figures)


def check_decoding(asr: Path, trained: Any, config: Config) -> None:
    runs.measured("decode", asr, "decode", "--json", "--model-dir=exact", "--weights=model.pt", "valid.jsonl")
    own, tokenizer = json.loads(Path("decode.log").read_text())["hypotheses"], init_tokenizer(config)
    theirs = {}
    for row in map(json.loads, Path("valid.jsonl").read_text().splitlines()):
        speech = sample_of(row, config)["feat"][None]
        with torch.no_grad():
            (result,) = trained.decode(["attention"], speech, torch.tensor([speech.size(1)]), beam_size=1)["attention"]
        theirs[row["key"]] = " ".join(tokenizer.detokenize(result.tokens)[0].replace("▁", " ").split())
    require(own == theirs, "decoding", {"etude": own, "wenet": theirs})


def runtime_outputs(script: Any) -> Tensor:
    """From the methods that WeNet's runtime calls."""
    speech, empty = 10 + torch.randn(1, 67, 80, generator=torch.Generator().manual_seed(0)), torch.zeros(0, 0, 0, 0)
    with torch.no_grad():
        states = script.forward_encoder_chunk(speech, 0, -1, empty, empty)[0]
        scores = script.forward_attention_decoder(torch.tensor([[2, 5, 6]]), torch.tensor([3]), states, 0.3)
        return torch.cat([each.flatten() for each in (script.ctc_activation(states), *scores)])


def check_torchscript(asr: Path, run: str, base: Any, trained: Any) -> None:
    """Both of the files that WeNet's export_jit writes."""
    for form in ("fp32", "int8"):
        served, fresh = (
            torch.jit.script(
                torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}) if form == "int8" else model
            )
            for model in (base.eval(), trained)
        )
        served.save(f"{form}.zip")
        command = [f"--model-dir={run}", "--weights=model.pt", f"--into={form}.zip", "-o", f"{form}-tuned.zip"]
        runs.measured(f"convert-{form}", asr, "convert", *command)
        expected, tuned = runtime_outputs(fresh), torch.jit.load(f"{form}-tuned.zip")
        gap, moved = (float((runtime_outputs(each) - expected).abs().max()) for each in (tuned, served))
        require(gap < 1e-5 and moved > 1e-2, f"TorchScript {form}", {"tuned_to_fresh": gap, "served_to_fresh": moved})


def check_augmentation(data: Config) -> None:
    """Each cell's mean over many draws, in standard errors. A cell's value is its frame's number."""
    draws, speech = 4000, torch.arange(1.0, 121)[:, None].repeat(1, 30)
    random.seed(0)
    samples = (processor.spec_aug({"feat": speech}, **data["spec_aug_conf"]) for _ in range(draws))
    theirs = torch.stack([processor.spec_sub(each, **data["spec_sub_conf"])["feat"] for each in samples])
    padded = torch.nn.functional.pad(speech, (0, 0, 0, 20)).expand(draws, -1, -1)
    own = u2pp.augmented(padded, torch.full((draws,), len(speech)), data)[:, : len(speech)]
    errors = (own.mean(0) - theirs.mean(0)).abs() / ((own.var(0) + theirs.var(0)) / draws).sqrt()
    require(float(errors.max()) < 5, "augmentation", {"largest_z": float(errors.max()), "cells": errors.numel()})


def main() -> None:
    parser = runs.parser_for(__doc__, with_changes=False)
    parser.add_argument("config", type=Path, help="WeNet's examples/aishell/s0/conf/train_u2++_conformer.yaml")
    parser.add_argument("--real-sizes", action="store_true", help="train the published config at its own size")
    options = parser.parse_args()
    published = yaml.safe_load(options.config.read_text())
    runs.enter_work(options)
    check_augmentation(published["dataset_conf"])
    rows = runs.rows_of("train")[: UPDATES * BATCH_SIZE]
    for name, part in (("few", rows), ("valid", runs.rows_of("dev")[:3])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))

    config = without_randomness(on_an4(published, rows, real_sizes=False))
    base, trained = train_in_etude(options.asr, "exact", config)
    check_updates(base, trained, config, rows)
    check_torchscript(options.asr, "exact", base, trained)
    check_decoding(options.asr, trained, config)
    train_in_etude(options.asr, "published", on_an4(published, rows, options.real_sizes))
    runs.report("published", json.loads(Path("published/summary.json").read_text())["valid"])


if __name__ == "__main__":
    main()
