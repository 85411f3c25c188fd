"""Checks that data sets which the `datasets` package has written give the same utterances as plain manifests.

The plain manifests hold what `datasets` itself reads back. Needs datasets, torch and the program
ffmpeg. With --fixtures, it writes the small Parquet files of tests/corpus/fixtures instead.
"""

import argparse
import io
import json
import os
import random
import subprocess
import sys
import wave
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import pyarrow.parquet

ROOT = Path(__file__).resolve().parents[1]
AUDIO = datasets.Audio(decode=False)
TEXTS = ('He said "no", twice', '"Quoted" start', "two\nlines", "007 é 語", " padded ", "a;b\tc", "it's \\ here")
CODINGS = {"wav": (), "flac": (), "mp3": (), "ogg": (), "m4a": (), "aac": (), "webm": ("-c:a", "libopus")}


def wav_of(samples: bytes) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, 16000, 0, "NONE", ""))
        out.writeframes(samples)
    return file.getvalue()


def write_fixtures(folder: Path) -> None:
    """Row i has 160 * (1 + i % 3) samples of the value i + 1."""
    rows = range(150)
    recordings = [wav_of((i + 1).to_bytes(2, "little") * 160 * (1 + i % 3)) for i in rows]
    columns = {
        "audio": [{"bytes": recordings[i], "path": f"{i}.wav"} for i in rows],
        "sentence": [None if i == 4 else f'"row" {i}' for i in rows],
        "language": [i % 2 for i in rows],
        "score": [float("nan") if i == 0 else i / 2 for i in rows],
        "words": [["a"] * (i % 2) for i in rows],
    }
    data = datasets.Dataset.from_dict(columns).cast_column("audio", AUDIO)
    data = data.cast_column("language", datasets.ClassLabel(names=["en", "de"]))
    data.select(range(6)).to_parquet(folder / "plain.parquet", batch_size=4)
    # Earlier versions of `datasets` kept Arrow's defaults: Snappy, and a dictionary until that grows too large.
    pyarrow.parquet.write_table(
        data.data.table,
        folder / "snappy.parquet",
        row_group_size=140,
        write_batch_size=10,
        dictionary_pagesize_limit=8000,
        data_page_size=8000,
        write_page_checksum=True,
    )


def write_audio_folder(folder: Path, count: int) -> datasets.Dataset:
    """Writes recordings in each coding, and gives their metadata."""
    rng = random.Random(0)
    (folder / "clips").mkdir(parents=True)
    names = []
    for i in range(count):
        coding = list(CODINGS)[i] if i < len(CODINGS) else "wav"
        names.append(f"clips/{i}, é.{coding}")
        wav = wav_of(rng.randbytes(2 * rng.randint(4000, 32000)))
        if coding == "wav":
            (folder / names[-1]).write_bytes(wav)
        else:
            command = ["ffmpeg", "-v", "error", "-i", "-", *CODINGS[coding], str(folder / names[-1])]
            subprocess.run(command, input=wav, check=True)
    texts = [f"{TEXTS[i % len(TEXTS)]} {i}" for i in range(count)]
    languages = [("en", "de")[i % 2] for i in range(count)]
    return datasets.Dataset.from_dict({"file_name": names, "transcription": texts, "language": languages})


def plain_manifest(data: datasets.Dataset, folder: Path) -> Path:
    folder.mkdir(parents=True)
    lines = []
    for i, row in enumerate(data.cast_column("audio", AUDIO)):
        (folder / str(i)).write_bytes(row["audio"]["bytes"] or Path(row["audio"]["path"]).read_bytes())
        fields = {"source": str(folder / str(i)), "target": row["transcription"], "language": row["language"]}
        lines.append(json.dumps(fields) + "\n")
    (folder / "plain.jsonl").write_text("".join(lines))
    return folder / "plain.jsonl"


def write_sets(work: Path, count: int) -> list[tuple[Path, datasets.Dataset]]:
    """Each path that etude is to open, with what `datasets` reads there."""

    def load(kind: str, **where: Any) -> datasets.Dataset:
        return datasets.load_dataset(kind, split="train", cache_dir=str(work / "cache"), **where)

    sets = []
    for kind in ("csv", "jsonl", "parquet"):
        folder = work / f"folder-{kind}" / "train"
        metadata = write_audio_folder(folder, count)
        {"csv": metadata.to_csv, "jsonl": metadata.to_json, "parquet": metadata.to_parquet}[kind](
            folder / f"metadata.{kind}"
        )
        sets.append((folder, load("audiofolder", data_dir=str(folder.parent))))

    files = sets[0][1].cast_column("audio", AUDIO)
    whole = files.with_format("arrow").map(datasets.table.embed_table_storage, batched=True).with_format(None)
    tables = work / "tables"
    for i in range(3):
        whole.shard(3, i).to_parquet(tables / f"data/train-{i:05}-of-00003.parquet", batch_size=30)
    whole.select(range(2)).to_parquet(tables / "data/test-00000-of-00001.parquet")
    sets.append((tables / "data/train-*.parquet", load("parquet", data_dir=str(tables / "data"))))

    # The conversion that etude suggests for the files of `save_to_disk`.
    whole.save_to_disk(work / "saved")
    datasets.Dataset.from_file(str(next((work / "saved").glob("*.arrow")))).to_parquet(tables / "saved.parquet")
    pyarrow.parquet.write_table(files.data.table, tables / "paths.parquet")
    others: dict[str, dict[str, Any]] = {
        "snappy": {"row_group_size": 100},
        "one_group": {"write_batch_size": 16},
        "dictionary": {"compression": "none"},
        "zstd": {"compression": "zstd", "data_page_version": "2.0", "use_dictionary": False, "write_batch_size": 7},
        "gzip": {"compression": "gzip", "use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    }
    for name, options in others.items():
        pyarrow.parquet.write_table(whole.data.table, tables / f"{name}.parquet", **options)
    return sets + [(path, load("parquet", data_files=str(path))) for path in sorted(tables.glob("*.parquet"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new folder for the data sets")
    parser.add_argument("--tests", type=Path, default=ROOT / "build/release/bin/etude-media-tests")
    parser.add_argument("--count", type=int, default=200, help="the utterances in each data set [%(default)s]")
    parser.add_argument("--fixtures", action="store_true")
    options = parser.parse_args()
    work = options.work.absolute()
    datasets.disable_progress_bars()
    # `datasets` imports this encoder even to store a path. It is never called, since no recording is given as an array.
    sys.modules["torchcodec.encoders"] = mock.Mock(AudioEncoder=None)
    if options.fixtures:
        write_fixtures(work)
        return
    sets = write_sets(work, options.count)
    pairs = {str(path): str(plain_manifest(data, work / f"plain/{i}")) for i, (path, data) in enumerate(sets)}
    (work / "pairs.json").write_text(json.dumps(pairs))
    print(f"datasets {datasets.__version__} has read {len(pairs)} data sets", flush=True)
    environment = os.environ | {"ETUDE_PUBLISHED_PAIRS": str(work / "pairs.json")}
    sys.exit(subprocess.run([options.tests, "[published]"], env=environment, check=False).returncode)


if __name__ == "__main__":
    main()
