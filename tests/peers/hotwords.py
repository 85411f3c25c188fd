"""The exact distribution of FunASR's hotwords, from running its data set once for each way that its draws can fall."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from funasr.datasets.audio_datasets import datasets

FIRST_TOKEN, NO_BIAS = 10, 5


class Draws:
    """Stands in for the module `random`. It takes the given choices, and after them the first of each draw."""

    def __init__(self, choices: list[int]) -> None:
        self.choices = choices
        self.chances: list[list[float]] = []

    def _choose(self, chances: list[float]) -> int:
        self.chances.append(chances)
        self.choices += [0] * (len(self.chances) - len(self.choices))
        return self.choices[len(self.chances) - 1]

    def random(self) -> "Draws":
        return self

    def __lt__(self, rate: float) -> bool:
        return self._choose([rate, 1 - rate]) == 0

    def randint(self, low: int, high: int) -> int:
        count = int(high) - int(low) + 1
        return int(low) + self._choose([1 / count] * count)


def outcomes(function: Callable[[], Any]) -> Iterator[tuple[Any, float]]:
    choices: list[int] = []
    while True:
        draws = Draws(choices)
        with mock.patch.object(datasets, "random", draws):
            result = function()
        yield result, math.prod(chances[choice] for chances, choice in zip(draws.chances, choices, strict=True))
        while choices and choices[-1] == len(draws.chances[len(choices) - 1]) - 1:
            choices.pop()
        if not choices:
            return
        choices[-1] += 1


def distribution(length: int) -> list[tuple[tuple[int, ...], float]]:
    """For a transcript of rising tokens: its labels, followed by each hotword's first token and length."""
    dataset = object.__new__(datasets.AudioDatasetHotword)
    vars(dataset).update(
        index_ds=[{"source": "", "target": ""}],
        tokenizer=SimpleNamespace(encode=lambda _: list(range(FIRST_TOKEN, FIRST_TOKEN + length))),
        **{"seaco_id": NO_BIAS, "int_pad_value": -1, "float_pad_value": 0.0},
        **dict.fromkeys(["preprocessor_speech", "preprocessor_text", "frontend", "fs", "data_type"]),
    )
    chances: dict[tuple[int, ...], float] = Counter()
    features = torch.zeros(1, 1, 1), torch.ones(1)
    with mock.patch.multiple(
        datasets, load_audio_text_image_video=lambda *_, **__: None, extract_fbank=lambda *_, **__: features
    ):
        for batch, chance in outcomes(lambda: dataset.collator([dataset[0]])):
            words = torch.stack([batch["hotword_pad"][:, 0], batch["hotword_lengths"]], 1)
            assert words[-1].tolist() == [1, 1]
            chances[(*batch["seaco_label_pad"][0].tolist(), *words[:-1].flatten().tolist())] += chance
    return list(chances.items())


def hotword_cases() -> list[dict[str, Any]]:
    """Two hotwords need 13 tokens, and the first of them reaches its greatest length with 16."""
    return [{"length": length, "outcomes": distribution(length)} for length in (1, 2, 3, 12, 13, 18)]
