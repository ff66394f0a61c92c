"""Targets and solids as users give them, and the bounds that say which targets no cell can have."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from cellsmith.core.errors import InputError
from cellsmith.topology.inputs.tables import FORMS, read_tensor
from cellsmith.topology.measures import energy_ratios, upper_bounds
from cellsmith.voxels.physics.anisotropy import symmetrized
from cellsmith.voxels.physics.crystals import crystal_choice, read_crystal
from cellsmith.voxels.physics.phases import Material, parse_material, parse_values
from cellsmith.voxels.physics.physics import LinearElasticity, Physics, from_lame, isotropic

FAINTEST = 1e-5  # of the solid, for the tensor's smallest eigenvalue; void is 1e-6 while a cell is shaped
ROUNDING = 1e-9  # by which a target may pass a bound
MOST_LISTED = 9  # rows, in a message

GivenTarget = str | Path | Mapping[str, float] | ArrayLike
GivenSolid = str | Path | Mapping[str, float] | Material


def _as_matrix(given: ArrayLike, dimension: int) -> np.ndarray:
    cases = LinearElasticity(dimension).cases
    wanted = (
        f"a {dimension}D target is a {cases} x {cases} stiffness or a {dimension} x {dimension} conductivity"
    )
    if isinstance(given, list) and all(isinstance(row, list) for row in given):
        lengths = [len(row) for row in given]
        if len(set(lengths)) != 1:
            counts = ", ".join(map(str, lengths[:MOST_LISTED])) or "no"
            raise InputError(f"the tensor's rows have {counts} numbers; {wanted}, in full")
    try:
        shape = np.shape(given)
        if shape in ((cases, cases), (dimension, dimension)):  # any other may be a huge file, not yet read
            return np.array(given, float)
    except (TypeError, ValueError):
        raise InputError(f"the target is not a table of numbers; give {FORMS}") from None
    raise InputError(f"the tensor is {' x '.join(map(str, shape)) or 'one number'}; {wanted}")


def _from_constants(
    given: str | Mapping[str, float], dimension: int, solid: Material | None, plane: str
) -> np.ndarray:
    """In 2D, K is the planar bulk modulus, and E and nu are those of a material under the same plane strain
    or stress as the solid."""
    values = parse_values(given)
    if any(value <= 0 for name, value in values.items() if name != "nu"):
        raise InputError(f"the target's moduli or conductivity must be positive: {given!r}")
    match sorted(values):
        case ["g", "k"]:
            return from_lame(dimension, values["k"] - 2 * values["g"] / dimension, values["g"])
        case ["e", "nu"]:
            most = 1 if dimension == 2 and plane == "stress" else 0.5
            if not -1 < values["nu"] < most:
                kind = f"cell in plane {plane}" if dimension == 2 else "cell"
                raise InputError(f"no isotropic {kind} has nu = {values['nu']:g}: -1 < nu < {most:g}")
            return isotropic(dimension, values["e"], values["nu"], plane)
        case ["k"]:
            if re.search(r"K|(?i:bulk)", str(given)) and not (solid and solid.conductivity):
                raise InputError(f"the target {given!r} needs G too; for a conductivity, write a small k")
            return values["k"] * np.eye(dimension)
    raise InputError(f"no tensor follows from the target {given!r}; give {FORMS}")


def parse_target(given: GivenTarget, dimension: int, solid: Material | None, plane: str) -> np.ndarray:
    """A Voigt stiffness, or a conductivity, which has as many rows as there are axes."""
    if isinstance(given, Path) or (isinstance(given, str) and ("=" not in given or os.path.isfile(given))):
        given = read_tensor(Path(given))
    if isinstance(given, str | Mapping):
        return _from_constants(given, dimension, solid, plane)
    if isinstance(given, torch.Tensor):
        given = given.tolist()
    return symmetrized(_as_matrix(given, dimension))


def parse_solid(given: GivenSolid) -> Material:
    """An isotropic material, or FILE.json or FILE.json:ID for a crystal's Hill moduli."""
    if isinstance(given, str | Path):
        name = str(given).removesuffix(crystal_choice(given)).strip()
        if name.lower().endswith(".json") or os.path.isfile(name):
            given = read_crystal(given).hill_moduli
    solid = parse_material(given)
    if solid.void:
        raise InputError("the solid cannot be void")
    if solid != Material(solid.young, solid.poisson, solid.conductivity):
        raise InputError("a design's solid is isotropic, without an orientation or alpha")
    return solid


def _broken_bound(physics: Physics, target: np.ndarray, solid: np.ndarray, volume: float | None) -> str:
    share = volume or 1
    limits = upper_bounds(physics, solid, share)
    for name, value in physics.mean_moduli(target).items():
        if value > limits[name] * (1 + ROUNDING):
            bound = f"Hashin-Shtrikman bound at volume {volume:g}" if volume else "solid's own"
            return f"its {name} = {value:.6g} is above the {bound}, {name} = {limits[name]:.6g}"
    ratio = energy_ratios(target, solid).max()
    if ratio > share * (1 + ROUNDING):
        return (
            f"under one load it takes {ratio:.6g} times the solid's energy, and the Voigt bound is {share:g}"
        )
    return ""


def obstacle_to(physics: Physics, target: np.ndarray, solid: np.ndarray, volume: float | None) -> str:
    """Why no cell of this solid can be designed for a positive definite target. Empty if one can."""
    cause = _broken_bound(physics, target, solid, volume)
    if cause:
        return f"no cell of this solid can have the target: {cause}"
    ratio = energy_ratios(target, solid).min()
    if ratio < FAINTEST:
        return (
            f"under one load the target takes only {ratio:.2g} of the solid's energy, and the limit is"
            f" {FAINTEST:g}; are both in the same units?"
        )
    return ""
