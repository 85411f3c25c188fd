"""The tokenizers that etude runs, for a Description."""

import json
import os
from collections.abc import Sequence
from typing import Any

from .description import File, Tokenizer, require
from .errors import ExportError, summarise
from .packing import read_file, saved_file, settings_of


def _checked(tokens: Sequence[str]) -> list[str]:
    is_list = isinstance(tokens, Sequence) and all(isinstance(token, str) and token for token in tokens)
    require("tokens", tokens, is_list and len(tokens) > 1, "a list with each token's text at the place of its id")
    require("tokens", tokens, len(set(tokens)) == len(tokens), "without a repeated token")
    return list(tokens)


def _list_file(name: str, values: Sequence[Any]) -> File:
    return File(name, json.dumps(values, ensure_ascii=False).encode())


def _place_of(name: str, token: str, tokens: list[str]) -> int:
    require(name, token, token in tokens, "one of the tokens")
    return tokens.index(token)


def characters(tokens: Sequence[str], *, unknown: str | None = None, space: str | None = None) -> Tokenizer:
    """A token for each character. `tokens` has each token at the place of its id, the blank and other marks too.

    `space` is the token that is written for a space, such as "|", if that is not " " itself; a transcript may have
    either. `unknown` is the token for any other character; without one, an utterance with such a character is left out
    of training, by name.
    """
    symbols = _checked(tokens)
    unknown_id = len(symbols) if unknown is None else _place_of("unknown", unknown, symbols)
    if space is not None:
        require("space", space, space == " " or " " not in symbols, 'left out, since the tokens have " " too')
        symbols[_place_of("space", space, symbols)] = " "
    symbols[unknown_id : unknown_id + 1] = ["\ufffd"]  # which counts as one character in an error rate
    options = {"unknown_id": unknown_id} | ({} if space is None else {"space": space})
    return Tokenizer("Characters", len(tokens), options, {"file": _list_file("tokens.json", symbols)})


def funasr(
    tokens: Sequence[str], *, unknown: str = "<unk>", seg_dict: str | os.PathLike[str] | None = None
) -> Tokenizer:
    """FunASR's CharTokenizer, which drops spaces, and splits words by a `seg_dict` if it has one."""
    symbols = _checked(tokens)
    _place_of("unknown", unknown, symbols)
    files = {"token_list": _list_file("tokens.json", symbols)}
    files |= {} if seg_dict is None else {"seg_dict": read_file(seg_dict, "seg_dict")}
    return Tokenizer("CharTokenizer", len(symbols), {"unk_symbol": unknown}, files)


def sentencepiece(
    path: str | os.PathLike[str], tokens: Sequence[str] | None = None, *, upper_case: bool = False
) -> Tokenizer:
    """A SentencePiece model. `tokens` gives its pieces other ids, as ESPnet's token list and WeNet's units.txt do.

    `upper_case` puts each transcript in capitals first, as WeNet does, for training and for the error rates.
    """
    import sentencepiece as library

    files, options = {"bpemodel": read_file(path, "bpe.model")}, {"upper_case": True} if upper_case else {}
    try:
        model = library.SentencePieceProcessor(model_proto=files["bpemodel"].content)
    except RuntimeError as error:
        raise ExportError(f"{path} is not a SentencePiece model: {summarise(error)}") from error
    if tokens is None:
        return Tokenizer("SentencepiecesTokenizer", model.get_piece_size(), options, files)
    symbols = _checked(tokens)
    unknown = _place_of("The model's unknown piece", model.id_to_piece(model.unk_id()), symbols)
    places = {token: place for place, token in enumerate(symbols)}
    ids = [places.get(model.id_to_piece(piece), unknown) for piece in range(model.get_piece_size())]
    return Tokenizer(
        "SentencepiecesTokenizer", len(symbols), options, files | {"ids": _list_file("piece_ids.json", ids)}
    )


def hugging_face(tokenizer: Any) -> Tokenizer:
    """A tokenizer of transformers, or the path of its tokenizer.json."""
    file = saved_file(tokenizer, "tokenizer.json")
    settings = settings_of(file)
    vocabulary = settings.get("model", {}).get("vocab") or {}
    ids = [*(vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary)))]
    ids += [token["id"] for token in settings.get("added_tokens") or []]
    return Tokenizer("HfTokenizer", max(ids, default=-1) + 1, files={"file": file})


def wav2vec2(tokenizer: Any) -> Tokenizer:
    """A Wav2Vec2CTCTokenizer, or the folder that it was saved to."""
    if isinstance(tokenizer, str | os.PathLike):
        require("The tokenizer", tokenizer, os.path.isdir(tokenizer), "a folder with vocab.json")
    files = {"vocab": saved_file(tokenizer, "vocab.json"), "config": saved_file(tokenizer, "tokenizer_config.json")}
    vocabulary = settings_of(files["vocab"])
    if language := settings_of(files["config"]).get("target_lang"):  # MMS has a vocabulary for each language
        require("target_lang", language, isinstance(vocabulary.get(language), dict), "a language in vocab.json")
        vocabulary = vocabulary[language]
    ids = list(vocabulary.values())
    require("vocab.json", ids, all(isinstance(each, int) for each in ids), "one language's ids, without a target_lang")
    return Tokenizer("Wav2Vec2CtcTokenizer", max(ids, default=-1) + 1, files=files)
