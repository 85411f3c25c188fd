"""Checks that the real runtimes load what `etude-asr convert` writes, and compute what a fresh export does.

Needs etude-export's toolkits, and the packages in requirements.txt beside this file.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ONNX_FAMILIES = ("paraformer", "sensevoice", "wav2vec2", "whisper")
OTHER_FORMATS = ("whisper_cpp", "torchscript")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ONNX_FAMILIES + OTHER_FORMATS, help="[all]")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the data, the models and the logs")
    parser.add_argument("--an4", type=Path, default=os.environ.get("ETUDE_AN4_DIR"), help="AN4 [$ETUDE_AN4_DIR]")
    parser.add_argument("--asr", type=Path, default=ROOT / "build/release/bin/etude-asr", help="[%(default)s]")
    parser.add_argument("--real-sizes", action="store_true", help="give the ONNX models their published sizes")
    options = parser.parse_args()
    if options.an4 is None:
        sys.exit("name a copy of AN4 with --an4 or ETUDE_AN4_DIR")
    asr, work, an4 = options.asr.absolute(), options.work.absolute(), options.an4.absolute()
    os.environ["ETUDE_AN4_DIR"] = str(an4)
    sys.path += [str(ROOT / "scripts/an4"), str(ROOT / "python")]
    # Each check imports its own runtimes, so one can run without the others'.
    for name in options.only or ONNX_FAMILIES + OTHER_FORMATS:
        (work / name).mkdir(parents=True, exist_ok=True)
        if name in ONNX_FAMILIES:
            importlib.import_module("onnx_runtimes").check(asr, work / name, an4, name, options.real_sizes)
        else:
            importlib.import_module(name).check(asr, work / name)


if __name__ == "__main__":
    main()
