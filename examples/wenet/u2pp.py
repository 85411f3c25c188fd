"""A family of one's own: exports WeNet's U2++, and writes its training settings as a config for etude-asr.

python u2pp.py train.yaml u2pp.pt2 --checkpoint final.pt
etude-asr train --config u2pp.yaml ++train_data_set_list=train.jsonl ++valid_data_set_list=dev.jsonl ++output_dir=exp
etude-asr convert --model-dir exp --into final.zip -o tuned.zip
"""

import argparse
import functools
import re
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import yaml
from torch import Tensor
from u2pp_stand_ins import STAND_INS
from wenet.utils.file_utils import read_symbol_table
from wenet.utils.init_model import init_model

from etude_export import Description, Term, attention_decoder, export, frontends, tokenizers
from etude_export.description import Tokenizer

Config = dict[str, Any]


def spans(ends: Tensor, size: int, longest: int) -> tuple[Tensor, Tensor]:
    """For each row, a random start before its end, and a mask [rows, size] of 1 to `longest` places from there."""
    start = (torch.rand(ends.size(0), 1) * ends[:, None]).long()
    stop = torch.minimum(start + torch.randint(1, longest + 1, (ends.size(0), 1)), ends[:, None])
    return start, (torch.arange(size) >= start) & (torch.arange(size) < stop)


def augmented(speech: Tensor, lengths: Tensor, data: Config) -> Tensor:
    """WeNet's spec_aug and spec_sub, for the whole batch. The graph draws from the batch's seed."""
    _, frames, bins = speech.shape
    if data.get("spec_aug", True):
        options = {"num_t_mask": 2, "num_f_mask": 2, "max_t": 50, "max_f": 10} | data.get("spec_aug_conf", {})
        for _ in range(options["num_t_mask"]):
            speech = speech.masked_fill(spans(lengths, frames, options["max_t"])[1][:, :, None], 0)
        for _ in range(options["num_f_mask"]):
            speech = speech.masked_fill(spans(torch.full_like(lengths, bins), bins, options["max_f"])[1][:, None], 0)
    if data.get("spec_sub", False):
        options = {"num_t_sub": 3, "max_t": 20} | data.get("spec_sub_conf", {})
        source = torch.arange(frames).expand(speech.size(0), -1)
        for _ in range(options["num_t_sub"]):
            start, span = spans(lengths, frames, options["max_t"])
            source = torch.where(span, torch.arange(frames) - (torch.rand(start.shape) * (start + 1)).long(), source)
        speech = speech.gather(1, source[:, :, None].expand_as(speech))
    return speech


def step(data: Config, model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor) -> Any:
    speech = augmented(speech, speech_lengths, data) if model.training else speech
    batch = {"feats": speech, "feats_lengths": speech_lengths, "target": text, "target_lengths": text_lengths}
    found = model(batch | {"langs": None, "tasks": None}, speech.device)
    divisor = (text_lengths + 1).sum() if model.criterion_att.normalize_length else speech.size(0)
    return {
        "loss_ctc": Term(found["loss_ctc"], speech.size(0), model.ctc_weight),
        "loss_att": Term(found["loss_att"], divisor, 1 - model.ctc_weight),
        "acc": found["th_accuracy"],
    }


def encode(model: Any, speech: Tensor, speech_lengths: Tensor) -> tuple[Tensor, Tensor]:
    states, mask = model.encoder(speech, speech_lengths, decoding_chunk_size=-1)
    return states, mask[:, 0].sum(1)


def ctc(model: Any, speech: Tensor, speech_lengths: Tensor) -> tuple[Tensor, Tensor]:
    states, steps = encode(model, speech, speech_lengths)
    return model.ctc.log_softmax(states), steps


def decode(model: Any, states: Tensor, steps: Tensor, tokens: Tensor) -> Any:
    """From left to right."""
    mask = torch.arange(states.size(1)) < steps[:, None, None]
    return model.decoder(states, mask, tokens, torch.full_like(steps, tokens.size(1)), tokens, 0.0)[0]


def tokenizer_of(config: Config) -> Tokenizer:
    options = config["tokenizer_conf"]
    lacking = ("non_lang_syms_path", "split_with_space", "connect_symbol")
    if config["tokenizer"] not in ("char", "bpe") or any(map(options.get, lacking)):
        raise SystemExit(f"This example takes the tokenizers char and bpe, without {', '.join(lacking)}.")
    table = read_symbol_table(units := options["symbol_table_path"])
    tokens = sorted(table, key=table.get)
    if [table[token] for token in tokens] != list(range(len(tokens))):
        raise SystemExit(f"{units} repeats a unit or an id, or leaves an id out. Number the units from 0.")
    if config["tokenizer"] == "char":
        return tokenizers.characters(tokens, unknown="<unk>", space="▁" if "▁" in table else None)
    tokenizer = tokenizers.sentencepiece(options["bpe_path"], tokens, upper_case=True)
    pieces = sentencepiece.SentencePieceProcessor(options["bpe_path"])
    for token in tokens:
        # WeNet keeps Chinese characters out of SentencePiece, and looks an unknown piece up by its text.
        is_foreign = pieces.piece_to_id(token) == pieces.unk_id() and not re.fullmatch("<.+>", token)
        if is_foreign or re.search("[\u4e00-\u9fff]", token):
            raise SystemExit(f"{units} has {token}. For bpe, this example takes only the model's pieces, not Chinese.")
    return tokenizer


def run_config(config: Config) -> Config:
    """The optimizer and the scheduler have the same keys in both toolkits."""
    data = config["dataset_conf"]
    batch, limits = data["batch_conf"], data["filter_conf"]
    is_static = batch.get("batch_type", "static") == "static"
    same = ("optim", "optim_conf", "scheduler", "scheduler_conf", "grad_clip", "accum_grad", "max_epoch")
    speeds = {
        "preprocessor_speech": "SpeechPreprocessSpeedPerturb",
        "preprocessor_speech_conf": {"speed_perturb": [0.9, 1.0, 1.1]},
    }
    return {key: config[key] for key in same} | {
        "dataset_conf": {
            "batch_type": "example" if is_static else "length",
            "batch_size": batch["batch_size" if is_static else "max_frames_in_batch"],
            "sort_size": data["sort_conf"]["sort_size"] if data.get("sort", True) else 0,
            "shuffle": data.get("shuffle", True),
            "min_source_length": limits["min_length"],
            "max_source_length": limits["max_length"],
            "min_target_length": limits["token_min_length"],
            "max_target_length": limits["token_max_length"],
            "max_token_length": limits["max_length"] + limits["token_max_length"],
        }
        | (speeds if data.get("speed_perturb") else {})
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="WeNet's YAML file")
    parser.add_argument("output", type=Path, help="the .pt2 file; etude-asr's config is written beside it")
    parser.add_argument("--checkpoint", help="WeNet's weights; without them, the model starts at random")
    options = parser.parse_args()
    run_file = options.output.with_suffix(".yaml")
    if options.output.suffix != ".pt2" or run_file.resolve() == options.config.resolve():
        parser.error("name an output that ends in .pt2, and is not called as the config is")
    config = yaml.safe_load(options.config.read_text())
    data, tokenizer = config["dataset_conf"], tokenizer_of(config)
    if (
        data.get("feats_type", "fbank") != "fbank"
        or data.get("spec_trim")
        or data["batch_conf"].get("batch_type") == "bucket"
    ):
        raise SystemExit("This example takes only fbank features, without spec_trim or the batch_type bucket.")
    fbank = data["fbank_conf"]
    frontend = frontends.fbank(
        fbank["num_mel_bins"],
        sample_rate=data["resample_conf"]["resample_rate"],
        window=fbank.get("window_type", "povey"),
        **{key: fbank[key] for key in ("frame_length", "frame_shift", "dither")},
    )
    model, _ = init_model(argparse.Namespace(), config | {"input_dim": frontend.size, "output_dim": tokenizer.size})
    if options.checkpoint:
        model.load_state_dict(torch.load(options.checkpoint, map_location="cpu", weights_only=True))
    description = Description(
        frontend,
        tokenizer,
        ctc=ctc,
        decoder=attention_decoder(
            encode, decode, start_id=model.sos, end_id=model.eos, ctc_head=lambda own, states: own.ctc.ctc_lo(states)
        ),
        blank_id=model.ctc.ctc_loss.blank,
        pad_id=model.ignore_id,
        pretrained=options.checkpoint is not None,
    )
    print(
        export(model, options.output, step=functools.partial(step, data), stand_ins=STAND_INS, description=description)
    )
    run_file.write_text(yaml.safe_dump({"exported_model": str(options.output.absolute())} | run_config(config)))


if __name__ == "__main__":
    main()
