"""Every other format that ASE reads, with checks on what it returns.

ASE's readers are kept from starting programs, from printing, and from waiting for ever at a file's end.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.io.formats import ioformats

from cellsmith.atoms.files import guards
from cellsmith.atoms.files.elements import numbers_of_names, numbers_of_types
from cellsmith.atoms.files.fields import RESULTS, attach_results, results_of
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import OpenInput
from cellsmith.core.errors import InputError

_OPTIONS: dict[str, dict[str, object]] = {
    # Unless it is this tolerant, ASE starts CASTEP to ask for its keywords.
    "castep-cell": {"calculator_args": {"keyword_tolerance": 3}},
}
# ASE reads one structure from these, though a file may hold many. Each starts where the pattern matches.
_STARTS = {
    "sdf": r"(?m)(?<=^\$\$\$\$\n)",
    "gromacs": r"(?m)^(?=.*\n *\d+ *\n)",
    "cfg": r"(?m)^(?=Number of particles)",
    "gen": r"(?m)^(?=[ \t]*\d+[ \t]+[CSFcsf]\s)",
    "gaussian-in": r"(?im)(?<=^--link1--\n)",
}
_CONTENT = re.compile(r"(?m)^[ \t]*[^#\s]")  # neither blank nor a comment
_NWCHEM_GEOMETRY = re.compile(
    r"(?im)^[ \t]*+geometry\b(.*\n)((?:[ \t]*+system\b(?s:.*?)^[ \t]*+end\b.*\n|(?![ \t]*+end\b).*\n)*+)(.?)"
)
_TAKE_TEXT = ("aims", "aims-output")  # though ASE would open them itself, in the locale's encoding
_PERIODIC = ("eon", "sys", "qbox")  # always, though ASE does not say so
_MOST_READS_AT_END = 1000  # more than any reader makes that is about to stop
_File = str | IO[bytes] | IO[str]  # each of ASE's readers takes one of these


class _Text(io.TextIOWrapper):
    """Some of ASE's readers search for a line without noticing that the file has ended."""

    _reads_at_end = 0

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        line = super().readline(size)
        self._reads_at_end = 0 if line else self._reads_at_end + 1
        if self._reads_at_end > _MOST_READS_AT_END:
            raise InputError("the file ends too early")
        return line


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        yield


def read_piece(text: str, format: str) -> Atoms:
    """The one structure in a piece of a file."""
    with _quietly():
        return next(_images(_Text(io.BytesIO(text.encode()), encoding="utf-8"), format))


def frames(source: OpenInput, format: str) -> Iterator[Frame]:
    if format == "gpw" and not source.start.startswith((b"- of Ulm", b"AFFormat")):
        raise InputError("a .gpw file of GPAW 1.1 or earlier holds pickles, which could run any code")
    if format == "espresso-out":
        guards.check_pw_species(source.start.decode(errors="replace"))
    if format in _STARTS:
        for piece in re.split(_STARTS[format], source.read_text()):
            if _CONTENT.search(piece):
                yield partial(_read_checked, piece, format, source.types)
    elif format == "nwchem-in":
        text = source.read_text()
        guards.check_before(text, format)
        for block in _NWCHEM_GEOMETRY.findall(text):
            yield partial(_read_nwchem, *block)
    else:
        yield from _file_frames(source, format)


def bundle_frames(folder: Path) -> Iterator[Frame]:
    format = "bundletrajectory"
    for atoms in _quiet_images(str(folder), format):
        yield partial(_checked, atoms, format, ())


def _file_frames(source: OpenInput, format: str) -> Iterator[Frame]:
    """ASE is given the whole file."""
    with source.on_disk() as path:
        text = path.read_text("utf-8-sig", "replace") if guards.has_checks(format) else ""
        guards.check_before(text, format)
        with _open_for_ase(source, path, format) as file:
            images = _quiet_images(file, format)
            for atoms in _with_first_constraints(images) if format == "espresso-out" else images:
                guards.check_after(text, format, len(atoms))
                if guards.fixes_every_atom(text, format):
                    atoms.constraints = [FixAtoms(range(len(atoms)))]
                yield partial(_checked, atoms, format, source.types)
        if format == "qbox":
            guards.check_qbox_end(path)


def _with_first_constraints(images: Iterator[Atoms]) -> Iterator[Atoms]:
    """pw.x prints `if_pos` only once the atoms have moved, so a run's first step takes its second's."""
    held = None
    try:
        for atoms in images:
            if held is not None:
                if not held.constraints and np.array_equal(held.numbers, atoms.numbers):
                    held.constraints = deepcopy(atoms.constraints)
                yield held
            held = atoms
    except Exception:  # the steps before the damage still count
        if held is not None:
            yield held
        raise
    if held is not None:
        yield held


def _open_for_ase(source: OpenInput, path: Path, format: str) -> AbstractContextManager[_File]:
    kind = ioformats[format]
    if kind.isbinary:
        return path.open("rb")
    if kind.acceptsfd or format in _TAKE_TEXT:
        source.check_text()
        return _Text(path.open("rb"), encoding="utf-8-sig", errors="replace")
    return nullcontext(str(path))


def _images(file: _File, format: str) -> Iterator[Atoms]:
    kind = ioformats[format]
    index = () if kind.single else (slice(None),)
    for image in kind.read(file, *index, **_OPTIONS.get(format, {})):
        yield image["atoms"] if isinstance(image, dict) else image


def _quiet_images(file: _File, format: str) -> Iterator[Atoms]:
    """The caller's own output and warnings, between two images, are left alone."""
    images = _images(file, format)
    while True:
        with _quietly():
            atoms = next(images, None)
        if atoms is None:
            return
        yield atoms


def _read_checked(text: str, format: str, types: tuple[int, ...]) -> Atoms:
    guards.check_before(text, format)
    atoms = read_piece(text.rstrip() + "\n" if format == "gromacs" else text, format)
    guards.check_after(text, format, len(atoms))
    return _checked(atoms, format, types)


def _read_nwchem(options: str, body: str, end: str) -> Atoms:
    """ASE ignores the unit, and searches for hours unless the block is laid out as it writes one."""
    if not end:
        raise InputError("the geometry does not end, so the file may be cut short")
    if re.search(r"(?i)\bunits\s++(?!an)", options + body):
        raise InputError("only a geometry in angstroms is read; convert it")
    lines = [re.sub(r"(?i)^\s*end\b.*", "end", line) for line in body.split("\n") if line.strip()]
    atoms = read_piece("\n".join(["geometry", *lines, "end\n\n"]), "nwchem-in")
    return _checked(atoms, "nwchem-in", ())


def _checked(atoms: Atoms, format: str, types: tuple[int, ...]) -> Atoms:
    if format == "lammps-dump-binary":  # ASE takes type 1 for hydrogen
        atoms.numbers = numbers_of_types(atoms.numbers, types)
    elif format == "gromacs":  # ASE takes the first letter of any name
        atoms.numbers = numbers_of_names(atoms.arrays["atomtypes"].tolist(), atoms.positions)
        atoms.pbc = atoms.cell.rank == 3
    elif "dlp4_labels" in atoms.arrays:
        names = np.char.add(atoms.get_chemical_symbols(), atoms.arrays["dlp4_labels"])
        atoms.numbers = numbers_of_names(names.tolist(), atoms.positions)
    elif format in _PERIODIC:
        atoms.pbc = atoms.cell.rank == 3
    if len(atoms) and not atoms.numbers.any():
        raise InputError(f"this {format} file names no elements")
    # A program's own calculator would start that program when asked for an energy.
    results = {
        name: value for name, value in results_of(atoms).items() if name in RESULTS and value is not None
    }
    atoms.calc = None
    if results:
        attach_results(atoms, results)
    return atoms
