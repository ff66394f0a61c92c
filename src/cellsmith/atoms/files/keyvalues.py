"""The key=value line of an extxyz frame, in the dialect that ASE reads.

ASE's own routines turn the text 007 into the number 7, lose backslashes and break on newlines.
Text that a reader could take for something else is written as `_JSON "007"`, which ASE reads as text.
"""

import json
import math
import re
from collections.abc import Callable
from functools import lru_cache
from operator import countOf

import numpy as np
import orjson

from cellsmith.atoms.files.fields import numbers_as_array, to_json

LAYOUT_KEYS = frozenset(["lattice", "properties", "pbc"])
_QUOTED = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_BRACKETED = r"\[(?:[^][]++|\[[^][]*+\])*+\]|\{[^{}]*+\}"
_PAIR = re.compile(rf"""({_QUOTED}|[^\s=]++)(?:\s*+=\s*+({_QUOTED}|(?:'[^']*+'|{_BRACKETED})(?!\S)|\S++))?""")
_NUMBER = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|nan|NaN|inf)", re.ASCII)
_PADDED = re.compile(r"0\d+")
_NAMING_KEY = re.compile(r"(?:^|[_-])(?:id|name|label|source|hash|sha256)$", re.IGNORECASE)
_BARE = re.compile(r"[\w./@+-]+", re.ASCII)
_WORD = re.compile(r"[^\W\d_TtFfnNi][^\\]*+")  # that starts like no number and no flag
_BARE_WORD = re.compile(r"[^\W\d_TtFfNnIi][\w./@+-]*+", re.ASCII)
_MOST_DIGITS = 100  # of a whole number. Python refuses to convert a very long one
_BOOLEANS = {word: word[0] in "Tt" for word in ("T", "True", "true", "TRUE", "F", "False", "false", "FALSE")}


def parse_line(line: str) -> tuple[dict[str, object], dict[str, str]]:
    """The values by key, and apart from them "lattice", "properties" and "pbc" as they are written.

    A line that is not made of key=value pairs, as in plain xyz, is kept as "comment".
    """
    info: dict[str, object] = {}
    layout: dict[str, str] = {}
    is_prose = False
    for key, text in _PAIR.findall(line):
        if not text:
            is_prose = True
            info[_unquote(key)] = True
        elif key.lower() in LAYOUT_KEYS and key.lower() not in layout:
            layout[key.lower()] = text
        else:
            info[_unquote(key)] = _parse_value(key, text)
    if is_prose and "lattice" not in layout and "properties" not in layout:
        return {"comment": line.strip()}, {}
    return info, layout


def format_value(key: str, value: object) -> str | None:
    """The value as it stands after `key=`, or None where ASE could not read it back."""
    if isinstance(value, str):
        return _format_text(str(value))
    if isinstance(value, bool | np.bool_):
        return _format_flag(bool(value))
    if isinstance(value, float | np.floating):
        return repr(float(value))
    if isinstance(value, int | np.integer):
        return _format_integer(int(value))
    if isinstance(value, np.ndarray) and _is_vector(value) and not _NAMING_KEY.search(key):
        return format_numbers(value)
    text = to_json(value)
    if text[0] == "[":
        try:
            np.array(json.loads(text))
        except ValueError:  # ragged
            return None
    return quote(f"_JSON {text}")


def format_numbers(values: np.ndarray) -> str:
    return f'"{number_rows(values.reshape(1, -1))[0]}"'


def number_rows(table: np.ndarray) -> list[str]:
    """Each row's numbers, with the fewest digits that give them back. orjson is ten times as fast as repr."""
    if table.dtype.kind == "f":
        text = orjson.dumps(np.ascontiguousarray(table, float), option=orjson.OPT_SERIALIZE_NUMPY).decode()
        if "n" not in text:  # null stands for what is not finite
            return text[2:-2].replace(",", " ").split("] [")
    return [" ".join(map(repr, row)) for row in table.tolist()]


def quote(text: str) -> str:
    if _BARE.fullmatch(text):
        return text
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def _is_vector(array: np.ndarray) -> bool:
    return array.dtype.kind in "if" and array.ndim == 1 and len(array) > 1


def _format_flag(flag: bool) -> str:
    return "T" if flag else "F"


def _format_integer(number: int) -> str:
    return str(number) if abs(number) < 2**63 else quote(f"_JSON {to_json(number)}")


def _format_mapping(mapping: dict[object, object]) -> str:
    """Every result has the same settings, whose text is made once."""
    try:
        compact = orjson.dumps(mapping, option=orjson.OPT_PASSTHROUGH_DATETIME)
    except TypeError:
        compact = None
    if compact is None or compact.count(b"null") != countOf(mapping.values(), None):  # NaN became null
        return quote(f"_JSON {to_json(mapping)}")
    return _format_json(compact)


@lru_cache(maxsize=64)
def _format_json(compact: bytes) -> str:
    return quote(f"_JSON {to_json(json.loads(compact))}")


@lru_cache(maxsize=64)
def _format_text(text: str) -> str:
    if _BARE_WORD.fullmatch(text):
        return text
    words = text.replace(",", " ").split(maxsplit=1)
    if words and text.isprintable() and _is_mere_word(words[0]):
        return quote(text)
    return quote(f"_JSON {json.dumps(text)}")


def _is_mere_word(word: str) -> bool:
    """Whether no reader takes it for a number, a flag or the start of JSON."""
    try:
        float(word)
    except ValueError:
        return word not in _BOOLEANS and word != "_JSON"
    return False


# The common types, without the search that `format_value` makes.
FORMATTERS: dict[type, Callable[..., str]] = {
    str: _format_text,
    bool: _format_flag,
    int: _format_integer,
    float: repr,
    dict: _format_mapping,
}


def _unquote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    if "\\" in text:
        return "\\".join(part.replace('\\"', '"') for part in text.split("\\\\"))
    return text


def _parse_value(key: str, written: str) -> object:
    if _WORD.fullmatch(written):
        return written
    text = _unquote(written)
    if text.startswith("_JSON "):
        try:
            return numbers_as_array(json.loads(text.removeprefix("_JSON ")))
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


def _parse_words(words: list[str], text: str) -> object:
    if words[0] in _BOOLEANS and all(word in _BOOLEANS for word in words):
        flags = [_BOOLEANS[word] for word in words]
        return flags if len(flags) > 1 else flags[0]
    if not all(map(_NUMBER.fullmatch, words)) or _PADDED.fullmatch(text):
        return text
    whole = all(word.lstrip("+-").isdigit() for word in words)
    if len(words) > 1:
        kind = int if whole else float
        return np.array(list(map(kind, words)))
    number = int(words[0]) if whole and len(words[0]) < _MOST_DIGITS else float(words[0])
    return text if math.isinf(number) and "inf" not in text else number
