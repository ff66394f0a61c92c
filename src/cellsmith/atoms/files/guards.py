"""Checks on the text of formats that ASE would read without a word, though it is cut short or ambiguous."""

import mmap
import re
from pathlib import Path

from ase.io.espresso import label_to_symbol

from cellsmith.core.errors import InputError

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
# What a file may say of its atoms, and ASE would pass over.
_DROPPED = {
    "turbomole": r"(?im)^\$(periodic[ \t]+[123]|coord[ \t]+(angs|frac))",
    "castep-cell": r"(?im)^[ \t]*%block[ \t]+nonlinear_constraints",
    "abinit-in": r"(?im)^[^#!\n]*?\b(iatfix[xyz]?|nconeq)\b",
    "nwchem-in": r"(?im)^[ \t]*(fix[ \t]+atom|set[ \t]+geometry:actlist)",
    "gaussian-in": (
        r"(?im)\bunits?[ \t=(]++(au|bohr)"
        r"|^[ \t]*+[XBAD]([ \t]++[\d*]++)++[ \t]++F[ \t]*$"  # a frozen coordinate
        r"|^[ \t]*+[A-Z]\S*+[ \t]++-\d++(?=([ \t]++[-+.\d]++){3})"  # a frozen atom
    ),
}
_CASTEP_FIXES_ALL = r"(?im)^[ \t]*fix_all_ions[ \t:=]++\.?t"
_OPEN_GROMOS_BOX = r"(?m)^BOX\s(?!(?s:.*?)^END)"
# The line of charge and multiplicity, the atoms, and a blank line.
_GAUSSIAN_MOLECULE = r"(?m)\A(?>(?s:.*?)^[ \t]*+[-+]?\d+[ \t,]+\d.*\n)(?s:.*?)^[ \t]*+\n"
# The number of atoms, where ASE does not check it.
_COUNTS = {
    "gromacs": r"\A.*\n *(\d+)",
    "sdf": r"\A(?:.*\n){3}([ \d]{2}\d)",
    "gen": r"\A\s*(\d+)",
    "dlp4": r"\A.*\n[ \t]*\d+[ \t]+\d+[ \t]+([1-9]\d*)\s",  # it is optional
    "rmc6f": r"(?im)^[ \t]*Number of atoms:[ \t]*(\d+)",
}
_CASTEP_UNIT = re.compile(r"(?im)^[ \t]*%block[ \t]+(?:lattice_\w+|positions_abs)\s++([a-z]\w*)[ \t]*$")
_CASTEP_UNITS = ("ang", "bohr", "nm", "pm", "cm", "m")  # ASE takes any other for angstrom
_SDF_DIMENSIONS = slice(20, 22)  # in the second line
_PW_SPECIES = re.compile(r"(?m)^ +(\S+) +[\d.]+ +[\d.]+ +([A-Za-z]{1,2}) ?\( ?1\.00\)")  # label, element


def has_checks(format: str) -> bool:
    """Whether `check_before` or `check_after` needs the file's text."""
    return any(format in table for table in (_ONCE, _ENDS, _COUNTS, _DROPPED))


def check_before(text: str, format: str) -> None:
    """Refuse a text that ASE must not parse."""
    if format in _ENDS and not re.search(_ENDS[format], text):
        raise InputError("the list of atoms does not end as it should, so the file may be cut short")
    dropped = re.search(_DROPPED[format], text) if format in _DROPPED else None
    if dropped:
        raise InputError(
            f"{dropped[0].strip()[-40:]!r} gives a cell, unit or constraint that cannot be read from "
            f"{format}; convert the file, as to extxyz or POSCAR"
        )
    if format == "castep-cell":
        _check_castep_cell(re.sub("[!#].*", "", text))
    if format == "sdf":
        _check_molecule(text)
    if format == "gromos" and re.search(_OPEN_GROMOS_BOX, text):
        raise InputError("the BOX has no END, so the file may be cut short")
    count = len(re.findall(_ONCE[format], text)) if format in _ONCE else 1
    if count > 1:
        raise InputError(f"the file holds {count} structures, and {format} has room for one; split it")


def check_after(text: str, format: str, atoms: int) -> None:
    """Refuse a text that promises more than the `atoms` that ASE found in it."""
    if format == "gaussian-in" and not re.search(_GAUSSIAN_MOLECULE, text):
        raise InputError("no blank line follows the atoms, so the file may be cut short; Gaussian needs one")
    announced = re.search(_COUNTS[format], text) if format in _COUNTS else None
    if announced and int(announced[1]) != atoms:
        raise InputError(f"the header announces {int(announced[1])} atoms and the file has {atoms}")


def fixes_every_atom(text: str, format: str) -> bool:
    return format == "castep-cell" and re.search(_CASTEP_FIXES_ALL, text) is not None


def check_qbox_end(path: Path) -> None:
    """ASE passes over a step that does not end."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.rfind(b"<iteration") > content.rfind(b"</iteration>"):
            raise InputError("the last iteration does not end, so the file may be cut short")


def _check_castep_cell(text: str) -> None:
    if re.search(r"(?i)\smixture\s*[:=(]", text):
        raise InputError("partial occupancies (MIXTURE): make an ordered structure, with one atom a site")
    for unit in _CASTEP_UNIT.findall(text):
        if unit.lower() not in _CASTEP_UNITS:
            raise InputError(f"the unit {unit} is not read; use one of {', '.join(_CASTEP_UNITS)}")


def check_pw_species(start: str) -> None:
    """ASE takes the element from the label, and pw.x from the pseudopotential."""
    for label, element in _PW_SPECIES.findall(start):
        if label_to_symbol(label) != element.capitalize():
            raise InputError(f"the species {label} is {element}, which its label does not tell; rename it")


def _check_molecule(text: str) -> None:
    """A drawing is flat, and leaves out the hydrogens."""
    lines = text.split("\n", 4)
    if "V3000" in lines[3]:
        raise InputError("only V2000 molfiles are read; save it as V2000, or as xyz")
    if lines[1][_SDF_DIMENSIONS] == "2D":
        raise InputError("the molecule is a 2D drawing; add its hydrogens and make 3D coordinates first")
