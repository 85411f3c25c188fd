"""Adapts whisper-tiny with LoRA, and compares whisper.cpp on the ggml file with transformers on peft's merge.

whisper-cli has to be on the PATH.
"""

import argparse
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import peft
import runs
import soundfile
import torch
import transformers

SOURCE = "openai/whisper-tiny"
UTTERANCES = 4


def read_ggml(path: Path) -> tuple[Any, dict[str, Any]]:
    """The mel filters, and the tensors by name."""
    with path.open("rb") as file:

        def numbers(count: int) -> tuple[int, ...]:
            return struct.unpack(f"<{count}i", file.read(4 * count))

        shape = numbers(14)[12:]
        filters = np.fromfile(file, "<f4", shape[0] * shape[1]).reshape(shape)
        for _ in range(numbers(1)[0]):
            file.read(numbers(1)[0])
        tensors = {}
        while file.peek(1):
            dimensions, length, is_half = numbers(3)
            count = int(np.prod(numbers(dimensions)))
            name = file.read(length).decode()
            tensors[name] = np.fromfile(file, "<f2" if is_half else "<f4", count)
    return filters, tensors


def unmatched_weights(model: torch.nn.Module, tensors: dict[str, Any]) -> list[str]:
    """The model's weights that no tensor holds to the rounding of 16 bits."""

    def holds(tensor: Any, values: Any) -> bool:
        return tensor.size == values.size and all(
            np.allclose(tensor[:count], values[:count], rtol=1e-3, atol=1e-6) for count in (64, values.size)
        )

    return [
        name
        for name, weight in model.named_parameters()
        if not any(holds(tensor, weight.detach().flatten().numpy()) for tensor in tensors.values())
    ]


def with_transformers(model: Any, processor: Any, sources: list[str]) -> list[str]:
    recordings = [soundfile.read(source)[0] for source in sources]
    features = processor(recordings, sampling_rate=16000, return_tensors="pt").input_features
    ids = model.generate(input_features=features, language="en", task="transcribe", max_new_tokens=60)
    return [text.strip() for text in processor.batch_decode(ids, skip_special_tokens=True)]


def with_whisper_cpp(model: Path, sources: list[str]) -> list[str]:
    greedy = ["--beam-size", "1", "--best-of", "1", "--no-fallback", "--no-timestamps", "--no-prints", "--threads", "1"]
    command = ["whisper-cli", "--model", str(model), "--language", "en", *greedy]
    return [
        subprocess.run([*command, source], check=True, capture_output=True, text=True).stdout.strip()
        for source in sources
    ]


def compare(asr: Path, run: Path, sources: list[str]) -> dict[str, Any]:
    cost = runs.measured("convert", asr, "convert", "--model-dir", run, "--to", "ggml", "-o", "tuned.bin")
    processor = transformers.WhisperProcessor.from_pretrained(SOURCE)
    base = transformers.WhisperForConditionalGeneration.from_pretrained(SOURCE)
    before = with_transformers(base, processor, sources)
    merged = peft.PeftModel.from_pretrained(base, run).merge_and_unload()
    expected, got = with_transformers(merged, processor, sources), with_whisper_cpp(Path("tuned.bin"), sources)
    filters, tensors = read_ggml(Path("tuned.bin"))
    unmatched = unmatched_weights(merged, tensors)
    faults = {
        "the training changed too little to tell": before == expected,
        f"whisper.cpp gives {got}, and transformers {expected}": got != expected,
        f"the file lacks peft's {unmatched}": bool(unmatched),
        "the mel filters differ": not np.allclose(filters, processor.feature_extractor.mel_filters.T, atol=1e-7),
    }
    if failed := [fault for fault, is_so in faults.items() if is_so]:
        sys.exit(f"{Path('tuned.bin').absolute()}: {'; '.join(failed)}")
    return cost | {"tensors": len(tensors), "equal_transcripts": len(got)}


def check(asr: Path, work: Path) -> None:
    if shutil.which("whisper-cli") is None:
        sys.exit("put whisper.cpp's whisper-cli on the PATH")
    runs.enter_work(argparse.Namespace(asr=asr, work=work, an4=Path(os.environ["ETUDE_AN4_DIR"])))
    shutil.rmtree("exp", ignore_errors=True)
    runs.measured("export", *runs.EXPORT, "whisper", SOURCE, "model.pt2", "--language=en", "--lora-rank=8")
    changes = ["++exported_model=model.pt2", "++output_dir=exp", "++device=cpu"]
    runs.measured("train", asr, "train", "--config", runs.CONFIGS / "an4_whisper.yaml", *changes)
    sources = [row["source"] for row in runs.rows_of("test")[:UTTERANCES]]
    runs.report("whisper.cpp", compare(asr, Path("exp"), sources))
