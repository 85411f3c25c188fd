"""A tiny LLMASR: a folder of FunASR's Whisper, a Qwen2 with its tokenizer, and the config that names them."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

WIDTH = 16
DIMS = {"n_mels": 80, "n_audio_ctx": 1500, "n_audio_state": WIDTH, "n_audio_head": 2, "n_audio_layer": 1}
DIMS |= {"n_vocab": 8, "n_text_ctx": 4, "n_text_state": WIDTH, "n_text_head": 2, "n_text_layer": 1}


def write_whisper(folder: Path) -> Path:
    """Hugging Face's form of it."""
    sizes: dict[str, Any] = {"d_model": WIDTH, "vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 4 * WIDTH}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**sizes, decoder_start_token_id=1, init_std=0.2, begin_suppress_tokens=None)
    transformers.WhisperModel(config).save_pretrained(folder)
    return folder


def write_llm(folder: Path, layers: int = 2) -> Path:
    """Its output layer is wider than its tokenizer, as Qwen's is."""
    bpe = transformers.Qwen2Tokenizer().backend_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(["enter one two three four five six seven eight nine erase yes go"], trainer)
    trained = json.loads(bpe.to_str())["model"]
    vocabulary = trained["vocab"] | {"<|endoftext|>": len(trained["vocab"])}
    transformers.Qwen2Tokenizer(vocabulary, [tuple(pair) for pair in trained["merges"]]).save_pretrained(folder)
    sizes: dict[str, Any] = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**sizes)).save_pretrained(folder)
    return folder


def config_of(encoder: Path, hub: str, llm: Path) -> dict[str, Any]:
    lora = {"r": 2, "lora_alpha": 4, "lora_dropout": 0.0}
    return {
        "model": "LLMASR",
        "model_conf": {"lsm_weight": 0.1, "length_normalized_loss": True},
        "audio_encoder": str(encoder),
        "audio_encoder_conf": {"hub": hub, "freeze": True},
        "audio_adaptor": "Linear",
        "audio_adaptor_conf": {"downsample_rate": 5, "llm_dim": 32, "encoder_dim": WIDTH, "ffn_dim": 24},
        "llm": "Qwen",
        "llm_conf": {"hub": "hf", "freeze": True, "init_param_path": str(llm), "use_lora": True, "lora_conf": lora},
        "frontend": "WhisperFrontend",
        "frontend_conf": {"fs": 16000, "whisper_model": "tiny", "do_pad_trim": True, "permute": True},
        "tokenizer": "HuggingfaceTokenizer",
        "tokenizer_conf": {"unk_symbol": "<unk>", "init_param_path": str(llm)},
        "dataset": "AudioLLMVicunaDataset",
        "dataset_conf": {
            "index_ds": "IndexDSJsonl",
            "prompt": "Write it down.",
            "preprocessor_text": "TextPreprocessRemovePunctuation",
            "audio_adaptor_downsample_rate": 5,
        },
        "max_new_tokens": 12,
    }
