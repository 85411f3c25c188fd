"""Fine-tunes a Whisper with LoRA on AN4 under etude-asr, and has transformers score it before and after."""

import re
import shutil
from typing import Any

import peft
import runs
import soundfile
import torch
import transformers

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def plain_words(text: str) -> str:
    """In lower case, without punctuation, and with each digit as a word, which is how AN4 has most numbers."""
    spelt = re.sub(r"[0-9]", lambda digit: f" {DIGITS[int(digit[0])]} ", text.lower())
    return " ".join(re.findall(r"[^\W_]+", spelt))


def score(model: Any, processor: Any, split: str) -> dict[str, float]:
    rows = runs.rows_of(split)
    hypotheses = []
    for start in range(0, len(rows), 8):
        recordings = [soundfile.read(row["source"])[0] for row in rows[start : start + 8]]
        features = processor(recordings, sampling_rate=16000, return_tensors="pt").input_features
        ids = model.generate(input_features=features, language="en", task="transcribe", max_new_tokens=40)
        hypotheses += [plain_words(text) for text in processor.batch_decode(ids, skip_special_tokens=True)]
    return runs.error_rates(rows, hypotheses)


def main() -> None:
    parser = runs.parser_for(__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny", help="[%(default)s]")
    parser.add_argument("--only", choices=("before", "after"), help="score the model as it is, or train and score it")
    options = parser.parse_args()
    runs.enter_work(options)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model)
    if options.only != "after":
        runs.report("before", score(model, transformers.WhisperProcessor.from_pretrained(options.model), options.split))
    if options.only == "before":
        return

    export = [*runs.EXPORT, "whisper", options.model, "model.pt2", "--language=en", "--lora-rank=8"]
    runs.report("export", runs.measured("export", *export))
    shutil.rmtree("etude", ignore_errors=True)
    changes = [f"++{change}" for change in ("exported_model=model.pt2", "output_dir=etude", *options.set)]
    figures = runs.measured("etude", options.asr, "train", "--config", runs.CONFIGS / "an4_whisper.yaml", *changes)
    tuned = peft.PeftModel.from_pretrained(model, "etude")
    runs.report("after", figures | score(tuned, transformers.WhisperProcessor.from_pretrained("etude"), options.split))


if __name__ == "__main__":
    main()
