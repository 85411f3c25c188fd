"""The command line, and what it reads for each family. references.py exports one whole model of each."""

import json
from collections.abc import Callable
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tiny_llm
import tiny_models
from etude_export import ExportError
from etude_export.cli import main
from etude_export.families import ctc, ctc_stand_ins, funasr, whisper
from etude_export.families.speech import SpeechModel
from small_modules import read_json


def test_a_config_is_exported_with_its_overrides(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    config, output = tiny_models.write_funasr_config("paraformer", tmp_path), tmp_path / "out.pt2"
    overrides = ["++encoder_conf.num_blocks=1", "model_conf.sampling_ratio=0", "++specaug=SpecAug"]
    overrides += ["++specaug_conf={apply_time_warp: false, time_mask_width_range: 5}"]
    assert main(["funasr", str(config), str(output), *overrides]) == 0
    assert "speech [1.., 2.., 20]" in capsys.readouterr().out
    metadata = read_json(output, "extra/etude.json")
    assert metadata["inputs"] == ["speech", "speech_lengths", "text", "text_lengths"]
    stored = metadata["description"]
    assert (stored["model"], stored["vocab_size"], stored["input_size"], stored["pad_id"]) == ("Paraformer", 30, 20, -1)
    assert (stored["config"]["encoder_conf"]["num_blocks"], stored["config"]["specaug"]) == (1, "SpecAug")
    assert read_json(output, "extra/files/" + stored["files"]["tokenizer_conf.token_list"])[-1] == "<unk>"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model_conf.cr_ctc_weight=0.2", "model_conf.cr_ctc_weight is 0.2"),
        ("ctc_conf.ctc_type=warpctc", "add ++ctc_conf.ctc_type=builtin"),
        ("model_conf.ctc_weight=1.0", "keep model_conf.ctc_weight under 1"),
        ("cr_ctc_weight=0.2", "add ++cr_ctc_weight=0"),
        ("fp16=true", "add ++fp16=false"),
        ("model=UniASR", "model is UniASR, and the command covers"),
        ("encoder=Conformr", "encoder is Conformr, which FunASR lacks"),
        ("encoder_conf.depth=3", "unexpected keyword argument 'depth'"),
        ("encoder_conf=3", "encoder_conf must be a mapping"),
        ("frontend=null", "has no frontend"),
        ("tokenizer_conf.token_list=null", "Add ++tokenizer_conf.token_list=FILE"),
        ("frontend_conf.cmvn_file=absent.mvn", "Cannot read absent.mvn, which frontend_conf.cmvn_file names"),
        ("init_param=absent.pt", "init_param names absent.pt"),
        ("trust_remote_code=true", "runs no code from a model folder"),
        ("seed=[1", "with its overrides"),
    ],
)
def test_a_funasr_option_is_refused_by_name(
    override: str, message: str, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    config = tiny_models.write_funasr_config("conformer", tmp_path)
    assert main(["funasr", str(config), str(tmp_path / "out.pt2"), f"++{override}"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.pt2").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "Cannot read"), ("- a", "not a FunASR config"), ("a: 1", "no 'model'"), ("model: iic/x", "model=FOLDER")],
)
def test_a_file_that_is_no_whole_config_is_refused(text: str | None, message: str, tmp_path: Path) -> None:
    if text is not None:
        (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ExportError, match=message):
        funasr.load(tmp_path / "c.yaml")


def test_a_speech_llm_has_one_prompt(tmp_path: Path) -> None:
    (tmp_path / "llm.yaml").write_text(json.dumps(tiny_llm.config_of(tmp_path, "hf", tmp_path)))
    with pytest.raises(ExportError, match=r"prompt is 'Translate', but .* which is 'Write it down\.'"):
        funasr.load(tmp_path / "llm.yaml", ["prompt=Translate"])


def test_arguments_in_the_wrong_order_overwrite_nothing(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["funasr", "out.pt2", str(tmp_path / "config.yaml")]) == 1
    assert "comes second" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["funasr", "config.yaml", "out.pt2", "--seed=1"])


@pytest.mark.parametrize("with_index", [False, True])
def test_a_model_folder_gives_its_weights_and_files(with_index: bool, tmp_path: Path) -> None:
    trained = tiny_models.load("paraformer", tmp_path, ["seed=5"]).model.state_dict()
    torch.save({"state_dict": trained}, tmp_path / "model.pt")
    config = json.loads((tmp_path / "config.yaml").read_text()) | {"tokenizer_conf": {}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    if with_index:
        files = {"init_param": "model.pt", "config": "config.yaml", "tokenizer_conf": {"token_list": "tokens.json"}}
        (tmp_path / "configuration.json").write_text(json.dumps({"file_path_metas": files}))
    loaded = funasr.load(tmp_path)
    torch.testing.assert_close(loaded.model.state_dict(), trained, rtol=0, atol=0)
    assert loaded.files == {"tokens.json": (tmp_path / "tokens.json").read_bytes()}
    assert loaded.description.to_json()["folder"] == str(tmp_path)

    (tmp_path / "lora.yaml").write_text(f"model: {tmp_path}\nlora_only: true\nencoder_conf: {{lora_list: [q]}}")
    tuned = funasr.load(tmp_path / "lora.yaml").model.encoder
    assert {name[-6:] for name, value in tuned.named_parameters() if value.requires_grad} == {"lora_A", "lora_B"}


def test_seg_dict_comes_before_seg_dict_file(tmp_path: Path) -> None:
    for key in ("seg_dict", "seg_dict_file"):
        (tmp_path / key).write_text(f"{key} a")
    loaded = tiny_models.load(
        "paraformer", tmp_path, [f"tokenizer_conf.{key}={tmp_path / key}" for key in ("seg_dict", "seg_dict_file")]
    )
    assert loaded.files["seg_dict"] == b"seg_dict a"


def write_output_folder(loaded: SpeechModel, folder: Path) -> Path:
    """Follows the description as etude-asr does, after a change to every trained weight."""
    folder.mkdir()
    with torch.no_grad():
        for parameter in loaded.model.parameters():
            parameter += 0.1 * parameter.requires_grad
    state = loaded.model.state_dict()
    names = loaded.description.to_json()["weight_names"] or {name: name for name in state}
    weights = {saved: state[name] for name, saved in names.items()}
    safetensors.torch.save_file(weights, folder / loaded.description.to_json()["weights_file"], {"format": "pt"})
    for name, content in loaded.files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("family", ["whisper", "whisper_lora", "wav2vec2"])
def test_the_description_gives_a_folder_that_transformers_loads(family: str, tmp_path: Path) -> None:
    import transformers

    loaded = tiny_models.load(family, tmp_path)
    folder = write_output_folder(loaded, tmp_path / "tuned")
    kind = transformers.Wav2Vec2ForCTC if family == "wav2vec2" else transformers.WhisperForConditionalGeneration
    batch = loaded.batches.make(2, 40, 4, torch.Generator().manual_seed(0))
    expected = loaded.step(loaded.model.eval(), **batch)["loss"]
    torch.testing.assert_close(loaded.step(kind.from_pretrained(folder), **batch)["loss"], expected)
    tokenizer = transformers.AutoProcessor.from_pretrained(folder).tokenizer
    if family != "wav2vec2":
        marks = tokenizer.convert_ids_to_tokens([*loaded.description.prefix_ids, *loaded.description.suffix_ids])
        assert marks == ["<|en|>", "<|transcribe|>", "<|notimestamps|>", "<|endoftext|>"]


@pytest.mark.parametrize("masked", [False, True])
def test_wav2vec2s_stand_in(masked: bool, tmp_path: Path) -> None:
    model = tiny_models.load("wav2vec2", tmp_path, ["ctc_loss_reduction=" + ("sum" if masked else "mean")]).model
    samples, labels = torch.randn(2, 200), torch.tensor([[5, 0, 6, 6], [7, 5, -100, -100]])
    mask = (torch.arange(200) < torch.tensor([[200], [150]])).long() if masked else None
    expected = model(samples, attention_mask=mask, labels=labels).loss
    torch.testing.assert_close(
        ctc_stand_ins.with_padded_labels(type(model).forward)(model, samples, mask, labels).loss, expected
    )


def test_a_hugging_face_option_is_refused_by_name(tmp_path: Path) -> None:
    (tmp_path / "w").mkdir()
    speech, other = str(tiny_models.write_wav2vec2(tmp_path)), str(tiny_models.write_whisper(tmp_path / "w"))
    cases: list[tuple[Callable[[], SpeechModel], str]] = [
        (lambda: ctc.load(speech, ["layer_drop=0"]), "has no 'layer_drop'"),
        (lambda: ctc.load(speech, ["layerdrop=none"]), "'layerdrop' cannot be none"),
        (lambda: ctc.load(other), "is a whisper model"),
        (lambda: ctc.load(str(tmp_path / "absent")), "Cannot load the config of"),
        (lambda: whisper.load(other, language="yue"), "no language 'yue'. Give one of: en zh"),
        (lambda: whisper.load(other, language="elvish"), "no language 'elvish'"),
        (lambda: whisper.load(other, language="en", lora=whisper.Lora(targets=["query"])), "such as q_proj"),
    ]
    for load, message in cases:
        with pytest.raises(ExportError, match=message):
            load()
