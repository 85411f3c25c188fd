"""What an export takes from pretrained weights, and what it records of the model's input and prompt."""

import json
from pathlib import Path
from typing import Any

import pytest
import safetensors.torch
import torch
import transformers

import tiny_models
from etude_export import ExportError
from etude_export.families import ctc, funasr, whisper

PLAIN = ["layerdrop=0", "apply_spec_augment=false"]
CONDITIONED = {
    "encoder_conf": {"num_blocks": 2, "interctc_layer_idx": [1], "interctc_use_conditioning": True},
    "model_conf": {"interctc_weight": 0.4, "sos": None, "eos": None},
}


def edit_json(path: Path, changes: dict[str, Any]) -> None:
    settings = json.loads(path.read_text())
    for key, value in changes.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(settings))


def funasr_folder(family: str, folder: Path, changes: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Writes a trained model's folder, and gives its weights."""
    edit_json(tiny_models.write_funasr_config(family, folder), changes)
    trained = funasr.load(folder / "config.yaml", ["seed=5"]).model.state_dict()
    torch.save({"state_dict": trained}, folder / "model.pt")
    return trained


def test_funasr_weights_that_do_not_fit_are_refused_unless_the_user_allows_it(tmp_path: Path) -> None:
    trained = funasr_folder("paraformer", tmp_path, {"ignore_init_mismatch": True, "excludes": "encoder,ctc"})
    torch.testing.assert_close(funasr.load(tmp_path).model.state_dict(), trained, rtol=0, atol=0)
    wider, with_ctc = "encoder_conf.linear_units=32", "model_conf.ctc_weight=0.3"
    with pytest.raises(ExportError, match=r"is \[24, 16\] in the file and \[32, 16\].*\n.*\+\+excludes=encoder,"):
        funasr.load(tmp_path, [wider])
    with pytest.raises(ExportError, match=r"2 tensors would stay random: ctc\.ctc_lo\.weight is not in the file"):
        funasr.load(tmp_path / "config.yaml", [with_ctc, f"init_param={tmp_path / 'model.pt'}"])
    for allowed in ([wider, "ignore_init_mismatch=true"], [with_ctc, "excludes=ctc"]):
        state = funasr.load(tmp_path, allowed).model.state_dict()
        assert state["decoder.output_layer.weight"].equal(trained["decoder.output_layer.weight"])
    torch.save({"other": torch.zeros(1)}, tmp_path / "model.pt")
    with pytest.raises(ExportError, match="No tensor of"):
        funasr.load(tmp_path, ["ignore_init_mismatch=true"])


def test_funasr_layers_and_adapters_that_the_config_lacks_are_not_dropped(tmp_path: Path) -> None:
    lora = ["encoder_conf.lora_list=[q]"]
    funasr_folder("paraformer", tmp_path, {})
    with pytest.raises(ExportError, match=r"the model lacks, such as encoder\.encoders\.1\."):
        funasr.load(tmp_path, ["encoder_conf.num_blocks=2"])
    shallow = funasr.load(tmp_path, ["encoder_conf.num_blocks=2", "ignore_init_mismatch=true"])
    assert "62 of 62 tensors" in shallow.notes[0]
    tuned = funasr.load(tmp_path, lora).model.state_dict()
    torch.save(tuned, tmp_path / "model.pt")
    with pytest.raises(ExportError, match=r"the model lacks, such as .*lora_B"):
        funasr.load(tmp_path)
    torch.testing.assert_close(funasr.load(tmp_path, [*lora, "seed=9"]).model.state_dict(), tuned, rtol=0, atol=0)


def test_a_trained_models_config_starts_at_random_only_if_the_user_says_so(tmp_path: Path) -> None:
    funasr_folder("paraformer", tmp_path, {})
    with pytest.raises(ExportError, match=r"would start at random and not from .*model\.pt"):
        funasr.load(tmp_path / "config.yaml")
    assert "random" in funasr.load(tmp_path / "config.yaml", ["init_param=null"]).notes[0]


def test_an_adapter_goes_only_onto_an_unchanged_model_without_one(tmp_path: Path) -> None:
    folder = str(tiny_models.write_whisper(tmp_path))
    for override in ("excludes=model.decoder", "encoder_layers=1"):
        with pytest.raises(ExportError, match="saves only the adapter"):
            whisper.load(folder, [override], lora=whisper.Lora())
    whisper.load(folder, ["dropout=0"], lora=whisper.Lora()).model.save_pretrained(folder)
    with pytest.raises(ExportError, match="holds a LoRA adapter"):
        whisper.load(folder)


def test_a_wav2vec2_that_had_a_language_model_gives_a_processor_that_loads(tmp_path: Path) -> None:
    folder = tiny_models.write_wav2vec2(tmp_path)
    edit_json(folder / "tokenizer_config.json", {"processor_class": "Wav2Vec2ProcessorWithLM"})
    (tmp_path / "run").mkdir()
    for name, content in ctc.load(str(folder), PLAIN).files.items():
        (tmp_path / "run" / name).write_bytes(content)
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path / "run")) is transformers.Wav2Vec2Processor


def test_funasr_tokens_keep_their_rows_in_every_layer(tmp_path: Path) -> None:
    trained = funasr_folder("conformer", tmp_path, CONDITIONED)
    old = json.loads((tmp_path / "tokens.json").read_text())
    new = [old[0], "é", *reversed(old[4:]), *old[1:3], "語"]  # without old[3]
    (tmp_path / "more.json").write_text(json.dumps(new))
    loaded = funasr.load(tmp_path, [f"tokenizer_conf.token_list={tmp_path / 'more.json'}"])
    assert json.loads(loaded.files["tokens.json"]) == new
    assert "29 keep their weights, and 2 are new: 'é', '語'" in "".join(loaded.notes)
    assert loaded.description.to_json()["moved_ids"] == {"sos": new.index(old[-1]), "eos": new.index(old[-1])}
    assert loaded.model.eos == new.index(old[-1])
    changed = 0
    for name, tensor in loaded.model.state_dict().items():
        if tensor.shape == trained[name].shape:
            assert tensor.equal(trained[name])
            continue
        changed, dim = changed + 1, tensor.shape.index(len(new))
        for token in set(old) & set(new):
            assert tensor.select(dim, new.index(token)).equal(trained[name].select(dim, old.index(token)))
    assert changed == 6


@pytest.mark.parametrize("before_unknown", [False, True])
def test_a_list_of_tokens_that_has_grown_in_place(before_unknown: bool, tmp_path: Path) -> None:
    trained = funasr_folder("paraformer", tmp_path, {})["decoder.output_layer.weight"]
    old = json.loads((tmp_path / "tokens.json").read_text())
    new = [*old[:-1], "é", old[-1]] if before_unknown else [*old, "é"]
    (tmp_path / "tokens.json").write_text(json.dumps(new))
    grown = funasr.load(tmp_path).model.decoder.output_layer.weight
    assert grown[[new.index(token) for token in old]].equal(trained)


def test_wav2vec2s_letters_keep_their_rows(tmp_path: Path) -> None:
    folder = tiny_models.write_wav2vec2(tmp_path)
    trained = safetensors.torch.load_file(folder / "model.safetensors")["lm_head.weight"]
    old = json.loads((folder / "vocab.json").read_text())
    (tmp_path / "other").mkdir()
    (tmp_path / "other/vocab.json").write_text(json.dumps({"B": 0, "b": 1, "|": 2, "[UNK]": 3, "[PAD]": 4, "c": 5}))
    other = transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "other/vocab.json"), unk_token="[UNK]", pad_token="[PAD]")
    other.save_pretrained(tmp_path / "other")
    replaced = ctc.load(str(folder), PLAIN, tokens_from=str(tmp_path / "other"))
    assert replaced.model.lm_head.weight[[0, 2, 3, 4]].equal(trained[[old[t] for t in ("B", "|", "<unk>", "<pad>")]])
    assert replaced.model.lm_head.weight[5].equal(trained[old["C"]])
    assert "1 are new: 'b'" in "".join(replaced.notes)
    assert replaced.description.blank_id == 4

    (folder / "vocab.json").write_text(json.dumps(old | {"É": len(old)}))
    for overrides in (PLAIN, [*PLAIN, f"vocab_size={len(old) + 1}"]):
        grown = ctc.load(str(folder), overrides)
        assert grown.model.lm_head.weight[:-1].equal(trained)
        assert "1 are new: 'É'" in "".join(grown.notes)
        assert json.loads(grown.files["config.json"])["vocab_size"] == len(old) + 1
    assert not grown.model.wav2vec2.masked_spec_embed.requires_grad


def test_a_token_that_is_added_to_whisper_gets_a_row(tmp_path: Path) -> None:
    folder = str(tiny_models.write_whisper(tmp_path))
    trained = safetensors.torch.load_file(tmp_path / "model.safetensors")["model.decoder.embed_tokens.weight"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|yue|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    loaded = whisper.load(folder, language="Cantonese")
    assert loaded.model.proj_out.weight is loaded.model.model.decoder.embed_tokens.weight
    assert loaded.model.proj_out.weight[:-1].equal(trained)
    assert loaded.description.prefix_ids[0] == len(trained)


def test_hugging_face_weights_that_do_not_fit_are_refused_unless_the_user_allows_it(tmp_path: Path) -> None:
    folder = str(tiny_models.write_wav2vec2(tmp_path))
    trained = safetensors.torch.load_file(tmp_path / "model.safetensors")
    with pytest.raises(ExportError, match=r"layers\.1\..* is not in the file"):
        ctc.load(folder, [*PLAIN, "num_hidden_layers=2"])
    with pytest.raises(ExportError, match=r"is \[24\] in the file and \[32\] in the model"):
        ctc.load(folder, [*PLAIN, "intermediate_size=32"])
    ctc.load(folder, [*PLAIN, "intermediate_size=32", "ignore_init_mismatch=true"])
    fresh = ctc.load(folder, [*PLAIN, "num_hidden_layers=2", "excludes=wav2vec2.encoder.layers.1,lm_head"], seed=1)
    assert not fresh.model.lm_head.weight.equal(trained["lm_head.weight"])

    headless = {name: tensor for name, tensor in trained.items() if not name.startswith("lm_head")}
    safetensors.torch.save_file(headless, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ExportError, match=r"\+\+excludes=lm_head"):
        ctc.load(folder, PLAIN)
    edit_json(tmp_path / "config.json", {"architectures": ["Wav2Vec2ForPreTraining"]})
    assert "all are new" in "".join(ctc.load(folder, PLAIN).notes)


@pytest.mark.parametrize("layer", ["linear", "conv2d", "conv2d2", "conv2d6", "conv2d8", "wav2vec2"])
def test_the_recorded_frames_are_the_fewest_that_give_so_many_steps(layer: str, tmp_path: Path) -> None:
    overrides = [] if layer == "wav2vec2" else [f"encoder_conf.input_layer={layer}"]
    loaded = tiny_models.load("wav2vec2" if layer == "wav2vec2" else "transformer", tmp_path, overrides)
    ctc, alignment = loaded.description.ctc, loaded.description.alignment
    assert ctc is not None
    assert alignment is not None

    def steps_of(frames: int) -> int:
        speech = torch.randn(1, frames, loaded.batches.input_size)
        return int(ctc(loaded.model.eval(), speech, torch.tensor([frames]))["frames"])

    for steps in (4, 17):
        fewest = alignment.first_frames + (steps - 1) * alignment.stride
        assert (steps_of(fewest - 1), steps_of(fewest)) == (steps - 1, steps)


@pytest.mark.parametrize("language", ["zh", "Chinese", "MANDARIN", "<|zh|>", "zh-CN"])
def test_whispers_prompt_is_that_of_transformers(language: str, tmp_path: Path) -> None:
    folder = str(tiny_models.write_whisper(tmp_path))
    expected = transformers.WhisperTokenizer.from_pretrained(folder, language="zh", task="translate").prefix_tokens
    assert whisper.load(folder, language=language, task="translate").description.prefix_ids == expected[1:]


def test_an_english_only_whisper_has_no_language_in_its_prompt(tmp_path: Path) -> None:
    folder = str(tiny_models.write_whisper(tmp_path))
    expected = transformers.WhisperTokenizer.from_pretrained(folder).prefix_tokens
    edit_json(tmp_path / "generation_config.json", {"is_multilingual": False})
    edit_json(tmp_path / "tokenizer_config.json", {"language": "en", "task": "transcribe"})
    assert whisper.load(folder, language="English").description.prefix_ids == expected[1:]
    with pytest.raises(ExportError, match="only transcribes English"):
        whisper.load(folder, language="zh")
