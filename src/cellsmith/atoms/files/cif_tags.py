"""The values of a CIF block, by tag. gemmi parses the text."""

import re
from typing import cast

import gemmi
import numpy as np

from cellsmith.core.errors import InputError

NOTE_TAG = "_cellsmith_result"
_USED = ("_atom_site_", "_cell", "_chemical_formula", "_symmetry", "_space_group", NOTE_TAG)
Tags = dict[str, list[str]]


def tags_of(text: str) -> Tags:
    """Each tag's values, in lower case and with CIF 2's dots as underscores. A missing value is empty."""
    block = _parse(text)
    tags = {}
    for item in block:
        for tag in _tags_in(item):
            name = tag.lower().replace(".", "_")
            if name.startswith(_USED):
                values = [gemmi.cif.as_string(value).strip() for value in block.find_values(tag)]
                if any(values):
                    tags[name] = values
    return tags


def first_of(tags: Tags, *names: str) -> list[str]:
    """The values of the first of these tags that is there."""
    return next((tags[name] for name in names if name in tags), [])


def numbers_of(tags: Tags, name: str, default: float | None = None, count: int = 1) -> np.ndarray:
    """The values without their standard uncertainties. An absent tag has `count` missing values."""
    return np.array([_number(name, text, default) for text in tags.get(name, [""] * count)])


def _number(name: str, text: str, default: float | None) -> float:
    if not text:
        if default is None:
            raise InputError(f"{name} is missing")
        return default
    try:
        return float(text.partition("(")[0])
    except ValueError:
        raise InputError(f"{name} is {text[:40]!r}, not a number") from None


def _parse(text: str) -> gemmi.cif.Block:
    # Outside quotes gemmi allows only ASCII, and names of blocks and authors are not always so.
    body = re.sub(r"\A[ \t]*data_.*", "", text, flags=re.IGNORECASE).encode("ascii", "backslashreplace")
    try:
        return gemmi.cif.read_string(b"data_block" + body, check_level=0)[0]
    except (ValueError, RuntimeError) as error:
        line = re.match(r"\w+:(\d+)", str(error))
        place = f" in line {line[1]} of the block" if line else ""
        if "number of values in" in str(error):
            cause = "a loop's values do not fill its last row"
        else:
            cause = "check the quotes, tags and values there"
        raise InputError(f"bad CIF syntax{place}: {cause}") from None


def _tags_in(item: gemmi.cif.Item) -> list[str]:
    if item.loop:
        return item.loop.tags
    return [cast(list[str], item.pair)[0]] if item.pair else []
