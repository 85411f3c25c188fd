"""Writes a manifest's utterances with each toolkit's own code, and what that toolkit reads back of the features.

Usage: corpora.py MANIFEST FOLDER. WeNet's and NeMo's shards follow the layout of their scripts, which are no packages.
"""

import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import kaldiio
import lhotse
import numpy as np
import soundfile
import torch
import webdataset
from safetensors.torch import save_file

manifest, out = Path(sys.argv[1]), Path(sys.argv[2])
rows = [json.loads(line) for line in manifest.read_text().splitlines()]
for row in rows:
    row["path"] = manifest.parent / row["source"]
audio, features, truths = [], [], {}


def folder(name):
    (out / name).mkdir(parents=True)
    return out / name


def add_member(tar, name, data):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    tar.addfile(info, io.BytesIO(data))


def keep(name, path, matrices):
    features.append([name, str(path)])
    truths.update({f"{name}/{key}": torch.tensor(np.array(value, "float32", order="C")) for key, value in matrices})


def kaldi_folder(name):
    (folder(name) / "text").write_text("".join(f"{row['key']} {row['target']}\n" for row in rows))
    return out / name


with webdataset.ShardWriter(str(folder("webdataset") / "a-%03d.tar"), maxcount=3, verbose=0) as writer:
    for i, row in enumerate(rows):
        text = {"txt": row["target"]} if i % 2 else {"json": {"text": row["target"]}}
        writer.write({"__key__": row["key"], row["path"].suffix[1:]: row["path"].read_bytes(), **text})
audio.append(out / "webdataset" / f"a-{{000..{(len(rows) - 1) // 3:03d}}}.tar")

wenet, nemo = folder("wenet"), folder("nemo/sharded_manifests").parent
for shard in range(2):
    lines = ""
    with (
        tarfile.open(wenet / f"shards_{shard:09d}.tar", "w") as own,
        tarfile.open(nemo / f"audio_{shard}.tar", "w") as tar,
    ):
        for row in rows[shard::2]:
            add_member(own, row["key"] + ".txt", row["target"].encode())
            add_member(own, row["key"] + row["path"].suffix, row["path"].read_bytes())
            name = str(row["path"].with_suffix("")).replace("/", "_").replace(".", "_") + row["path"].suffix
            tar.add(row["path"], arcname=name)
            seconds = round(soundfile.info(row["path"]).duration, 2)
            entry = {"key": row["key"], "audio_filepath": name, "duration": seconds, "text": row["target"]}
            lines += json.dumps({**entry, "shard_id": shard}) + "\n"
    (nemo / "sharded_manifests" / f"manifest_{shard}.json").write_text(lines)
    with (nemo / "tarred_audio_manifest.json").open("a") as whole:
        whole.write(lines)
(out / "data.list").write_text("".join(f"{path}\n" for path in sorted(wenet.iterdir())))
audio += [out / "data.list", nemo, nemo / "audio__OP_0..1_CL_.tar", nemo / "sharded_manifests/manifest_{0..1}.json"]
audio.append(nemo / "sharded_manifests")

for name, options in {"wav": {}, "flac": {"write_function": "soundfile", "write_kwargs": {"format": "flac"}}}.items():
    place = kaldi_folder("ark-" + name)
    sounds = {row["key"]: soundfile.read(row["path"], dtype="int16")[::-1] for row in rows}
    kaldiio.save_ark(f"{place}/audio.1", sounds, scp=f"{place}/wav.scp", **options)
    audio.append(place)

cuts = []
for row in rows:
    cut = lhotse.Recording.from_file(row["path"], row["key"]).to_cut()
    cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.id, 0, cut.duration, cut.channel, row["target"])]
    cuts.append(cut)
cuts = lhotse.CutSet(cuts)
cuts.to_shar(folder("shar"), fields={"recording": "flac"}, shard_size=4)
audio += [out / "shar", out / "shar" / f"cuts.{{000000..{(len(rows) - 1) // 4:06d}}}.jsonl.gz"]

spans = [(0.05, 0.15), (0.1, 0.05), (0.25, 0.1), (0.325, 0.1)]
talk = [lhotse.SupervisionSegment(str(i), cuts[1].id, *span, text=str(i)) for i, span in enumerate(spans)]
trimmed = lhotse.fastcopy(cuts[1], supervisions=talk).trim_to_supervisions()
trimmed.to_shar(folder("shar-overlaps"), fields={"recording": "wav"}, shard_size=1)

generator = np.random.default_rng(0)
matrices = {row["key"]: 5 * generator.standard_normal((9 + 3 * i, 6)) for i, row in enumerate(rows)}
codings = {"float": {}, "double": {}, "numpy": {"write_function": "numpy"}}
codings |= {f"compressed-{method}": {"compression_method": method} for method in (2, 3, 5)}
for name, options in codings.items():
    place = kaldi_folder(name)
    with kaldiio.WriteHelper(f"ark,scp:{place}/feats.ark,{place}/feats.scp", **options) as writer:
        for key, matrix in matrices.items():
            writer(key, matrix if name == "double" else matrix.astype("float32"))
    scp = place / "feats.scp"
    scp.write_text(scp.read_text().replace("\n", "[2:7]\n", 1))
    keep(name, place, kaldiio.load_scp(str(scp)).items())

lines, saved = "", {}
with webdataset.TarWriter(str(out / "npy.tar")) as writer:
    for i, row in enumerate(rows):
        key = row["key"]
        saved[key] = np.array(matrices[key], ("float16", "float32", "float64")[i % 3], order="CF"[i % 2])
        np.save(out / f"{key}.npy", saved[key])
        lines += json.dumps({"key": key, "source": f"{key}.npy", "target": row["target"]}) + "\n"
        writer.write({"__key__": key, "npy": saved[key], "txt": row["target"]})
(out / "npy.jsonl").write_text(lines)
keep("npy", out / "npy.jsonl", saved.items())
keep("npy in shards", out / "npy.tar", saved.items())


def stored(name, writer):
    """Each cut is the end of its matrix."""
    mono = cuts.map(lambda cut: cut if isinstance(cut, lhotse.MonoCut) else cut.to_mono()[0].with_id(cut.id))
    whole = mono.resample(16000).compute_and_store_features(lhotse.Fbank(), str(out / name), storage_type=writer)
    parts = lhotse.CutSet([cut.truncate(offset=0.137, preserve_id=True) for cut in whole])
    for cut in parts:
        cut.supervisions[0].start, cut.supervisions[0].duration = 0, cut.duration
    parts.drop_recordings().to_file(out / f"{name}.jsonl.gz")
    return parts


# How much higher Lhotse's own extractor puts 16-bit samples, which Kaldi takes, than samples in [-1, 1].
noise = generator.uniform(-1, 1, 16000)
RISE = np.mean(
    lhotse.Fbank().extract((32768 * noise).astype("float32"), 16000)
    - lhotse.Fbank().extract(noise.astype("float32"), 16000),
    dtype="float64",
)


def keep_cuts(name, path, some):
    keep(name, path, [(cut.id, cut.load_features() + RISE) for cut in some])


keep_cuts("numpy_files", out / "files.jsonl.gz", stored("files", lhotse.NumpyFilesWriter))
keep_cuts("numpy_hdf5", out / "hdf5.jsonl.gz", stored("hdf5", lhotse.NumpyHdf5Writer))

# What etude refuses, and then the conversions that its messages name.
lilcom = stored("lilcom", lhotse.LilcomChunkyWriter)
names = [str(out / name) for name in ("lilcom.jsonl.gz", "converted.jsonl.gz", "converted")]
subprocess.run([Path(sys.executable).parent / "lhotse", "copy-feats", "-t", "numpy_files", *names], check=True)
keep_cuts("converted", names[1], lilcom)
lilcom.to_shar(folder("shar-lilcom"), fields={"features": "lilcom", "recording": "wav"})
read = (
    lhotse.CutSet.from_shar(in_dir=out / "shar-lilcom")
    .drop_recordings()
    .map(lambda cut: cut.drop_custom("shard_origin"))
)
read.to_shar(folder("shar-numpy"), fields={"features": "numpy"})
keep_cuts("shar", out / "shar-numpy", lhotse.CutSet.from_shar(in_dir=out / "shar-numpy"))
lilcom.to_shar(folder("shar-features"), fields={"features": "numpy"}, warn_unused_fields=False)
keep_cuts("shar without its recordings", out / "shar-features", lilcom)

save_file(truths, out / "truths.safetensors")
print(json.dumps({"audio": [str(path) for path in audio], "features": features}))
