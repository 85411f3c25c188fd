"""Has Lhotse apply the draws that etude has made, and writes the noises' recordings and cuts as Lhotse's recipes do."""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

folder = Path(sys.argv[1])
RATE = 16000


def cut_of(path):
    cut = Recording.from_file(path).to_cut()
    return cut.with_channels(0) if cut.num_channels > 1 else cut


def gap_of(case):
    cut = cut_of(case["speech"])
    if case["rir"] is not None:
        cut = cut.reverb_rir(Recording.from_file(case["rir"]))
    for path, offset, start, count in case["pieces"]:
        piece = cut_of(path).truncate(offset=offset / RATE, duration=count / RATE)
        cut = cut.mix(piece, offset_other_by=start / RATE, snr=case["snr"])
    theirs = cut.perturb_volume(case["gain"]).load_audio()[0]
    ours = np.fromfile(case["result"], np.float32)
    assert theirs.shape == ours.shape
    return {
        "gap": float(np.abs(theirs - ours).max()),
        "change": float(np.abs(theirs - soundfile.read(case["speech"])[0]).max()),
    }


recordings = RecordingSet.from_recordings(map(Recording.from_file, sorted((folder / "noise").glob("*.wav"))))
recordings.to_file(folder / "recordings.jsonl.gz")
recordings.to_file(folder / "recordings.json")
CutSet.from_manifests(recordings).cut_into_windows(1).to_file(folder / "windows.jsonl.gz")
labels = [SupervisionSegment(each.id, each.id, 0.05, 0.1, custom={"vocals": False}) for each in recordings]
CutSet.from_manifests(recordings, SupervisionSet.from_segments(labels)).to_file(folder / "labelled.jsonl.gz")
print(json.dumps([gap_of(case) for case in json.loads((folder / "cases.json").read_text())]))
