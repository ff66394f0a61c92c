"""Records as output files. Each output appears whole or not at all."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from ase import Atoms

from cellsmith.atoms.files import records as record_format
from cellsmith.atoms.files.fields import UNSAVED_KEY, VERSION_KEY, pack_note
from cellsmith.atoms.files.formats import format_named
from cellsmith.atoms.files.streams import is_compressed, open_bytes, plain_name
from cellsmith.atoms.files.summary import Summary, open_table
from cellsmith.atoms.files.xyz import EXTRA_KEY
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, replacing, scratch_path

_FORMATS = ("extxyz", "db", "cif", "vasp")
_HELD_BY_EXTXYZ = ("FixAtoms", "FixCartesian")  # as move_mask, which other programs read too
_EXTRA = EXTRA_KEY.encode()
_LONGEST_BLOCK_NAME = 60  # CIF allows 75 characters, and the index comes first
_LONGEST_STEM = 200  # bytes. File systems allow 255
_SEARCHED_BYTES = 16 << 20  # for our mark, which follows all of the first structure's info
_LEAST_VOLUME = 1e-9  # A^3; less is the rounding error of a flat cell
_VACUUM = 20  # A between the images of a molecule, beyond the reach of a potential
# What some system or ASE (@) does not take in a file's name, and the % that escapes them.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f\ud800-\udfff<>:"/\\|?*@%]|^[.\s-]|(?i:^(?=(con|prn|aux|nul|com\d|lpt\d)$).)'
)


class StructureWriter:
    """Checks the outputs when made, encodes results as they finish, and writes them all at the end."""

    def __init__(self, path: Path, format: str | None, overwrite: bool, summary: Path | None = None) -> None:
        self.path = Path(path)
        self.summary = None if summary is None else Path(summary)
        self.remarks: list[str] = []  # for the user, once the output is written
        self._lost: Counter[str] = Counter()  # structures, by the class of the constraint
        self._hidden: Counter[str] = Counter()
        suffix = format_named(Path(plain_name(self.path)).suffix)
        self.format = suffix if format is None else format_named(format)
        if format is not None and self.format not in _FORMATS:
            raise InputError(f"unknown output format {format!r}; choose from extxyz, db, cif, poscar")
        if format is None and suffix not in ("extxyz", "db", "cif"):
            raise InputError(
                f"cannot tell the format of {path}: end its name in .extxyz, .db or .cif, "
                "or give --output-format cif or poscar to write a folder"
            )
        is_one_cif = suffix == "cif" and not self.path.is_dir()
        self.is_folder = self.format == "vasp" or (self.format == "cif" and not is_one_cif)
        self._check_outputs(overwrite)

    def _check_outputs(self, overwrite: bool) -> None:
        if is_compressed(self.path) and (self.is_folder or self.format == "db"):
            raise InputError(f"cannot write {self.path}: a database or a folder cannot be compressed")
        if self.is_folder:
            check_folder(self.path, overwrite)
        else:
            check_output(self.path, overwrite)
        if self.summary is None:
            return
        if self.summary.resolve() == self.path.resolve():
            raise InputError(f"{self.summary} cannot be both the output and the summary")
        in_new_folder = self.is_folder and not self.path.exists() and self.summary.parent == self.path
        if not in_new_folder:
            check_output(self.summary, overwrite)

    def encode(self, atoms: Atoms) -> bytes:
        """One result as a self-contained record, the same for every output format."""
        return record_format.encode(atoms)

    def write(self, records: Iterable[bytes]) -> None:
        self._lost.clear()
        self._hidden.clear()
        with ExitStack() as stack:
            target = stack.enter_context(filling(self.path) if self.is_folder else replacing(self.path))
            results = self._decoded(records, self._open_summary(target, stack))
            structures = (atoms for _, atoms in results if atoms is not None)
            if self.is_folder:
                self._write_folder(target, structures)
            elif self.format == "db":
                from cellsmith.atoms.files.databases import write_sqlite

                write_sqlite(target, structures)
            elif self.format == "cif":
                with open_bytes(target, "wb") as file:
                    file.writelines(self._text(atoms, index) for index, atoms in enumerate(structures))
            else:
                with open_bytes(target, "wb") as file:
                    file.writelines(record for record, _ in results)
        self.remarks = self._constraint_remarks()

    def _open_summary(self, target: Path, stack: ExitStack) -> Summary | None:
        if self.summary is None:
            return None
        inside = self.is_folder and self.summary.parent == self.path
        partial = target / self.summary.name if inside else stack.enter_context(replacing(self.summary))
        return Summary(stack.enter_context(open_table(partial)))

    def _decoded(
        self, records: Iterable[bytes], summary: Summary | None
    ) -> Iterator[tuple[bytes, Atoms | None]]:
        """Each record, with its structure if anything needs that. An extxyz file needs only the record."""
        for index, record in enumerate(records):
            if self.format == "extxyz" and summary is None and _EXTRA not in record:
                yield record, None
                continue
            atoms = record_format.decode(record)
            if _EXTRA in record:
                self._lost.update(set(atoms.info.get(UNSAVED_KEY, ())))
            if self.format == "extxyz":
                self._hidden.update(_constraint_names(atoms).difference(_HELD_BY_EXTXYZ))
            if summary is not None:
                summary.add(index, atoms)
            yield record, atoms

    def _constraint_remarks(self) -> list[str]:
        remarks = []
        if self._lost:
            remarks.append(
                f"{self.path} cannot hold these constraints, and only names them under {UNSAVED_KEY}: "
                f"{_counted(self._lost)}."
            )
        if self._hidden:
            remarks.append(
                f"{self.path} holds these constraints in a form that only cellsmith reads: "
                f"{_counted(self._hidden)}. ASE finds them in a .db output."
            )
        return remarks

    def _text(self, atoms: Atoms, index: int) -> bytes:
        """A structure as CIF or POSCAR."""
        _enclose(atoms)
        if self.format == "cif":
            from cellsmith.atoms.files.cif import cif_text

            self._lose(atoms, _constraint_names(atoms))
            name = re.sub(r"[^\w.-]", "_", str(atoms.info.get("id", "")), flags=re.ASCII)
            return cif_text(atoms, pack_note(atoms, indent=0), f"{index}_{name[:_LONGEST_BLOCK_NAME]}")
        from cellsmith.atoms.files.vasp import poscar_text, selective_dynamics

        fixed, lost = selective_dynamics(atoms)
        self._lose(atoms, set(lost))
        return poscar_text(atoms, pack_note(atoms), fixed)

    def _lose(self, atoms: Atoms, constraints: set[str]) -> None:
        if constraints:
            self._lost.update(constraints)
            atoms.info[UNSAVED_KEY] = sorted(constraints.union(atoms.info.get(UNSAVED_KEY, ())))

    def name_of(self, atoms: Atoms, index: int) -> str:
        """Of its file in a folder."""
        return str(atoms.info.get("id", index)) or str(index)

    def _write_folder(self, folder: Path, structures: Iterable[Atoms]) -> None:
        suffix = f".{self.format}"
        earlier = self.path.iterdir() if self.path.is_dir() else ()
        taken = {
            file.name.casefold() for file in earlier if file.suffix.lower() == suffix and not is_result(file)
        }
        repeats: dict[str, int] = {}
        for index, atoms in enumerate(structures):
            stem = file_stem(self.name_of(atoms, index))
            name = stem + suffix
            while name.casefold() in taken:
                repeats[stem] = repeats.get(stem, 1) + 1
                name = f"{stem}~{repeats[stem]}{suffix}"
            taken.add(name.casefold())
            with (folder / name).open("xb") as file:
                file.write(self._text(atoms, index))


def _constraint_names(atoms: Atoms) -> set[str]:
    return {type(constraint).__name__ for constraint in atoms.constraints}


def _counted(structures: Counter[str]) -> str:
    parts = []
    for name, count in sorted(structures.items()):
        noun = "structure" if count == 1 else "structures"
        parts.append(f"{name} in {count} {noun}")
    return ", ".join(parts)


def check_folder(path: Path, overwrite: bool) -> None:
    if not path.is_dir():
        if os.path.lexists(path):
            raise InputError(f"{path} is a file, and this format is written as a folder")
        check_output(path, overwrite)
    elif not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"cannot write into the folder {path}: it is read-only")
    elif not overwrite and any(not name.startswith(".") for name in os.listdir(path)):
        raise InputError(f"the folder {path} is not empty; give --overwrite to write into it")


@contextmanager
def filling(path: Path) -> Iterator[Path]:
    """Yield a scratch folder. It becomes `path`, or its files move there, if the block succeeds."""
    exists = path.is_dir()
    scratch = path / ".cellsmith.partial" if exists else scratch_path(path)  # on the same file system
    shutil.rmtree(scratch, ignore_errors=True)  # left by a job that was killed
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
            return VERSION_KEY.encode() in file.read(_SEARCHED_BYTES)
    except Exception:  # each kind of compression has its own errors
        return False


def file_stem(name: str) -> str:
    # ASE takes any file with POSCAR or OUTCAR in its name for one.
    name = re.sub("(POS|CONT|OUT|XDAT)CAR", lambda word: word[0].lower(), name.replace("/", "_"))
    name = _UNSAFE.sub(lambda character: f"%{ord(character[0]):02X}", name)
    return name.encode()[:_LONGEST_STEM].decode(errors="ignore")


def _enclose(atoms: Atoms) -> None:
    """CIF and POSCAR need three cell vectors. Missing ones span the atoms and a vacuum."""
    atoms.positions = np.nan_to_num(atoms.positions, posinf=0, neginf=0)
    if not (np.isfinite(atoms.cell.array).all() and atoms.cell.complete().volume > _LEAST_VOLUME):
        atoms.cell = None
    missing = [axis for axis in range(3) if not atoms.cell.array[axis].any()]
    if missing:
        atoms.center(vacuum=_VACUUM / 2, axis=missing)
