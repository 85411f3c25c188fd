"""Fills a model's folder with its batches, its export, its weights for the peers and the count of its arithmetic."""

import json
import sys
from pathlib import Path

import paraformer
import torch

from . import batches, limit, models


def _write_funasr_config(folder: Path) -> None:
    import yaml

    config = yaml.safe_load(Path(__file__).with_name(f"{folder.name}.yaml").read_text())
    config["tokenizer_conf"] = {"token_list": [*map(str, range(batches.CLASSES[folder.name] - 1)), "<unk>"]}
    (folder / "config.json").write_text(json.dumps(config))


def _export(folder: Path, family: str, source: str, *options: str) -> None:
    if (folder / "model.pt2").exists():  # etude-export writes a file whole or not at all
        return
    sys.path.append(str(paraformer.ROOT / "python"))
    from etude_export import cli

    if status := cli.main([family, source, str(folder / "model.pt2"), *options]):
        sys.exit(status)


def prepare(folder: Path) -> None:
    batches.write(folder.name, folder)
    if folder.name == "plain-conformer":  # whose weights come from C++
        model = models.build(folder)
    else:
        if folder.name == "whisper":
            _export(folder, "whisper", models.WHISPER, "--language", "en")
            model = models.Whisper()
            model.whisper.config.to_json_file(folder / "config.json")
        else:
            _write_funasr_config(folder)
            _export(folder, "funasr", str(folder / "config.json"))
            model = models.build(folder)
        torch.save({"state_dict": model.state_dict()}, folder / "weights.pt")
    # This file comes last, because recipes.cpp takes it as the sign of a complete folder.
    (folder / "flops.txt").write_text(str(limit.count_flops(model, batches.read(folder, 0))))
