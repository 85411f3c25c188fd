"""What the runs on AN4 share: the manifests, timing a command, and scoring."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jiwer

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "examples/asr/conf"
EXPORT = (sys.executable, "-m", "etude_export")
Row = dict[str, Any]


def parser_for(description: str | None, with_changes: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the data, the models and the logs")
    parser.add_argument("--an4", type=Path, default=os.environ.get("ETUDE_AN4_DIR"), help="AN4 [$ETUDE_AN4_DIR]")
    parser.add_argument("--asr", type=Path, default=ROOT / "build/release/bin/etude-asr", help="[%(default)s]")
    parser.add_argument("--split", choices=("dev", "test"), default="test", help="what to score; tune on dev")
    if with_changes:
        parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a change to the config")
    return parser


def enter_work(options: argparse.Namespace) -> None:
    """Makes the work folder the current one, and writes manifests with lower-case English transcripts into data/."""
    if options.an4 is None:
        sys.exit("name a copy of AN4 with --an4 or ETUDE_AN4_DIR")
    options.asr, options.an4 = options.asr.absolute(), options.an4.absolute()
    options.work.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work)
    measured("prepare", options.asr, "prepare", "an4", options.an4, "data")
    for split in ("train", "dev", "test"):
        rows = [
            row | {"target": row["target"].lower(), "target_len": len(row["target"].split()), "text_language": "<|en|>"}
            for row in rows_of(split)
        ]
        Path(f"data/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def rows_of(split: str) -> list[Row]:
    return [json.loads(line) for line in Path(f"data/{split}.jsonl").read_text().splitlines()]


def measured(name: str, *command: str | Path) -> dict[str, float]:
    """Runs a command with its output in <name>.log, and gives its time and its peak resident memory."""
    log = Path(f"{name}.log").absolute()
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "python")]))
    start = time.perf_counter()
    with log.open("w") as out:
        # The kernel counts the memory of the process that starts a command in that command's peak, so a small one does.
        status = subprocess.run(
            [sys.executable, "-S", ROOT / "scripts/an4/usage.py", log.with_suffix(".usage"), *command],
            stdout=out,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": paths},
            check=False,
        ).returncode
    if status != 0:
        sys.exit(f"{name} ended with status {status}: see {log}")
    return {"seconds": round(time.perf_counter() - start, 1), **json.loads(log.with_suffix(".usage").read_text())}


def error_rates(rows: list[Row], hypotheses: list[str]) -> dict[str, float]:
    """In percent. The CER counts spaces."""
    references = [row["target"] for row in rows]
    return {
        "wer": round(100 * jiwer.wer(references, hypotheses), 2),
        "cer": round(100 * jiwer.cer(references, hypotheses), 2),
    }


def report(name: str, figures: dict[str, Any]) -> None:
    print(json.dumps({name: figures}), flush=True)
