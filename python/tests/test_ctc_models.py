"""Hugging Face's CTC models. scripts/ctc_models.py exports, trains and decodes each of them."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import torch
from torch.testing import assert_close

import tiny_ctc_models
from etude_export import ExportError
from etude_export.archive import Archive
from etude_export.batches import fresh
from etude_export.draws import from_torch
from etude_export.families import ctc, huggingface
from etude_export.families.piece_tokenizer import from_pieces
from etude_export.graph_branches import random_ways
from etude_export.stand_ins import Patcher


@pytest.mark.parametrize("name", ["wav2vec2_adapter", "conformer_rotary", "sew", "sew_d", "bert", "omniasr"])
def test_the_stand_ins_give_the_models_loss(name: str, tmp_path: Path) -> None:
    loaded = ctc.load(str(tiny_ctc_models.write(name, tmp_path)))
    for seed, batch in enumerate(loaded.batches.examples()[:2]):
        torch.manual_seed(seed)
        with from_torch():
            expected = loaded.step(loaded.model.train(), **fresh(batch))
        torch.manual_seed(seed)
        with from_torch(), Patcher(loaded.model, loaded.stand_ins).applied():
            assert_close(loaded.step(loaded.model, **fresh(batch)), expected)


def test_a_model_exports_with_its_layer_drop_and_masks(tmp_path: Path) -> None:
    loaded = ctc.load(str(tiny_ctc_models.write("hubert", tmp_path)), ["num_hidden_layers=1"])
    loaded.export(tmp_path / "m.pt2")
    training = Archive.read(tmp_path / "m.pt2").programs["model"]
    assert len(random_ways(training["graph_module"]["graph"])) == 2
    assert "etude.random_subset" in json.dumps(training)


@pytest.mark.parametrize(("name", "hears"), [("hubert", False), ("wavlm", True), ("unispeech", True)])
def test_whether_a_model_hears_padding_is_measured(name: str, hears: bool, tmp_path: Path) -> None:
    assert ctc.load(str(tiny_ctc_models.write(name, tmp_path))).description.hears_padding == hears


def test_a_vocabulary_for_each_language_gives_the_target_language(tmp_path: Path) -> None:
    tiny_ctc_models.write("hubert", tmp_path)
    english = json.loads((tmp_path / "vocab.json").read_text())
    (tmp_path / "vocab.json").write_text(json.dumps({"deu": {"<pad>": 0, "<unk>": 1}, "eng": english}))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Wav2Vec2CTCTokenizer", "target_lang": "eng"}')
    assert ctc.load(str(tmp_path)).description.tokenizer.size == len(english)


def test_an_override_reaches_the_encoders_config(tmp_path: Path) -> None:
    source = str(tiny_ctc_models.write("parakeet", tmp_path))
    assert ctc.load(source, ["encoder_config.layerdrop=0"]).model.get_submodule("encoder").layerdrop == 0
    with pytest.raises(ExportError, match=r"has no 'encoder_config\.layer_drop'"):
        ctc.load(source, ["encoder_config.layer_drop=0"])


@pytest.mark.parametrize("kind", ["Parakeet", "Lasr"])
def test_a_tokenizer_of_pieces_becomes_a_sentencepiece_model(kind: str, tmp_path: Path) -> None:
    tokenizer = tiny_ctc_models.tokenizer_for(kind, tmp_path)
    tokens = huggingface.tokens_of(tokenizer, len(tokenizer))
    model = sentencepiece.SentencePieceProcessor(model_proto=from_pieces(tokenizer, tokens).files["bpemodel"].content)
    for text in [*tiny_ctc_models.sentences(200, seed=1), "AxyB  C "]:
        ids = tokenizer(text, add_special_tokens=False).input_ids
        assert model.encode(text) == ids
        assert model.decode(ids) == tokenizer.decode(ids, group_tokens=False, skip_special_tokens=True)

    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(ExportError, match="into other tokens than the tokenizer does"):
        from_pieces(tokenizer, tokens)
