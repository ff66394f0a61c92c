"""DAMASK's material.yaml. Entry n of its list `material`, counted from 0, describes the grid's label n.

An orientation `O` is a unit quaternion (w, x, y, z). Read as Hamilton's, it turns the sample's axes onto the
crystal's. Constants are taken at their reference temperature, in the file's units.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.grains.polycrystal import Grain, Grains, NamedPhase, check_grain_count

CUBIC = ("C_11", "C_12", "C_44")
HEXAGONAL = (*CUBIC, "C_13", "C_33")
CONSTANTS = {"cF": CUBIC, "cI": CUBIC, "hP": HEXAGONAL, "tI": (*HEXAGONAL, "C_66")}  # by the lattice
UNIT_LENGTH = 1e-2  # by which a quaternion's length may miss 1, as when it is typed


def _entry(tree: object, *names: str) -> object:
    """None where one on the way is missing."""
    for name in names:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _items(tree: object, *names: str) -> list[object]:
    entry = _entry(tree, *names)
    return entry if isinstance(entry, list) else []


def _number(entry: object, name: str) -> float:
    """YAML takes 106.75e9 for a text, and DAMASK for a number."""
    try:
        return float(entry if isinstance(entry, int | float | str) else "")
    except ValueError:
        raise InputError(f"{name} is missing, or is no number") from None


def _expansion(phase: object) -> object:
    """Its entry for the thermal expansion, or None."""
    sources = _items(phase, "mechanical", "eigen")
    return next((source for source in sources if _entry(source, "type") == "thermalexpansion"), None)


def _constants(phase: object, name: str, expands: bool) -> dict[str, object] | None:
    def number(section: object, key: str) -> float:
        return _number(_entry(section, key), f"{key} of phase {name}")

    elastic = _entry(phase, "mechanical", "elastic")
    lattice = _entry(phase, "lattice")
    if elastic is None:
        return None
    if not isinstance(lattice, str) or lattice not in CONSTANTS:
        raise InputError(f"the lattice of phase {name} must be one of {', '.join(CONSTANTS)}")
    constants: dict[str, object] = {key.replace("_", ""): number(elastic, key) for key in CONSTANTS[lattice]}
    if expands:
        along_a = number(_expansion(phase), "Alpha_11")
        along_c = along_a if CONSTANTS[lattice] == CUBIC else number(_expansion(phase), "Alpha_33")
        constants["alpha"] = [along_a, along_a, along_c]
    return constants


def _phases(section: Mapping[object, object]) -> dict[int, NamedPhase]:
    """Numbered from 1. They expand only if all say by how much."""
    expands = all(map(_expansion, section.values()))
    return {
        number: NamedPhase(str(name), _constants(phase, str(name), expands))
        for number, (name, phase) in enumerate(section.items(), 1)
    }


def _constituent(material: object, label: int, numbers: Mapping[str, int]) -> tuple[int, list[float]]:
    """Its phase and its quaternion."""
    constituents = _items(material, "constituents")
    if len(constituents) != 1:
        raise InputError(f"material {label} has {len(constituents)} constituents, and a voxel takes one")
    phase = _entry(constituents[0], "phase")
    if not isinstance(phase, str | int) or str(phase) not in numbers:
        raise InputError(f"the phase of material {label} is none of {', '.join(numbers)}")
    quaternion = [_number(part, f"a part of O of material {label}") for part in _items(constituents[0], "O")]
    if not quaternion:
        raise InputError(f"material {label} has no orientation O")
    if len(quaternion) != 4 or not abs(math.hypot(*quaternion) - 1) < UNIT_LENGTH:
        raise InputError(f"the orientation O of material {label} is no unit quaternion")
    return numbers[str(phase)], quaternion


def _bunge_degrees(quaternions: Sequence[Sequence[float]]) -> list[list[float]]:
    from scipy.spatial.transform import Rotation

    scalar_last = np.roll(quaternions, -1, axis=1)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # at Phi = 0, any phi2 will do
        return (Rotation.from_quat(scalar_last).as_euler("ZXZ", degrees=True) % 360).tolist()


def read_damask(path: Path) -> Grains:
    import yaml

    with path.open("rb") as file:
        tree = yaml.load(file, yaml.CSafeLoader)
    materials = _items(tree, "material")
    section = _entry(tree, "phase")
    if not materials or not isinstance(section, dict):
        raise InputError("it lacks DAMASK's sections `material` and `phase`")
    check_grain_count(len(materials))
    phases = _phases(section)
    numbers = {phase.name: number for number, phase in phases.items()}
    constituents = [_constituent(material, label, numbers) for label, material in enumerate(materials)]
    angles = _bunge_degrees([quaternion for _, quaternion in constituents])
    grains = {label: Grain(phase, tuple(angles[label])) for label, (phase, _) in enumerate(constituents)}
    return Grains(grains, phases)
