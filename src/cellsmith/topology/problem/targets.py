"""Targets and solids as users give them, and the bounds that say which targets no cell can have."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.topology.files.tables import FORMS, read_tensor, read_text
from cellsmith.voxels.physics.phases import Material, parse_material, parse_values
from cellsmith.voxels.physics.physics import LinearElasticity, Physics, isotropic

MODULI = {"bulk": "K", "shear": "G", "conductivity": "k"}
ASYMMETRY = 1e-3  # of the largest entry: what rounding to three digits leaves
FAINTEST = 1e-5  # of the solid, for the tensor's smallest eigenvalue; void is 1e-6 while the design is grey


def mandel(physics: Physics) -> np.ndarray:
    """Factors that turn a Voigt matrix into one whose plain norm is the tensor's."""
    rows = np.array([np.sqrt(len(set(name))) for name in physics.names])
    return np.outer(rows, rows)


def miss(physics: Physics, tensor: np.ndarray, target: np.ndarray) -> float:
    """|C - C*| / |C*|."""
    return float(
        np.linalg.norm(mandel(physics) * (tensor - target)) / np.linalg.norm(mandel(physics) * target)
    )


def _is_file(given: Any) -> bool:
    return isinstance(given, Path) or (
        isinstance(given, str) and ("=" not in given or Path(given[:250]).is_file())
    )


def _checked_tensor(given: Any, dimension: int) -> tuple[np.ndarray, bool]:
    cases = LinearElasticity(dimension).cases
    wanted = (
        f"a {dimension}D target is a {cases} x {cases} stiffness or a {dimension} x {dimension} conductivity"
    )
    listed = isinstance(given, list) and all(isinstance(row, list) for row in given)
    if listed and len(set(lengths := [len(row) for row in given])) != 1:
        raise InputError(
            f"the tensor's rows have {str(lengths[:9])[1:-1] or 'no'} numbers; {wanted}, in full"
        )
    try:
        shape = np.shape(given)
        tensor = np.array(given if shape in ((cases,) * 2, (dimension,) * 2) else 0, float)
    except (TypeError, ValueError):
        raise InputError(f"the target is not a table of numbers; give {FORMS}") from None
    if not tensor.ndim:
        raise InputError(f"the tensor is {' x '.join(map(str, shape)) or 'one number'}; {wanted}")
    if not np.isfinite(tensor).all():
        raise InputError("the tensor has an entry that is not a finite number")
    i, j = np.unravel_index(abs(tensor - tensor.T).argmax(), tensor.shape)
    if abs(tensor[i, j] - tensor[j, i]) > ASYMMETRY * abs(tensor).max():
        raise InputError(
            f"the tensor is not symmetric: entry {i + 1},{j + 1} is {tensor[i, j]:g} and entry"
            f" {j + 1},{i + 1} is {tensor[j, i]:g}"
        )
    return (tensor + tensor.T) / 2, len(tensor) == cases


def from_moduli(dimension: int, bulk: float, shear: float) -> np.ndarray:
    normal = np.arange(LinearElasticity(dimension).cases) < dimension
    return (bulk - 2 * shear / dimension) * np.outer(normal, normal) + shear * np.diag(1 + normal)


def parse_target(given: Any, dimension: int, solid: Material | None, plane: str) -> tuple[np.ndarray, bool]:
    """The Voigt tensor, and whether it is a stiffness. In 2D, K is the planar bulk modulus, and E and nu
    are those of a material under the same plane strain or stress as the solid."""
    if _is_file(given):
        given = read_tensor(Path(given))
    if not isinstance(given, str | Mapping):
        return _checked_tensor(given.tolist() if hasattr(given, "detach") else given, dimension)
    values = parse_values(given)
    if any(value <= 0 for name, value in values.items() if name != "nu"):
        raise InputError(f"the target's moduli or conductivity must be positive: {given!r}")
    match sorted(values):
        case ["g", "k"]:
            return from_moduli(dimension, values["k"], values["g"]), True
        case ["e", "nu"]:
            if not -1 < values["nu"] < (most := 1 if (dimension, plane) == (2, "stress") else 0.5):
                kind = f"cell in plane {plane}" if dimension == 2 else "cell"
                raise InputError(f"no isotropic {kind} has nu = {values['nu']:g}: -1 < nu < {most:g}")
            return isotropic(dimension, values["e"], values["nu"], plane), True
        case ["k"]:
            if re.search(r"K|(?i:bulk)", str(given)) and not (solid and solid.conductivity):
                raise InputError(f"the target {given!r} needs G too; for a conductivity, write a small k")
            return values["k"] * np.eye(dimension), False
    raise InputError(f"the target {given!r} has {', '.join(values) or 'no values'}; give {FORMS}")


def _chosen_crystal(path: Path, results: list[dict], choice: str) -> dict:
    listing = "; ".join(f"{i}: {r['id']} ({r['formula']})" for i, r in enumerate(results[:20]))
    listing += f"; and {len(results) - 20} more" * (len(results) > 20)
    found = results
    if choice:
        keys = [[r for r in results if str(r[key]) == choice] for key in ("id", "formula")]
        found = keys[0] or keys[1] or (results[int(choice) :][:1] if choice.isdecimal() else [])
    if len(found) != 1:
        cause = f"{len(found)} results" + f" for {choice!r}" * bool(choice)
        raise InputError(f"it has {cause}; choose one with {path}:ID, by id, formula or index ({listing})")
    return found[0]


def read_crystal(path: Path, choice: str) -> Material:
    """The Hill moduli, in GPa, of a result of `cellsmith elastic`."""
    try:
        stored = json.loads(read_text(path))
        if not isinstance(stored, dict) or stored.get("format") != "cellsmith-elastic":
            raise InputError("it was not written by `cellsmith elastic`")
        if stored["format_version"] > 2:
            raise InputError(f"its format version, {stored['format_version']}, needs a newer cellsmith")
        result = _chosen_crystal(path, stored["results"], choice)
        if result["status"] != "converged":
            raise InputError(f"the status of {result['id']} is {result['status']}, not converged")
        if not result["stable"]:
            raise InputError(f"{result['id']} is elastically unstable")
        return parse_material(
            {"K": result["bulk_modulus_gpa"]["hill"], "G": result["shear_modulus_gpa"]["hill"]}
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot take the solid from {path}: {cause}") from error


def parse_solid(given: Any) -> Material:
    """A material, or FILE.json or FILE.json:ID."""
    if named := isinstance(given, str | Path) and re.fullmatch(
        r"(?i)(.*?\.json)(?::(.*))?", str(given).strip()
    ):
        return read_crystal(Path(named[1]), (named[2] or "").strip())
    if (solid := parse_material(given)).void:
        raise InputError("the solid cannot be void")
    return solid


def upper_bounds(solid: np.ndarray, physics: Physics, volume: float) -> dict[str, float]:
    """Hashin and Shtrikman's, with void. They hold for the mean moduli of anisotropic cells too."""
    found = physics.bounds([solid, 0 * solid], [volume, 1 - volume])
    return {name: kinds["hashin_shtrikman_upper"] for name, kinds in found.items()}


def _ratios(target: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """The extremes, over all loads, of the target's energy over the solid's."""
    return np.sort(np.linalg.eigvals(np.linalg.solve(solid, target)).real)[[0, -1]]


def _broken_bound(target: np.ndarray, solid: np.ndarray, physics: Physics, volume: float | None) -> str:
    limits, share = upper_bounds(solid, physics, volume or 1), volume or 1
    for name, value in physics.mean_moduli(target).items():
        if value > limits[name] * (1 + 1e-9):
            bound = f"Hashin-Shtrikman bound at volume {volume:g}" if volume else "solid's own"
            return f"its {name} = {value:.6g} is above the {bound}, {name} = {limits[name]:.6g}"
    if (ratio := _ratios(target, solid)[1]) > share * (1 + 1e-9):
        return (
            f"under one load it takes {ratio:.6g} times the solid's energy, and the Voigt bound is {share:g}"
        )
    return ""


def check_target(target: np.ndarray, solid: np.ndarray, physics: Physics, volume: float | None) -> None:
    if (least := np.linalg.eigvalsh(target)[0]) <= 0:
        raise InputError(f"the target tensor is not positive definite: it has the eigenvalue {least:.6g}")
    if cause := _broken_bound(target, solid, physics, volume):
        raise InputError(f"no cell of this solid can have the target: {cause}")
    if (ratio := _ratios(target, solid)[0]) < FAINTEST:
        raise InputError(
            f"under one load the target takes only {ratio:.2g} of the solid's energy, and the limit is"
            f" {FAINTEST:g}; are both in the same units?"
        )
