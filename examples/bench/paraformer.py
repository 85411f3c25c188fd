"""The Paraformer of a workload's folder. Run with that folder, it exports the model into it for etude."""

import json
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


def export(folder: Path) -> int:
    from omegaconf import OmegaConf

    sys.path.append(str(ROOT / "python"))
    from etude_export import cli

    work = json.loads((folder / "work.json").read_text())
    config = OmegaConf.merge(OmegaConf.load(ROOT / "examples/asr/conf/an4_paraformer.yaml"), work["paraformer"])
    config.specaug = None  # the batches are ready-made
    config.frontend_conf.update(n_mels=work["input_size"] // config.frontend_conf.lfr_m, cmvn_file=None)
    config.tokenizer_conf = {"token_list": [*map(str, range(work["tokens"] - 1)), "<unk>"]}
    config.ncpu = work["threads"]
    (folder / "config.json").write_text(json.dumps(OmegaConf.to_container(config)))
    return cli.main(["funasr", str(folder / "config.json"), str(folder / "model.pt2")])


def build(folder: Path) -> Any:
    """FunASR seeds the weights by the config, so they are those of the export."""
    from funasr import AutoModel

    return AutoModel.build_model(**json.loads((folder / "config.json").read_text()), device="cpu")[0]


if __name__ == "__main__":
    sys.exit(export(Path(sys.argv[1])))
