"""A model's folder or config runs nothing, and its secrets stay out of the export."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import pytest
import torch

import tiny_models
from etude_export import ExportError
from etude_export.cli import main
from etude_export.families import ctc, funasr

SECRET = "hush0123456789"


def write_folder(folder: Path, changes: dict[str, Any], index: dict[str, Any] | None = None) -> Path:
    """A Paraformer's folder, with changes to its config. Its Python file leaves the file 'ran' if it is imported."""
    folder.mkdir()
    torch.save(tiny_models.load("paraformer", folder).model.state_dict(), folder / "model.pt")
    (folder / "config.yaml").write_text(json.dumps(json.loads((folder / "config.yaml").read_text()) | changes))
    (folder / "own_code.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    (folder / "requirements.txt").write_text("")
    if index is not None:
        files = {"config": "config.yaml", "init_param": "model.pt"} | index
        (folder / "configuration.json").write_text(json.dumps({"file_path_metas": files}))
    return folder


@pytest.mark.parametrize("index", [None, {"remote_code": "own_code.py"}])
def test_a_folder_runs_and_installs_nothing(index: Any, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    installed: list[str] = []
    monkeypatch.setattr("funasr.utils.install_model_requirements.install_requirements", installed.append)
    changes = {"trust_remote_code": True, "remote_code": str(tmp_path / "m" / "own_code.py"), "vad_model": "other"}
    folder = write_folder(tmp_path / "m", changes, index)
    with pytest.raises(ExportError, match=r"Add \+\+trust_remote_code=false"):
        funasr.load(folder)
    assert not changes.keys() & funasr.load(folder, ["trust_remote_code=false"]).description.to_json()["config"].keys()
    assert not (folder / "ran").exists()
    assert not installed


class LeavesAFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return Path.touch, (self.path,)


def test_weights_are_never_loaded_as_objects(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    folder = write_folder(tmp_path / "m", {})
    torch.save({"state_dict": {}, "more": LeavesAFile(folder / "ran")}, folder / "model.pt")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(ExportError, match="holds objects other than tensors"):
        funasr.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "index", "message"),
    [
        ({"model_conf": {"note": "${oc.env:PRIVATE}"}}, None, "model_conf.note .* calls a resolver"),
        ({"model_conf": {"note": "${${name}:PRIVATE}"}, "name": "oc.env"}, None, "calls a resolver"),
        ({"model_conf": {"note": "${other}"}, "other": "${oc.env:PRIVATE}"}, None, "calls a resolver"),
        ({"model_conf": {"note": "${sign}{oc.env:PRIVATE}"}, "sign": "$"}, None, "after its references"),
        ({"model_conf": {"note": "${hf_token}"}, "hf_token": SECRET}, None, "hf_token"),
        ({"tokenizer": "HuggingfaceTokenizer"}, None, "known to run and fetch nothing"),
        ({"encoder": "RWKVEncoder"}, None, "known to run and fetch nothing"),
        ({"model_conf": {"normalize": "Absent"}}, None, "normalize is Absent"),
        ({"tokenizer_conf": {"non_linguistic_symbols": "private"}}, None, "outside its folder"),
        ({}, {"tokenizer_conf": {"seg_dict": "../private"}}, "outside its folder"),
        ({"tokenizer_conf": {"seg_dict": ["a"], "seg_dict_file": "private"}}, None, "outside its folder"),
        ({"normalize": "GlobalMVN", "normalize_conf": {"stats_file": "private"}}, None, "outside its folder"),
        ({"model_conf": {"normalize": "GlobalMVN", "normalize_conf": {"stats_file": "private"}}}, None, "outside its"),
    ],
)
def test_a_folder_reaches_nothing_outside_itself(
    changes: dict[str, Any], index: Any, message: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("PRIVATE", SECRET)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_text(f"{SECRET} a")
    with pytest.raises(ExportError, match=message) as refusal:
        funasr.load(write_folder(tmp_path / "m", changes, index))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(("link", "target", "name"), [("seg_dict", "private", None), ("in", "a", "in/../private")])
def test_a_link_does_not_lead_out_of_a_folder(link: str, target: str, name: str | None, tmp_path: Path) -> None:
    (tmp_path / "a").mkdir()
    (tmp_path / "private").write_text(f"{SECRET} a")
    folder = write_folder(tmp_path / "m", {}, {"tokenizer_conf": {"seg_dict": name}} if name else None)
    (folder / link).symlink_to(tmp_path / target)
    with pytest.raises(ExportError, match="outside its folder"):
        funasr.load(folder)


def test_a_link_does_not_lead_out_of_a_hugging_face_folder(tmp_path: Path) -> None:
    (tmp_path / "private").write_text(SECRET)
    (tmp_path / "m").mkdir()
    (tiny_models.write_wav2vec2(tmp_path / "m") / "chat_template.jinja").symlink_to(tmp_path / "private")
    with pytest.raises(ExportError, match=r"chat_template\.jinja is a link"):
        ctc.load(str(tmp_path / "m"), ["layerdrop=0", "apply_spec_augment=false"])


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/0f"])
def test_the_links_of_the_hubs_cache_are_followed(store: str, tmp_path: Path) -> None:
    snapshots = tmp_path / "models--a--b" / "snapshots"
    for path in (snapshots, tmp_path / store):
        path.mkdir(parents=True)
    folder = write_folder(snapshots / "0123", {})
    for path in list(folder.iterdir()):
        path.symlink_to(path.rename(tmp_path / store / path.name))
    assert funasr.load(folder).files["tokens.json"] == (folder / "tokens.json").read_bytes()


def test_the_user_may_name_a_file_in_the_place_of_a_link(tmp_path: Path) -> None:
    (tmp_path / "words").write_text("a b")
    index = {"tokenizer_conf": {"token_list": "tokens.json", "seg_dict": "seg_dict"}}
    folder = write_folder(tmp_path / "m", {}, index)
    (folder / "seg_dict").symlink_to(tmp_path / "words")
    assert funasr.load(folder, [f"tokenizer_conf.seg_dict={folder / 'seg_dict'}"]).files["seg_dict"] == b"a b"


@pytest.mark.parametrize("reference", ["${account}", "${..account}", "${train_conf.wandb_team}"])
def test_a_folder_cannot_copy_what_the_user_has_not_shared(reference: str, tmp_path: Path) -> None:
    own = {"account": "none", "train_conf": {"wandb_team": "none"}, "seed": 1}
    folder = write_folder(tmp_path / "m", own | {"optim_conf": {"note": reference, "seed": "${seed}"}})
    overrides = [f"account={SECRET}", f"train_conf.wandb_team={SECRET}", "seed=5", "rate=0.5", "optim_conf.lr=${rate}"]
    assert funasr.load(folder, overrides).description.to_json()["config"]["optim_conf"] == {
        "note": "none",
        "seed": 5,
        "lr": 0.5,
    }


def test_a_folders_config_reaches_nothing_outside_when_it_is_named_itself(tmp_path: Path) -> None:
    (tmp_path / "words").write_text("a b")
    options = {"token_list": str(tmp_path / "m" / "tokens.json"), "seg_dict": str(tmp_path / "words")}
    config = write_folder(tmp_path / "m", {"tokenizer_conf": options}) / "config.yaml"
    with pytest.raises(ExportError, match=r"seg_dict, which is outside its folder"):
        funasr.load(config)
    overrides = [f"tokenizer_conf.seg_dict={tmp_path / 'words'}", "init_param=null"]
    assert funasr.load(config, overrides).files["seg_dict"] == b"a b"


def test_the_user_may_name_a_file_outside_the_folder(tmp_path: Path) -> None:
    (tmp_path / "words").write_text("a b")
    folder = write_folder(tmp_path / "m", {"tokenizer_conf": {"seg_dict": str(tmp_path / "words")}})
    assert funasr.load(folder, [f"tokenizer_conf.seg_dict={tmp_path / 'words'}"]).files["seg_dict"] == b"a b"


def test_an_export_has_the_model_and_its_training_and_no_secret(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HF_TOKEN", SECRET)
    path = tiny_models.write_funasr_config("transformer", tmp_path)
    config = json.loads(path.read_text())
    config |= dict.fromkeys(["HF_TOKEN", "WANDB_API_KEY", "token", "unheard_of", "output_dir"], SECRET)
    config |= {"home": "${oc.env:HOME}", "lsm_weight": 0.2, "dataset_conf": {"batch_type": "length", "a": SECRET}}
    config["model_conf"] |= {"aws_session_token": SECRET, "privateKey": SECRET, "hf_key": SECRET, "sym_blank": "<b>"}
    config["tokenizer_conf"] |= {"hub_login": SECRET}
    config["train_conf"] = {"max_epoch": "${seed}", "wandb_python": SECRET, "mirror": {"remote": SECRET}}
    config["train_conf"] |= {"wandb_team": "${home}", "best_model_criterion": [["valid", "acc", "max"]]}
    path.write_text(json.dumps(config))
    overrides = ["++seed=3", f"++train_conf.wandb_token=[{SECRET}"]
    assert main(["funasr", str(path), str(tmp_path / "out.pt2"), *overrides]) == 0
    with zipfile.ZipFile(tmp_path / "out.pt2") as archive:
        assert not [name for name in archive.namelist() if SECRET.encode() in archive.read(name)]
        kept = json.loads(archive.read("archive/extra/etude.json"))["description"]["config"]
    assert kept["model_conf"]["sym_blank"] == "<b>"
    assert kept["train_conf"] == {"max_epoch": 3, "best_model_criterion": [["valid", "acc", "max"]]}
    assert (kept["dataset_conf"], kept["lsm_weight"]) == ({"batch_type": "length"}, 0.2)


def test_a_message_quotes_no_secret(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    arguments = ["funasr", str(tiny_models.write_funasr_config("transformer", tmp_path)), str(tmp_path / "out.pt2")]
    assert main([*arguments, f"++train_conf={{wandb_token: {SECRET}"]) == 1
    for mistyped in ("--wandb_token=", "++train_conf.wandb_token:", "++wandb_token "):
        with pytest.raises(SystemExit):
            main([*arguments, mistyped + SECRET])
    assert SECRET not in capsys.readouterr().err


def test_etude_asr_inherits_the_classes_that_the_export_builds() -> None:
    header = (Path(__file__).parents[2] / "examples/asr/exported/allowed_keys.hpp").read_text()
    listed = re.findall(r'"(\w+)"', header.partition("kPlainClasses{")[2].partition("}")[0])
    assert set(listed) == {name for part in ("model", *funasr._PARTS) for name in funasr.plain_classes(part)}


def test_a_hugging_face_folder_passes_on_no_secret_and_names_no_kernel(tmp_path: Path) -> None:
    tiny_models.write_wav2vec2(tmp_path)
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        more = {"api_key": SECRET} | ({"attn_implementation": "some/kernel"} if name == "config.json" else {})
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | more))
    loaded = ctc.load(str(tmp_path), ["layerdrop=0", "apply_spec_augment=false"])
    assert SECRET not in str(loaded.description.to_json()) + str(loaded.files)
    assert json.loads(loaded.files["tokenizer_config.json"])["unk_token"] == "<unk>"
    assert loaded.model.config._attn_implementation == "sdpa"


def test_a_hugging_face_folder_chooses_no_quantizer(tmp_path: Path) -> None:
    path = tiny_models.write_wav2vec2(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "unheard_of"}}))
    with pytest.raises(ExportError, match="is quantized"):
        ctc.load(str(tmp_path), ["layerdrop=0", "apply_spec_augment=false"])
