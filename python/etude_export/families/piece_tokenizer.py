"""Turns a tokenizer.json that was made from a SentencePiece model back into such a model, which C++ runs."""

import base64
import json
import random
import re
import struct
from collections.abc import Iterator
from typing import Any

from ..description import File, Tokenizer
from ..errors import ExportError

Json = dict[str, Any]
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # the types of SentencePiece's pieces
_MODEL_TYPES = {"Unigram": 1, "BPE": 2}
_SPACE = "\u2581"
_OTHER_WORDS = ["Hello", "WORLD", "it's", "42.", "caf\u00e9", "\u4f60\u597d", "\uff21\ufb01", "x\U0001f642\U0001f642y"]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _message(fields: dict[int, int | float | bytes]) -> bytes:
    """In the wire format of Protocol Buffers."""
    parts = []
    for number, value in fields.items():
        if isinstance(value, bytes):
            parts += [_varint(number << 3 | 2), _varint(len(value)), value]
        elif isinstance(value, float):
            parts += [_varint(number << 3 | 5), struct.pack("<f", value)]
        else:
            parts += [_varint(number << 3), _varint(value)]
    return b"".join(parts)


def _scores(model: Json) -> dict[str, float]:
    """The pieces that encoding can give. Of BPE's pieces, the one with the highest score is merged first."""
    if model["type"] == "Unigram":
        return {piece: float(score) for piece, score in model["vocab"]}
    scores = {piece: -float(len(model["merges"])) for piece in model["vocab"] if len(piece) == 1}
    for rank, merge in enumerate(model["merges"]):
        scores.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), -float(rank))
    return scores


def _pieces(settings: Json, tokens: list[str], unknown: str) -> list[tuple[str, float, int]]:
    scores = _scores(settings["model"])
    kinds = {each["content"]: _CONTROL if each["special"] else _USER_DEFINED for each in settings["added_tokens"]}
    byte_pieces = [token for token in tokens if re.fullmatch("<0x[0-9A-F]{2}>", token)]
    if settings["model"].get("byte_fallback") and len(byte_pieces) == 256:
        kinds |= dict.fromkeys(byte_pieces, _BYTE)
    kinds[unknown] = _UNKNOWN
    return [(each, scores.get(each, 0.0), kinds.get(each, _NORMAL if each in scores else _UNUSED)) for each in tokens]


def _character_map(normalizer: Json | None) -> bytes:
    if normalizer and normalizer["type"] == "Sequence":
        return b"".join(map(_character_map, normalizer["normalizers"]))
    return base64.b64decode((normalizer or {}).get("precompiled_charsmap") or "")


def _model_file(settings: Json, pieces: list[tuple[str, float, int]], adds_space: bool) -> bytes:
    trainer: dict[int, int | float | bytes] = {
        3: _MODEL_TYPES[settings["model"]["type"]],
        35: any(kind == _BYTE for _, _, kind in pieces),  # byte_fallback
        44: b"",  # the unknown piece decodes to nothing, as under skip_special_tokens
    }
    normalizer = _message({2: _character_map(settings["normalizer"]), 3: adds_space})
    listed = (_message({1: _message({1: piece.encode(), 2: score, 3: kind})}) for piece, score, kind in pieces)
    return b"".join(listed) + _message({2: _message(trainer), 3: normalizer})


def _sentences(pieces: list[tuple[str, float, int]]) -> Iterator[str]:
    """Each piece occurs several times, beside other pieces."""
    parts = [piece.replace(_SPACE, " ") for piece, _, kind in pieces if kind in (_NORMAL, _UNUSED)] * 4
    random.Random(0).shuffle(parts)
    yield from (" ".join("".join(parts[first : first + 8]).split()) for first in range(0, len(parts), 8))
    yield from _OTHER_WORDS


def _first_difference(model_file: bytes, tokenizer: Any, sentences: list[str]) -> str | None:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=model_file)
    original = tokenizer.backend_tokenizer
    for sentence in sentences:
        ids = original.encode(sentence, add_special_tokens=False).ids
        is_known = model.unk_id() not in ids and not any(map(model.is_byte, ids))
        if model.encode(sentence) != ids or (is_known and model.decode(ids).split() != original.decode(ids).split()):
            return sentence
    return None


def from_pieces(tokenizer: Any, tokens: list[str]) -> Tokenizer:
    """`tokens` has the text of each id. Raises unless the result encodes and decodes trial sentences as `tokenizer`."""
    settings, unknown = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.unk_token
    advice = "Pass --tokenizer with a tokenizer that was made from a SentencePiece model, or a Wav2Vec2CTCTokenizer."
    if settings["model"]["type"] not in _MODEL_TYPES or unknown not in tokens:
        raise ExportError(f"The tokenizer is neither BPE nor Unigram, or it has no unknown token.\n{advice}")
    pieces = _pieces(settings, tokens, unknown)
    sentences, differences = list(_sentences(pieces)), []
    for adds_space in (True, False):
        content = _model_file(settings, pieces, adds_space)
        if (difference := _first_difference(content, tokenizer, sentences)) is None:
            return Tokenizer("SentencepiecesTokenizer", len(tokens), files={"bpemodel": File("pieces.model", content)})
        differences.append(difference)
    raise ExportError(f"etude would split {differences[0]!r} into other tokens than the tokenizer does.\n{advice}")
