"""Every other format that ASE reads, with checks on what it returns.

ASE's readers are kept from starting programs, from printing, and from waiting for ever at a file's end.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.io.espresso import label_to_symbol
from ase.io.formats import ioformats

from cellsmith.atoms.files.elements import numbers_of_names, numbers_of_types
from cellsmith.atoms.files.fields import ATOM_RESULTS, CELL_RESULTS, attach_results, results_of
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import Source
from cellsmith.core.errors import InputError

_OPTIONS: dict[str, dict[str, Any]] = {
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
# In these, structures cannot be told apart, so a file in which the pattern repeats is refused.
_ONCE = {
    "castep-cell": r"(?im)^[ \t]*%block[ \t]+positions_(?:abs|frac)\s",
    "aims": r"(?m)(?:^[ \t]*lattice_vector\b(?s:.*?)){3}",
    "turbomole": r"(?m)^\$coord\s",
    "gromos": r"(?m)^POSITION(?:RED)?\s",
    "dmol-car": r"(?m)^!BIOSYM archive",
    "struct": r"NONEQUIV",
    "magres": r"(?m)^[\[<]atoms[\]>]",
}
# What follows the last atom. Without it ASE returns the atoms that are there.
_ENDS = {
    "dmol-car": r"(?m)^end\s",
    "gromos": r"(?m)^(?>POSITION(?s:.*?)^END)",
    "runnerdata": r"(?m)^end\b(?!(?s:.*?)^begin)",
    "turbomole": r"(?m)^\$coord(?s:.*?)^\$",
}
_CASTEP_UNIT = re.compile(r"(?im)^[ \t]*%block[ \t]+(?:lattice_\w+|positions_abs)\s++([a-z]\w*)[ \t]*$")
_CASTEP_UNITS = ("ang", "bohr", "nm", "pm", "cm", "m")  # ASE takes any other for angstrom
_PW_SPECIES = re.compile(r"(?m)^ +(\S+) +[\d.]+ +[\d.]+ +([A-Za-z]{1,2}) ?\( ?1\.00\)")  # label, element
_NWCHEM_GEOMETRY = re.compile(
    r"(?im)^[ \t]*+geometry\b(.*\n)((?:[ \t]*+system\b(?s:.*?)^[ \t]*+end\b.*\n|(?![ \t]*+end\b).*\n)*+)(.?)"
)
_TAKE_TEXT = ("aims", "aims-output")  # though ASE would open them itself, in the locale's encoding
# The number of atoms, where ASE does not check it.
_COUNTS = {"gromacs": r"\A.*\n *(\d+)", "sdf": r"\A(?:.*\n){3}([ \d]{2}\d)", "gen": r"\A\s*(\d+)"}
_PERIODIC = ("eon", "sys", "qbox")  # always, though ASE does not say so
_MOST_READS_AT_END = 1000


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
def quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        yield


def read_piece(text: str, format: str, **options: Any) -> Atoms:
    """The one structure in a piece of a file."""
    with quietly():
        return next(_images(_Text(io.BytesIO(text.encode()), encoding="utf-8"), format, options))


def frames(source: Source, format: str) -> Iterator[Frame]:
    if format == "gpw" and not source.start.startswith((b"- of Ulm", b"AFFormat")):
        raise InputError("a .gpw file of GPAW 1.1 or earlier holds pickles, which could run any code")
    if format in _STARTS:
        pieces = re.split(_STARTS[format], source.read_text())
        for piece in filter(re.compile(r"(?m)^[ \t]*[^#\s]").search, pieces):
            yield partial(_read_checked, piece, format, source.types)
        return
    if format == "nwchem-in":
        for block in _NWCHEM_GEOMETRY.findall(source.read_text()):
            yield partial(_read_nwchem, *block)
        return
    if format == "espresso-out":
        _check_pw_species(source.start.decode(errors="replace"))
    kind = ioformats[format]
    with source.on_disk() as path, ExitStack() as stack:
        if format in _ONCE or format in _ENDS:
            _check_whole(path.read_text("utf-8-sig", "replace"), format)
        file: Any = str(path)
        if kind.isbinary:
            file = stack.enter_context(path.open("rb"))
        elif kind.acceptsfd or format in _TAKE_TEXT:
            source.check_text()
            file = stack.enter_context(_Text(path.open("rb"), encoding="utf-8-sig", errors="replace"))
        yield from _checked_frames(_images(file, format, _OPTIONS.get(format, {})), format, source.types)


def bundle_frames(folder: Path) -> Iterator[Frame]:
    format = "bundletrajectory"
    return _checked_frames(_images(str(folder), format, {}), format, ())


def _images(file: Any, format: str, options: dict[str, Any]) -> Iterator[Atoms]:
    kind = ioformats[format]
    index = () if kind.single else (slice(None),)
    for image in kind.read(file, *index, **options):
        yield image["atoms"] if isinstance(image, dict) else image


def _checked_frames(images: Iterator[Atoms], format: str, types: tuple[int, ...]) -> Iterator[Frame]:
    while True:
        with quietly():
            atoms = next(images, None)
        if atoms is None:
            return
        yield partial(_checked, atoms, format, types)


def _read_checked(text: str, format: str, types: tuple[int, ...]) -> Atoms:
    if format == "sdf":
        _check_molecule(text)
    atoms = read_piece(text.rstrip() + "\n" if format == "gromacs" else text, format)
    _check_count(atoms, text, format)
    return _checked(atoms, format, types)


def _read_nwchem(options: str, body: str, end: str) -> Atoms:
    """ASE ignores the unit, and searches for hours unless the block is laid out as it writes one."""
    if not end:
        raise InputError("the geometry does not end, so the file may be cut short")
    if re.search(r"(?i)\bunits\s++(?!an)", options + body):
        raise InputError("only a geometry in angstroms is read; convert it")
    lines = [re.sub(r"(?i)^\s*end\b.*", "end", line) for line in body.split("\n") if line.strip()]
    return _checked(read_piece("\n".join(["geometry", *lines, "end\n\n"]), "nwchem-in"), "nwchem-in", ())


def _check_count(atoms: Atoms, text: str, format: str) -> None:
    announced = re.search(_COUNTS[format], text) if format in _COUNTS else None
    if announced and int(announced[1]) != len(atoms):
        raise InputError(f"the header announces {int(announced[1])} atoms and the file has {len(atoms)}")


def _check_whole(text: str, format: str) -> None:
    if format in _ENDS and not re.search(_ENDS[format], text):
        raise InputError("the list of atoms does not end as it should, so the file may be cut short")
    if format == "castep-cell":
        _check_castep_cell(re.sub("[!#].*", "", text))
    count = len(re.findall(_ONCE[format], text)) if format in _ONCE else 1
    if count > 1:
        raise InputError(f"the file holds {count} structures, and {format} has room for one; split it")


def _check_castep_cell(text: str) -> None:
    if re.search(r"(?i)\smixture\s*[:=(]", text):
        raise InputError("partial occupancies (MIXTURE): make an ordered structure, with one atom a site")
    for unit in _CASTEP_UNIT.findall(text):
        if unit.lower() not in _CASTEP_UNITS:
            raise InputError(f"the unit {unit} is not read; use one of {', '.join(_CASTEP_UNITS)}")


def _check_pw_species(start: str) -> None:
    """ASE takes the element from the label, and pw.x from the pseudopotential."""
    for label, element in _PW_SPECIES.findall(start):
        if label_to_symbol(label) != element.capitalize():
            raise InputError(f"the species {label} is {element}, which its label does not tell; rename it")


def _check_molecule(text: str) -> None:
    """A drawing is flat, and leaves out the hydrogens."""
    lines = text.split("\n", 4)
    if "V3000" in lines[3]:
        raise InputError("only V2000 molfiles are read; save it as V2000, or as xyz")
    if lines[1][20:22] == "2D":
        raise InputError("the molecule is a 2D drawing; add its hydrogens and make 3D coordinates first")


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
    known = CELL_RESULTS | ATOM_RESULTS
    results = {
        name: value for name, value in results_of(atoms).items() if name in known and value is not None
    }
    atoms.calc = None
    if results:
        attach_results(atoms, results)
    return atoms
