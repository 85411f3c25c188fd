"""Passes an etude run on to Weights & Biases, until its input closes. etude::WandbReporter starts it.

Usage: python follow.py RUN_DIR [--log-model], with WANDB_RUN_ID and any of wandb's other variables set. The weights are
uploaded only with --log-model.
"""

import fcntl
import json
import os
import select
import sys
from pathlib import Path
from typing import IO, Any

import wandb
import yaml

KINDS = ["train", "epoch", "valid"]


class Follower:
    def __init__(self, folder: Path, memory: IO[str]) -> None:
        self.folder = folder
        self.memory = memory
        memory.seek(0)
        # A resumed run repeats the rows since its checkpoint. So the last update and epoch that were sent are
        # remembered, with the rows that they had: as a list of names, or as the place of the last in KINDS.
        *place, rows = json.loads(memory.read() or "[0, 0, []]")
        self.sent: list[int] = place
        self.sent_rows: list[str] = rows if isinstance(rows, list) else KINDS[: rows + 1]
        self.offset = 0
        self.uploaded: dict[str, int] = {}
        config = folder / "config.yaml"
        self.run = wandb.init(
            dir=folder,
            job_type="training",
            resume="allow",
            config=yaml.safe_load(config.read_text(encoding="utf-8")) if config.exists() else {},
            settings=wandb.Settings(console="off"),
        )
        self.run.define_metric("*", step_metric="updates")
        if self.run.resumed:  # on another machine
            self.sent = max(self.sent, [self.run.summary.get("updates", 0), 0])

    def send_rows(self) -> None:
        with (self.folder / "metrics.jsonl").open("rb") as log:
            log.seek(self.offset)
            lines = log.read().split(b"\n")[:-1]  # the last may still be being written
        for line in lines:
            self.offset += len(line) + 1
            row = json.loads(line)
            kind = row.pop("kind")
            if kind not in KINDS:
                continue
            place = [row.pop("updates"), row["epoch"]]
            prefix = f"{kind}/{row.pop('set')}" if isinstance(row.get("set"), str) else kind
            # Several validation sets, and values that callbacks have logged, share an update and a kind.
            row_name = f"{prefix} {sorted(row)}" if row.pop("only_logged", False) else prefix
            if place > self.sent:
                self.sent, self.sent_rows = place, []
            if place == self.sent and row_name not in self.sent_rows:
                self.run.log({"updates": place[0]} | {f"{prefix}/{name}": value for name, value in row.items()})
                self.sent_rows.append(row_name)
        self.memory.truncate(0)
        print(json.dumps([*self.sent, self.sent_rows]), file=self.memory, flush=True)

    def progress_before(self, time: int) -> dict[str, Any] | None:
        """That of the checkpoint from which a file of this age was exported."""
        states = sorted(path for path in self.folder.glob("checkpoints/*/state.json") if "." not in path.parent.name)
        older = [path for path in states if path.stat().st_mtime_ns <= time]
        return json.loads(older[-1].read_bytes())["ledger"]["progress"] if older else None

    def send_weights(self, last: bool) -> None:
        for path in sorted(self.folder.glob("model.pt*")):
            time = path.stat().st_mtime_ns
            kind = path.name.removeprefix("model.pt").removeprefix(".")
            wanted = kind in ("", "best") or kind.removeprefix("avg").isdigit() or (kind == "recommended" and last)
            if self.uploaded.get(path.name) == time or not wanted:
                continue
            aliases = [kind]
            if not kind:
                progress = self.progress_before(time)
                if progress is None or (progress["batches"] > 0 and not last):
                    continue
                aliases = [f"update-{progress['updates']}" if progress["batches"] else f"epoch-{progress['epochs']}"]
            artifact = wandb.Artifact(f"model-{self.run.id}", type="model")
            artifact.add_file(str(path), name="model.pt", skip_cache=True)
            self.run.log_artifact(artifact, aliases=aliases)
            self.uploaded[path.name] = time

    def follow(self, log_model: bool) -> None:
        ended = False
        while not ended:
            ended = bool(select.select([sys.stdin], [], [], 1)[0])
            self.send_rows()
            try:
                if log_model:
                    self.send_weights(last=ended)
            except FileNotFoundError:
                continue  # pruned just now; the next round sees what took its place
        self.run.finish(exit_code=0 if (self.folder / "summary.json").exists() else 1)


def main() -> None:
    folder = Path(sys.argv[1])
    with (folder / "wandb" / f"sent-{os.environ['WANDB_RUN_ID']}.json").open("a+") as memory:
        fcntl.flock(memory, fcntl.LOCK_EX)  # the follower of a run that was killed may still be finishing
        Follower(folder, memory).follow(log_model="--log-model" in sys.argv[2:])


if __name__ == "__main__":
    main()
