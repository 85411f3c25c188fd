"""Trains one of FunASR's models on AN4 under etude-asr and under FunASR's trainer, and decodes both with AutoModel."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import runs
import sentencepiece
import soundfile
import torch
from funasr import AutoModel
from funasr.frontends.wav_frontend import WavFrontend
from omegaconf import OmegaConf

# SenseVoice's code has these tokens' numbers in it, so a vocabulary of one's own must put them in the same places.
SENSEVOICE_TAGS = {24885: "<|en|>", 24993: "<|Speech|>", 25004: "<|NEUTRAL|>", 25016: "<|withitn|>", 25017: "<|woitn|>"}


def write_cmvn(rows: list[runs.Row], frontend: WavFrontend) -> None:
    def features_of(row: runs.Row) -> torch.Tensor:
        samples = torch.from_numpy(soundfile.read(row["source"], dtype="float32")[0])
        return frontend(samples[None], [len(samples)])[0][0]

    deviation, mean = torch.std_mean(torch.cat([features_of(row) for row in rows]), 0)
    lines = ["<Nnet>"]
    for component, values in (("AddShift", -mean), ("Rescale", 1 / deviation)):
        numbers = " ".join(f"{value:.7g}" for value in values)
        lines += [f"<{component}> {len(mean)} {len(mean)}", f"<LearnRateCoef> 0 [ {numbers} ]"]
    Path("data/am.mvn").write_text("\n".join([*lines, "</Nnet>"]) + "\n")


def write_words(rows: list[runs.Row]) -> None:
    words = sorted({word for row in rows for word in row["target"].split()})
    Path("data/tokens.json").write_text(json.dumps(["<blank>", "<s>", "</s>", *words, "<unk>"]))
    Path("data/seg_dict").write_text("".join(f"{word}\t{word}\n" for word in words))


def write_pieces(rows: list[runs.Row]) -> None:
    model = io.BytesIO()
    symbols = [SENSEVOICE_TAGS.get(number, f"<|unused{number}|>") for number in range(3, max(SENSEVOICE_TAGS) + 1)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(row["target"] for row in rows),
        model_writer=model,
        vocab_size=3 + len(symbols) + 100,
        user_defined_symbols=symbols,
        add_dummy_prefix=False,  # or each tag would be two tokens
        character_coverage=1,
        minloglevel=2,
    )
    Path("data/bpe.model").write_bytes(model.getvalue())


def plain_words(text: str) -> str:
    """Without SenseVoice's tags. FunASR joins a run of spelt letters into one word in capitals, which this undoes."""
    return " ".join(re.sub("[A-Z]", r" \g<0> ", re.sub(r"<\|.*?\|>", " ", text)).lower().split())


def score(folder: Path, split: str) -> dict[str, float]:
    (average,) = folder.glob("model.pt.avg*")
    model = AutoModel(model=str(folder), init_param=str(average), device="cpu", disable_update=True, disable_pbar=True)
    # AutoModel only warns of weights that it could not load.
    saved = torch.load(average, weights_only=True)["state_dict"]
    if unloaded := [name for name, value in model.model.state_dict().items() if not value.equal(saved[name])]:
        sys.exit(f"AutoModel did not load {', '.join(unloaded)} from {average}")
    rows = runs.rows_of(split)
    results = [model.generate(row["source"], output_dir=None) for row in rows]
    return runs.error_rates(rows, [plain_words(result[0]["text"]) if result else "" for result in results])


def main() -> None:
    parser = runs.parser_for(__doc__)
    parser.add_argument("model", choices=("paraformer", "conformer", "sensevoice"))
    parser.add_argument("--only", choices=("etude", "funasr"), help="run one trainer")
    options = parser.parse_args()
    runs.enter_work(options)
    # FunASR's trainer has no error rate to rank by, and the two trainers must choose their checkpoints alike.
    ranking = f"train_conf.avg_keep_nbest_models_type={'loss' if options.model == 'sensevoice' else 'acc'}"
    config = OmegaConf.merge(
        OmegaConf.load(runs.CONFIGS / f"an4_{options.model}.yaml"), OmegaConf.from_dotlist([ranking, *options.set])
    )
    OmegaConf.save(config, "recipe.yaml")
    torch.set_num_threads(config.ncpu)
    rows = runs.rows_of("train")
    write_cmvn(rows, WavFrontend(**{**config.frontend_conf, "cmvn_file": None, "dither": 0}))
    (write_pieces if options.model == "sensevoice" else write_words)(rows)

    on_cpu = runs.ROOT / "scripts/an4/funasr_on_cpu.py"
    commands = {
        "etude": [options.asr, "train", "--config", "recipe.yaml", "++exported_model=model.pt2"],
        "funasr": [sys.executable, on_cpu, "--config-path", Path.cwd(), "--config-name", "recipe.yaml"],
    }
    for trainer in [options.only] if options.only else commands:
        shutil.rmtree(trainer, ignore_errors=True)
        if trainer == "etude":
            runs.report("export", runs.measured("export", *runs.EXPORT, "funasr", "recipe.yaml", "model.pt2"))
        figures = runs.measured(trainer, *commands[trainer], f"++output_dir={trainer}", "++device=cpu")
        runs.report(trainer, figures | score(Path(trainer), options.split))


if __name__ == "__main__":
    main()
