"""etude-bench's peers for shards: writes 1,000 recordings with a toolkit, and times its reading of them."""

import io
import time
from collections.abc import Iterator
from pathlib import Path

import lhotse
import lhotse.shar
import numpy as np
import soundfile
import webdataset

TEXT = "A SENTENCE OF ABOUT THE LENGTH THAT READ SPEECH HAS IN MOST CORPORA"


def recordings(audio_format: str) -> Iterator[tuple[str, bytes]]:
    """Noise of 2 to 15 s, at a level that FLAC shrinks about as much as it does speech."""
    generator = np.random.default_rng(0)
    for i in range(1000):
        file = io.BytesIO()
        soundfile.write(
            file, generator.normal(0, 0.003, 160 * generator.integers(200, 1500)), 16000, format=audio_format
        )
        yield str(i), file.getvalue()


def write(toolkit: str, audio_format: str, folder: Path) -> None:
    folder.mkdir()
    if toolkit == "webdataset":
        with webdataset.ShardWriter(str(folder / "%03d.tar"), maxcount=100, verbose=0) as writer:
            for key, data in recordings(audio_format):
                writer.write({"__key__": key, audio_format: data, "txt": TEXT})
        return
    with lhotse.shar.SharWriter(folder, {"recording": audio_format}, shard_size=100) as shar:
        for key, data in recordings(audio_format):
            cut = lhotse.Recording.from_bytes(data, key).to_cut()
            cut.supervisions = [lhotse.SupervisionSegment(key, key, 0, cut.duration, text=TEXT)]
            shar.write(cut)


def read(toolkit: str, audio_format: str, folder: Path) -> int:
    """Goes through the shards in order, which is the quickest way for both, and gives the number of samples."""
    if toolkit == "shar":
        return sum(cut.load_audio().size for cut in lhotse.CutSet.from_shar(in_dir=folder))
    samples = webdataset.WebDataset([str(path) for path in sorted(folder.iterdir())], shardshuffle=False)
    return sum(soundfile.read(io.BytesIO(sample[audio_format]), dtype="float32")[0].size for sample in samples)


def rounds(toolkit: str, audio_format: str, folder: Path) -> Iterator[dict[str, float]]:
    while True:
        start = time.perf_counter()
        samples = read(toolkit, audio_format, folder)
        yield {"ms": 1000 * (time.perf_counter() - start), "samples": samples}
