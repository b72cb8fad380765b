"""Finds the passwords, keys and tokens in a text, so that no file, message or tracker gets them."""

import functools
import os
import re
from collections.abc import Iterable

_HIDDEN = "***"
_SHORTEST_KEY = 8  # Shorter values, such as vLLM's EMPTY, are placeholders that ordinary text may hold.

# A tokenizer's eos_token and a flag such as --max-new-tokens are no secrets.
_NAME = (
    r"(?:(?i:(?:api|access|secret|private|auth)[-_]?keys?|(?:hf|hub|api|access|auth|session|bearer)[-_]?token"
    r"|secret|password|passwd|passphrase|authorization)|TOKEN|_KEY|_PASS|_PWD|_PAT|_AUTH|_CREDENTIALS)"
)
_QUOTED = r"""'[^']*'|"[^"]*\""""
_VALUE = re.compile(
    rf"""(?:{_NAME}=|[?&](?:key|token|sig|signature)=|{_NAME}['"]: ?|Bearer )(\[[^]]*]|{_QUOTED}|[^\s,&]+)"""
    rf"""|--(?:[\w-]*{_NAME}|token)[ =]+((?:{_QUOTED}|[^\s-]\S*)(?: +(?:{_QUOTED}|[^\s-]\S*))*)"""
)
# What precedes the host of an address, which may lack its scheme. A password may hold any character.
_USER = re.compile(
    r"(?<=://)(?:[^\s/@:]*:(?:(?!://)\S){0,999}|[^\s/]{1,999})@"
    r"""|(?<![^\s,='"])(?:[^\s,='"/@:]+:(?!//)(?:(?!://)\S){0,999}@|[^\s,='"/@:]+@(?=[\w.-]+:\d))"""
)


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Without what looks like a secret, the environment's secrets, and the `known` ones."""
    text = _USER.sub("", text)
    text = _VALUE.sub(lambda found: found[0].removesuffix(found[1] or found[2]) + _HIDDEN, text)
    for secret in sorted({*known, *_of_the_environment()}, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return text


def secrets_in(text: str) -> set[str]:
    """The secrets of an address or a command, by which `redact` knows them wherever a program echoes them."""
    values = [user[:-1].partition(":")[2] or user[:-1] for user in _USER.findall(text)]
    for found in _VALUE.finditer(text):
        values += [word.strip("'\"") for word in re.findall(rf"{_QUOTED}|[^\s,\[\]]+", found[1] or found[2])]
    return {value for value in values if len(value) >= _SHORTEST_KEY}


def _of_the_environment() -> set[str]:
    named = (os.environ.get(name, "").strip() for name in filter(_names_a_secret, os.environ))
    return {value for value in named if len(value) >= _SHORTEST_KEY}


@functools.cache
def _names_a_secret(name: str) -> bool:
    return bool(re.search(rf"{_NAME}$", name))
