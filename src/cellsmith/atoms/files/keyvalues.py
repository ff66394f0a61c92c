"""The key=value line of an extxyz frame, in the dialect that ASE reads.

ASE's own routines turn the text 007 into the number 7, lose backslashes and break on newlines.
Text that a reader could take for something else is written as `_JSON "007"`, which ASE reads as text.
"""

import json
import math
import re
from functools import lru_cache
from typing import Any

import numpy as np

from cellsmith.atoms.files.fields import numbers_as_array, to_json

_QUOTED = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_BRACKETED = r"\[(?:[^][]++|\[[^][]*+\])*+\]|\{[^{}]*+\}"
_PAIR = re.compile(rf"""({_QUOTED}|[^\s=]++)(?:\s*+=\s*+({_QUOTED}|(?:'[^']*+'|{_BRACKETED})(?!\S)|\S++))?""")
_NUMBER = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|nan|NaN|inf)", re.ASCII)
_PADDED = re.compile(r"0\d+")
_NAMING_KEY = re.compile(r"(?:^|[_-])(?:id|name|label|source|hash|sha256)$", re.IGNORECASE)
_BARE = re.compile(r"[\w./@+-]+", re.ASCII)
_BOOLEANS = {word: word[0] in "Tt" for word in ("T", "True", "true", "TRUE", "F", "False", "false", "FALSE")}


def parse_line(line: str) -> dict[str, Any]:
    """A line that is not made of key=value pairs, as in plain xyz, is kept as "comment"."""
    pairs = _PAIR.findall(line)
    if all(text for _, text in pairs) or any(k.lower() in ("lattice", "properties") and v for k, v in pairs):
        return {_unquote(key): _parse_value(key, text) if text else True for key, text in pairs}
    return {"comment": line.strip()}


def format_value(key: str, value: Any) -> str | None:
    """The value as it stands after `key=`, or None where ASE could not read it back."""
    if isinstance(value, str):
        return _format_text(value)
    if isinstance(value, bool | np.bool_):
        return "T" if value else "F"
    if isinstance(value, float | np.floating):
        return repr(float(value))
    if isinstance(value, int | np.integer) and abs(int(value)) < 2**63:
        return str(int(value))
    vector = isinstance(value, np.ndarray) and value.dtype.kind in "if" and value.ndim == 1
    if vector and len(value) > 1 and not _NAMING_KEY.search(key):
        return format_numbers(value)
    text = to_json(value)
    if text[0] == "[":
        try:
            np.array(json.loads(text))
        except ValueError:  # ragged
            return None
    return quote(f"_JSON {text}")


def format_numbers(values: np.ndarray) -> str:
    return '"' + " ".join(map(repr, values.ravel().tolist())) + '"'


def quote(text: str) -> str:
    return text if _BARE.fullmatch(text) else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


@lru_cache(maxsize=64)
def _format_text(text: str) -> str:
    first = (text.replace(",", " ").split(maxsplit=1) or ["0"])[0]
    try:
        float(first)
    except ValueError:
        if text.isprintable() and first not in _BOOLEANS and first != "_JSON":
            return quote(text)
    return quote(f"_JSON {json.dumps(text)}")


def _unquote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    if "\\" in text:
        return "\\".join(part.replace('\\"', '"') for part in text.split("\\\\"))
    return text


def _parse_value(key: str, written: str) -> Any:
    text = _unquote(written)
    if text.startswith("_JSON "):
        try:
            return numbers_as_array(json.loads(text[6:]))
        except ValueError:
            return text
    inner = re.sub(r"[][{}]", " ", text) if written[0] in "[{" else text
    words = inner.replace(",", " ").split()
    if not words or key.lower() == "uid":
        return text
    if _NAMING_KEY.search(key):  # a name is a number only if that changes no character of it
        value = _parse_words(words, text)
        return value if isinstance(value, int | float) and repr(value) == text else text
    return _parse_words(words, text)


def _parse_words(words: list[str], text: str) -> Any:
    if words[0] in _BOOLEANS and all(word in _BOOLEANS for word in words):
        return [_BOOLEANS[word] for word in words] if len(words) > 1 else _BOOLEANS[words[0]]
    if not all(map(_NUMBER.fullmatch, words)) or _PADDED.fullmatch(text):
        return text
    whole = all(word.lstrip("+-").isdigit() for word in words)
    if len(words) > 1:
        return np.array(list(map(int if whole else float, words)))
    number = int(words[0]) if whole and len(words[0]) < 100 else float(words[0])
    return text if math.isinf(number) and "inf" not in text else number
