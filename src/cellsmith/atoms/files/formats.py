"""Which files hold structures, and in which format."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import is_stream, open_bytes, plain_name
from cellsmith.core.errors import InputError


@dataclass(frozen=True)
class Format:
    """Its reader, and patterns for the names it owns, the names it shares with other files, and its start."""

    reader: str
    owned_names: str | None
    shared_names: str | None
    start: bytes

    def frames(self, path: Path) -> Iterator[Frame]:
        module, _, function = self.reader.partition(".")
        read: Callable[[Path], Iterator[Frame]] = getattr(import_module(f"{__package__}.{module}"), function)
        return read(path)


_NUMBER = rb"[ \t]*[-+]?[\d.][\d.eEdD+-]*"
FORMATS = {
    "extxyz": Format(
        "xyz.frames", r".*\.(ext)?xyz", None, rb"\A\W*\d+[ \t]*\r?\n.*\n\s*\w+(" + _NUMBER + rb"){3}"
    ),
    "cif": Format("cif.frames", r".*\.cif", None, rb"(?im)^[ \t]*(data_|_cell[_.]length_a)"),
    "traj": Format("databases.trajectory_frames", r".*\.traj", None, rb"\A.{8}ASE-Trajectory"),
    "db": Format("databases.sqlite_frames", None, r".*\.db", rb"(?s)\ASQLite format 3.*CREATE TABLE systems"),
    "json": Format("objects.frames", None, r".*\.jsonl?", rb'"(sites|abc|positions)"\s*:\s*[\[{]'),
    "espresso-in": Format("espresso.frames", r".*\.pwi", r".*\.(in|inp|pw)", rb"(?im)^\W*&system\b"),
    "lammps-data": Format(
        "lammps.frames",
        r".*\.(lammps-data|lmpdat)",
        r"data\..*|.*\.(data|lmp|lammps)",
        rb"(?m)^\s*\d+\s+atom types",
    ),
    "vasp": Format(
        "vasp.frames",
        r".*\.(vasp|poscar|contcar)|poscar|contcar",
        r".*(poscar|contcar).*",
        rb"\A.*\n" + _NUMBER + rb".*(\n\s*" + _NUMBER + rb"([ \t]" + _NUMBER + rb"){2}.*){3}\n",
    ),
}
_ALIASES = {
    "xyz": "extxyz",
    "poscar": "vasp",
    "contcar": "vasp",
    "lammps": "lammps-data",
    "espresso": "espresso-in",
    "qe": "espresso-in",
    "pymatgen": "json",
}
_BACKUP = re.compile(r".*(~|\.(bak|orig|old|swp))|#.*#", re.IGNORECASE)
_SKIPPED_FOLDERS = ("__MACOSX", "__pycache__")


def format_named(name: str) -> str:
    key = name.strip().lower().lstrip(".").replace("_", "-")
    return _ALIASES.get(key, key)


def checked_format(name: str | None) -> str | None:
    if name is not None and format_named(name) not in FORMATS:
        raise InputError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
    return None if name is None else format_named(name)


def detect(path: Path, any_name: bool = True) -> str | None:
    """The format by a name that only it uses, else by how the file starts. Raises if that cannot be read."""
    name = plain_name(path)
    for key, format in FORMATS.items():
        if _matches(format.owned_names, name):
            return key
    hinted = [key for key, format in FORMATS.items() if _matches(format.shared_names, name)]
    if not (hinted or any_name) or (path.exists() and not path.is_file()):
        return None
    with open_bytes(path) as stream:
        start = stream.read(1 << 16)
    found = (key for key in [*hinted, *(FORMATS if any_name else ())] if re.search(FORMATS[key].start, start))
    return next(found, hinted[0] if hinted and any_name else None)


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    skipped: dict[Path, int]  # for each folder that has any, its visible files that were not taken


def input_files(paths: Sequence[str | Path], format: str | None = None) -> list[Path]:
    return list_inputs(paths, format).files


def list_inputs(
    paths: Sequence[str | Path], format: str | None = None, ignored: Callable[[Path], bool] = lambda _: False
) -> Listing:
    """The files named, and the structure files in and below the folders named, sorted within each."""
    format = checked_format(format)
    files = []
    skipped = {}
    for path in map(Path, paths):
        if not (os.path.lexists(path) or is_stream(path)):
            raise InputError(f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
            continue
        visible = [file for file in _walk(path, {path.resolve()}) if not ignored(file)]
        chosen = [file for file in visible if _holds_structures(file, format)]
        if not chosen and format is not None:
            chosen = visible
        if not chosen:
            raise InputError(f"the folder {path} holds no structure files; if it does, give their --format")
        files += chosen
        if len(chosen) < len(visible):
            skipped[path] = len(visible) - len(chosen)
    return Listing(files, skipped)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder  # to be reported as unreadable
        return
    for entry in entries:
        path = Path(entry.path)
        if (
            entry.name.startswith(".")
            or entry.name in _SKIPPED_FOLDERS
            or _BACKUP.fullmatch(plain_name(path))
        ):
            continue
        if not entry.is_dir():
            if entry.is_file() or not os.path.exists(path):  # a broken link, but no pipe
                yield path
        elif path.resolve() not in seen:
            seen.add(path.resolve())
            yield from _walk(path, seen)


def _holds_structures(path: Path, format: str | None) -> bool:
    try:
        if path.name == "CONTCAR" and path.stat().st_size == 0:  # VASP leaves it so until a step ends
            return False
        found = detect(path, any_name=False)
        return (found is not None and format in (None, found)) or (found is None and path.is_dir())
    except Exception:  # named like a structure and unreadable: reading it will say why
        return True


def _matches(pattern: str | None, name: str) -> bool:
    return pattern is not None and re.fullmatch(pattern, name, re.IGNORECASE | re.DOTALL) is not None
