"""The JSON file of elastic tensors. It is strict JSON, so a missing number is null."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from ase import Atoms
from numpy.typing import ArrayLike

from cellsmith.atoms.studies.elastic import elasticity
from cellsmith.core.output import check_output, replacing
from cellsmith.core.stored import ELASTIC

CONVENTION = "GPa; Voigt order xx yy zz yz xz xy, with engineering shear"
NOTED = ("status", "reason", "force_calls", "cell_relaxed", "volume_change")  # of a result's info


def _plain(value: ArrayLike) -> object:
    return np.asarray(value).tolist() if np.isfinite(value).all() else None


def _each_plain(values: Mapping[str, ArrayLike]) -> dict[str, object]:
    return {name: _plain(value) for name, value in values.items()}


class ElasticWriter:
    def __init__(self, path: Path, overwrite: bool, origin: Mapping[str, object]) -> None:
        check_output(path, overwrite)
        self._path = path
        self._origin = origin
        self.is_folder = False
        self.remarks: list[str] = []

    def encode(self, atoms: Atoms) -> bytes:
        result = elasticity(atoms)
        info = atoms.info
        structure = {"numbers": atoms.numbers, "cell": atoms.cell.array, "positions": atoms.positions}
        record = {
            "id": str(info["id"]),
            "source": str(info["source"]),
            "formula": atoms.get_chemical_formula(),
            **{key: info[key] for key in NOTED if key in info},
            "ions_stable": result.ions_stable,
            "instability": result.instability,
            "stable": result.stable,
            "stiffness_gpa": _plain(result.stiffness),
            "bulk_modulus_gpa": _each_plain(result.bulk_modulus),
            "shear_modulus_gpa": _each_plain(result.shear_modulus),
            "youngs_modulus_gpa": _each_plain(result.youngs_modulus),
            "poissons_ratio": _each_plain(result.poissons_ratio),
            "asymmetry": _plain(result.asymmetry),
            "structure": _each_plain(structure),
        }
        return json.dumps(record).encode()

    def write(self, records: Iterable[bytes]) -> None:
        with replacing(self._path) as partial, partial.open("wb") as file:
            head = json.dumps({**ELASTIC.written(), **self._origin, "convention": CONVENTION})
            file.write(head.removesuffix("}").encode() + b', "results": [')
            for number, record in enumerate(records):
                file.write((b",\n" if number else b"\n") + record)
            file.write(b"\n]}\n")
