"""A crystal from the results of `cellsmith elastic`: FILE.json, or FILE.json:ID to choose one of several."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.stored import DAMAGE, ELASTIC, cause_of

MOST_LISTED = 20  # in a message
MIB = 1 << 20
MOST_JSON_BYTES = 256 * MIB  # it may hold the results of a campaign


class _StoredCrystal(TypedDict):
    id: str
    formula: str
    status: str
    stable: bool
    stiffness_gpa: list[list[float]]
    bulk_modulus_gpa: dict[str, float]
    shear_modulus_gpa: dict[str, float]


class ElasticCrystal(NamedTuple):
    """In GPa."""

    stiffness: np.ndarray  # in the axes of the structure that was strained
    hill_moduli: dict[str, float]


def limited_text(path: Path, most_bytes: int) -> str:
    if path.stat().st_size > most_bytes:
        raise InputError(f"it is larger than {most_bytes // MIB} MiB")
    return path.read_text(encoding="utf-8-sig")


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


def read_crystal(given: str | Path) -> ElasticCrystal:
    choice = crystal_choice(given)
    path = Path(str(given).removesuffix(choice).strip())
    try:
        stored = json.loads(limited_text(path, MOST_JSON_BYTES))
        ELASTIC.check(stored)
        crystal = _chosen(path, stored["results"], choice.removeprefix(":").strip())
        if crystal["status"] != "converged":
            raise InputError(f"the status of {crystal['id']} is {crystal['status']}, not converged")
        if not crystal["stable"]:
            raise InputError(f"{crystal['id']} is elastically unstable")
        moduli = {"K": crystal["bulk_modulus_gpa"]["hill"], "G": crystal["shear_modulus_gpa"]["hill"]}
        return ElasticCrystal(np.array(crystal["stiffness_gpa"], float).reshape(6, 6), moduli)
    except DAMAGE as error:
        raise InputError(f"cannot take the solid from {path}: {cause_of(error)}") from error
