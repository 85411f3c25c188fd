"""Compares the transcripts and the speed of `etude-asr decode` with those of transformers and of FunASR's AutoModel.

Both sides go from audio files to texts on the same threads, in turn. Start-up and the first utterance are left out of
the times. The status is 1 if a transcript differs by more than a tie in rounding.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peer_decoders
import runs
import torch
from funasr_models import plain_words
from peer_decoders import Peer, Search

TIE = 1e-3
"""The greatest margin, in nats, that rounding explains."""


def write_manifest(name: str, rows: list[runs.Row]) -> Path:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name).absolute()


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def etude(command: list[str | Path], manifest: Path, search: Search) -> dict[str, str]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in search.items()]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    done = subprocess.run(
        [*command, *flags, "--json", manifest], stdout=subprocess.PIPE, env=os.environ | threads, check=True
    )
    hypotheses: dict[str, str] = json.loads(done.stdout)["hypotheses"]
    return hypotheses


def speeds(peer: Peer, command: list[str | Path], rows: list[runs.Row], search: Search, rounds: int) -> dict[str, Any]:
    """The fastest round of each side, in seconds."""
    rows = [row | {"key": f"{row['key']}.{copy}"} for copy in range(peer.copies) for row in rows]
    manifests = write_manifest("first.jsonl", rows[:1]), write_manifest("all.jsonl", rows)
    own: list[list[float]] = [[], []]
    others: dict[int, list[float]] = {size: [] for size in peer.batch_sizes}
    for _ in range(rounds):
        for manifest, times in zip(manifests, own, strict=True):
            times.append(timed(etude, command, manifest, search)[1])
        for size, times in others.items():
            times.append(timed(peer.transcribe, rows[1:], search, size)[1])
    seconds, by_size = min(own[1]) - min(own[0]), {size: min(times) for size, times in others.items()}
    if seconds <= 0:
        sys.exit("decoding took less time than the start-up varies by: time more utterances, on an idle machine")
    return {
        "timed_utterances": len(rows) - 1,
        "etude_seconds": round(seconds, 3),
        "etude_start_seconds": round(min(own[0]), 3),
        "peer_seconds_by_batch_size": {size: round(value, 3) for size, value in by_size.items()},
        "times_peers_default": round(by_size[peer.batch_sizes[0]] / seconds, 2),
        "times_peers_best": round(min(by_size.values()) / seconds, 2),
    }


def compare(name: str, peer: Peer, command: list[str | Path], options: argparse.Namespace) -> bool:
    """Reports on each of a model's searches, and gives whether all differences are ties."""
    rows, agree = runs.rows_of(options.split)[: options.limit], True
    for label, search in peer.searches.items():
        if options.search and label not in options.search:
            continue
        # A batch changes some of a peer's texts, so the reference is each utterance alone. It also warms the peer up.
        texts = peer.transcribe(rows, search, 1)
        by_key = {row["key"]: text for row, text in zip(rows, texts, strict=True)}
        Path(f"{name}.{label}.json").write_text(json.dumps({"search": search, "hypotheses": by_key}, indent=1))
        figures: dict[str, Any] = {"utterances": len(rows)}
        if name != "whisper":  # whose texts have capitals, digits and punctuation
            figures["peer_wer"] = runs.error_rates(rows, list(map(plain_words, texts)))["wer"]
        if not options.peers_only:
            found = etude(command, write_manifest("all.jsonl", rows), search)
            figures["differences"] = [
                {"key": row["key"], "peer": text, "etude": own, "margin": peer.margin(row, text, own, search)}
                for row, text in zip(rows, texts, strict=True)
                if (own := found[row["key"]]) != text
            ]
            agree &= all(abs(each["margin"]) <= TIE for each in figures["differences"])
            if options.rounds:
                figures |= speeds(peer, command, rows, search, options.rounds)
        runs.report(f"{name} {label}", figures)
    return agree


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).absolute()

    parser = runs.parser_for(__doc__, with_changes=False)
    parser.add_argument("--whisper", metavar="MODEL", help="such as openai/whisper-tiny")
    parser.add_argument("--whisper-export", type=absolute, metavar="FILE", help="its .pt2 file, with --language en")
    for name in ("paraformer", "conformer"):
        parser.add_argument(f"--{name}", type=absolute, metavar="FOLDER", help="the --work of funasr_models.py")
    parser.add_argument("--search", action="append", choices=("greedy", "beam"), help="[all]")
    parser.add_argument("--threads", type=int, default=2, help="for each side [%(default)s]")
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 only compares [%(default)s]")
    parser.add_argument("--limit", type=int, metavar="N", help="take only the first utterances")
    parser.add_argument("--peers-only", action="store_true", help="only write the peers' transcripts")
    options = parser.parse_args()
    if not (options.whisper or options.paraformer or options.conformer):
        parser.error("name a model with --whisper, --paraformer or --conformer")
    if options.whisper and Path(options.whisper).is_dir():
        options.whisper = str(absolute(options.whisper))
    runs.enter_work(options)
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)

    agree = True
    for name, kind in (("paraformer", peer_decoders.Paraformer), ("conformer", peer_decoders.Hybrid)):
        if work := getattr(options, name):
            model = ["--model-dir", work / "etude", "--exported-model", work / "model.pt2"]
            agree &= compare(name, kind(work / "etude"), [options.asr, "decode", *model], options)
    if options.whisper:
        if not (options.whisper_export or options.peers_only):
            runs.measured("export", *runs.EXPORT, "whisper", options.whisper, "whisper.pt2", "--language=en")
        command = [options.asr, "decode", "--exported-model", options.whisper_export or "whisper.pt2"]
        agree &= compare("whisper", peer_decoders.Whisper(options.whisper), command, options)
    sys.exit(0 if agree else 1)


if __name__ == "__main__":
    main()
