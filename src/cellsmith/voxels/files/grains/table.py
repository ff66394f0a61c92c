"""A table of Bunge's Euler angles, with a row for each grain, as spreadsheets, MTEX and DREAM.3D save it."""

import csv
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.grains.polycrystal import ONLY_PHASE, Grain, Grains, check_grain_count

DELIMITERS = ";\t|, "  # the first that a line has is the table's
COMMENTS = ("#", "%")
UNIT = r"(in)?(deg(ree)?s?|rad(ian)?s?)?"
DREAM3D_ANGLE = "(avg)?eulerangles"  # which are in radians
UNITS = {"degrees": "deg", "radians": f"rad|{DREAM3D_ANGLE}"}  # and how a header tells them
COLUMNS = {  # their names, with only the letters and digits
    "phi1": f"phi1{UNIT}|{DREAM3D_ANGLE}0",
    "Phi": f"phi{UNIT}|{DREAM3D_ANGLE}1",
    "phi2": f"phi2{UNIT}|{DREAM3D_ANGLE}2",
    "grain": "(grain|feature|label|material)(s|ids?|no|number)?|id|no|nr|number",
    "phase": "phase(s|id|no|number)?",
}
ANGLES = ("phi1", "Phi", "phi2")
UNNAMED_COLUMNS = {3: ANGLES, 4: ("grain", *ANGLES)}  # by their count
MOST_TITLE_LINES = 100  # among which a header is sought
MOST_RADIANS = 6.3  # a whole turn, rounded up
UNKNOWN = ("", "na", "n/a", "#n/a", "null", "-")  # as spreadsheets and R write a missing value


class _TableLayout(NamedTuple):
    delimiter: str
    columns: dict[str, int]
    width: int
    unit: str | None = None


def _delimiter(line: str) -> str:
    return next((mark for mark in DELIMITERS if mark in line), " ")


def _fields(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(re.sub(r"\s+(?=[(\[])", "", line).split())  # a unit stays with its name
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _plain(name: str) -> str:
    lower = unicodedata.normalize("NFKC", name).casefold()
    spelled = lower.replace("\N{GREEK SMALL LETTER PHI}", "phi").replace("\N{DEGREE SIGN}", "deg")
    return re.sub(r"[^a-z\d]", "", spelled)


def _named_layout(line: str) -> _TableLayout | None:
    """That of a header, which may be a comment."""
    line = line.lstrip("".join(COMMENTS))
    delimiter = _delimiter(line)
    names = [_plain(name) for name in _fields(line, delimiter)]
    places = {
        column: [place for place, name in enumerate(names) if re.fullmatch(pattern, name)]
        for column, pattern in COLUMNS.items()
    }
    if not all(places[angle] for angle in ANGLES):
        return None
    for column, found in places.items():
        if len(found) > 1:
            raise InputError(f"{len(found)} of its columns may be {column}; keep one")
    columns = {column: found[0] for column, found in places.items() if found}
    titles = " ".join(names[columns[angle]] for angle in ANGLES)
    units = [unit for unit, mark in UNITS.items() if re.search(mark, titles)]
    if len(units) > 1:
        raise InputError("its angles have different units")
    return _TableLayout(delimiter, columns, len(names), units[0] if units else None)


def _layout(lines: Sequence[str]) -> tuple[_TableLayout, int]:
    """And the count of lines before the rows. Whatever precedes a header is a title."""
    for number, line in enumerate(lines[:MOST_TITLE_LINES], 1):
        named = _named_layout(line)
        if named:
            return named, number
    first = next(filter(_is_row, lines), "")
    delimiter = _delimiter(first)
    fields = _fields(first, delimiter)[: max(UNNAMED_COLUMNS)]  # any others must be empty
    if len(fields) not in UNNAMED_COLUMNS or not re.fullmatch(r"[^a-df-z]+", fields[0].lower()):
        raise InputError("it needs the columns grain, phi1, Phi and phi2, named so or in that order")
    columns = {name: place for place, name in enumerate(UNNAMED_COLUMNS[len(fields)])}
    return _TableLayout(delimiter, columns, len(fields)), 0


def _is_row(line: str) -> bool:
    return bool(line.strip(DELIMITERS + '"')) and not line.startswith(COMMENTS)


def _number(text: str, column: str) -> float:
    """An angle may be unknown. It is below 1000, so a comma in it is a decimal one."""
    if column in ANGLES and text.lower() in UNKNOWN:
        return math.nan
    try:
        number = float(text.replace("\N{MINUS SIGN}", "-").replace(",", "." if column in ANGLES else ","))
    except ValueError:
        raise InputError(f"{column} is {text!r}, which is no number") from None
    if column not in ANGLES and not number.is_integer():
        raise InputError(f"{column} is {text}, which is no whole number")
    return number


def _row(line: str, layout: _TableLayout) -> dict[str, float]:
    fields = _fields(line, layout.delimiter)
    if len(fields) <= max(layout.columns.values()) or any(fields[layout.width :]):
        raise InputError(f"it has {len(fields)} fields, for {layout.width} columns; does a header name them?")
    return {column: _number(fields[place], column) for column, place in layout.columns.items()}


def _check_counting(rows: Sequence[str], layout: _TableLayout) -> None:
    """A first column of different whole numbers may be the grains, under a name that is not known."""
    firsts = [_fields(row, layout.delimiter)[0] for row in rows]
    if not all(re.fullmatch(r"\d{1,20}(\.0*)?", first) for first in firsts):
        return
    numbers = [float(first) for first in firsts]
    counts_rows = numbers[0] <= 1 and (np.diff(numbers) == 1).all()
    if len(set(numbers)) == len(rows) and not counts_rows:
        raise InputError("its first column may hold the grains' labels; name it grain if so, or remove it")


def _in_degrees(angles: np.ndarray, stated: str | None, given: str | None) -> np.ndarray:
    if stated and given and stated != given:
        raise InputError(f"its header says {stated}, and --angles says {given}")
    unit = stated or given
    largest = np.max(abs(angles), where=np.isfinite(angles), initial=0)
    if unit is None and 0 < largest <= MOST_RADIANS:
        raise InputError("its angles are small enough to be radians; give --angles radians or degrees")
    if unit == "radians" and largest > MOST_RADIANS:
        raise InputError(f"it has an angle of {largest:g}, too large for radians; are they degrees?")
    return np.degrees(angles) if unit == "radians" else angles


def read_table(path: Path, unit: str | None) -> Grains:
    """Without a column for them, the grains are numbered from 1."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError("it is no text in UTF-8; save the table as CSV")
    lines = [line.strip(" ") for line in text.split("\n")]
    layout, skipped = _layout(lines)
    numbered = [(number, line) for number, line in enumerate(lines[skipped:], skipped + 1) if _is_row(line)]
    check_grain_count(len(numbered))
    rows: dict[int, dict[str, float]] = {}
    for number, line in numbered:
        try:
            row = _row(line, layout)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        label = int(row.get("grain", len(rows) + 1))
        if label in rows:
            raise InputError(f"line {number}: grain {label} is listed twice")
        rows[label] = row
    if not rows:
        raise InputError("it has no rows")
    counted = "grain" not in layout.columns
    if counted and 0 not in layout.columns.values():
        _check_counting([line for _, line in numbered], layout)
    angles = np.array([[row[angle] for angle in ANGLES] for row in rows.values()])
    degrees = _in_degrees(angles, layout.unit, unit).tolist()
    grains = {
        label: Grain(int(row.get("phase", ONLY_PHASE)), tuple(euler))
        for (label, row), euler in zip(rows.items(), degrees, strict=True)
    }
    return Grains(grains, counted=counted)
