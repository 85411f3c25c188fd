"""transformers' and FunASR's decoding of AN4, and how near each of their choices was."""

import abc
import logging
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers
from funasr import AutoModel
from funasr.models.transformer.scorers.ctc import CTCPrefixScorer
from funasr_models import plain_words
from runs import Row

Search = dict[str, float]
"""The options of `etude-asr decode`: a beam_size, and for a hybrid model's beam a ctc_weight."""


class Peer(abc.ABC):
    """A toolkit with a loaded model."""

    searches: dict[str, Search]
    batch_sizes: tuple[int, ...]
    """The toolkit's default comes first."""
    copies = 1
    """How often the utterances are repeated for timing, so that decoding outweighs the noise of a start-up."""

    @abc.abstractmethod
    def transcribe(self, rows: list[Row], search: Search, batch_size: int) -> list[str]:
        """From the audio files to the texts."""

    @abc.abstractmethod
    def token_scores(self, row: Row, text: str, search: Search) -> list[tuple[int, float]]:
        """Each token of a text, with what it adds to the toolkit's score."""

    def total(self, scores: list[float]) -> float:
        """What a beam ranks finished texts by."""
        return sum(scores)

    def margin(self, row: Row, own: str, other: str, search: Search) -> float:
        """How much the toolkit prefers its own text: as a whole with a beam, or else at the first other token."""
        first, second = (self.token_scores(row, text, search) for text in (own, other))
        if search.get("beam_size", 1) > 1:
            return self.total([score for _, score in first]) - self.total([score for _, score in second])
        return next((a[1] - b[1] for a, b in zip(first, second, strict=False) if a[0] != b[0]), float("inf"))


class Whisper(Peer):
    def __init__(self, name: str) -> None:
        transformers.logging.set_verbosity_error()
        self.model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(name)
        self.processor: Any = transformers.WhisperProcessor.from_pretrained(name, language="en", task="transcribe")
        self.searches = {"greedy": {"beam_size": 1}, "beam": {"beam_size": 5}}
        self.batch_sizes = (1, 4, 16)

    def features(self, rows: list[Row]) -> Any:
        recordings = [soundfile.read(row["source"], dtype="float32")[0] for row in rows]
        return self.processor(recordings, sampling_rate=16000, return_tensors="pt").input_features

    def transcribe(self, rows: list[Row], search: Search, batch_size: int) -> list[str]:
        texts = []
        for start in range(0, len(rows), batch_size):
            features = self.features(rows[start : start + batch_size])
            ids = self.model.generate(features, language="en", task="transcribe", num_beams=search["beam_size"])
            texts += self.processor.batch_decode(ids, skip_special_tokens=True)
        return [text.strip() for text in texts]

    def token_scores(self, row: Row, text: str, search: Search) -> list[tuple[int, float]]:
        ids, prompt = self.processor.tokenizer(f" {text}").input_ids, len(self.processor.tokenizer.prefix_tokens)
        scores = self.model(self.features([row]), decoder_input_ids=torch.tensor([ids])).logits[0].log_softmax(1)
        return [(ids[place], float(scores[place - 1, ids[place]])) for place in range(prompt, len(ids))]

    def total(self, scores: list[float]) -> float:
        return sum(scores) / len(scores)


class Funasr(Peer):
    """The model in an output folder of etude-asr."""

    copies = 4

    def __init__(self, folder: Path) -> None:
        weights = str(folder / "model.pt.recommended")
        options = {"device": "cpu", "ncpu": torch.get_num_threads(), "disable_update": True, "disable_pbar": True}
        self.auto = AutoModel(model=str(folder), init_param=weights, **options)
        self.model = self.auto.model
        logging.disable(logging.INFO)  # or FunASR would spend its time on logging each search

    def generate(self, rows: list[Row], **options: float) -> list[str]:
        results = self.auto.generate([row["source"] for row in rows], output_dir=None, **options)
        texts = {result["key"]: result["text"].strip() for result in results}  # one with no tokens is left out
        return [texts.get(Path(row["source"]).stem, "") for row in rows]

    def encode(self, row: Row) -> Any:
        samples = torch.from_numpy(soundfile.read(row["source"], dtype="float32")[0])
        return self.model.encode(*self.auto.kwargs["frontend"](samples[None], [len(samples)]))

    def ids_of(self, text: str) -> list[int]:
        return [*self.auto.kwargs["tokenizer"].tokens2ids(plain_words(text).split()), self.model.eos]


class Paraformer(Funasr):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.searches = {"greedy": {}}
        self.batch_sizes = (1, 16, 64)

    def transcribe(self, rows: list[Row], search: Search, batch_size: int) -> list[str]:
        return self.generate(rows, batch_size=batch_size)

    def token_scores(self, row: Row, text: str, search: Search) -> list[tuple[int, float]]:
        states, frames = self.encode(row)
        queries, counts = self.model.calc_predictor(states, frames)[:2]
        scores = self.model.cal_decoder_with_predictor(states, frames, queries, counts.round().long())[0][0]
        return [(token, float(each[token])) for token, each in zip(self.ids_of(text), scores, strict=False)]

    def margin(self, row: Row, own: str, other: str, search: Search) -> float:
        """Another count of tokens is as near as the predictor's sum is to a whole number."""
        total = float(self.model.calc_predictor(*self.encode(row))[2].sum())
        return min(super().margin(row, own, other, search), abs(total - round(total)))


class Hybrid(Funasr):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.searches = {"greedy": {"beam_size": 1}, "beam": {"beam_size": 10, "ctc_weight": 0.5}}
        self.batch_sizes = (1,)  # with any other, AutoModel decodes with the CTC head alone

    def transcribe(self, rows: list[Row], search: Search, batch_size: int) -> list[str]:
        self.model.beam_search = None  # FunASR keeps the search that it made first
        # With a beam of one, CTC would only rescore the decoder's best token, so FunASR is spared that work.
        return self.generate(rows, beam_size=search["beam_size"], decoding_ctc_weight=search.get("ctc_weight", 0.0))

    def token_scores(self, row: Row, text: str, search: Search) -> list[tuple[int, float]]:
        states, ids = self.encode(row)[0][0], torch.tensor([self.model.sos, *self.ids_of(text)])
        ctc, weight, scores = CTCPrefixScorer(self.model.ctc, self.model.eos), search.get("ctc_weight", 0.0), []
        prefix, cache = ctc.init_state(states), None
        for place, token in enumerate(ids.tolist()[1:], 1):
            attention, cache = self.model.decoder.score(ids[:place], cache, states)
            aligned, prefixes = ctc.score_partial(ids[:place], ids[place, None], prefix, states)
            prefix = ctc.select_state(prefixes, 0)
            scores.append((token, (1 - weight) * float(attention[token]) + weight * float(aligned[0])))
        return scores
