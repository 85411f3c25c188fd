"""Trains tiny FunASR models, converts into their TorchScript files, and compares those with fresh exports."""

import argparse
import json
import os
import shutil
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import runs
import torch
from funasr import AutoModel
from torch import Tensor

LAYERS = {"attention_heads": 2, "linear_units": 24, "num_blocks": 2}
PARAFORMER: dict[str, Any] = {
    "model": "Paraformer",
    "model_conf": {"ctc_weight": 0.3, "predictor_weight": 1.0, "predictor_bias": 1, "sampling_ratio": 0.4},
    "encoder": "SANMEncoder",
    "encoder_conf": LAYERS | {"output_size": 16, "input_layer": "pe", "kernel_size": 5},
    "decoder": "ParaformerSANMDecoder",
    "decoder_conf": LAYERS | {"att_layer_num": 2, "kernel_size": 5},
    "predictor": "CifPredictorV2",
    "predictor_conf": {"idim": 16, "l_order": 1, "r_order": 1, "tail_threshold": 0.45},
}
LORA = {"lora_list": ["q", "v", "o"], "lora_rank": 2, "lora_alpha": 6}
CONFORMER = {
    "model": "Conformer",
    "model_conf": {"ctc_weight": 0.3},
    "encoder": "ConformerEncoder",
    "encoder_conf": LAYERS
    | {"output_size": 16, "use_cnn_module": True, "cnn_module_kernel": 5, "input_layer": "linear"},
    "decoder": "TransformerDecoder",
    "decoder_conf": LAYERS,
}
SHARED = {
    "frontend": "WavFrontend",
    "frontend_conf": {"n_mels": 80, "lfr_m": 7, "lfr_n": 6},
    "tokenizer": "CharTokenizer",
    "tokenizer_conf": {"token_list": "tokens.json", "unk_symbol": "<unk>", "split_with_space": True},
    "train_data_set_list": "few.jsonl",
    "dataset_conf": {"batch_type": "example", "batch_size": 2},
    "optim_conf": {"lr": 0.01},
    "scheduler_conf": {"warmup_steps": 2},
    "train_conf": {"max_epoch": 1},
}
Forms = dict[str, Any]


class CtcBranch(torch.nn.Module):
    """A hybrid model without its decoder."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.head = model.encoder, model.ctc.ctc_lo

    def forward(self, speech: Tensor, lengths: Tensor) -> tuple[Tensor]:
        return (self.head(self.encoder(speech, lengths)[0]).log_softmax(-1),)


def example() -> tuple[Tensor, Tensor]:
    speech = torch.randn(2, 30, 560, generator=torch.Generator().manual_seed(0))
    return speech, torch.tensor([30, 30], dtype=torch.int32)


def funasr_export(model: Any) -> Forms:
    shutil.rmtree("export", ignore_errors=True)
    model.export(type="torchscript", output_dir="export")
    return {"traced": torch.jit.load(next(Path("export").iterdir()))}


def ctc_exports(model: Any) -> Forms:
    branch = CtcBranch(model.model).eval()
    quantized = torch.ao.quantization.quantize_dynamic(branch, {torch.nn.Linear})
    return {
        "traced": torch.jit.trace(branch, example()),
        "frozen": torch.jit.freeze(torch.jit.trace(branch, example())),
        "quantized": torch.jit.trace(quantized, example()),
    }


def load(config: dict[str, Any], weights: str | None) -> Any:
    settings = json.loads(json.dumps(config))
    return AutoModel(**settings, init_param=weights, device="cpu", disable_update=True, disable_log=True)


def write_base(config: dict[str, Any]) -> None:
    """As in a pretrained model, no two tensors are equal, since a frozen module would merge those. LoRA's are new."""
    state = load(config, None).model.state_dict()
    for name, tensor in state.items():
        if tensor.is_floating_point() and "lora_" not in name:
            tensor.add_(torch.rand_like(tensor), alpha=0.1)
    torch.save({"state_dict": state}, "base.pt")


def check_run(asr: Path, run: str, served: Forms, fresh: Forms) -> Forms:
    """Gives the converted modules."""
    converted = {}
    for form, module in served.items():
        name = f"{run}-{form}"
        torch.jit.save(module, f"{name}.served")
        runs.measured(name, asr, "convert", "--model-dir", run, "--into", f"{name}.served", "-o", f"{name}.tuned")
        converted[form] = torch.jit.load(f"{name}.tuned")
        with torch.no_grad():
            before, expected, got = (each(*example())[0] for each in (module, fresh[form], converted[form]))
        steps = min(before.size(1), expected.size(1))
        figures = {
            "tuned_to_fresh": (got - expected).abs().max().item(),
            "served_to_fresh": (before[:, :steps] - expected[:, :steps]).abs().max().item(),
        }
        with zipfile.ZipFile(f"{name}.tuned") as archive:
            if figures["tuned_to_fresh"] > 1e-4 or figures["served_to_fresh"] < 1e-2 or archive.testzip():
                sys.exit(f"{Path(name).absolute()}.tuned differs from a fresh export, or has a wrong CRC: {figures}")
        runs.report(f"TorchScript {name}", figures)
    return converted


def check_model(asr: Path, name: str, config: dict[str, Any], export: Callable[[Any], Forms]) -> None:
    """A second run starts from the first run's weights, and goes into the first run's files."""
    Path("recipe.yaml").write_text(json.dumps(config))
    write_base(config)
    runs.measured("export", *runs.EXPORT, "funasr", "recipe.yaml", f"{name}.pt2", "++init_param=base.pt")
    served, start = export(load(config, "base.pt")), "base.pt"
    for run in (name, f"{name}-again"):
        shutil.rmtree(run, ignore_errors=True)
        changes = [f"++exported_model={name}.pt2", f"++output_dir={run}", f"++init_param={start}", "++device=cpu"]
        runs.measured("train", asr, "train", "--config", "recipe.yaml", *changes)
        served, start = check_run(asr, run, served, export(load(config, f"{run}/model.pt.recommended"))), run


def check(asr: Path, work: Path) -> None:
    runs.enter_work(argparse.Namespace(asr=asr, work=work, an4=Path(os.environ["ETUDE_AN4_DIR"])))
    rows = [row for row in runs.rows_of("train") if row["target_len"] > 2][:12]
    Path("few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = sorted({word for row in rows for word in row["target"].split()})
    Path("tokens.json").write_text(json.dumps(["<blank>", "<s>", "</s>", *words, "<unk>"]))
    with_lora = PARAFORMER | {key: PARAFORMER[key] | LORA for key in ("encoder_conf", "decoder_conf")}
    check_model(asr, "paraformer", with_lora | SHARED, funasr_export)
    check_model(asr, "conformer", CONFORMER | SHARED, ctc_exports)
