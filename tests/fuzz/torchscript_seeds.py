"""Writes the fixtures of TorchScript without their CRCs into a folder, so that a changed byte reaches the readers."""

import sys
import zipfile
from pathlib import Path

for fixture in (Path(__file__).parents[1] / "serving/fixtures").glob("*.torchscript"):
    data = bytearray(fixture.read_bytes())
    with zipfile.ZipFile(fixture) as archive:
        entry = archive.start_dir
    while (entry := data.find(b"PK\1\2", entry)) >= 0:
        data[entry + 16 : entry + 20] = bytes(4)
        entry += 46
    (Path(sys.argv[1]) / f"unchecked-{fixture.name}").write_bytes(data)
