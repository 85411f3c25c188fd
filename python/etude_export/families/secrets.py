"""Keeps passwords, keys and tokens out of an exported file. etude's C++ tells a secret by the same names."""

import re
from typing import Any

_ENDINGS = (
    *("token", "secret", "secrets", "password", "passwd", "passphrase", "credential", "credentials", "authorization"),
    *("apikey", "accesskey", "accesskeyid", "accountkey", "authkey", "privatekey", "secretkey", "sshkey", "wandbkey"),
)
_PLAIN_TOKENS = (
    *("unk", "pad", "bos", "eos", "sos", "sep", "cls", "mask", "blank", "space", "delimiter", "special", "start"),
    *("end", "audio", "image", "max", "min", "num", "per"),
)


def _is_secret_name(name: str) -> bool:
    words = re.findall("[a-z0-9]+", name.lower())
    if len(words) > 1 and words[-1] == "token" and words[-2] in _PLAIN_TOKENS:
        return False
    return "".join(words).endswith(_ENDINGS)


def is_secret(key: str) -> bool:
    """By the ending of any part of a dotted key, in any case. A tokenizer's token, such as unk_token, is no secret."""
    return any(map(_is_secret_name, key.split(".")))


def without_secrets(value: Any) -> Any:
    """A copy of some settings without the secrets, at any depth. A switch is never a secret."""
    if isinstance(value, dict):
        kept = {key: part for key, part in value.items() if isinstance(part, bool) or not is_secret(str(key))}
        return {key: without_secrets(part) for key, part in kept.items()}
    return [without_secrets(part) for part in value] if isinstance(value, list) else value
