"""The PyTorch loop that speech_llm.py times, over data/timed.jsonl.

Usage: speech_llm_by_hand.py CONFIG LOGITS THREADS RATE

LOGITS is "all" to hand the labels to the language model, as FunASR's LLMASR does, or "labelled" to make only the logits
that the loss needs. The features are made before the clock starts, and AdamW is the fused one.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import runs
import soundfile
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from etude_export.families import funasr_config, llm_asr


def loss_of(model: Any, features: list[Tensor], transcripts: list[Tensor], logits: str) -> Tensor:
    lengths = torch.tensor([len(each) for each in features])
    heard, counts = model.embed_speech(pad_sequence(features, batch_first=True), lengths)
    rows, targets = [], []
    for speech, count, text in zip(heard, counts.tolist(), transcripts, strict=True):
        rows.append(torch.cat([speech[:count], model.llm.model.embed_tokens(torch.cat([model.prompt, text]))]))
        targets.append(functional.pad(text, (count + len(model.prompt), 0), value=-100))
    inputs, labels = pad_sequence(rows, batch_first=True), pad_sequence(targets, batch_first=True, padding_value=-100)
    if logits == "all":
        loss: Tensor = model.llm(inputs_embeds=inputs, labels=labels, use_cache=False).loss
        return loss
    states = model.llm.model(inputs_embeds=inputs[:, :-1], use_cache=False).last_hidden_state
    counted = labels[:, 1:] >= 0
    return functional.cross_entropy(model.llm.lm_head(states[counted]), labels[:, 1:][counted])


def main() -> None:
    torch.set_num_threads(int(sys.argv[3]))
    config, _ = funasr_config.read_config(Path(sys.argv[1]), [])
    model = llm_asr.load(config).model.train()  # plain modules of PyTorch's, transformers' and peft's
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["tokenizer_conf"]["init_param_path"])
    extractor, rows = transformers.WhisperFeatureExtractor(), runs.rows_of("timed")
    features = [
        extractor(soundfile.read(row["source"])[0], sampling_rate=16000, padding="longest", return_tensors="pt")
        .input_features[0]
        .T
        for row in rows
    ]
    transcripts = [torch.tensor([*tokenizer.encode(row["target"]), tokenizer.eos_token_id]) for row in rows]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, **config["optim_conf"] | {"lr": float(sys.argv[4])}, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (step + 1) / config["scheduler_conf"]["warmup_steps"]
    )
    size, log = config["dataset_conf"]["batch_size"], []
    for start in range(0, len(rows), size):
        began, texts = time.perf_counter(), transcripts[start : start + size]
        loss = loss_of(model, features[start : start + size], texts, sys.argv[2])
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(trained, config["train_conf"]["grad_clip"])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        log.append({"seconds": time.perf_counter() - began, "loss": loss.item(), "weight": sum(map(len, texts))})
    print(json.dumps(log))


if __name__ == "__main__":
    main()
