"""The tokens before a Whisper's transcript, by the model's own tokenizer, and what `generate` needs to repeat them."""

from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TASK_IDS, TO_LANGUAGE_CODE

from ..errors import ExportError

_MULTILINGUAL_VOCABULARY = 51865  # an English-only Whisper has one token less


def _language_ids(vocabulary: dict[str, int], generation: Any) -> dict[str, int]:
    """The id of each language's token. transformers counts on from the first, even past the last that a model has."""
    tokens = [*(f"<|{code}|>" for code in LANGUAGES), *(getattr(generation, "lang_to_id", None) or {})]
    return {token: vocabulary[token] for token in tokens if token in vocabulary}


def _spellings(ids: dict[str, int]) -> dict[str, int]:
    """Each language by its code and by its names."""
    codes = {token[2:-2].lower(): value for token, value in ids.items()}
    return codes | {name: codes[code] for name, code in TO_LANGUAGE_CODE.items() if code in codes}


def _find(spellings: dict[str, int], language: str) -> int | None:
    """Takes "de", "German", "<|de|>" and "de-AT", in any case, as etude-asr does in a manifest."""
    name = language.strip().lower().removeprefix("<|").removesuffix("|>")
    return spellings.get(name, spellings.get(name.replace("_", "-").partition("-")[0]))


def describe_prompt(source: str, tokenizer: Any, model: Any, language: str | None, task: str) -> dict[str, Any]:
    """The description's `prefix_ids` and `languages`. It also completes the model's generation config.

    The prefix follows the start of the transcript, which the model adds itself. Without `language`, the prefix lacks
    its first token, and each utterance has to name its language.
    """
    generation, size = model.generation_config, model.config.vocab_size
    vocabulary = {token: value for token, value in tokenizer.get_vocab().items() if value < size}
    multilingual = getattr(generation, "is_multilingual", size >= _MULTILINGUAL_VOCABULARY)
    marks = [*([f"<|{task}|>"] if multilingual else []), "<|notimestamps|>"]
    if lacking := [mark for mark in marks if mark not in vocabulary]:
        raise ExportError(f"The tokenizer of {source} has no {lacking[0]}. Use a model that has this token.")
    prefix = [vocabulary[mark] for mark in marks]
    generation._from_model_config = False  # or transformers drops Whisper's own settings when it loads them
    generation.is_multilingual, generation.no_timestamps_token_id = multilingual, prefix[-1]
    if not multilingual:
        if task != "transcribe" or (language is not None and _find({"en": 0, "english": 0}, language) is None):
            raise ExportError(f"{source} only transcribes English. Leave out --language and --task.")
        return {"prefix_ids": prefix, "languages": {}}

    generation.lang_to_id = _language_ids(vocabulary, generation)
    generation.task_to_id = {name: vocabulary[f"<|{name}|>"] for name in TASK_IDS if f"<|{name}|>" in vocabulary}
    spellings = _spellings(generation.lang_to_id)
    if language is None:
        return {"prefix_ids": prefix, "languages": spellings}
    chosen = _find(spellings, language)
    if chosen is None:
        codes = " ".join(token[2:-2] for token in generation.lang_to_id)
        raise ExportError(f"{source} has no language '{language}'. Give one of: {codes}.")
    code = tokenizer.convert_ids_to_tokens(chosen)[2:-2]
    if code in LANGUAGES and chosen == model.config.decoder_start_token_id + 1 + list(LANGUAGES).index(code):
        tokenizer.set_prefix_tokens(language=code, task=task, predict_timestamps=False)
    return {"prefix_ids": [chosen, *prefix], "languages": spellings}
