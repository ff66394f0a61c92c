"""A crystal's tensors from the constants that handbooks list, and its orientation.

A stiffness has Voigt's order and engineering shear. An orientation is Bunge's three angles in degrees: they
turn the image's axes onto the crystal's, about z, the new x and the newest z.
"""

import itertools
import math
from collections.abc import Mapping, Set

import numpy as np
from numpy.typing import ArrayLike

from cellsmith.core import voigt
from cellsmith.core.errors import InputError

Euler = tuple[float, ...]
ASYMMETRY = 1e-3  # of the largest entry: what rounding to three digits leaves
AXIAL = 1e-2  # of the largest entry: by so much, a computed hexagonal crystal may change about its axis
PLACES = {f"c{i + 1}{j + 1}": (i, j) for i, j in itertools.combinations_with_replacement(range(6), 2)}
CUBIC = ("c11", "c12", "c44")
HEXAGONAL = ("c11", "c12", "c13", "c33", "c44")
TETRAGONAL = (*HEXAGONAL, "c66")
ORTHOTROPIC = ("c11", "c12", "c13", "c22", "c23", "c33", "c44", "c55", "c66")
FIBRE = ("e1", "e2", "nu12", "nu23", "g12")
ENGINEERING = ("e1", "e2", "e3", "nu12", "nu13", "nu23", "g12", "g13", "g23")
IN_PLANE = {2: [0, 1], 3: [0, 1, 5]}  # where the rows of a 2D conductivity and stiffness lie in a 3D one


def symmetrized(tensor: np.ndarray, name: str = "the tensor") -> np.ndarray:
    if not np.isfinite(tensor).all():
        raise InputError(f"{name} has an entry that is not a finite number")
    i, j = np.unravel_index(abs(tensor - tensor.T).argmax(), tensor.shape)
    if abs(tensor[i, j] - tensor[j, i]) > ASYMMETRY * abs(tensor).max():
        raise InputError(
            f"{name} is not symmetric: entry {i + 1},{j + 1} is {tensor[i, j]:g} and entry"
            f" {j + 1},{i + 1} is {tensor[j, i]:g}"
        )
    return (tensor + tensor.T) / 2


def check_definite(tensor: np.ndarray, name: str) -> None:
    least = np.linalg.eigvalsh(tensor)[0]
    if not least > 0:
        raise InputError(f"{name} is not positive definite: it has the eigenvalue {least:.6g}")


def _from_entries(given: Mapping[str, float]) -> np.ndarray:
    c = dict(given)
    for name, equal in (("c13", "c12"), ("c33", "c11"), ("c22", "c11"), ("c23", "c13"), ("c55", "c44")):
        c.setdefault(name, c[equal])
    c.setdefault("c66", c["c44"] if len(given) == len(CUBIC) else (c["c11"] - c["c12"]) / 2)
    tensor = np.zeros((6, 6))
    for name, value in c.items():
        i, j = PLACES[name]
        tensor[i, j] = tensor[j, i] = value
    return tensor


def _from_engineering(given: Mapping[str, float]) -> np.ndarray:
    """nu12 is the contraction along 2 under a stress along 1."""
    if any(value <= 0 for name, value in given.items() if not name.startswith("nu")):
        raise InputError("its moduli must be positive")
    c = dict(given)
    for name, equal in (("e3", "e2"), ("nu13", "nu12"), ("g13", "g12")):
        c.setdefault(name, c[equal])
    compliance = np.zeros((6, 6))
    for place, (i, j) in enumerate(voigt.PAIRS[3]):
        axes = f"{i + 1}{j + 1}"
        if i == j:
            compliance[i, i] = 1 / c[f"e{i + 1}"]
        else:
            compliance[i, j] = compliance[j, i] = -c[f"nu{axes}"] / c[f"e{i + 1}"]
            compliance[place, place] = 1 / c[f"g{axes}"] if f"g{axes}" in c else 2 * (1 + c["nu23"]) / c["e2"]
    check_definite(compliance, "the compliance that these Poisson ratios give")
    stiffness = np.linalg.inv(compliance)
    return (stiffness + stiffness.T) / 2


def stiffness_of(constants: Mapping[str, float]) -> np.ndarray | None:
    """From a whole set of constants, with names in lower case. Any other set gives None."""
    names = set(constants)
    if names in map(set, (CUBIC, HEXAGONAL, TETRAGONAL)) or set(ORTHOTROPIC) <= names <= set(PLACES):
        return _from_entries(constants)
    if names in map(set, (FIBRE, ENGINEERING)):
        return _from_engineering(constants)
    return None


def lacking_constants(names: Set[str]) -> list[str]:
    """Those that would make the smallest whole set of these, if one has them, as users write them."""
    for whole in (CUBIC, HEXAGONAL, TETRAGONAL, ORTHOTROPIC, FIBRE, ENGINEERING):
        if names and names <= set(whole):
            return [name if name.startswith("nu") else name.upper() for name in whole if name not in names]
    return []


def fewest_constants(stiffness: np.ndarray) -> dict[str, float]:
    """The entries from which `stiffness_of` makes this 6 x 6 tensor again."""
    entries = {name: float(stiffness[place]) for name, place in PLACES.items()}
    for names in (CUBIC, HEXAGONAL, TETRAGONAL):
        some = {name: entries[name] for name in names}
        if np.array_equal(_from_entries(some), stiffness):
            return some
    return {name: value for name, value in entries.items() if value or name in ORTHOTROPIC}


def in_space(tensor: np.ndarray, rows: int) -> np.ndarray:
    """A 3D tensor. A 2D one gets entries out of its plane that are coupled to nothing."""
    if len(tensor) == rows:
        return tensor
    whole = tensor[0, 0] * np.eye(rows)
    whole[np.ix_(IN_PLANE[len(tensor)], IN_PLANE[len(tensor)])] = tensor
    return whole


def _about(axis: int, angles: np.ndarray) -> np.ndarray:
    i = (axis + 1) % 3
    j = (axis + 2) % 3
    turns = np.zeros((len(angles), 3, 3))
    turns[:, axis, axis] = 1
    turns[:, i, i] = turns[:, j, j] = np.cos(angles)
    turns[:, j, i] = np.sin(angles)
    turns[:, i, j] = -np.sin(angles)
    return turns


def crystal_axes(eulers: ArrayLike) -> np.ndarray:
    """[grain, 3, 3], whose columns are the crystal's axes, from the angles [grain, 3]."""
    first, second, third = np.radians(eulers).T
    return _about(2, first) @ _about(0, second) @ _about(2, third)


def in_image_axes(tensors: np.ndarray, eulers: ArrayLike) -> np.ndarray:
    """Stiffnesses [grain, 6, 6], or tensors of the second order [grain, 3, 3], from the crystals' axes."""
    turns = crystal_axes(eulers)
    if tensors.shape[-1] > turns.shape[-1]:
        i, j = np.array(voigt.PAIRS[3]).T
        straight = turns[:, i[:, None], i] * turns[:, j[:, None], j]
        crossed = turns[:, i[:, None], j] * turns[:, j[:, None], i]
        turns = np.where(i == j, straight, straight + crossed)  # these turn a stress
    turned = turns @ tensors @ turns.mT
    return (turned + turned.mT) / 2


def _is_unchanged(tensors: list[np.ndarray], euler: Euler) -> bool:
    return all(abs(in_image_axes(t[None], [euler]) - t).max() <= AXIAL * abs(t).max() for t in tensors)


def along(direction: np.ndarray, tensors: list[np.ndarray]) -> Euler:
    """An orientation that lays the axis of transverse isotropy, the crystal's z or x, along a direction."""
    if direction.shape != (3,) or not direction.any():
        raise InputError("axis is a direction: three numbers, not all zero")
    x, y, z = direction.tolist()
    generic = 47.0  # degrees: no crystal has such a symmetry
    if _is_unchanged(tensors, (generic, 0, 0)):
        return math.degrees(math.atan2(x, -y)), math.degrees(math.atan2(math.hypot(x, y), z)), 0.0
    if _is_unchanged(tensors, (0, generic, 0)):
        return math.degrees(math.atan2(y, x)), 90.0, math.degrees(math.atan2(z, math.hypot(x, y)))
    raise InputError("axis orients only a material that is transversely isotropic about z or x; give euler")
