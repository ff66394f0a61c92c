"""The folder of results. A record is a ZIP archive of one structure's share, so each rank draws its own."""

import csv
import hashlib
import io
import json
import os
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from ase import Atoms

from cellsmith.atoms.files import records
from cellsmith.atoms.files.summary import open_table, table_cell
from cellsmith.atoms.files.writing import check_folder, file_stem, filling
from cellsmith.atoms.studies.phonons.plot import draw_phonons
from cellsmith.atoms.studies.phonons.result import Phonons, phonons_of

STRUCTURES = "relaxed.extxyz"
TABLE = "phonons.csv"
FREQUENCIES = "frequencies.csv"
NAMING = ("index", "id", "formula")
COLUMNS = {
    TABLE: (
        *(*NAMING, "atoms", "status", "reason", "stable", "lowest_frequency_THz", "imaginary_share"),
        *("lo_to_splitting", "energy_eV", "zero_point_energy_eV", "temperature_K", "free_energy_eV"),
        *("entropy_eV_K", "heat_capacity_eV_K"),
    ),
    FREQUENCIES: (*NAMING, "frequency_THz", "wavenumber_per_cm"),
}
OWN_FILES = {".yaml", ".png"}  # of each structure
CHECKSUMS = ".cellsmith.sha256"  # of those files, as sha256sum lists them: a later run removes no other
WAVENUMBERS_A_THZ = 1e12 / 29_979_245_800
DOTS_AN_INCH = 100


def _rows(result: Phonons, temperatures: Sequence[float]) -> dict[str, list[list[object]]]:
    """Of each table, without the index."""
    atoms = result.atoms
    naming = [str(atoms.info["id"]), atoms.get_chemical_formula("metal")]
    stable = result.stable if result.vibrations else None
    verdict = [
        *(len(atoms), result.status, atoms.info.get("reason", result.instability), stable),
        *(result.lowest_frequency_thz, result.imaginary_share, result.lo_to_splitting),
        *(atoms.calc.results["energy"], result.zero_point_energy),
    ]
    thermal = zip(*result.thermal(temperatures), strict=True)
    return {
        TABLE: [[*naming, *verdict, *row] for row in thermal],
        FREQUENCIES: [[*naming, f, WAVENUMBERS_A_THZ * f] for f in result.frequencies_thz],
    }


def _checksum(path: Path) -> bytes:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}  ".encode() + os.fsencode(path.name) + b"\n"


def _untouched_files(folder: Path) -> list[Path]:
    """Of the structures of an earlier run: those that still have the name and the content that it gave."""
    if not (folder / CHECKSUMS).is_file():
        return []
    lines = set((folder / CHECKSUMS).read_bytes().splitlines(keepends=True))
    names = {os.fsdecode(line.partition(b"  ")[2][:-1]) for line in lines}
    listed = (path for path in folder.iterdir() if path.name in names and path.is_file())
    return [path for path in listed if _checksum(path) in lines]


class PhononWriter:
    is_folder = True

    def __init__(self, path: Path, overwrite: bool, temperatures: Sequence[float]) -> None:
        check_folder(path, overwrite)
        self._path = path
        self._temperatures = temperatures
        self.remarks: list[str] = []

    def encode(self, atoms: Atoms) -> bytes:
        result = phonons_of(atoms)
        record = io.BytesIO()
        with zipfile.ZipFile(record, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(STRUCTURES, records.encode(atoms))
            archive.writestr("rows", json.dumps(_rows(result, self._temperatures)))
            if result.phonopy:
                document = result.phonopy.to_phonopy_yaml(settings={"force_constants": True})
                document.symmetry = result.phonopy.primitive_symmetry  # the supercell's needs a long search
                archive.writestr(".yaml", str(document))
            if result.vibrations:
                # A letter that the font lacks is drawn as a box, which needs no warning.
                with archive.open(".png", "w") as file, warnings.catch_warnings(action="ignore"):
                    draw_phonons(result, str(atoms.info["id"])).savefig(file, format="png", dpi=DOTS_AN_INCH)
        return record.getvalue()

    def write(self, records: Iterable[bytes]) -> None:
        outdated = set(_untouched_files(self._path))  # they would pass for this run's
        with filling(self._path) as folder, ExitStack() as stack:
            structures = stack.enter_context((folder / STRUCTURES).open("wb"))
            checksums = stack.enter_context((folder / CHECKSUMS).open("wb"))
            tables = {}
            for name, columns in COLUMNS.items():
                file = stack.enter_context(open_table(folder / name))
                tables[name] = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
                tables[name].writerow(columns)
            for index, record in enumerate(records):
                archive = zipfile.ZipFile(io.BytesIO(record))
                structures.write(archive.read(STRUCTURES))
                rows = json.loads(archive.read("rows"))
                for name, table in tables.items():
                    table.writerows([index, *map(table_cell, row)] for row in rows[name])
                stem = f"{index}-{file_stem(rows[TABLE][0][0])}"
                for suffix in sorted(OWN_FILES.intersection(archive.namelist())):
                    path = folder / f"{stem}{suffix}"
                    path.write_bytes(archive.read(suffix))
                    checksums.write(_checksum(path))
                    outdated.discard(self._path / path.name)
        for path in outdated:
            path.unlink(missing_ok=True)
