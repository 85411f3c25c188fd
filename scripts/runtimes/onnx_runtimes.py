"""Trains a model for a few updates, converts into its ONNX files, and compares those with fresh exports."""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_families
import onnxruntime
import runs
import soundfile
from onnx_families import Family, Samples
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

UTTERANCES = 12


def write_files(family: Family, side: Path, trained: bool) -> list[str]:
    """Writes <side>/<form>/model.onnx in each form that is served, and gives the forms."""
    shutil.rmtree(side, ignore_errors=True)

    def place(form: str) -> Path:
        (side / form).mkdir(parents=True, exist_ok=True)
        return side / form / "model.onnx"

    for exporter in family.exporters:
        floats = place(f"{exporter}-fp32")
        family.export(floats.parent, trained, exporter == "dynamo")
        if (own := floats.with_name("model_quant.onnx")).exists():
            own.rename(place(f"{exporter}-uint8-channels"))
        else:
            quantize_dynamic(
                without_shapes(floats), place(f"{exporter}-int8-channels"), ["MatMul", "Gather"], per_channel=True
            )
    floats = place("torchscript-fp32")
    quantize_dynamic(floats, place("torchscript-uint8"), ["MatMul"], weight_type=QuantType.QUInt8)
    onnx.save(in_float16(floats), place("torchscript-fp16"))
    for path in side.glob("*/model.onnx"):
        model = onnx.load(path, load_external_data=False)
        onnx.helper.set_model_props(model, {key: str(value) for key, value in family.metadata().items()})
        onnx.save(model, path)
    return sorted(path.name for path in side.iterdir())


def in_float16(path: Path) -> Any:
    # The converter breaks a subgraph with an operator that stays in fp32, as CumSum does by default.
    model = convert_float_to_float16(onnx.load(path), keep_io_types=True, op_block_list=["Range"])
    OnnxModel(model).topological_sort()
    return model


def without_shapes(path: Path) -> Any:
    """The quantizer's shape inference rejects some of the shapes that the dynamo exporter records."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    return model


def scores_of(path: Path, inputs: list[list[Any]]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)
    names = [value.name for value in session.get_inputs()]
    return [session.run(None, dict(zip(names, values, strict=True)))[0][0] for values in inputs]


def distance(first: list[Any], second: list[Any]) -> float:
    """The largest difference. Two Paraformers may predict different numbers of tokens."""
    return max(float(np.abs(a[: len(b)] - b[: len(a)]).max()) for a, b in zip(first, second, strict=True))


def transcripts_of(family: Family, path: Path, audio: list[Samples]) -> dict[str, list[str]]:
    return {runtime: [decode(samples) for samples in audio] for runtime, decode in family.decoders(path).items()}


def check_form(asr: Path, family: Family, form: str, audio: list[Samples]) -> dict[str, Any]:
    served, fresh, tuned = (Path(side, form, "model.onnx") for side in ("served", "fresh", "tuned"))
    cost = runs.measured(f"convert-{form}", asr, "convert", "--model-dir", "exp", "--into", served, "-o", tuned)
    inputs = [family.inputs(samples) for samples in audio]
    exact = scores_of(Path("fresh", form.split("-")[0] + "-fp32", "model.onnx"), inputs)
    before, expected, got = (scores_of(path, inputs) for path in (served, fresh, tuned))
    figures = {
        "tuned_to_fresh": distance(got, expected),
        "served_to_fresh": distance(before, expected),
        "tuned_to_fp32": distance(got, exact),
        "fresh_to_fp32": distance(expected, exact),
    }
    texts = transcripts_of(family, tuned, audio)
    metadata = [onnx.load(path, load_external_data=False).metadata_props for path in (served, tuned)]
    faults = {
        "the training changed too little to tell": figures["served_to_fresh"] < 1e-2,
        "the outputs have other shapes": [a.shape for a in got] != [b.shape for b in expected],
        # Rounding in LoRA's merge or in a folded weight may put a value into the next step of a quantization.
        "the outputs are too far from fp32": figures["tuned_to_fp32"] > max(1e-4, 1.1 * figures["fresh_to_fp32"]),
        "the metadata has changed": metadata[0] != metadata[1],
        "the transcripts differ from the fresh export's": texts != transcripts_of(family, fresh, audio),
        "a runtime decodes nothing": not all(map(any, texts.values())),
    }
    if failed := [fault for fault, is_so in faults.items() if is_so]:
        sys.exit(f"{tuned.absolute()}: {'; '.join(failed)}: {figures}")
    return {name: float(f"{value:.3g}") for name, value in figures.items()} | cost | {"decoded_by": list(texts)}


def check(asr: Path, work: Path, an4: Path, name: str, real_sizes: bool) -> None:
    runs.enter_work(argparse.Namespace(asr=asr, work=work, an4=an4))
    rows = [row for row in runs.rows_of("train") if row["target_len"] > 2][:UTTERANCES]
    Path("data/few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    family = onnx_families.make(name, real_sizes)
    for folder in ("exp", "tuned"):
        shutil.rmtree(folder, ignore_errors=True)
    runs.measured("export", *runs.EXPORT, *family.export_arguments)
    runs.measured(
        "train",
        asr,
        "train",
        "--config",
        "recipe.yaml",
        "++exported_model=model.pt2",
        "++output_dir=exp",
        "++device=cpu",
    )
    write_files(family, Path("fresh"), trained=True)
    audio = [soundfile.read(row["source"], dtype="float32")[0] for row in runs.rows_of("test")[:3]]
    for form in write_files(family, Path("served"), trained=False):
        runs.report(f"{name} {form}", check_form(asr, family, form, audio))
