"""The etude-export command."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .errors import ExportError
from .exporter import check_destination
from .families.speech import SpeechModel

_LORA_OPTIONS = ("rank", "alpha", "dropout", "targets")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="etude-export",
        description="Writes a speech model to a file that etude trains, and checks the file against the model.",
        epilog="For any other model, call etude_export.export from Python.",
    )
    families = parser.add_subparsers(dest="family", required=True)

    def add_family(name: str, models: str, source: str, source_help: str, *aliases: str) -> argparse.ArgumentParser:
        family = families.add_parser(
            name,
            aliases=aliases,
            help=models,
            description=models,
            epilog="Any further ++key=value changes the model's config.",
        )
        family.add_argument("source", metavar=source, help=source_help)
        family.add_argument("output", metavar="OUT.pt2", type=Path, help="the file to write")
        return family

    on_the_hub = "a name on Hugging Face's hub, or a folder"
    add_family(
        "funasr",
        "FunASR's Paraformer, SenseVoice, Conformer, Transformer and LLMASR",
        "CONFIG",
        "a YAML file or a model folder",
    )
    whisper = add_family("whisper", "Hugging Face's Whisper, with or without LoRA", "MODEL", on_the_hub)
    whisper.add_argument("--language", help="such as en, for utterances whose manifest has no field 'language'")
    whisper.add_argument("--task", choices=["transcribe", "translate"], default="transcribe")
    lora = whisper.add_argument_group("LoRA", "With any of these, only an adapter is trained.")
    lora.add_argument("--lora-rank", type=int, metavar="N", help="default 8")
    lora.add_argument("--lora-alpha", type=int, metavar="N", help="default 16")
    lora.add_argument("--lora-dropout", type=float, metavar="P", help="default 0")
    lora.add_argument("--lora-targets", type=lambda text: text.split(","), metavar="A,B", help="default q_proj,v_proj")
    models = "Hugging Face's CTC models: wav2vec2, HuBERT, WavLM, wav2vec2-BERT, Parakeet and the rest"
    ctc = add_family("ctc", models, "MODEL", on_the_hub, "wav2vec2")
    ctc.add_argument("--tokenizer", metavar="FOLDER", help="other tokens; those of the model keep their weights")
    for family in (whisper, ctc):
        family.add_argument("--seed", type=int, default=0, help="for the weights that start at random; default 0")
    return parser


def _load(options: argparse.Namespace, overrides: list[str]) -> SpeechModel:
    if options.family == "funasr":
        from .families import funasr

        return funasr.load(options.source, overrides)
    if options.family in ("ctc", "wav2vec2"):
        from .families import ctc

        return ctc.load(options.source, overrides, seed=options.seed, tokens_from=options.tokenizer)
    from .families import whisper

    given = {name: value for name in _LORA_OPTIONS if (value := getattr(options, f"lora_{name}")) is not None}
    lora = whisper.Lora(**given) if given else None
    return whisper.load(
        options.source, overrides, language=options.language, task=options.task, lora=lora, seed=options.seed
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    overrides = [argument.lstrip("+") for argument in rest]
    for argument, override in zip(rest, overrides, strict=True):
        if override.startswith("-") or override.find("=") < 1:
            name = re.split(r"[=:\s]", argument)[0] or "="  # the value may be a secret
            parser.error(f"'{name}' is neither an option of {options.family} nor of the form ++key=value")
    try:
        if options.output.suffix != ".pt2":  # so that arguments in the wrong order overwrite nothing
            raise ExportError(f"The file to write comes second and ends in .pt2, but {options.output} does not.")
        check_destination(options.output)
        try:
            loaded = _load(options, overrides)
        except ModuleNotFoundError as error:
            extra = "funasr" if options.family == "funasr" else "transformers peft"
            raise ExportError(f"The module {error.name} is missing. Run: pip install {extra}") from error
        print(loaded.export(options.output))
    except ExportError as error:
        print(f"etude-export: {error}", file=sys.stderr)
        return 1
    return 0
