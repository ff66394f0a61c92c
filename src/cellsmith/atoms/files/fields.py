"""What every format shares: making Atoms, fixed atoms, and which names are ours and which the user's."""

import json
import math
import zlib
from collections.abc import Container, Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cell import Cell

from cellsmith.core.errors import InputError

VERSION_KEY = "cellsmith_format_version"
VERSION = 2
# By these, later labels on a result are told from the run's own: the energy, the norms of the forces and
# of the stress, and a hash of the head. Other programs carry `info` along when they compute new labels.
CHECKSUMS_KEY = "cellsmith_checksums"

# ASE's readers take these names for a calculator's results.
CELL_RESULTS = frozenset(
    ["energy", "free_energy", "stress", "dipole", "magmom", "dielectric_tensor", "polarization"]
)
ATOM_RESULTS = frozenset(["forces", "energies", "stresses", "charges", "magmoms", "born_effective_charges"])
RESULTS = CELL_RESULTS | ATOM_RESULTS
MINIMUM_KEYS = ("is_minimum", "saddles_escaped", "energy_gain", "space_group_before", "space_group_after")
# What a band found. In one of its images, they would not fit a later run's energy.
BARRIER_KEYS = ("barrier", "reverse_barrier", "intermediate_minimum", "remark")
RUN_KEYS = frozenset(
    [
        "status",
        "reason",
        "force_calls",
        "cell_relaxed",
        "enthalpy",
        "volume_change",
        *MINIMUM_KEYS,
        "model",
        "model_sha256",
        "head",
        "settings",
        "cellsmith_job",
        "unsaved_constraints",
    ]
)
# Only a result of dynamics has these as ours. Anywhere else, a name such as `steps` is the user's.
_DYNAMICS_KEYS = (
    "steps",
    "time_fs",
    "timestep_fs",
    "degrees_of_freedom",
    "swap_acceptance",
    "ramp_from_k",
    "md_copy",
)
UNSAVED_KEY = "unsaved_constraints"
_NEW_IN_VERSION_2 = ("enthalpy", "volume_change")
_ROUNDING = 1e-8  # ASE writes forces with eight decimals
_CHECKSUM_TOLERANCE = 1e-11  # relative; the norms are stored with 12 digits
_OCCUPANCY_TOLERANCE = 1e-3
_NO_RESULTS: dict[str, Any] = {}
_BLANK_ATOMS = vars(Atoms())
_BLANK_CALCULATOR = vars(SinglePointCalculator(Atoms()))
Kept = TypeVar("Kept")


def new_atoms(
    numbers: np.ndarray, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, info: Mapping[str, object]
) -> Atoms:
    """Atoms that own these arrays. ASE's constructor checks and copies them, which takes ten times longer."""
    atoms = Atoms.__new__(Atoms)
    atoms.__dict__ = {
        **_BLANK_ATOMS,
        "arrays": {"numbers": numbers, "positions": positions},
        "info": info,
        "_cellobj": Cell(cell),
        "_pbc": pbc,
        "_celldisp": np.zeros((3, 1)),
        "_constraints": [],
    }
    return atoms


def attach_results(atoms: Atoms, results: Mapping[str, object]) -> None:
    """Give `atoms` a SinglePointCalculator that owns `results`, without a deep copy of `info`."""
    state = new_atoms(atoms.numbers, atoms.positions, atoms.cell.array.copy(), atoms.pbc.copy(), {})
    state.arrays = {name: array.copy() for name, array in atoms.arrays.items()}
    calculator = SinglePointCalculator.__new__(SinglePointCalculator)
    calculator.__dict__ = {**_BLANK_CALCULATOR, "atoms": state, "results": results, "parameters": {}}
    atoms.calc = calculator


def results_of(atoms: Atoms) -> dict[str, Any]:
    """The calculator's own dict, whose values ASE leaves untyped."""
    return getattr(atoms.calc, "results", _NO_RESULTS)


def check_occupancies(occupancies: Iterable[float]) -> None:
    partial = [share for share in occupancies if abs(share - 1) > _OCCUPANCY_TOLERANCE]
    if partial:
        raise InputError(
            f"partial occupancies (min {min(partial):.3g}): make an ordered structure, with one atom a site"
        )


def fix_atoms(atoms: Atoms, fixed: np.ndarray, along_cell: bool = False) -> None:
    """Add the fewest constraints for flags [atoms, 3], along x, y, z or along the cell's vectors."""
    if not fixed.any():
        return
    from ase.constraints import FixAtoms, FixCartesian, FixScaled

    partly = FixScaled if along_cell else FixCartesian
    codes = fixed @ [1, 2, 4]  # equal for atoms with equal flags
    for code in sorted(set(codes.tolist()) - {0}):
        indices = np.flatnonzero(codes == code)
        flags = fixed[indices[0]]
        atoms.constraints.append(FixAtoms(indices) if flags.all() else partly(indices, flags))


def add_velocities(atoms: Atoms, velocities: np.ndarray, unit: float | None) -> None:
    """As momenta; or as they stand, if their unit is unknown. Many files have zeros for none."""
    if not velocities.any():
        return
    if unit is None:
        atoms.arrays["velocities"] = velocities
    else:
        atoms.arrays["momenta"] = unit * velocities * atoms.get_masses()[:, None]


def is_band_image(info: Container[str]) -> bool:
    return "band" in info and "image" in info and VERSION_KEY in info


def input_name(name: str, taken: Container[str]) -> str:
    """Where a user's value goes when a result needs its name."""
    name = f"input_{name}"
    return input_name(name, taken) if name in taken else name


def checksums(atoms: Atoms) -> str:
    """As text, which every format keeps as it is."""
    return "{:.15g}/{:.12g}/{:.12g}/{}".format(*_checksums(atoms))


def _checksums(atoms: Atoms) -> list[float]:
    results = results_of(atoms)
    head = zlib.crc32(ascii(atoms.info["head"]).encode()) if "head" in atoms.info else 0
    energy = float(results.get("energy", math.nan))
    return [energy, _norm(results.get("forces")), _norm(results.get("stress")), head]


def mark_results(atoms: Atoms) -> None:
    """Record that the calculator's results, and the run's keys in `info`, are cellsmith's own."""
    atoms.info[VERSION_KEY] = VERSION
    atoms.info[CHECKSUMS_KEY] = checksums(atoms)


def keep_input_results(atoms: Atoms) -> None:
    """Copy to input_* what a run would replace, such as a DFT energy, unless a run of ours made it."""
    info = atoms.info
    results = results_of(atoms)
    is_ours = VERSION_KEY in info
    if is_ours and {"timestep_fs", "md_copy"} <= info.keys():
        for name in _DYNAMICS_KEYS:
            info.pop(name, None)
    if is_ours:
        own = _own_names(atoms)
    elif results or not RUN_KEYS.isdisjoint(info):
        own = set()
    else:
        return
    for name in sorted(RUN_KEYS.intersection(info) - own):
        _keep(info, name, info[name], is_ours)
    for name, value in results.items():
        if name not in own:
            per_atom = name in ATOM_RESULTS and np.shape(value)[:1] == (len(atoms),)
            home = atoms.arrays if per_atom else info
            _keep(home, name, value, is_ours)


def _own_names(atoms: Atoms) -> set[str]:
    """The keys and results of an earlier run that are still as it left them."""
    own = set(RUN_KEYS) - {"head"}
    if atoms.info[VERSION_KEY] == 1:
        own.difference_update(_NEW_IN_VERSION_2)
    try:
        stated = list(map(float, str(atoms.info.get(CHECKSUMS_KEY)).split("/")))
    except ValueError:
        return own
    rounding = _ROUNDING * math.sqrt(3 * len(atoms) + 6)
    names = ("energy", "forces", "stress", "head")
    for name, then, now in zip(names, stated, _checksums(atoms), strict=False):
        if math.isclose(then, now, rel_tol=_CHECKSUM_TOLERANCE, abs_tol=rounding) or math.isnan(now):
            own.add(name)
    return own


def _keep(home: dict[str, Kept], name: str, value: Kept, is_later: bool) -> None:
    """A later label takes the shortest name, and the label that had it moves on to input_input_*."""
    key = f"input_{name}"
    if key not in home:
        home[key] = value
    elif home[key] is value or to_json(home[key]) == to_json(value):
        return
    elif is_later:
        _keep(home, key, home[key], is_later)
        home[key] = value
    else:
        _keep(home, key, value, is_later)


def _norm(values: np.ndarray | None) -> float:
    return math.nan if values is None else math.sqrt(np.vdot(values, values))


def to_json(value: object, indent: int | None = None) -> str:
    """JSON for anything. What JSON cannot hold becomes text."""
    try:
        return json.dumps(value, default=_plain, indent=indent)
    except (TypeError, ValueError, RecursionError):  # keys that are tuples, or a value that holds itself
        return json.dumps(str(value))


def numbers_as_array(value: object) -> object:
    """Undo what JSON did to an array of numbers, as ASE does."""
    if isinstance(value, list):
        try:
            array = np.array(value)
        except ValueError:
            return value
        return array if array.dtype.kind in "ifb" else value
    return value


def per_atom_array(values: list[object]) -> np.ndarray:
    array = numbers_as_array(values)
    return array if isinstance(array, np.ndarray) else np.fromiter(values, object, len(values))


def pack_note(atoms: Atoms, indent: int | None = None) -> str:
    """What a CIF or POSCAR file has no place for, as JSON."""
    energy = results_of(atoms).get("energy")
    return to_json({"energy": energy, "pbc": atoms.pbc, "info": atoms.info}, indent)


def unpack_note(atoms: Atoms, text: str) -> None:
    try:
        note = json.loads(text)
    except ValueError:  # VASP cuts a title at 40 characters
        return
    atoms.info.update({key: numbers_as_array(value) for key, value in note["info"].items()})
    atoms.pbc = note["pbc"]
    if note["energy"] is not None:
        attach_results(atoms, {"energy": note["energy"]})
    vouch_for_version_1(atoms)


def vouch_for_version_1(atoms: Atoms) -> None:
    """Version 1 had no checksums. This adds them, for a reader that sees the file to be as we wrote it."""
    if atoms.info.get(VERSION_KEY) == 1:
        atoms.info[CHECKSUMS_KEY] = checksums(atoms).rpartition("/")[0]  # its head may be the user's


def _plain(value: object) -> object:
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Atoms):
        return value.todict()
    if type(value).__name__ == "Spacegroup":  # ASE's, which takes long to import
        return attrgetter("symbol")(value)
    return str(value)
