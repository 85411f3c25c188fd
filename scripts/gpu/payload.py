"""Finds the programs and files that the steps use: in the archive, or in a checkout that was built in place."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOP_FOLDER = "etude-gpu"
ARCHIVE = ROOT / "build/gpu-archive" / f"{TOP_FOLDER}.tar.xz"
PROGRAMS = ("etude-asr", "etude-bench", "etude-gpu-tests")


@dataclass(frozen=True)
class Payload:
    # The folder that has examples/.
    root: Path
    programs: Path
    an4: Path | None
    # Whether this Python can run FunASR's trainer.
    has_peers: bool
    # Variables for the programs, and what the archive was built from.
    variables: dict[str, str] = field(default_factory=dict)
    build: dict[str, str] = field(default_factory=dict)


def built_in_place(programs: Path) -> Payload:
    an4 = os.environ.get("ETUDE_AN4_DIR")
    has_peers = all(map(importlib.util.find_spec, ("torch", "funasr")))
    return Payload(ROOT, programs.absolute(), Path(an4).absolute() if an4 else None, has_peers)


def from_archive(archive: Path | None, scratch: Path) -> Payload:
    """With no archive named, this script is either inside an unpacked one, or in the checkout that has built one."""
    root = ROOT
    if archive or not (ROOT / "build.json").exists():
        archive = archive or ARCHIVE
        if not archive.is_file():
            sys.exit(f"there is no {archive}: make it with `scripts/gpu.sh build`, or name it with --archive")
        if subprocess.run(["tar", "-xf", archive.absolute(), "-C", scratch], check=False).returncode != 0:
            sys.exit(f"{archive} is damaged: copy it again")
        root = scratch / TOP_FOLDER
    build = json.loads((root / "build.json").read_text())

    # Importing torch would take seconds, so its version is read from its file.
    spec = importlib.util.find_spec("torch")
    torch = Path(spec.origin).parent if spec and spec.origin else None
    if torch is None or repr(build["torch"]) not in (torch / "version.py").read_text():
        sys.exit(f"the programs need torch {build['torch']}, which {sys.executable} lacks: set ETUDE_PYTHON")
    libraries = [root / "lib", torch / "lib", *sorted((torch.parent / "nvidia").glob("*/lib"))]
    variables = {
        "LD_LIBRARY_PATH": ahead_of("LD_LIBRARY_PATH", libraries),
        "PYTHONPATH": ahead_of("PYTHONPATH", [root / "python"]),
    }
    return Payload(root, root / "bin", root / "an4", True, variables, build)


def ahead_of(variable: str, folders: list[Path]) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
