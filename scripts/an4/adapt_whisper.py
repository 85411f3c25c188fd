"""Adapts a Whisper on ten minutes of AN4 with an installed etude-asr, and has whisper.cpp score the result."""

import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import runs
import soundfile

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
MINUTES = 10
RECIPE = """\
exported_model: model.pt2
train_data_set_list: data/adapt.jsonl
valid_data_set_list: data/held_out.jsonl
dataset_conf: {batch_size: 2}
train_conf: {max_epoch: 2}
"""


def plain_words(text: str) -> str:
    """In lower case, without punctuation, and with each digit as a word, which is how AN4 has most numbers."""
    spelt = re.sub(r"[0-9]", lambda digit: f" {DIGITS[int(digit[0])]} ", text.lower())
    return " ".join(re.findall(r"[^\W_]+", spelt))


def write_adaptation_data() -> None:
    """Draws ten minutes of the training set, and holds a tenth of those utterances out for validation."""
    rows = runs.rows_of("train")
    random.Random(0).shuffle(rows)
    while sum(row["source_len"] for row in rows) > MINUTES * 6000:
        rows.pop()
    for name, part in (("held_out", rows[: len(rows) // 10]), ("adapt", rows[len(rows) // 10 :])):
        Path(f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def score_in_transformers(model: str, rows: list[runs.Row]) -> dict[str, float]:
    import transformers

    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(model)
    processor = transformers.WhisperProcessor.from_pretrained(model)
    hypotheses = []
    for start in range(0, len(rows), 8):
        recordings = [soundfile.read(row["source"])[0] for row in rows[start : start + 8]]
        features = processor(recordings, sampling_rate=16000, return_tensors="pt").input_features
        ids = whisper.generate(input_features=features, language="en", task="transcribe", max_new_tokens=40)
        hypotheses += [plain_words(text) for text in processor.batch_decode(ids, skip_special_tokens=True)]
    return runs.error_rates(rows, hypotheses)


def score_in_whisper_cpp(program: str, rows: list[runs.Row], *options: str) -> dict[str, float]:
    Path("texts").mkdir(exist_ok=True)
    files = [word for row in rows for word in ("-f", row["source"], "-of", f"texts/{row['key']}")]
    runs.measured("whisper-cli", program, "-m", "tuned.bin", "-t", "2", "-otxt", *options, *files)
    return runs.error_rates(rows, [plain_words(Path(f"texts/{row['key']}.txt").read_text()) for row in rows])


def main() -> None:
    parser = runs.parser_for(__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny", help="[%(default)s]")
    parser.add_argument("--whisper-cli", default="whisper-cli", help="whisper.cpp's program [%(default)s]")
    parser.add_argument("--only", choices=("before", "after"), help="score the model as it is, or adapt and score it")
    options = parser.parse_args()
    runs.enter_work(options)
    rows = runs.rows_of(options.split)
    if options.only != "after":
        runs.report("before", score_in_transformers(options.model, rows))
    if options.only == "before":
        return

    export = [*runs.EXPORT, "whisper", options.model, "model.pt2", "--language=en", "--lora-rank=8"]
    runs.report("export", runs.measured("export", *export))
    subprocess.run(["cmake", "--install", options.asr.parents[1], "--component=programs", "--prefix=etude"], check=True)
    write_adaptation_data()
    Path("adapt.yaml").write_text(RECIPE)
    shutil.rmtree("exp", ignore_errors=True)
    asr = ("/usr/bin/env", "-i", "etude/bin/etude-asr")  # with no PATH, and so no Python
    changes = [f"++{change}" for change in options.set]
    runs.report("train", runs.measured("train", *asr, "train", "--config", "adapt.yaml", *changes))
    runs.report("convert", runs.measured("convert", *asr, "convert", "--model-dir=exp", "--to=ggml", "-o", "tuned.bin"))
    runs.report("after", score_in_whisper_cpp(options.whisper_cli, rows, "--no-timestamps"))
    runs.report("after, with timestamps", score_in_whisper_cpp(options.whisper_cli, rows))


if __name__ == "__main__":
    main()
