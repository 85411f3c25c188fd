"""Reads back what TensorBoard and the offline wandb client hold of a run."""

import json
import struct
import sys
from pathlib import Path

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record

folder = Path(sys.argv[1])


def curve(part, tag):
    events = EventAccumulator(str(folder / "tensorboard" / part), purge_orphaned_data=False)
    events.Reload()
    return [[event.step, make_ndarray(event.tensor_proto).item()] for event in events.Tensors(tag)]


def records(path):
    """The client's file is a LevelDB log after a header of 7 bytes."""
    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) in range(1, 7):
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        parts += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


found = {"ids": [], "losses": [], "rows": [], "aliases": [], "config": []}
for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
    for record in records(path):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        if "train/loss" in row:
            found["losses"].append([row["updates"], row["train/loss"]])
        found["rows"] += [row] if row else []
        found["aliases"] += record.artifact.aliases
        found["config"] += [item.key for item in record.run.config.update]
        found["ids"] += [record.run.run_id] if record.HasField("run") else []
tags = sys.argv[2:] or ["loss", "loss"]
print(json.dumps({"train": curve("train", tags[0]), "valid": curve("valid", tags[1]), "wandb": found}))
