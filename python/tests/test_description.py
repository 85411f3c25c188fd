"""A description is checked against its model. tests/asr/described_test.cpp trains and decodes described models."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional
from transformers import Speech2TextFeatureExtractor

from etude_export import Description, ExportError, attention_decoder, export, frontends, tokenizers, toolkits
from etude_export.archive import Archive
from etude_export.described import describe as completed
from etude_export.description import Inputs
from etude_export.steps import Graph
from etude_export.trained_scores import check_trained_scores
from own_models import Hybrid, describe
from small_modules import run_from_manual

LETTERS = tokenizers.characters([*"abcde ", "<end>", "<blank>"])


def test_the_manuals_example(tmp_path: Path) -> None:
    run_from_manual("description = Description(", tmp_path)
    assert Archive.read(tmp_path / "own.pt2").metadata["description"]["alignment"]["first_frames"] == 11


def test_the_frames_for_a_step_are_measured() -> None:
    model = Hybrid(8)
    stored = completed(model, describe(model, LETTERS), None, {}).json
    assert (stored["alignment"]["first_frames"], stored["alignment"]["stride"]) == (7, 4)
    assert (stored["model"], stored["vocab_size"], stored["blank_id"]) == ("Hybrid", 8, 7)


def test_further_inputs_follow_the_text() -> None:
    model = Hybrid(8)
    words = Inputs("words", ["words"], lambda batch, _: {"words": batch["text"][:1]})
    for batch in completed(model, describe(model, LETTERS, inputs=[words]), None, {}).batches:
        assert list(batch) == ["speech", "speech_lengths", "text", "text_lengths", "words"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: frontends.fbank(80.0), "n_mels is 80.0, but it must be a whole number"),  # type: ignore[arg-type]
        (lambda: frontends.fbank(window="hann"), "one of povey"),  # type: ignore[arg-type]
        (lambda: frontends.hugging_face("absent"), "Cannot read absent"),
        (lambda: frontends.hugging_face(Speech2TextFeatureExtractor()), "etude lacks Speech2TextFeatureExtractor"),
        (lambda: tokenizers.hugging_face(Speech2TextFeatureExtractor()), "such as tokenizers.sentencepiece"),
        (lambda: tokenizers.characters("aba"), "without a repeated token"),
        (lambda: tokenizers.characters("abc", space="|"), "space is '|', but it must be one of the tokens"),
        (lambda: tokenizers.funasr("abc"), "unknown is '<unk>'"),
        (lambda: tokenizers.sentencepiece(__file__), "is not a SentencePiece model"),
        (lambda: Description("fbank", LETTERS), "from etude_export.frontends"),  # type: ignore[arg-type]
        (lambda: Description(frontends.fbank(), LETTERS, suffix_ids=[8]), "from 0 to 7"),
        (
            lambda: Description(
                frontends.fbank(),
                LETTERS,
                prefix_ids=[6],
                decoder=attention_decoder(Hybrid.encode, Hybrid.decode, start_id=6, end_id=6),
            ),
            "would start from that token twice",
        ),
        (lambda: toolkits.Transformers(object()), "must be a dict"),  # type: ignore[arg-type]
    ],
)
def test_a_bad_field_is_refused_by_name(make: Callable[[], Any], message: str) -> None:
    with pytest.raises(ExportError) as raised:
        make()
    assert message in str(raised.value)


def test_other_files_neither_replace_the_tokens_nor_leave_a_toolkit_without_its_config() -> None:
    model = Hybrid(8)
    with pytest.raises(ExportError, match=r"packs a tokens\.json of its own"):
        completed(model, describe(model, LETTERS), None, {"tokens.json": b"[]"})
    description = describe(model, LETTERS, toolkit=toolkits.Transformers({"width": 2, "hf_token": "a"}))
    with pytest.raises(ExportError, match=r"from_pretrained needs config\.json"):
        completed(model, description, None, {})
    assert completed(model, description, None, {"config.json": b"{}"}).json["config"] == {"width": 2}


def hears_padding(model: Hybrid, states: Tensor, steps: Tensor, tokens: Tensor) -> Tensor:
    return model.decode(states, torch.full_like(steps, states.size(1)), tokens)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blank_id": 0, "decoder": None}, "Pass blank_id=7"),
        ({"vocab_size": 9}, "scores for 8 tokens"),
        ({"ctc": lambda model, x, n: model.ctc(x, n)[0]}, r"Return the scores as \[batch, steps, tokens\]"),
        ({"ctc": lambda model, x, n: model.ctc(x.transpose(1, 2), n)}, "ctc fails in plain PyTorch"),
        ({"decoder": attention_decoder(Hybrid.encode, hears_padding, start_id=6, end_id=6)}, "own inference"),
        ({"decoder": attention_decoder(Hybrid.encode, Hybrid.decode, start_id=5, end_id=6)}, "not compute the scores"),
        ({"pad_id": -100}, "`text` is padded with -100"),
    ],
)
def test_a_description_that_does_not_fit_its_model_is_refused(
    changes: dict[str, Any], message: str, tmp_path: Path
) -> None:
    model = Hybrid(8)
    with pytest.raises(ExportError, match=message):
        export(model, tmp_path / "m.pt2", description=describe(model, LETTERS, **changes))
    assert not list(tmp_path.iterdir())


def as_transformers_does(model: Hybrid, speech: Tensor, lengths: Tensor, text: Tensor, _: Tensor) -> Tensor:
    """`text` is the labels, and has to hold the end token."""
    logits = model.decode(*model.encode(speech, lengths), functional.pad(text[:, :-1], (1, 0), value=model.end))
    return functional.cross_entropy(logits.transpose(1, 2), text, label_smoothing=0.3)


def unshifted(model: Hybrid, speech: Tensor, lengths: Tensor, text: Tensor, _: Tensor) -> Tensor:
    tokens = functional.pad(text, (1, 0), value=model.end)
    return functional.cross_entropy(model.decode(*model.encode(speech, lengths), tokens).transpose(1, 2), tokens)


def only_regularising_the_end(model: Hybrid, speech: Tensor, lengths: Tensor, text: Tensor, _: Tensor) -> Tensor:
    logits = model.decode(*model.encode(speech, lengths), functional.pad(text, (1, 0), value=model.end))
    return functional.cross_entropy(logits[:, :-1].transpose(1, 2), text) + logits.logsumexp(2).square().mean()


def normalising(model: Hybrid, speech: Tensor, *others: Tensor) -> Tensor:
    return as_transformers_does(model, speech - speech.mean(1, keepdim=True), *others)


def sometimes_normalising(*arguments: Any) -> Tensor:
    return (normalising if torch.rand(()) < 0.7 else as_transformers_does)(*arguments)


def draws_in_vain(*arguments: Any) -> Tensor:
    torch.rand(())
    return normalising(*arguments)


def with_loss(loss_of: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """`loss_of` takes the logits as [batch, vocabulary, places], and the labels."""

    def step(model: Hybrid, speech: Tensor, lengths: Tensor, text: Tensor, _: Tensor) -> Tensor:
        logits = model.decode(*model.encode(speech, lengths), functional.pad(text, (1, 0), value=model.end))
        return loss_of(logits.transpose(1, 2), functional.pad(text, (0, 1), value=model.end))

    return step


def distilled(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels) + 2 * functional.cross_entropy(logits, torch.zeros_like(labels))


def place_by_place(model: Hybrid, speech: Tensor, lengths: Tensor, text: Tensor, _: Tensor) -> Tensor:
    encoded, tokens = model.encode(speech, lengths), functional.pad(text, (1, 1), value=model.end)
    logits = (model.decode(*encoded, tokens[:, :end])[:, -1] for end in range(1, tokens.size(1)))
    return torch.stack(list(map(functional.cross_entropy, logits, tokens.T[1:]))).sum()


def with_accuracy(model: Hybrid, *inputs: Tensor) -> dict[str, Any]:
    accuracy = torch.no_grad()(with_loss(lambda logits, labels: (logits.argmax(1) == labels).float().mean()))
    return {"accuracy": accuracy(model, *inputs), **model(*inputs)}


def decoding_with(change: Callable[[Tensor], Tensor], start_id: int = 6) -> dict[str, Any]:
    return {
        "decoder": attention_decoder(Hybrid.encode, lambda *x: change(Hybrid.decode(*x)), start_id=start_id, end_id=6)
    }


def without_blank(logits: Tensor) -> Tensor:
    return logits.index_fill(2, torch.tensor(7), -torch.inf)


def halved_in_place(model: Hybrid, speech: Tensor, lengths: Tensor, text: Tensor, _: Tensor) -> Tensor:
    logits = model.decode(*model.encode(speech, lengths), functional.pad(text, (1, 0), value=model.end)).flatten(0, 1)
    logits.div_(2)
    return functional.cross_entropy(logits, functional.pad(text, (0, 1), value=model.end).flatten())


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (Hybrid.forward, {}, None),
        (Hybrid.forward, {"prefix_ids": [1, 3]}, None),
        (as_transformers_does, {"suffix_ids": [6]}, None),
        (sometimes_normalising, {"suffix_ids": [6]}, None),
        (as_transformers_does, {"suffix_ids": [5, 6]}, None),
        (with_loss(distilled), {}, None),
        (with_loss(lambda logits, labels: functional.cross_entropy(logits, labels, ignore_index=1)), {}, None),
        (place_by_place, {}, None),
        (with_accuracy, {}, None),
        (torch.no_grad()(Hybrid.forward), {}, None),
        (halved_in_place, decoding_with(lambda logits: logits / 2), None),
        (Hybrid.forward, decoding_with(lambda logits: logits[..., :7]), None),
        (Hybrid.forward, decoding_with(without_blank), None),
        (Hybrid.forward, decoding_with(without_blank, start_id=1), "not compute the scores"),
        (draws_in_vain, {"suffix_ids": [6]}, "not compute the scores"),
        (as_transformers_does, {}, r"towards nothing, and not towards the end token 6.*\nPass suffix_ids=\[6\]"),
        (sometimes_normalising, {}, "towards nothing"),
        (as_transformers_does, {"suffix_ids": [5]}, "towards nothing"),
        (with_loss(lambda x, y: functional.cross_entropy(x, y.clamp_max(5))), {}, "towards 5, and not towards the end"),
        (lambda model, speech, lengths, text, _: text.view(-1, 5), {}, "has to take transcripts of any length"),
        (only_regularising_the_end, {}, "towards nothing"),
        (unshifted, {}, r"For the tokens \[4, 5, 0\], the step trains the decoder's scores towards \[6, 4, 5\]"),
        (normalising, {"suffix_ids": [6]}, "Make `encode` treat the speech as the step does"),
    ],
)
def test_a_decoder_has_to_search_over_what_the_step_trains(
    step: Callable[..., Any], changes: dict[str, Any], message: str | None
) -> None:
    torch.manual_seed(0)
    model = Hybrid(8)
    model.output.bias.data[model.end] = 9  # so sure of the end that a smoothed label lowers its score
    described = completed(model, describe(model, LETTERS, **changes), None, {})
    assert described.decoder is not None
    graph = Graph("eval", model, step, False, False, tuple(described.batches[0]))
    with pytest.raises(ExportError, match=message) if message else contextlib.nullcontext():
        check_trained_scores(graph, described.description, described.decoder, described.batches[0], rounding=0)


def test_the_step_alone_may_run_under_autocast(tmp_path: Path) -> None:
    def step(model: Hybrid, speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            states, steps = model.encode(speech, speech_lengths)
        logits = model.decode(states.float(), steps, functional.pad(text.clamp_min(0), (1, 0), value=model.end))
        labels = functional.pad(text, (0, 1), value=-1).scatter(1, text_lengths[:, None], model.end)
        return functional.cross_entropy(logits.transpose(1, 2), labels, ignore_index=-1)

    torch.manual_seed(0)
    model = Hybrid(8)
    export(model, tmp_path / "m.pt2", step=step, description=describe(model, LETTERS, ctc=None))
