"""Compiles the GPU programs against PyPI's torch, and packs them with all that `scripts/gpu.sh run` needs."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from payload import ARCHIVE, PROGRAMS, ROOT, TOP_FOLDER

WORK = ARCHIVE.parent
MAX_BYTES = 64 << 20
# The sources travel in a tar file, which has three blocks of headers for each, and up to one of padding.
TAR_BYTES_PER_FILE = 4 * tarfile.BLOCKSIZE
# What FunASR's trainer and its Paraformer import, besides torch and numpy.
FUNASR_NEEDS = ("tqdm", "omegaconf", "packaging", "rapidfuzz", "requests", "six")
# They also import these, which only read audio and are too large to pack. The archive has empty modules for them.
FUNASR_UNUSED = ("kaldiio", "librosa")
SOURCES = (
    "scripts/gpu.sh",
    "scripts/gpu/*.py",
    "examples/bench/*.py",
    "examples/asr/conf/an4.yaml",
    "examples/asr/conf/an4_paraformer.yaml",
    "python/etude_export/**/*.py",
)


def call(*command: str | Path, env: dict[str, str] | None = None) -> None:
    subprocess.run(command, check=True, env=env)


def output_of(*command: str | Path, env: dict[str, str] | None = None) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


def pip_install(python: Path, *arguments: str | Path) -> None:
    quiet = os.environ | {"PIP_ROOT_USER_ACTION": "ignore", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    call(python, "-m", "pip", "install", "--quiet", *arguments, env=quiet)


def provide_python(version: str) -> Path:
    """A virtual environment with that torch."""
    python = WORK / "venv/bin/python"
    if not python.exists():
        call(sys.executable, "-m", "venv", WORK / "venv")
    pip_install(python, f"torch=={version}", "numpy")
    return python


def torch_facts(python: Path, version: str) -> tuple[Path, str]:
    """The folder of its libraries, and its full version."""
    probe = "import torch; print(torch.__path__[0], torch.__version__, torch.version.cuda, sep='\\n')"
    folder, found, cuda = output_of(python, "-c", probe).splitlines()
    if found.split("+")[0] != version or cuda == "None":
        sys.exit(f"{python} has torch {found}, but the archive is for a CUDA build of {version}: see --torch")
    return Path(folder) / "lib", found


def compile_programs(python: Path, programs: list[str]) -> Path:
    build = WORK / "cmake"
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_DISABLE_FIND_PACKAGE_Torch": "ON",
        "ETUDE_TORCH_PYTHON": str(python),
        # With no path built in, a library that the archive lacks is missed in a rehearsal here too.
        "CMAKE_SKIP_RPATH": "ON",
        "ETUDE_RCLONE": "rclone",  # these programs do not use it, so it need not be installed
        # No step reads these forms, and their libraries with all that they load would not fit in the archive.
        "ETUDE_WITH_ARCHIVE": "OFF",
        "ETUDE_WITH_FFMPEG": "OFF",
        "ETUDE_WITH_HDF5": "OFF",
        "ETUDE_WITH_PARQUET": "OFF",
    }
    call("cmake", "-S", ROOT, "-B", build, "--log-level=WARNING", *(f"-D{k}={v}" for k, v in options.items()))
    missing = [name for name in PROGRAMS if not (build / "bin" / name).exists()]
    call("cmake", "--build", build, "--parallel", str(os.cpu_count() or 1), "--target", *sorted({*programs, *missing}))
    # Without the Toolkit's or NCCL's headers the programs compile too, but without that code.
    for name in PROGRAMS:
        symbols = output_of("nm", "--demangle", "--undefined-only", build / "bin" / name)
        if "CUDAGraph" not in symbols or "ProcessGroupNCCL" not in symbols:
            sys.exit(f"{name} has no CUDA code: install the CUDA Toolkit, or name it in CUDAToolkit_ROOT")
    return build


def libraries_of(program: Path, folders: list[Path]) -> dict[str, Path]:
    listing = output_of("ldd", program, env=os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))})
    if lost := re.findall(r"(\S+) => not found", listing):
        sys.exit(f"{program} needs {', '.join(lost)}, which is in none of {', '.join(map(str, folders))}")
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (.+) \(0x", listing)}


def stage_programs(build: Path, torch_lib: Path, stage: Path) -> None:
    """Copies them with the libraries that a machine with torch may lack, or may have only in an older version."""
    theirs = [torch_lib, *(torch_lib.parents[1] / "nvidia").glob("*/lib")]
    with_torch = libraries_of(torch_lib / "libtorch.so", theirs)
    for name in PROGRAMS:
        files = {f"bin/{name}": build / "bin" / name}
        for library, path in libraries_of(build / "bin" / name, [*theirs, build / "_deps/conda/lib"]).items():
            newer_runtime = library.startswith(("libstdc++", "libgcc_s")) and build in path.parents
            if (library not in with_torch and path.parent not in theirs) or newer_runtime:
                files[f"lib/{library}"] = path
        for target, source in files.items():
            (stage / target).parent.mkdir(exist_ok=True)
            call("strip", "--strip-unneeded", "-o", stage / target, source)


def stage_funasr(python: Path, stage: Path) -> str:
    """Copies FunASR, and gives its version. It goes on without those of its models whose imports are missing."""
    package, needs = WORK / "funasr", WORK / "-".join(FUNASR_NEEDS)
    if not package.exists():
        pip_install(python, "--no-compile", "--no-deps", "--target", package, "funasr")
    if not needs.exists():
        pip_install(python, "--no-compile", "--target", needs, *FUNASR_NEEDS)
    shutil.copytree(needs, stage / "python", ignore=shutil.ignore_patterns("*.so", "bin"), dirs_exist_ok=True)
    shutil.copytree(package / "funasr", stage / "python/funasr")
    for name in FUNASR_UNUSED:
        (stage / f"python/{name}.py").touch()
    (info,) = package.glob("funasr-*.dist-info")
    shutil.copytree(info, stage / "python" / info.name)  # for its licence
    return info.stem.removeprefix("funasr-")


def stage_torchaudio(python: Path, version: str, stage: Path) -> None:
    """Copies it for its transducer loss. Its libraries suit any Python, and its last release any later torch."""
    package = WORK / f"torchaudio-{version}"
    if not package.exists():
        pip_install(python, "--no-compile", "--no-deps", "--target", package, f"torchaudio<={version}")
    # The decoder's library is two thirds of the package, and is loaded only with the decoder.
    shutil.copytree(package, stage / "python", ignore=shutil.ignore_patterns("*prefixctc*"), dirs_exist_ok=True)


def stage_sources(an4: Path, stage: Path) -> None:
    for pattern in SOURCES:
        for source in ROOT.glob(pattern):
            target = stage / source.relative_to(ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    # A clone of AN4 has WAV files, which are twice the size even when compressed.
    for source in [*an4.glob("LICENSE*"), *an4.glob("etc/an4_*"), *an4.glob("flac/**/*.flac")]:
        target = stage / "an4" / source.relative_to(an4)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    if not (an4 / "flac").exists():
        if not shutil.which("flac"):
            sys.exit(f"{an4} has WAV files, which would not fit in the archive: install flac, to compress them")
        for source in an4.glob("wav/**/*.wav"):
            target = (stage / "an4/flac" / source.relative_to(an4 / "wav")).with_suffix(".flac")
            target.parent.mkdir(parents=True, exist_ok=True)
            call("flac", "--silent", "--best", "--no-padding", "-o", target, source)


def pack(stage: Path) -> None:
    partial = ARCHIVE.with_suffix(".partial")
    with tarfile.open(partial, "w:xz") as archive:
        archive.add(stage, TOP_FOLDER)
    names = output_of("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    sources = sum((ROOT / name).stat().st_size + TAR_BYTES_PER_FILE for name in names if (ROOT / name).is_file())
    size = partial.stat().st_size
    sizes = f"{size / 2**20:.1f} MiB, and {(size + sources) / 2**20:.1f} MiB with the sources"
    if size + sources > MAX_BYTES:
        sys.exit(f"the archive would be {sizes}, which is over {MAX_BYTES >> 20} MiB: see what is large in {stage}")
    partial.replace(ARCHIVE)
    print(f"{ARCHIVE}: {sizes}")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu.sh build", description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"rebuild only these of {', '.join(PROGRAMS)}")
    parser.add_argument("--torch", default="2.11.0", help="the version that the GPU's machine has [%(default)s]")
    parser.add_argument("--python", type=Path, help="a Python with that torch; by default one is set up in build/")
    options = parser.parse_args()
    if unknown := set(options.programs) - set(PROGRAMS):
        parser.error(f"there is no program {', '.join(sorted(unknown))}: choose from {', '.join(PROGRAMS)}")
    an4 = Path(os.environ.get("ETUDE_AN4_DIR", ""))
    if not (an4 / "etc/an4_train.fileids").exists():
        parser.error("set ETUDE_AN4_DIR to a copy of AN4: the folder that has etc/an4_train.fileids")

    WORK.mkdir(parents=True, exist_ok=True)
    python = (
        Path(shutil.which(options.python) or options.python).absolute()
        if options.python
        else provide_python(options.torch)
    )
    torch_lib, torch_version = torch_facts(python, options.torch)
    stage = WORK / TOP_FOLDER
    shutil.rmtree(stage, ignore_errors=True)
    stage_sources(an4, stage)
    facts = {
        "commit": output_of("git", "-C", ROOT, "describe", "--always", "--dirty").strip(),
        "torch": torch_version,
        "funasr": stage_funasr(python, stage),
    }
    stage_torchaudio(python, options.torch, stage)
    (stage / "build.json").write_text(json.dumps(facts) + "\n")
    stage_programs(compile_programs(python, options.programs or list(PROGRAMS)), torch_lib, stage)
    pack(stage)


if __name__ == "__main__":
    try:
        main()
    except (subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"scripts/gpu.sh build: {error}")
