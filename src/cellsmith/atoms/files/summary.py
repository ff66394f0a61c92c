"""The CSV table with a row for each result."""

import csv
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO

import numpy as np
from ase import Atoms
from ase.units import GPa

from cellsmith.atoms.files.fields import MINIMUM_KEYS, VERSION, VERSION_KEY, results_of, to_json
from cellsmith.atoms.files.streams import open_bytes
from cellsmith.core import voigt

_STRESSES = [f"stress_{axes}_GPa" for axes in voigt.NAMES[3]]
_COLUMNS = (
    *("index", "id", "source", "formula", "atoms", "status", "reason", "energy_eV", "energy_per_atom_eV"),
    *("max_force_eV_A", "volume_A3", "force_calls", "cell_relaxed", "model", "model_sha256", "settings"),
    *(VERSION_KEY, "cellsmith_job", "head", "enthalpy_eV", "volume_change", *_STRESSES),
    *(f"{key}_eV" if key == "energy_gain" else key for key in MINIMUM_KEYS),
)


@contextmanager
def open_table(path: Path) -> Iterator[IO[str]]:
    """For writing, as spreadsheets read it. It is compressed if its suffix says so."""
    with open_bytes(path, "wb") as stream, TextIOWrapper(stream, "utf-8-sig", "backslashreplace", "") as file:
        yield file


class Summary:
    def __init__(self, file: IO[str]) -> None:
        csv.writer(file).writerow(_COLUMNS)
        self._table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)

    def add(self, index: int, atoms: Atoms) -> None:
        results = results_of(atoms)
        energy = results.get("energy", math.nan)
        has_cell = np.isfinite(atoms.cell.array).all() and atoms.pbc.any() and atoms.cell.rank == 3
        stress = results["stress"] / GPa if has_cell and "stress" in results else np.full(6, np.nan)
        row = atoms.info | {
            "index": index,
            "formula": atoms.symbols.formula.format("metal"),
            "atoms": len(atoms),
            "energy_eV": energy,
            "energy_per_atom_eV": energy / len(atoms),
            "max_force_eV_A": _max_force(atoms, results["forces"]) if "forces" in results else None,
            "volume_A3": float(atoms.cell.volume) if has_cell and atoms.pbc.all() else None,
            VERSION_KEY: VERSION,
            "enthalpy_eV": atoms.info.get("enthalpy"),
            "energy_gain_eV": atoms.info.get("energy_gain"),
            **dict(zip(_STRESSES, stress.tolist(), strict=True)),
        }
        self._table.writerow([table_cell(row.get(column)) for column in _COLUMNS])


def _max_force(atoms: Atoms, forces: np.ndarray) -> float:
    """The largest force that the constraints leave."""
    left = forces.copy()
    if np.isfinite(left).all():
        for constraint in atoms.constraints:
            constraint.adjust_forces(atoms, left)
    return float(np.linalg.norm(left, axis=1).max())


def table_cell(value: object) -> str | float:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else to_json(value)
    return f"'{text}" if re.match(r"\s*[=+@-]|['\t\r]", text) else text
