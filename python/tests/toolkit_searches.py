"""The tokens that transformers' generate and FunASR's inference find, for the decoding graphs to be compared with."""

import copy
import logging
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from etude_export.batches import Batch, fresh
from etude_export.families.speech import Alignment, SpeechModel
from etude_export.steps import name_outputs

_UPDATES, _RATE = 25, 0.012
_WHISPER: dict[str, dict[str, Any]] = {"greedy": {"num_beams": 1}, "beam": {"num_beams": 3}}
_HYBRID: dict[str, dict[str, Any]] = {
    "greedy": {"beam_size": 1, "decoding_ctc_weight": 0.0},
    "greedy_ctc": {"beam_size": 1, "decoding_ctc_weight": 0.5},
    "beam": {"beam_size": 3, "decoding_ctc_weight": 0.0},
    "beam_ctc": {"beam_size": 3, "decoding_ctc_weight": 0.5},
}


def _generate(model: Any, speech: Tensor, options: dict[str, Any]) -> list[int]:
    features = speech.transpose(1, 2)
    (ids,) = model.generate(input_features=features, language="en", task="transcribe", **options).tolist()
    return [token for token in ids if token != model.generation_config.eos_token_id]


def _infer(model: Any, speech: Tensor, options: dict[str, Any]) -> list[int]:
    model.beam_search = None  # FunASR keeps the search that it made first
    names = SimpleNamespace(ids2tokens=lambda ids: list(map(str, ids)), tokens2text=" ".join)
    found = model.inference(
        speech.clone(),
        torch.tensor([speech.size(1)]) if options else torch.tensor([[speech.size(1)]]),
        ["key"],
        names if options else None,
        **options | {"data_type": "fbank", "device": "cpu", "token_list": list(map(str, range(model.vocab_size)))},
    )
    (result,) = found[0] if found else [{"token": []}]
    return list(map(int, result.get("token", result.get("token_int"))))


def _utterances(loaded: SpeechModel) -> Batch:
    """Four, with transcripts of 3 to 6 tokens, and enough frames for CTC."""
    generator = torch.Generator().manual_seed(2)
    batch = loaded.batches.make(4, 20 * (loaded.description.alignment or Alignment()).stride, 6, generator)
    _, frames, width = batch["speech"].shape
    sounds = torch.randn(4, 4, width, generator=generator)[:, torch.arange(frames) * 4 // frames]
    batch["speech"] = (batch["speech"] + 3 * sounds) * (batch["speech"] != 0)  # noise alone is hard to tell apart
    before, after = loaded.description.prefix_ids, loaded.description.suffix_ids
    letters = (torch.randint(3, 26, (count,), generator=generator).tolist() for count in (6, 3, 5, 4))
    texts = [torch.tensor([*before, *each, *after]) for each in letters]
    batch["text"] = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=loaded.batches.pad_id)
    return batch | {"text_lengths": torch.tensor(list(map(len, texts)))}


def _half_trained(loaded: SpeechModel, batch: Batch) -> torch.nn.Module:
    """A random model repeats one token and never ends. This copy ends, and is unsure enough for a beam to matter."""
    model = copy.deepcopy(loaded.model).train().requires_grad_()
    optimizer = torch.optim.Adam(model.parameters(), lr=_RATE)
    torch.manual_seed(0)
    for _ in range(_UPDATES):
        name_outputs(loaded.step(model, **fresh(batch)))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def references(loaded: SpeechModel) -> dict[str, Tensor]:
    """Gives weights.NAME for the model, a batch's speech and speech_lengths, and SEARCH.I for each search above.

    SEARCH.I has the tokens that the toolkit finds for utterance I alone, without the prompt and the end.
    """
    batch = _utterances(loaded)
    model = _half_trained(loaded, batch)
    results = {f"weights.{name}": value.clone() for name, value in model.state_dict().items()}
    is_whisper = loaded.description.languages is not None
    is_parallel = loaded.description.decoder is not None and loaded.description.decoder.kind == "parallel"
    searches: dict[str, dict[str, Any]] = _WHISPER if is_whisper else {"greedy": {}} if is_parallel else _HYBRID
    logging.disable(logging.INFO)  # FunASR logs each search at length
    for row, length in enumerate(batch["speech_lengths"].tolist()):
        speech = batch["speech"][row : row + 1]
        for name, options in searches.items():
            with torch.no_grad():
                tokens = _generate(model, speech, options) if is_whisper else _infer(model, speech[:, :length], options)
            results[f"{name}.{row}"] = torch.tensor(tokens, dtype=torch.long)
    logging.disable(logging.NOTSET)
    return results | {name: batch[name] for name in ("speech", "speech_lengths")}
