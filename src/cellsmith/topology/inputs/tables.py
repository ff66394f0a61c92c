"""Tensor files as people save them: from NumPy, from `homogenize`, and from spreadsheets."""

import codecs
import csv
import itertools
import json
import re
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cellsmith.core.errors import InputError
from cellsmith.core.voigt import NAMES
from cellsmith.voxels.physics.crystals import MIB, MOST_JSON_BYTES, limited_text

FORMS = "K=...,G=... or E=...,nu=... or k=... or a file with the tensor"
MOST_TEXT_BYTES = MIB
MOST_QUOTED = 120  # characters of a line, in a message
HEAD_BYTES = 256  # enough to tell a file's kind
ORDERS = [["x", "y"], ["x", "y", "z"], list(NAMES[2]), list(NAMES[3])]
SEMICOLONS = re.compile(r'\d[)" ]*[;\t][;\s]*[^;\s]')  # or tabs, between a number and another cell
SPACES = re.compile(r'\d\)?(" +[^ ,;]| +")')  # beside a quoted number
NUMBERED_LABEL = re.compile(r'^"([^"\d]+) (\d+)"')  # "row 1"
ACCOUNTING = re.compile(r"\((\d[\d.,eE+-]*)\)")  # a whole cell in parentheses is negative
COMMENT = re.compile(r"#(?!N/A|(?:DIV/0|NULL|NUM|REF|VALUE)!|NAME\?).*")  # and no spreadsheet's error
WORD = re.compile(r"""[^\s;|"'\[\]()]+""")


class _TableRow(NamedTuple):
    line: int  # counted from 1
    labels: list[str]
    numbers: list[float]


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def is_npy(path: Path) -> bool:
    """By its name or its content, since a pipe has no suffix."""
    return path.suffix.lower() == ".npy" or _head(path).startswith(np.lib.format.MAGIC_PREFIX)


def _is_json(path: Path) -> bool:
    opening = _head(path).removeprefix(codecs.BOM_UTF8)
    return path.suffix.lower() == ".json" or bool(re.match(rb'\s*\{\s*"', opening))


def read_text(path: Path) -> str:
    return limited_text(path, MOST_JSON_BYTES if _is_json(path) else MOST_TEXT_BYTES)


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _fields(line: str) -> list[str]:
    """A comma that is left in one is a decimal comma."""
    if SEMICOLONS.search(line):
        delimiter = ";"
        line = line.replace("\t", ";")
    else:
        delimiter = " " if SPACES.search(line) else ","
        line = line.replace("\t", " ")
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    if len(fields) == 1:  # a spreadsheet may have held the whole row in one cell, and quoted it
        return fields[0].split(delimiter)
    return fields


def _cells(line: str) -> list[str]:
    """Within a field, spaces, bars and brackets separate cells too."""
    line = COMMENT.sub("", line).replace("\N{MINUS SIGN}", "-").strip().rstrip(",")
    fields = _fields(NUMBERED_LABEL.sub(r"\1_\2", line))
    return [word for field in fields for word in WORD.findall(ACCOUNTING.sub(r"-\1", field))]


def _check_order(cells: list[str]) -> None:
    """Of the axes or strains that a header, or the rows' labels, name."""
    names = ["".join(sorted(cell.lower())) for cell in cells]
    for order in ORDERS:
        found = [name for name in names if name in order]
        if found != order and sorted(found) == sorted(order):
            raise InputError(f"it is in the order {' '.join(found)}; put it in the order {' '.join(order)}")


def _table(text: str) -> list[list[float]]:
    """The rows of numbers. Titles, headers, comments, brackets, and labels before a row are passed over."""
    lines = text.splitlines()
    rows: list[_TableRow] = []
    titles: list[_TableRow] = []
    for count, line in enumerate(lines, 1):
        cells = _cells(line)
        _check_order(cells)
        labels = list(itertools.takewhile(lambda cell: _number(cell) is None, cells))
        numbers = [number for number in map(_number, cells) if number is not None]
        strays = [cell for cell in cells[len(labels) :] if _number(cell) is None]
        may_be_title = not rows and (labels or len(numbers) < 2)
        if strays and not may_be_title:
            raise InputError(f"line {count} has {strays[0]!r} among its numbers")
        if not strays and len(numbers) > 1:
            rows.append(_TableRow(count, labels, numbers))
        elif numbers:
            titles.append(_TableRow(count, labels, numbers))
    # A title may end in numbers, but hardly in as many as the last row has.
    width = len(rows[-1].numbers) if rows else 0
    titles += [row for row in rows if row.labels and len(row.numbers) < width]
    rows = [row for row in rows if not row.labels or len(row.numbers) == width]
    _check_order([label for row in rows for label in row.labels])
    table = _without_numbering([row.numbers for row in rows])
    if titles and (not table or len(table) < len(table[-1])):
        _refuse_broken_row(titles, lines)
    return table


def _refuse_broken_row(titles: list[_TableRow], lines: list[str]) -> None:
    """Where rows are missing, the title with the most numbers is likely one of them."""
    suspect = max(titles, key=lambda title: len(title.numbers))
    text = textwrap.shorten(lines[suspect.line - 1], MOST_QUOTED, placeholder="...")
    raise InputError(f"rows are missing, and line {suspect.line} is no whole row of numbers: {text!r}")


def _without_numbering(rows: list[list[float]]) -> list[list[float]]:
    """Drop a header, and a first column, that count from 0 or 1, as those of pandas do."""
    if len(rows) < 3:
        return rows
    header, *body = rows
    if header not in (list(range(len(body))), list(range(1, len(body) + 1))):
        return rows
    for number, row in zip(header, body, strict=True):
        if row[0] == number and len(row) == len(header) + 1:
            del row[0]
    return body


def _from_json(text: str) -> ArrayLike:
    stored = json.loads(text)
    if not isinstance(stored, dict):
        return stored
    tensor = stored.get("stiffness") or stored.get("conductivity")
    if not tensor:
        raise InputError("it has no entry named stiffness or conductivity")
    if stored.get("converged") is False:
        raise InputError("it is a result that did not converge; repeat the run that wrote it until it does")
    return tensor


def _from_text(text: str) -> ArrayLike:
    """A list of rows in JSON, or else a table, which may have brackets too."""
    if text.lstrip().startswith("["):
        with suppress(json.JSONDecodeError):
            return _from_json(text)
    return _table(text)


def read_tensor(path: Path) -> ArrayLike:
    """From .npy, from JSON (a matrix, or the result of `homogenize`), or from a table in text or CSV."""
    if not path.is_file():
        raise InputError(f"the target {str(path)!r} is not a file; give {FORMS}")
    try:
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise InputError("save the sheet as CSV")
        if is_npy(path):
            return np.load(path, mmap_mode="r")
        text = read_text(path)
        return _from_json(text) if _is_json(path) else _from_text(text)
    except UnicodeDecodeError:
        raise InputError(f"cannot read the tensor in {path}: it is not UTF-8 text; save it as that") from None
    except csv.Error:
        raise InputError(f"cannot read the tensor in {path}: a line is far too long for a tensor's") from None
    except (OSError, ValueError, EOFError, RecursionError) as error:
        raise InputError(f"cannot read the tensor in {path}: {error}") from error
