"""Records as output files. Each output appears whole or not at all."""

import csv
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from ase import Atoms

from cellsmith.atoms.files import records as record_format
from cellsmith.atoms.files.fields import VERSION, VERSION_KEY, pack_note, to_json
from cellsmith.atoms.files.formats import format_named
from cellsmith.atoms.files.streams import is_compressed, open_bytes, plain_name
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, replacing

_FORMATS = ("extxyz", "db", "cif", "vasp")
_SUMMARY = (
    *("index", "id", "source", "formula", "atoms", "status", "reason", "energy_eV", "energy_per_atom_eV"),
    *("max_force_eV_A", "volume_A3", "force_calls", "cell_relaxed", "model", "model_sha256", "settings"),
    VERSION_KEY,
)
# What some system or ASE (@) does not take in a file's name, and the % that escapes them.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f\ud800-\udfff<>:"/\\|?*@%]|^[.\s-]|(?i:^(?=(con|prn|aux|nul|com\d|lpt\d)$).)'
)


class Writer:
    """Checks the outputs when made, encodes results as they finish, and writes them all at the end."""

    def __init__(self, path: Path, format: str | None, overwrite: bool, summary: Path | None = None) -> None:
        self.path, self.summary = Path(path), summary and Path(summary)
        self.remarks: list[str] = []  # for the user, once the output is written
        suffix = format_named(Path(plain_name(self.path)).suffix)
        self.format = suffix if format is None else format_named(format)
        if format is not None and self.format not in _FORMATS:
            raise InputError(f"unknown output format {format!r}; choose from extxyz, db, cif, poscar")
        if format is None and suffix not in ("extxyz", "db", "cif"):
            raise InputError(
                f"cannot tell the format of {path}: end its name in .extxyz, .db or .cif, "
                "or give --output-format cif or poscar to write a folder"
            )
        self.is_folder = self.format == "vasp" or (
            self.format == "cif" and (suffix != "cif" or self.path.is_dir())
        )
        if is_compressed(self.path) and (self.is_folder or self.format == "db"):
            raise InputError(f"cannot write {path}: a database or a folder cannot be compressed")
        (_check_folder if self.is_folder else check_output)(self.path, overwrite)
        if self.summary is not None:
            if self.summary.resolve() == self.path.resolve():
                raise InputError(f"{summary} cannot be both the output and the summary")
            if not (self.is_folder and not self.path.exists() and self.summary.parent == self.path):
                check_output(self.summary, overwrite)

    def encode(self, atoms: Atoms) -> bytes:
        """One result as a self-contained record, the same for every output format."""
        return record_format.encode(atoms)

    def write(self, records: Iterable[bytes]) -> None:
        with ExitStack() as stack:
            target = stack.enter_context(_filling(self.path) if self.is_folder else replacing(self.path))
            if self.summary is not None:
                inside = self.is_folder and self.summary.parent == self.path
                partial = (
                    target / self.summary.name if inside else stack.enter_context(replacing(self.summary))
                )
                table = stack.enter_context(
                    partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="")
                )
                records = _summarized(records, table)
            structures = map(record_format.decode, records)
            if self.is_folder:
                self._write_folder(target, structures)
            elif self.format == "db":
                from cellsmith.atoms.files.databases import write_sqlite

                write_sqlite(target, structures)
            else:
                if self.format == "cif":
                    records = (self._text(atoms, index) for index, atoms in enumerate(structures))
                with open_bytes(target, "wb") as file:
                    file.writelines(records)

    def _text(self, atoms: Atoms, index: int) -> bytes:
        """A structure as CIF or POSCAR."""
        note = pack_note(atoms, indent=0 if self.format == "cif" else None)
        _enclose(atoms)
        if self.format == "cif":
            from cellsmith.atoms.files.cif import cif_text

            name = re.sub(r"[^\w.-]", "_", str(atoms.info.get("id", "")), flags=re.ASCII)
            return cif_text(atoms, note, f"{index}_{name[:60]}")
        from cellsmith.atoms.files.vasp import poscar_text

        return poscar_text(atoms, note)

    def _write_folder(self, folder: Path, structures: Iterable[Atoms]) -> None:
        suffix = f".{self.format}"
        earlier = self.path.iterdir() if self.path.is_dir() else ()
        taken = {
            file.name.casefold() for file in earlier if file.suffix.lower() == suffix and not is_result(file)
        }
        repeats: dict[str, int] = {}
        for index, atoms in enumerate(structures):
            stem = _file_stem(str(atoms.info.get("id", index)) or str(index))
            name = stem + suffix
            while name.casefold() in taken:
                repeats[stem] = repeats.get(stem, 1) + 1
                name = f"{stem}~{repeats[stem]}{suffix}"
            taken.add(name.casefold())
            with (folder / name).open("xb") as file:
                file.write(self._text(atoms, index))


def _check_folder(path: Path, overwrite: bool) -> None:
    if not path.is_dir():
        if os.path.lexists(path):
            raise InputError(f"{path} is a file, and this format is written as a folder")
        check_output(path, overwrite)
    elif not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"cannot write into the folder {path}: it is read-only")
    elif not overwrite and any(not name.startswith(".") for name in os.listdir(path)):
        raise InputError(f"the folder {path} is not empty; give --overwrite to write into it")


@contextmanager
def _filling(path: Path) -> Iterator[Path]:
    """Yield a scratch folder. It becomes `path`, or its files move there, if the block succeeds."""
    exists = path.is_dir()
    scratch = (path if exists else path.parent) / f".{secrets.token_hex(4)}.partial"
    scratch.mkdir()
    try:
        yield scratch
        for file in scratch.iterdir():
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if exists:
            for file in list(scratch.iterdir()):
                file.replace(path / file.name)
        else:
            scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def is_result(path: Path) -> bool:
    """Whether cellsmith wrote this file, as a result or a summary."""
    try:
        with open_bytes(path) as file:
            return VERSION_KEY.encode() in file.read(1 << 24)
    except Exception:  # each kind of compression has its own errors
        return False


def _file_stem(name: str) -> str:
    # ASE takes any file with POSCAR or OUTCAR in its name for one.
    name = re.sub("(POS|CONT|OUT|XDAT)CAR", lambda word: word[0].lower(), name.replace("/", "_"))
    name = _UNSAFE.sub(lambda character: f"%{ord(character[0]):02X}", name)
    return name.encode()[:200].decode(errors="ignore")


def _enclose(atoms: Atoms) -> None:
    """CIF and POSCAR need three cell vectors. Missing ones span the atoms and 20 A of vacuum."""
    atoms.positions = np.nan_to_num(atoms.positions, posinf=0, neginf=0)
    if not (np.isfinite(atoms.cell.array).all() and atoms.cell.complete().volume > 1e-9):
        atoms.cell = None
    if missing := [axis for axis in range(3) if not atoms.cell.array[axis].any()]:
        atoms.center(vacuum=10, axis=missing)


def _summarized(records: Iterable[bytes], file: IO[str]) -> Iterator[bytes]:
    """Pass the records on, and write a row for each."""
    csv.writer(file).writerow(_SUMMARY)
    table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    for index, record in enumerate(records):
        atoms = record_format.decode(record)
        results = getattr(atoms.calc, "results", {})
        energy = results.get("energy", np.nan)
        periodic = atoms.pbc.all() and np.isfinite(atoms.cell.array).all()
        row = atoms.info | {
            "index": index,
            "formula": atoms.symbols.formula.format("metal"),
            "atoms": len(atoms),
            "energy_eV": energy,
            "energy_per_atom_eV": energy / len(atoms),
            "max_force_eV_A": _max_force(atoms, results["forces"]) if "forces" in results else None,
            "volume_A3": float(atoms.cell.volume) if periodic else None,
            VERSION_KEY: VERSION,
        }
        table.writerow([_cell(row.get(column)) for column in _SUMMARY])
        yield record


def _max_force(atoms: Atoms, forces: np.ndarray) -> float:
    """The largest force that the constraints leave."""
    if np.isfinite(forces).all():
        for constraint in atoms.constraints:
            constraint.adjust_forces(atoms, forces)
    return float(np.linalg.norm(forces, axis=1).max())


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else to_json(value)
    return f"'{text}" if re.match(r"\s*[=+@-]|['\t\r]", text) else text
