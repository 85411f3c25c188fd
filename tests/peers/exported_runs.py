"""Exports tiny models, has etude-asr train them, and loads its folders as FunASR's and peft's users do."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import peft
import soundfile
import torch
import transformers
from funasr import AutoModel
from funasr.models.llm_asr.adaptor import Linear

PACKAGE = Path(__file__).resolve().parents[2] / "python"
sys.path += [str(PACKAGE), str(PACKAGE / "tests")]
import tiny_llm  # noqa: E402
import tiny_models  # noqa: E402
from etude_export import cli  # noqa: E402


def export_and_train(name: str, weights: str, *export_arguments: str) -> dict[str, torch.Tensor]:
    assert cli.main([*export_arguments, f"{name}.pt2"]) == 0
    subprocess.run([sys.argv[2], "train", "--config", f"{name}.yaml", f"++exported_model={name}.pt2"], check=True)
    return torch.load(f"{name}/{weights}", weights_only=True)["state_dict"]


def differing(model: torch.nn.Module, trained: dict[str, torch.Tensor]) -> list[str]:
    return [name for name, tensor in model.state_dict().items() if not tensor.equal(trained[name])]


def funasr() -> dict[str, Any]:
    trained = export_and_train("funasr", "model.pt.recommended", "funasr", "funasr.yaml")
    for name in ("tokens.txt", "am.mvn"):  # the folder has to do without them
        os.remove(name)
    loaded = AutoModel(model="funasr", disable_update=True)
    samples = torch.from_numpy(soundfile.read("audio/dev2.wav", dtype="float32")[0])
    changed, texts = differing(loaded.model, trained), []
    for beam_size in (1, 3):
        loaded.model.beam_search = None  # which FunASR builds only once
        texts.append(loaded.generate(samples, beam_size=beam_size)[0]["text"])
    return {"differing": changed, "dev2": texts}


def whisper() -> dict[str, Any]:
    base = str(tiny_models.write_whisper(Path("base")))
    trained = export_and_train("whisper", "model.pt", "whisper", base, "--language=en", "--lora-rank=2")
    model = peft.PeftModel.from_pretrained(
        transformers.WhisperForConditionalGeneration.from_pretrained(base), "whisper"
    )
    processor = transformers.WhisperProcessor.from_pretrained("whisper", task="transcribe")
    rows = [json.loads(line) for line in Path("whisper.jsonl").read_text().splitlines()]
    audio = [soundfile.read(row["source"])[0] for row in rows]
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    ids = []
    for row in rows:
        processor.tokenizer.set_prefix_tokens(language=row.get("language", row.get("lang", "en")))
        ids.append(processor.tokenizer(row["target"]).input_ids[1:])
    labels = torch.tensor(ids)
    loss = model(input_features=features, labels=labels).loss.item()
    with model.disable_adapter():
        before = model(input_features=features, labels=labels).loss.item()
    generation = transformers.GenerationConfig.from_pretrained("whisper")
    return {
        "differing": differing(model, trained),
        "loss": loss,
        "loss_before": before,
        "generation": [getattr(generation, key, None) for key in ("language", "task")],
    }


def translator() -> dict[str, Any]:
    """Only the manifest names this run's language."""
    trained = export_and_train("translator", "model.pt.recommended", "whisper", "base", "--task=translate")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("translator")
    output = model.generate(torch.zeros(1, 20, 100), max_new_tokens=1, return_dict_in_generate=True)
    prompt = transformers.AutoTokenizer.from_pretrained("translator").convert_ids_to_tokens(output.sequences[0, :4])
    return {"differing": differing(model, trained), "prompt": "".join(prompt)}


def speech_llm() -> dict[str, Any]:
    """The trained model's loss by transformers' own classes, with the adapter that the run has written."""
    config = tiny_llm.config_of(tiny_llm.write_whisper(Path("encoder")), "hf", tiny_llm.write_llm(Path("qwen"), 1))
    rows = [{"source": "audio/dev2.wav", "target": "One, two!"}, {"source": "audio/dev4.wav", "target": "YES"}]
    Path("llm.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config |= {"train_data_set_list": "llm.jsonl", "valid_data_set_list": "llm.jsonl", "output_dir": "llm"}
    config |= {"device": "cpu", "ncpu": 1, "optim_conf": {"lr": 0.03}, "scheduler_conf": {"warmup_steps": 1}}
    config["dataset_conf"] |= {"batch_size": 2}
    Path("llm.yaml").write_text(json.dumps(config | {"train_conf": {"max_epoch": 3, "avg_nbest_model": 0}}))
    trained = export_and_train("llm", "model.pt.recommended", "funasr", "llm.yaml")
    llm, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained("llm"),
        transformers.AutoTokenizer.from_pretrained("qwen"),
    )
    encoder, projector = transformers.WhisperModel.from_pretrained("encoder").encoder, Linear(5, tiny_llm.WIDTH, 32, 24)
    projector.load_state_dict({name: trained[f"audio_adaptor.{name}"] for name in projector.state_dict()})
    prompt, total, count = tokenizer.encode("USER: Write it down.\n ASSISTANT:"), 0.0, 0
    for row, text in zip(rows, ("one two", "yes"), strict=True):
        audio, ids = soundfile.read(row["source"])[0], [*tokenizer.encode(text), tokenizer.eos_token_id]
        features = transformers.WhisperFeatureExtractor()(
            audio, sampling_rate=16000, return_tensors="pt"
        ).input_features
        heard = projector(encoder(features).last_hidden_state)
        inputs = torch.cat([heard, llm.model.embed_tokens(torch.tensor([prompt + ids]))], 1)
        labels = torch.tensor([[-100] * (inputs.size(1) - len(ids)) + ids])
        total, count = total + llm(inputs_embeds=inputs, labels=labels).loss.item() * len(ids), count + len(ids)
    return {"loss": total / count, "saved": len(trained)}


os.chdir(sys.argv[1])
print(json.dumps({"funasr": funasr(), "whisper": whisper(), "translator": translator(), "llm": speech_llm()}))
