"""The strains that a cell may take, as a 9 x 9 projector in the cell filter's coordinates."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cellsmith.atoms.space.constraints import null_projector
from cellsmith.core import voigt
from cellsmith.core.errors import InputError

EVERY_STRAIN = (1, 1, 1, 1, 1, 1)
TRANSPOSE = np.eye(9)[np.arange(9).reshape(3, 3).T.ravel()]


class CellRules(NamedTuple):
    """What a method's options say of cells."""

    choice: str  # auto, free or fixed
    option: str | None  # in words, one that was given and means that the cell moves
    mask: tuple[int, ...]  # xx yy zz yz xz xy
    hydrostatic: bool
    constant_volume: bool
    under_pressure: bool
    may_rotate: bool


def as_strain_mask(given: object) -> tuple[int, ...]:
    mask = np.array(given, object)
    if mask.shape != (6,) or not all(np.isscalar(flag) and flag in (0, 1) for flag in mask):
        raise InputError("the strain mask must be six times 0 or 1, for xx yy zz yz xz xy")
    return tuple(map(int, mask))


def _forbidden_strains(rules: CellRules, periodic: np.ndarray) -> np.ndarray:
    """A sum of projectors. `periodic` is the projector on the directions along which the cell may change."""
    mask = np.array(rules.mask)[voigt.PLACES]
    penalty = np.diag(1.0 - mask.ravel()) + np.eye(9) - np.kron(periodic, periodic)
    if not rules.may_rotate:
        penalty += (np.eye(9) - TRANSPOSE) / 2
    if rules.hydrostatic:  # equal strain along the directions that are left free
        equal = null_projector(2 * np.eye(3) - mask * np.eye(3) - periodic).ravel()
        penalty += np.eye(9) - np.outer(equal, equal) / max(equal @ equal, 1)
    if rules.constant_volume:
        penalty += np.outer(np.eye(3), np.eye(3)) / 3
    return penalty


@lru_cache(maxsize=64)
def _bulk_projector(rules: CellRules) -> np.ndarray:
    return null_projector(_forbidden_strains(rules, np.eye(3)))


def strain_projector(
    rules: CellRules, rotations: np.ndarray | None, directions: np.ndarray | None = None
) -> np.ndarray:
    """`directions` are orthonormal rows: the periodic directions of a sheet or wire."""
    if rotations is None and directions is None:
        return _bulk_projector(rules)
    periodic = np.eye(3) if directions is None else directions.T @ directions
    penalty = _forbidden_strains(rules, periodic)
    if directions is not None and not null_projector(penalty).any():
        raise InputError(f"{rules.option} leaves no strain along its periodic directions")
    if rotations is not None:
        symmetric = np.einsum("gac,gbd->abcd", rotations, rotations).reshape(9, 9) / len(rotations)
        penalty += np.eye(9) - symmetric
    return null_projector(penalty)
