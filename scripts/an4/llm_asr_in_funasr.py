"""Compares a tiny LLMASR under etude-asr with FunASR's own. FunASR needs the package openai-whisper for it."""

import contextlib
import io
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import runs
import torch
import transformers
import whisper
from funasr import AutoModel
from funasr.register import tables
from funasr.schedulers.warmup_lr import WarmupLR
from omegaconf import OmegaConf

sys.path += [str(runs.ROOT / "python"), str(runs.ROOT / "python/tests")]
import tiny_llm
from etude_export import cli

UPDATES, UTTERANCES, TOLERANCE = 20, 4, 1e-5
OPTIMIZER: dict[str, Any] = {"lr": 0.003, "eps": 1e-4, "weight_decay": 0.01}
Weights = dict[str, torch.Tensor]


def write_inputs() -> None:
    """Writes the two models, the manifest and the config."""
    torch.manual_seed(0)
    encoder = Path("whisper").absolute()
    encoder.mkdir(exist_ok=True)
    tensors = whisper.model.Whisper(whisper.model.ModelDimensions(**tiny_llm.DIMS)).encoder.state_dict()
    torch.save({f"model.encoder.{name}": tensor for name, tensor in tensors.items()}, encoder / "model.pt")
    OmegaConf.save({"model": "WhisperWarp", "model_conf": {}, "dims": tiny_llm.DIMS}, encoder / "config.yaml")
    rows = [row | {"target": row["target"].title() + "!"} for row in runs.rows_of("dev")[:UTTERANCES]]
    Path("few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = tiny_llm.config_of(encoder, "ms", tiny_llm.write_llm(Path("qwen").absolute()))
    config["dataset_conf"] |= {"batch_size": UTTERANCES, "num_workers": 0}
    config |= {
        "optim": "adamw",
        "optim_conf": OPTIMIZER,
        "scheduler": "warmuplr",
        "scheduler_conf": {"warmup_steps": 4},
    }
    config |= {"train_data_set_list": "few.jsonl", "valid_data_set_list": "few.jsonl", "device": "cpu", "ncpu": 1}
    config["train_conf"] = {
        "max_epoch": UPDATES,
        "grad_clip": 1,
        "log_interval": 1,
        "avg_keep_nbest_models_type": "loss",
    }
    config["train_conf"] |= {"avg_nbest_model": 0}
    OmegaConf.save(config, "recipe.yaml")


def train(asr: Path, name: str, *more: str, resume: bool = False) -> tuple[list[float], Weights]:
    if not resume:
        shutil.rmtree(name, ignore_errors=True)
    runs.measured(
        name, asr, "train", "--config=recipe.yaml", "++exported_model=model.pt2", f"++output_dir={name}", *more
    )
    log = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    weights = torch.load(f"{name}/model.pt", weights_only=True)["state_dict"]
    return [row["loss"] for row in log if row["kind"] == "train"], weights


@contextlib.contextmanager
def funasr_on_this_transformers() -> Iterator[None]:
    """LLMASR passes options of None, which transformers 5 refuses. FunASR also lists each tensor that a file lacks."""
    load = transformers.AutoModelForCausalLM.from_pretrained

    def without_none(source: str, **options: Any) -> Any:
        return load(source, **{key: value for key, value in options.items() if value is not None})

    with (
        mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", without_none),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        yield


def load_in_funasr(folder: str, **options: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """AutoModel with a run's folder, and the batch that FunASR's data set makes."""
    with funasr_on_this_transformers():
        loaded = AutoModel(model=folder, disable_update=True, disable_pbar=True, ncpu=1, output_dir=None, **options)
    parts = {key: loaded.kwargs[key] for key in ("frontend", "tokenizer")}
    dataset = tables.dataset_classes[loaded.kwargs["dataset"]](
        "few.jsonl", **parts, **OmegaConf.load("recipe.yaml").dataset_conf
    )
    return loaded, dataset.collator([dataset[row] for row in range(UTTERANCES)])


def train_in_funasr() -> tuple[list[float], Weights]:
    loaded, batch = load_in_funasr("one", init_param="one/model.pt.initial")
    model = loaded.model.train()
    trained = {name: x.requires_grad_() for name, x in model.named_parameters() if x.requires_grad or "lora_" in name}
    optimizer = torch.optim.AdamW(trained.values(), **OPTIMIZER)
    schedule, losses = WarmupLR(optimizer, warmup_steps=4), []
    for _ in range(UPDATES):
        loss = model(**{name: x.clone() for name, x in batch.items()})[0]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses, {name: x.detach() for name, x in trained.items()}


def transcripts_in_funasr(loaded: Any, batch: dict[str, torch.Tensor], beams: int) -> list[str]:
    """With the prompt that LLMASR is trained with. Its own inference puts another prompt before the speech."""
    model, tokenizer, texts = loaded.model, loaded.kwargs["tokenizer"], []
    with torch.no_grad():
        heard = model.audio_adaptor(model.encode(batch["speech"], batch["speech_lengths"])[0])
        prompt = batch["input_ids"][0, heard.size(1) : int(batch["label_mask"][0].int().argmax())]
        for speech in heard:
            inputs = torch.cat([speech, model.llm.model.embed_tokens(prompt)])[None]
            ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
            ids = model.llm.generate(inputs_embeds=inputs, num_beams=beams, max_new_tokens=12, use_cache=True, **ends)
            texts.append(" ".join(tokenizer.decode(ids[0], skip_special_tokens=True).split()))
    return texts


def compare(name: str, ours: tuple[list[float], Weights], theirs: tuple[list[float], Weights], limit: float) -> None:
    loss_gap = max(abs(a - b) / abs(b) for a, b in zip(ours[0], theirs[0], strict=True))
    weight_gap = max(float((x - theirs[1][key]).abs().max()) for key, x in ours[1].items())
    runs.report(name, {"updates": len(ours[0]), "loss_gap": loss_gap, "weight_gap": weight_gap})
    if max(loss_gap, weight_gap) > limit or ours[1].keys() != theirs[1].keys():
        sys.exit(f"{name} differs")


def compare_decoding(asr: Path) -> None:
    """After a run that is long enough for the model to write words."""
    longer = (
        "train_conf.max_epoch=120",
        "optim_conf.lr=0.02",
        "scheduler_conf.warmup_steps=40",
        "train_conf.keep_nbest_models=1",
    )
    train(asr, "long", *(f"++{change}" for change in longer))
    loaded, batch = load_in_funasr("long")
    own = loaded.model.state_dict()
    saved = torch.load("long/model.pt.recommended", weights_only=True)["state_dict"]
    if unloaded := [name for name, tensor in saved.items() if not tensor.equal(own[name])]:
        sys.exit(f"AutoModel did not load {', '.join(unloaded)}")
    for beams in (1, 3):
        runs.measured("decode", asr, "decode", "--model-dir=long", "--json", f"--beam-size={beams}", "few.jsonl")
        found = json.loads(Path("decode.log").read_text().splitlines()[-1])["hypotheses"]
        ours = [found[row["key"]] for row in runs.rows_of("dev")[:UTTERANCES]]
        theirs = transcripts_in_funasr(loaded, batch, beams)
        runs.report(f"a beam of {beams}", {"etude": ours, "FunASR": theirs})
        if ours != theirs:
            sys.exit("the transcripts differ")
    runs.report("AutoModel.generate", loaded.generate(runs.rows_of("dev")[0]["source"])[0])


def main() -> None:
    options = runs.parser_for(__doc__, with_changes=False).parse_args()
    runs.enter_work(options)
    torch.set_num_threads(1)
    write_inputs()
    if cli.main(["funasr", "recipe.yaml", "model.pt2"]) != 0:
        sys.exit("the export has failed")
    one = train(options.asr, "one")
    runs.report("loss", {"first": one[0][0], "last": one[0][-1]})
    compare("FunASR", one, train_in_funasr(), TOLERANCE)
    compare_decoding(options.asr)
    singly = ("++dataset_conf.batch_size=1", "++train_conf.accum_grad=2", "++train_conf.log_interval=2")
    compare(
        "2 ranks x 2 batches, FSDP", train(options.asr, "fsdp", "--nproc=2", "++use_fsdp=true", *singly), one, TOLERANCE
    )
    train(options.asr, "resumed", "++train_conf.max_epoch=7")
    compare("resumed", train(options.asr, "resumed", resume=True), one, 0)


if __name__ == "__main__":
    main()
