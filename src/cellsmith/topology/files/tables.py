"""Tensor files as people save them: from NumPy, from `homogenize`, and from spreadsheets."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.physics.physics import Conduction, LinearElasticity

FORMS = "K=...,G=... or E=...,nu=... or k=... or a file with the tensor"
MOST_BYTES = {".json": 256 << 20, "": 1 << 20}  # JSON may hold the results of a campaign
ORDERS = [kind(dimension).names for dimension in (2, 3) for kind in (Conduction, LinearElasticity)]


def read_text(path: Path) -> str:
    if path.stat().st_size > (most := MOST_BYTES.get(path.suffix.lower(), MOST_BYTES[""])):
        raise InputError(f"it is larger than {most >> 20} MiB")
    return path.read_text(encoding="utf-8-sig")


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        return None


def _cells(line: str) -> list[str]:
    line = re.sub(r"\((\d[\d.]*|\d+,\d+)\)", r"-\1", line.partition("#")[0].strip())  # as accountants write
    # A comma between digits is a decimal one if it is in quotes, or if something else parts the cells.
    if re.search(r'"[^",]*\d,\d+([eE][-+]?\d+)?"|\d,\d[^,]*[;\t][^,]*\d|\d[^,]*[;\t][^,]*\d,\d', line):
        parted = re.sub(r',(?=")|(?<="),', ";", line)
        return [a or b for a, b in re.findall(r'"([^"]*)"|([^\s;",][^\s;"]*)', parted)]
    return re.findall(r"""[^\s,;|"'\[\]()]+""", line)


def _check_order(cells: list[str]) -> None:
    """Of the axes or strains that a header, or the rows' labels, name."""
    names = ["".join(sorted(cell.lower())) for cell in cells]
    for order in ORDERS:
        if (found := [name for name in names if name in order]) != order and sorted(found) == sorted(order):
            raise InputError(f"it is in the order {' '.join(found)}; put it in the order {' '.join(order)}")


def _table(text: str) -> list[list[float]]:
    """The rows of numbers. Titles, headers, comments, brackets, and labels before a row are passed over."""
    rows: list[tuple[list[str], list[float]]] = []
    for count, line in enumerate(text.splitlines(), 1):
        _check_order(cells := _cells(line))
        labels = list(itertools.takewhile(lambda cell: _number(cell) is None, cells))
        numbers = [number for number in map(_number, cells) if number is not None]
        if odd := [cell for cell in cells[len(labels) :] if _number(cell) is None]:
            if rows or (not labels and len(numbers) > 1):
                raise InputError(f"line {count} has {odd[0]!r} among its numbers")
        elif len(numbers) > 1:
            rows.append((labels, numbers))
    rows = [(labels, row) for labels, row in rows if not labels or len(row) == len(rows[-1][1])]
    _check_order([label for labels, _ in rows for label in labels])
    return _without_numbering([row for _, row in rows])


def _without_numbering(rows: list[list[float]]) -> list[list[float]]:
    """Drop a header, and first column, that count from 0 or 1, as those of pandas do."""
    if len(rows) < 3 or rows[0] not in (list(range(len(rows) - 1)), list(range(1, len(rows)))):
        return rows
    return [
        row[1:] if row[0] == n and len(row) == len(rows) else row
        for n, row in zip(rows[0], rows[1:], strict=True)
    ]


def read_tensor(path: Path) -> Any:
    """From .npy, from JSON (a matrix, or the result of `homogenize`), or from a table in text or CSV."""
    if not path.is_file():
        raise InputError(f"the target {str(path)!r} is not a file; give {FORMS}")
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise InputError("save the sheet as CSV")
        if path.suffix.lower() != ".json":
            return _table(read_text(path))
        stored = json.loads(read_text(path))
        if isinstance(stored, dict) and not (stored := stored.get("stiffness") or stored.get("conductivity")):
            raise InputError("it has no entry named stiffness or conductivity")
        return stored
    except UnicodeDecodeError:
        raise InputError(f"cannot read the tensor in {path}: it is not UTF-8 text; save it as that") from None
    except (OSError, ValueError, EOFError, RecursionError) as error:
        raise InputError(f"cannot read the tensor in {path}: {error}") from error
