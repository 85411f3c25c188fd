"""Writes cuts of one recording with overlapping supervisions, in each way that Lhotse can cut it."""

import sys
from pathlib import Path

import numpy as np
import soundfile
from lhotse import AudioSource, CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.bin.lhotse import cli

folder = Path(sys.argv[1])
SPANS = {"a": (0, 4), "b": (3, 4), "inside": (4.5, 1), "same": (8, 1.5), "too": (8, 1.5)}


def recording(name, channels):
    soundfile.write(folder / f"{name}.wav", np.random.default_rng(0).uniform(-0.1, 0.1, (80000, channels)), 8000)
    return Recording.from_file(folder / f"{name}.wav", recording_id="r")


def supervisions(channel=lambda text: 0):
    return SupervisionSet.from_segments(
        SupervisionSegment(text, "r", start, duration, channel(text), text=text)
        for text, (start, duration) in SPANS.items()
    )


def cuts_of(audio, parts):
    return CutSet.from_manifests(RecordingSet.from_recordings([audio]), parts)


def write(name, cuts):
    cuts.to_file(folder / f"{name}.jsonl.gz")


mono = recording("mono", 1)
whole = cuts_of(mono, supervisions())
write("whole", whole)
write("trimmed", whole.trim_to_supervisions())
write("apart", whole.trim_to_supervisions(keep_overlapping=False))
write("with context", whole.trim_to_supervisions(min_duration=2))
write("context twice", whole.trim_to_supervisions(min_duration=2).repeat(2))
write("windows", whole.cut_into_windows(5))
write("hopping", whole.cut_into_windows(5, hop=2.5))
write("repeated", whole.repeat(2))
write("written out", whole.trim_to_supervisions().save_audios(folder / "trimmed", progress_bar=False))
write(
    "alone",
    cuts_of(mono, supervisions().filter(lambda part: part.id == "b"))
    .cut_into_windows(5, hop=2.5)
    .filter(lambda cut: cut.supervisions),
)
write("channels", CutSet.from_cuts(cuts_of(recording("both", 2), supervisions(lambda text: [0, 1]))[0].to_mono()))
write("filtered", whole.trim_to_supervisions().subset(first=1))
write("stereo", cuts_of(recording("stereo", 2), supervisions(lambda text: int(text == "b"))))
write("recordings", RecordingSet.from_recordings([mono]))
write("supervisions", supervisions())
names = [str(folder / f"{name}.jsonl.gz") for name in ("recordings", "supervisions", "simple")]
cli(["cut", "simple", "-r", names[0], "-s", names[1], names[2]], standalone_mode=False)

first = next(iter(whole.trim_to_supervisions(keep_overlapping=False)))
sources = [AudioSource("file", [channel], mono.sources[0].source) for channel in (0, 1)]
two_files = cuts_of(Recording("r", sources, 8000, 80000, 10), supervisions(lambda text: [0, 1]))
for name, cut in {
    "mixed": first.mix(first.drop_supervisions(), snr=10),
    "padded": first.pad(6),
    "quieter": first.perturb_volume(0.5),
    "in memory": first.move_to_memory(),
    "two files": next(iter(two_files)),
}.items():
    cuts = CutSet.from_cuts([cut])
    if name == "in memory":  # JSON cannot hold its bytes
        cut.recording.sources[0].source = ""
        write(name, cuts)
        cuts = CutSet.from_cuts([first.move_to_memory()])
    else:
        write(name, cuts)
    write(f"{name}, saved", cuts.save_audios(folder / name, progress_bar=False))
print("{}")
