"""Base models for the ONNX checks, and each toolkit's own way to export them. Paths are in the work folder."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

import funasr_models
import funasr_onnx
import numpy as np
import runs
import sherpa_onnx
import torch
import transformers
from funasr import AutoModel
from funasr.frontends.wav_frontend import WavFrontend
from omegaconf import OmegaConf

Samples: TypeAlias = np.typing.NDArray[np.float32]
Decoder = Callable[[Samples], str]

FEW_UPDATES = {
    "train_data_set_list": "data/few.jsonl",
    "valid_data_set_list": "data/few.jsonl",
    "scheduler": "warmuplr",
    "scheduler_conf": {"warmup_steps": 2},
    "train_conf": {"max_epoch": 1, "keep_nbest_models": 1, "avg_nbest_model": 1, "avg_keep_nbest_models_type": "loss"},
}


class Family(ABC):
    """Making one writes its base model, and recipe.yaml for etude-asr."""

    export_arguments: tuple[str, ...]
    exporters: tuple[str, ...] = ("torchscript", "dynamo")

    @abstractmethod
    def export(self, folder: Path, trained: bool, dynamo: bool) -> None:
        """Writes model.onnx, and model_quant.onnx if the toolkit has a quantization of its own."""

    @abstractmethod
    def inputs(self, samples: Samples) -> list[Any]: ...

    def metadata(self) -> dict[str, Any]:
        """What sherpa-onnx reads from the file."""
        return {}

    def decoders(self, model: Path) -> dict[str, Decoder]:
        return {}


def write_tokens(tokens: list[str]) -> None:
    Path("tokens.txt").write_text("".join(f"{token} {number}\n" for number, token in enumerate(tokens)))


def with_sherpa(recognizer: Any, samples: Samples) -> str:
    stream = recognizer.create_stream()
    stream.accept_waveform(16000, samples)
    recognizer.decode_stream(stream)
    return stream.result.text


class FunAsr(Family):
    """An untrained model, so the exporters merge its norms' equal weights."""

    export_arguments = ("funasr", "recipe.yaml", "model.pt2", "++init_param=base.pt")

    def __init__(self, name: str, real_sizes: bool) -> None:
        self.is_paraformer = name == "paraformer"
        # At a higher rate, a few updates teach CTC only its blank, and there would be no transcripts to compare.
        changes: dict[str, Any] = {"frontend_conf": {"n_mels": 80}, "optim_conf": {"lr": 3e-6 if real_sizes else 1e-4}}
        if real_sizes:
            changes["encoder_conf"] = {"output_size": 512, "linear_units": 2048, "num_blocks": 50}
        if real_sizes and self.is_paraformer:
            changes["decoder_conf"] = {"linear_units": 2048, "num_blocks": 16, "att_layer_num": 16, "kernel_size": 11}
            changes["predictor_conf"] = {"idim": 512}
        elif real_sizes:
            changes["encoder_conf"]["tp_blocks"] = 20
        if self.is_paraformer:
            self.exporters = ("torchscript",)  # torch.export cannot trace FunASR's predictor
        self.config = OmegaConf.merge(OmegaConf.load(runs.CONFIGS / f"an4_{name}.yaml"), FEW_UPDATES, changes)
        OmegaConf.save(self.config, "recipe.yaml")
        rows = runs.rows_of("train")
        funasr_models.write_cmvn(runs.rows_of("few"), WavFrontend(**{**self.config.frontend_conf, "cmvn_file": None}))
        (funasr_models.write_words if self.is_paraformer else funasr_models.write_pieces)(rows)
        self.frontend = WavFrontend(**self.config.frontend_conf)
        base = self.load(None)
        torch.save({"state_dict": base.model.state_dict()}, "base.pt")
        if self.is_paraformer:
            self.tokens = json.loads(Path("data/tokens.json").read_text())
        else:
            pieces = base.kwargs["tokenizer"].sp
            self.tokens = [pieces.id_to_piece(number) for number in range(pieces.vocab_size())]
        write_tokens(self.tokens)

    def load(self, weights: str | None) -> Any:
        settings: Any = OmegaConf.to_container(self.config)
        return AutoModel(**settings, init_param=weights, device="cpu", disable_update=True, disable_log=True)

    def export(self, folder: Path, trained: bool, dynamo: bool) -> None:
        model = self.load("exp/model.pt.recommended" if trained else "base.pt")
        with mock.patch("torch.onnx.export", partial(torch.onnx.export, dynamo=dynamo)):
            model.export(type="onnx", quantize=not dynamo, opset_version=18 if dynamo else 14, output_dir=str(folder))

    def inputs(self, samples: Samples) -> list[Any]:
        features, lengths = self.frontend(torch.from_numpy(samples)[None], [len(samples)])
        english_without_itn = [] if self.is_paraformer else [np.array([4], np.int32), np.array([15], np.int32)]
        return [features.numpy(), lengths.int().numpy(), *english_without_itn]

    def metadata(self) -> dict[str, Any]:
        shift, scale = (",".join(map(str, row.tolist())) for row in self.frontend.cmvn)
        shared = {
            "lfr_window_size": 7,
            "lfr_window_shift": 6,
            "neg_mean": shift,
            "inv_stddev": scale,
            "vocab_size": len(self.tokens),
        }
        if self.is_paraformer:
            return shared | {"model_type": "paraformer"}
        languages = {"lang_auto": 0, "lang_zh": 3, "lang_en": 4, "lang_yue": 7, "lang_ja": 11, "lang_ko": 12}
        return (
            shared
            | languages
            | {"model_type": "sense_voice_ctc", "normalize_samples": 0, "with_itn": 14, "without_itn": 15}
        )

    def decoders(self, model: Path) -> dict[str, Decoder]:
        folder = model.parent
        config = self.config.copy()
        del config.frontend_conf["cmvn_file"]  # as in a published folder: funasr-onnx passes that argument itself
        OmegaConf.save(config, folder / "config.yaml")
        shutil.copy("data/am.mvn", folder)
        if self.is_paraformer:
            shutil.copy("data/tokens.json", folder)
            sherpa = sherpa_onnx.OfflineRecognizer.from_paraformer(str(model), "tokens.txt")
            funasr = funasr_onnx.Paraformer(folder, intra_op_num_threads=1)
        else:
            shutil.copy("data/bpe.model", folder / "chn_jpn_yue_eng_ko_spectok.bpe.model")
            sherpa = sherpa_onnx.OfflineRecognizer.from_sense_voice(str(model), "tokens.txt")
            funasr = funasr_onnx.SenseVoiceSmall(folder, intra_op_num_threads=1)

        def with_funasr(samples: Samples) -> str:
            return "".join(result["preds"][0] if self.is_paraformer else result for result in funasr(samples))

        return {"sherpa-onnx": partial(with_sherpa, sherpa), "funasr-onnx": with_funasr}


class Scores(torch.nn.Module):
    """A model of transformers that takes its inputs by position, and gives only the logits."""

    def __init__(self, model: torch.nn.Module, names: tuple[str, ...], **fixed: Any) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed).logits


def write_recipe(rate: float) -> None:
    batches = {"dataset_conf": {"batch_type": "example", "batch_size": 2}}
    OmegaConf.save(FEW_UPDATES | batches | {"optim": "adamw", "optim_conf": {"lr": rate}}, "recipe.yaml")


class Wav2Vec2(Family):
    export_arguments = ("wav2vec2", "base", "model.pt2")

    def __init__(self, real_sizes: bool) -> None:
        source = "facebook/wav2vec2-base-960h"
        if real_sizes:
            model = transformers.Wav2Vec2ForCTC.from_pretrained(source)
        else:
            sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
            kernels = {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
            torch.manual_seed(0)
            model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config.from_pretrained(source, **sizes, **kernels))
            # The dynamo exporter drops a convolution's bias of zeros, and then the trained bias has no place.
            torch.nn.init.normal_(model.wav2vec2.encoder.pos_conv_embed.conv.bias, std=0.02)
        self.processor = transformers.Wav2Vec2Processor.from_pretrained(source)
        for part in (model, self.processor):
            part.save_pretrained("base")
        self.tokens = self.processor.tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
        write_tokens(self.tokens)
        write_recipe(1e-5 if real_sizes else 1e-4)
        rows = [row | {"target": row["target"].upper()} for row in runs.rows_of("few")]
        Path("data/few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def export(self, folder: Path, trained: bool, dynamo: bool) -> None:
        model = Scores(transformers.Wav2Vec2ForCTC.from_pretrained("exp" if trained else "base"), ("input_values",))
        free: dict[str, Any] = {"dynamic_axes": {"samples": {1: "time"}}}
        if dynamo:
            free = {"dynamic_shapes": {"inputs": ({1: torch.export.Dim.DYNAMIC},)}}
        example = (torch.randn(1, 16000),)
        torch.onnx.export(
            model.eval(), example, folder / "model.onnx", input_names=["samples"], dynamo=dynamo, verbose=False, **free
        )

    def inputs(self, samples: Samples) -> list[Any]:
        return [self.processor(samples, sampling_rate=16000, return_tensors="np").input_values]

    def metadata(self) -> dict[str, Any]:
        return {"model_type": "omnilingual-asr", "vocab_size": len(self.tokens)}

    def decoders(self, model: Path) -> dict[str, Decoder]:
        # Omnilingual ASR is a wav2vec2 with a CTC head, so its recognizer takes any such model.
        sherpa = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(str(model), "tokens.txt")
        return {"sherpa-onnx": partial(with_sherpa, sherpa)}


class Whisper(Family):
    """Trained with LoRA, which peft merges for the fresh export."""

    export_arguments = ("whisper", "base", "model.pt2", "--language", "en", "--lora-rank", "4")

    def __init__(self, real_sizes: bool) -> None:
        source = "openai/whisper-tiny"
        model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
        if not real_sizes:
            sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
            config = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
            torch.manual_seed(0)
            tiny = type(model)(transformers.WhisperConfig.from_pretrained(source, d_model=16, **config))
            tiny.generation_config, model = model.generation_config, tiny
        self.processor = transformers.WhisperProcessor.from_pretrained(source)
        for part in (model, self.processor):
            part.save_pretrained("base")
        write_recipe(1e-3 if real_sizes else 1e-1)

    def export(self, folder: Path, trained: bool, dynamo: bool) -> None:
        import peft

        whisper = transformers.WhisperForConditionalGeneration.from_pretrained("base")
        if trained:
            whisper = peft.PeftModel.from_pretrained(whisper, "exp").merge_and_unload()
        # With a mask given, transformers takes no path that the TorchScript exporter lacks.
        mask = torch.full((1, 1, 4, 4), -1e4).triu(1)
        model = Scores(whisper, ("input_features", "decoder_input_ids"), use_cache=False, decoder_attention_mask=mask)
        example = tuple(map(torch.from_numpy, self.inputs(np.zeros(16000, np.float32))))
        torch.onnx.export(model.eval(), example, folder / "model.onnx", dynamo=dynamo, verbose=False)

    def inputs(self, samples: Samples) -> list[Any]:
        prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        features = self.processor(samples, sampling_rate=16000, return_tensors="np").input_features
        return [features, np.array([self.processor.tokenizer.convert_tokens_to_ids(prompt)])]


def make(name: str, real_sizes: bool) -> Family:
    if name in ("paraformer", "sensevoice"):
        return FunAsr(name, real_sizes)
    return Wav2Vec2(real_sizes) if name == "wav2vec2" else Whisper(real_sizes)
