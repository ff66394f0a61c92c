"""A solid from the results of `cellsmith elastic`: FILE.json, or FILE.json:ID to choose one of several."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from cellsmith.core.errors import InputError
from cellsmith.core.stored import ELASTIC
from cellsmith.topology.inputs.tables import read_text
from cellsmith.voxels.physics.phases import Material, parse_material

MOST_LISTED = 20  # in a message


class _StoredCrystal(TypedDict):
    id: str
    formula: str
    status: str
    stable: bool
    bulk_modulus_gpa: dict[str, float]
    shear_modulus_gpa: dict[str, float]


def crystal_choice(solid: str | Path) -> str:
    """The colon and id that may follow the name of a solid's file."""
    found = re.search(r"(?is)(?<=\.json):.*", str(solid))
    return found[0] if found else ""


def _matching(results: Sequence[_StoredCrystal], choice: str) -> Sequence[_StoredCrystal]:
    if not choice:
        return results
    by_id = [result for result in results if str(result["id"]) == choice]
    by_formula = [result for result in results if str(result["formula"]) == choice]
    by_index = results[int(choice) : int(choice) + 1] if choice.isdecimal() else []
    return by_id or by_formula or by_index


def _chosen(path: Path, results: Sequence[_StoredCrystal], choice: str) -> _StoredCrystal:
    found = _matching(results, choice)
    if len(found) == 1:
        return found[0]
    listed = [f"{i}: {result['id']} ({result['formula']})" for i, result in enumerate(results[:MOST_LISTED])]
    if len(results) > MOST_LISTED:
        listed.append(f"and {len(results) - MOST_LISTED} more")
    cause = f"{len(found)} results for {choice!r}" if choice else f"{len(found)} results"
    raise InputError(
        f"it has {cause}; choose one with {path}:ID, by id, formula or index ({'; '.join(listed)})"
    )


def read_crystal(path: Path, choice: str) -> Material:
    """Its Hill moduli, in GPa."""
    try:
        stored = json.loads(read_text(path))
        ELASTIC.check(stored)
        crystal = _chosen(path, stored["results"], choice)
        if crystal["status"] != "converged":
            raise InputError(f"the status of {crystal['id']} is {crystal['status']}, not converged")
        if not crystal["stable"]:
            raise InputError(f"{crystal['id']} is elastically unstable")
        moduli = {"K": crystal["bulk_modulus_gpa"]["hill"], "G": crystal["shear_modulus_gpa"]["hill"]}
        return parse_material(moduli)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot take the solid from {path}: {cause}") from error
