"""The formats, under ASE's names, and how each is known by a file's name and start.

The table holds what a folder is searched for, without importing `ase.io`. It asks for more than ASE does,
which takes README.md for a CASTEP run. A file given by name may be of any other format that ASE knows.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from pathlib import Path

from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import OpenInput, plain_name
from cellsmith.core.errors import InputError


@dataclass(frozen=True)
class Format:
    start: bytes | None  # a pattern found in the first block
    _: KW_ONLY
    owned_names: str | None = None  # that no other kind of file has
    shared_names: str | None = None  # that count only together with `start`
    reader: str | None = None  # "module.function"; None where ASE reads it as it stands
    output_of: str | None = None  # the format of the input, if this is what a calculation prints


_NUMBER = rb"[ \t]*[-+]?[\d.][\d.eEdD+-]*+"
_VASP_START = rb"\A.*\n" + _NUMBER + rb".*(\n\s*+" + _NUMBER + rb"([ \t,]+" + _NUMBER + rb"){2}.*){3}\n"
_COMMENTS = rb"\A\s*+(#.*\s++)*+"
_LOG = r"(?!geometry\.out$).*\.(out|log)"  # GEOMETRY.OUT is Elk's
FORMATS = {
    "vasp-out": Format(rb"\A\s*vasp\.\d", shared_names=r".*outcar.*", output_of="vasp"),
    "vasp-xml": Format(rb"\A[^<]*(<\?xml.*>\s*)?<modeling>", shared_names=r".*\.xml", output_of="vasp"),
    "espresso-out": Format(rb"Program PWSCF", shared_names=_LOG + r"|.*\.pwo", output_of="espresso-in"),
    "aims-output": Format(rb"Invoking FHI-aims|FHI-aims version +:", shared_names=_LOG, output_of="aims"),
    "gaussian-out": Format(rb"Entering Gaussian System", shared_names=_LOG, output_of="gaussian-in"),
    "orca-output": Format(rb"\* O   R   C   A \*", shared_names=_LOG, output_of="extxyz"),
    "castep-castep": Format(rb"CCC +AA +SSS", shared_names=r".*\.castep", output_of="castep-cell"),
    "castep-geom": Format(rb"<-- R", shared_names=r".*\.geom", output_of="castep-cell"),
    "lammps-dump-text": Format(
        rb"\A\W*ITEM: (TIME|UNITS)",
        owned_names=r".*\.lammpstrj",
        shared_names=r".*dump.*",
        reader="lammps_dump.frames",
        output_of="lammps-data",
    ),
    "extxyz": Format(
        rb"\A\W*+\d+[ \t]*\r?\n.*\n\s*+\w+(" + _NUMBER + rb"){3}",
        owned_names=r".*\.(ext)?xyz",
        reader="xyz.frames",
    ),
    "cif": Format(rb"(?im)^[ \t]*+(data_|_cell[_.]length_a)", owned_names=r".*\.cif", reader="cif.frames"),
    "traj": Format(rb"\A.{8}ASE-Trajectory", owned_names=r".*\.traj", reader="databases.trajectory_frames"),
    "db": Format(
        rb"(?s)\ASQLite format 3.*CREATE TABLE systems",
        shared_names=r".*\.db",
        reader="databases.sqlite_frames",
    ),
    "aselmdb": Format(
        rb"(?s)\A.{16}\xde\xc0\xef\xbe", owned_names=r".*\.aselmdb", reader="databases.lmdb_frames"
    ),
    "json": Format(
        rb'"(sites|abc|positions)"\s*:\s*[\[{]', shared_names=r".*\.jsonl?", reader="objects.frames"
    ),
    "espresso-in": Format(
        rb"(?im)^[^\w\n]*&system\b",
        owned_names=r".*\.pwi",
        shared_names=r".*\.(in|inp|pw)",
        reader="espresso.frames",
    ),
    "aims": Format(
        _COMMENTS + rb"(atom|atom_frac|lattice_vector)[ \t]+[-+.\d]", shared_names=r".*\.in|geometry\.in.*"
    ),
    "lammps-data": Format(
        rb"(?m)^[ \t]*+\d+[ \t]+atom types",
        owned_names=r".*\.(lammps-data|lmpdat)",
        shared_names=r"data\..*|.*\.(data|lmp|lammps)",
        reader="lammps.frames",
    ),
    "vasp": Format(
        _VASP_START,
        owned_names=r".*\.(vasp|poscar|contcar)|poscar|contcar",
        shared_names=r".*(poscar|contcar).*",
        reader="vasp.frames",
    ),
    "vasp-xdatcar": Format(_VASP_START, shared_names=r".*xdatcar.*", reader="vasp.frames", output_of="vasp"),
    "proteindatabank": Format(
        rb"(?m)^(ATOM  |HETATM)[ \d]{5}|^CRYST1", shared_names=r".*\.(pdb|ent)", reader="pdb.frames"
    ),
    "res": Format(rb"(?m)^SFAC\b", shared_names=r".*\.(res|shelx)", reader="shelx.frames"),
    "castep-cell": Format(rb"(?i)%block[ \t]+(lattice|positions)_", shared_names=r".*\.cell"),
    "castep-md": Format(rb"<-- R", shared_names=r".*\.md", output_of="castep-cell"),
    "xsf": Format(rb"(?m)^[ \t]*+(PRIMVEC|ATOMS\s*?$)", shared_names=r".*\.a?xsf"),
    "gen": Format(_COMMENTS + rb"\d+[ \t]+[CSFcsf]\s", shared_names=r".*\.gen"),
    "cfg": Format(rb"(?m)^Number of particles", shared_names=r".*\.cfg"),
    "magres": Format(rb"#\$magres-abinitio", shared_names=r".*\.magres"),
    "sdf": Format(rb"(?m) V[23]000\s*?$", shared_names=r".*\.(sdf|mol)"),
    "gromacs": Format(rb"\A.*\n *\d+ *\r?\n[ \d]{5}.{10}[ \d]{5}" + _NUMBER, shared_names=r".*\.gro"),
    "gaussian-in": Format(rb"\A\s*+[%#](?s:.*?)\n *-?\d +\d+[ \r]*\n *[A-Z]", shared_names=r".*\.(gjf|com)"),
    "turbomole": Format(rb"\A\$coord", shared_names=r"coord|.*\.(coord|tmol)"),
    "dlp4": Format(rb"\A.*\n *[012] +[0-7]\b.*\n", shared_names=r"config|revcon"),
    "eon": Format(None, owned_names=r".*\.con"),
    "xsd": Format(rb"<XSD Version", shared_names=r".*\.xsd"),
    "dmol-car": Format(rb"\A!BIOSYM archive", shared_names=r".*\.car"),
    "dmol-arc": Format(rb"\A!BIOSYM archive", shared_names=r".*\.arc"),
    "struct": Format(rb"NONEQUIV", shared_names=r".*\.struct"),
    "siesta-xv": Format(None, owned_names=r".*\.xv"),
    "gromos": Format(None, owned_names=r".*\.g96"),
    "nwchem-in": Format(None, owned_names=r".*\.nwi"),
    "rmc6f": Format(None, owned_names=r".*\.rmc6f"),
    "cjson": Format(None, owned_names=r".*\.cjson"),
}
_ALIASES = {
    "xyz": "extxyz",
    "poscar": "vasp",
    "contcar": "vasp",
    "outcar": "vasp-out",
    "vasprun": "vasp-xml",
    "xdatcar": "vasp-xdatcar",
    "lammps": "lammps-data",
    "lammps-dump": "lammps-dump-text",
    "espresso": "espresso-in",
    "qe": "espresso-in",
    "pymatgen": "json",
    "pdb": "proteindatabank",
    "cell": "castep-cell",
    "gro": "gromacs",
    "mol": "sdf",
    "struct-out": "struct_out",
}
_UNPICKLES = "it is a Python pickle, which could run any code; convert it to extxyz if you trust it"
_CONNECTS = "cellsmith opens no connection to a server; copy the rows to a .db file with `ase db`"
_REFUSED = {"mysql": _CONNECTS, "postgresql": _CONNECTS, "pickle": _UNPICKLES, "pickletrajectory": _UNPICKLES}
_PICKLE = re.compile(rb"PickleTrajectory|\x80[\x02-\x05]")
_COMMON = (".md", ".dat")  # suffixes that ASE takes for one program's
# The starts of the others are only numbers, or another format's too.
_DISTINCTIVE = [key for key in FORMATS if key not in ("vasp", "vasp-xdatcar", "dlp4", "dmol-car")]


def format_named(name: str) -> str:
    key = name.strip().lower().lstrip(".").replace("_", "-")
    return _ALIASES.get(key, key)


def checked_format(name: str | None) -> str | None:
    if name is None:
        return None
    format = format_named(str(name))
    if format in _REFUSED:
        raise InputError(f"the format {format} is not read: {_REFUSED[format]}")
    if format not in FORMATS and not _ase_reads(format):
        raise InputError(
            f"unknown format {name!r}; choose from {', '.join(sorted(FORMATS))}, "
            "or another that `ase info --formats` lists"
        )
    return format


def frames_of(source: OpenInput, format: str) -> Iterator[Frame]:
    if _PICKLE.match(source.start):
        raise InputError(_UNPICKLES)
    reader = FORMATS[format].reader if format in FORMATS else None
    if reader is None:
        from cellsmith.atoms.files import general

        return general.frames(source, format)
    module, _, function = reader.partition(".")  # loaded only now: most import ase.io or gemmi
    return getattr(import_module(f"{__package__}.{module}"), function)(source)


def owner_of(path: Path) -> str | None:
    """The format that alone uses such a name."""
    name = plain_name(path)
    return next((key for key, format in FORMATS.items() if _matches(format.owned_names, name)), None)


def hinted_by(path: Path) -> list[str]:
    """The formats that use such a name, as other files do."""
    name = plain_name(path)
    return [key for key, format in FORMATS.items() if _matches(format.shared_names, name)]


def first_fitting(formats: list[str], start: bytes) -> str | None:
    start = start.removeprefix(codecs.BOM_UTF8)
    if b"\n" not in start:
        start = start.replace(b"\r", b"\n")
    for key in formats:
        pattern = FORMATS[key].start
        if pattern is not None and re.search(pattern, start):
            return key
    return None


def detect(path: Path, start: bytes) -> str:
    """The format of a file that the user named."""
    hinted = hinted_by(path)
    format = (
        owner_of(path)
        or first_fitting([*hinted, *_DISTINCTIVE], start)
        or (None if hinted else _ase_by_name(plain_name(path)))
        or first_fitting(["vasp"], start)
        or _ase_by_start(start)
        or next((key for key in hinted if FORMATS[key].output_of is None), None)  # to say what is wrong
    )
    if format is not None:
        return format
    if _PICKLE.match(start):
        raise InputError(_UNPICKLES)
    raise InputError("the format is not recognized; give --format, such as extxyz, cif, vasp or lammps-data")


def _ase_by_name(name: str) -> str | None:
    from ase.io.formats import UnknownFileTypeError, filetype

    try:
        format = format_named(filetype(f"/{name}", read=False))  # a bare name could pass for a server's
    except UnknownFileTypeError:
        return None
    if format in _REFUSED or name.endswith(_COMMON) or not _ase_reads(format):
        return None
    return format


def _ase_by_start(start: bytes) -> str | None:
    from ase.io.formats import UnknownFileTypeError, match_magic

    try:
        return format_named(match_magic(start).name)
    except UnknownFileTypeError:
        return None


def _ase_reads(format: str) -> bool:
    from ase.io.formats import ioformats

    return format in ioformats and ioformats[format].can_read


def _matches(pattern: str | None, name: str) -> bool:
    return pattern is not None and re.fullmatch(pattern, name, re.IGNORECASE | re.DOTALL) is not None
