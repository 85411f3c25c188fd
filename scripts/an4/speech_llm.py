"""Trains whisper-tiny's encoder with SmolLM2 on AN4 under etude-asr, and times an update against PyTorch by hand."""

import json
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

import runs

CONFIG = runs.CONFIGS / "an4_llm.yaml"
BATCH = 8
WARM_UP = 2
# At the recipe's rate, rounding alone parts two loops' losses within ten updates, even PyTorch's own two.
TIMED_RATE = 1e-5


def train(name: str, options: Any, *more: str) -> tuple[dict[str, float], list[runs.Row]]:
    """Gives the run's time and memory, and its log."""
    shutil.rmtree(name, ignore_errors=True)
    changes = [f"++exported_model={options.export}", f"++output_dir={name}", "++device=cpu", *more]
    changes += [f"++{change}" for change in options.set]
    figures = runs.measured(name, options.asr, "train", "--config", CONFIG, *changes)
    return figures, [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]


def learn(name: str, options: Any, *more: str) -> None:
    figures, log = train(name, options, *more)
    state = json.loads(max(Path(name, "checkpoints").glob("*/state.json")).read_text())
    rates = {0: round(state["initial"]["scores"]["wer"], 1)}
    rates |= {row["updates"]: round(row["wer"], 1) for row in log if row["kind"] == "valid"}
    runs.report(name, figures | {"dev_wer_by_update": rates})
    if rates[max(rates)] >= rates[0]:
        sys.exit(f"the WER of {name} has not fallen")


def write_manifest(name: str, rows: list[runs.Row]) -> None:
    Path(f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def compare_speed(options: Any) -> None:
    """Both sides take the same sorted batches from the same weights, in fp32 and on the same threads."""
    rows, count = sorted(runs.rows_of("train"), key=lambda row: row["source_len"]), options.timed + WARM_UP
    starts = [(2 * place + 1) * len(rows) // (2 * count) for place in range(count)]
    starts = [starts.pop(), starts.pop(0), *starts]  # the longest and the shortest batch warm up
    write_manifest("timed", [row for start in starts for row in rows[start : start + BATCH]])
    plain = ["train_data_set_list=data/timed.jsonl", "valid_data_set_list=null", f"ncpu={options.threads}"]
    plain += ["dataset_conf.shuffle=false", "dataset_conf.sort_size=0", "train_conf.max_epoch=1"]
    plain += [f"optim_conf.lr={TIMED_RATE:f}"]
    figures, log = train("timed", options, *(f"++{change}" for change in [*plain, "train_conf.log_interval=1"]))
    ours = [row for row in log if row["kind"] == "train"]
    seconds = statistics.mean(row["seconds"] for row in ours[WARM_UP:])
    runs.report("etude", {"seconds_per_update": round(seconds, 3), "peak_mb": figures["peak_mb"]})
    for logits in ("all", "labelled"):
        name, script = f"by-hand-{logits}", runs.ROOT / "scripts/an4/speech_llm_by_hand.py"
        arguments = (str(CONFIG), logits, str(options.threads), str(TIMED_RATE))
        peak = runs.measured(name, sys.executable, script, *arguments)["peak_mb"]
        theirs = json.loads(Path(f"{name}.log").read_text().splitlines()[-1])
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours, theirs, strict=True))
        if gap > 0.002 or [row["weight"] for row in ours] != [row["weight"] for row in theirs]:
            sys.exit(f"{name} has not done the same updates: a loss differs by {gap}")
        by_hand = statistics.mean(row["seconds"] for row in theirs[WARM_UP:])
        found = {"seconds_per_update": round(by_hand, 3), "peak_mb": peak, "speed_up": round(by_hand / seconds, 2)}
        runs.report(f"PyTorch, with {logits} logits", found | {"largest_loss_gap": round(gap, 6)})


def main() -> None:
    parser = runs.parser_for(__doc__)
    parser.add_argument("--only", choices=("speed", "one", "fsdp"), help="one of the three parts")
    parser.add_argument("--export", type=Path, help="an earlier export of an4_llm.yaml")
    parser.add_argument("--threads", type=int, default=2, help="[%(default)s]")
    parser.add_argument("--timed", type=int, default=8, help="the updates to time [%(default)s]")
    parser.add_argument("--sharded-updates", type=int, default=12, help="[%(default)s]")
    options = parser.parse_args()
    options.export = options.export and options.export.absolute()
    runs.enter_work(options)
    if options.export is None:
        options.export = "model.pt2"
        runs.report("export", runs.measured("export", *runs.EXPORT, "funasr", CONFIG, options.export))
    if options.only in (None, "speed"):
        compare_speed(options)
    if options.only in (None, "one"):
        learn("one", options, f"++ncpu={options.threads}")
        decode = ("decode", "--model-dir=one", "--json", f"data/{options.split}.jsonl")
        runs.measured("decode", options.asr, *decode)
        texts = json.loads(Path("decode.log").read_text().splitlines()[-1])["hypotheses"]
        rows = runs.rows_of(options.split)
        runs.report(options.split, runs.error_rates(rows, [texts[row["key"]] for row in rows]))
    if options.only in (None, "fsdp"):
        write_manifest("few", runs.rows_of("dev")[:96:6])  # a sharded decoder gathers all weights for each token
        sharded = ["use_fsdp=true", f"ncpu={max(options.threads // 2, 1)}", "valid_data_set_list=data/few.jsonl"]
        sharded += [f"train_conf.max_update={options.sharded_updates}", "scheduler_conf.warmup_steps=4"]
        learn("fsdp", options, "--nproc=2", *(f"++{change}" for change in sharded))


if __name__ == "__main__":
    main()
