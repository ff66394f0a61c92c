"""Isotropic materials and their labels, as users type them: `87:E=39.7,nu=0.2225`, `87:k=129` or `0:void`."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.physics.element import isotropic

COLOUR = 1 << 24  # added to 0xRRGGBB for the label of a pixel that is not grey
FORMS = "void, E=...,nu=..., K=...,G=... or k=..."
SYNONYMS = {"young": "e", "bulk": "k", "shear": "g", "conductivity": "k"}
SYNONYMS |= dict.fromkeys(["\N{GREEK SMALL LETTER NU}", "v", "poisson"], "nu")


@dataclass(frozen=True)
class Material:
    """Elastic, conducting, or with neither, void. The constants are those of the material in 3D."""

    young: float = 0.0
    poisson: float = 0.0
    conductivity: float = 0.0

    @property
    def void(self) -> bool:
        return not (self.young or self.conductivity)

    def tensor(self, dimension: int, elastic: bool, plane: str = "strain") -> np.ndarray:
        if elastic:
            return isotropic(dimension, self.young, self.poisson, plane)
        return self.conductivity * np.eye(dimension)

    def stored(self) -> str | dict[str, float]:
        """A form that `parse_material` reads."""
        if self.void:
            return "void"
        return {"E": self.young, "nu": self.poisson} if self.young else {"k": self.conductivity}


def are_elastic(phases: Mapping[int, Material]) -> bool:
    return any(material.young for material in phases.values())


def parse_values(given: str | Mapping[str, Any]) -> dict[str, float]:
    """`name=number` pairs, with names in lower case. Commas, semicolons or spaces part them."""
    if isinstance(given, str):
        words = re.findall(r"[^\s,;]+", re.sub(r"\s*=\s*", "=", given).replace("\N{MINUS SIGN}", "-"))
        if stray := [word for word in words if "=" not in word]:
            hint = (
                "write decimals with a point"
                if stray[0][0].isdigit()
                else "expected name=number, without units"
            )
            raise InputError(f"cannot read {stray[0]!r} in {given!r}: {hint}")
        items = [word.partition("=")[::2] for word in words]
    else:
        items = list(given.items())
    values: dict[str, float] = {}
    for name, text in items:
        key = SYNONYMS.get(str(name).lower(), str(name).lower())
        if key in values:
            raise InputError(f"{name} is given twice in {given!r} (K and k count as one name)")
        try:
            values[key] = float(text)
        except (TypeError, ValueError):
            values[key] = math.nan
        if not math.isfinite(values[key]):
            raise InputError(f"{name} must be a finite number without units, not {text!r}")
    return values


def parse_material(given: Any) -> Material:
    """K beside G is the bulk modulus, and alone it is the conductivity, in either letter case."""
    if isinstance(given, Material):
        return given
    if isinstance(given, str) and given.strip().lower() == "void":
        return Material()
    if not (isinstance(given, Mapping) or (isinstance(given, str) and "=" in given)):
        raise InputError(f"cannot read the material {given!r}; give {FORMS}")
    values = parse_values(given)
    if any(value and not 1e-100 <= value <= 1e100 for name, value in values.items() if name != "nu"):
        raise InputError(
            f"moduli and conductivities cannot be negative, or outside 1e-100 to 1e100: {given!r}"
        )
    match sorted(values):
        case ["k"]:
            return Material(conductivity=values["k"])
        case ["e"] | ["e", "nu"] if values["e"] == 0:
            return Material()
        case ["e", "nu"]:
            if not -1 < values["nu"] < 0.5:
                raise InputError(f"nu must lie between -1 and 0.5, ends excluded: {given!r}")
            return Material(values["e"], values["nu"])
        case ["g", "k"]:
            bulk, shear = values["k"], values["g"]
            if not (bulk and shear):
                raise InputError(f"K and G must both be positive: {given!r}")
            return Material(9 * bulk * shear / (3 * bulk + shear), (1.5 * bulk - shear) / (3 * bulk + shear))
        case ["e", "k", "nu"]:
            raise InputError(f"{given!r} is both elastic and conducting; ask for one tensor at a time")
    raise InputError(f"the material {given!r} has {', '.join(values) or 'no values'}; give {FORMS}")


def parse_label(given: Any) -> int:
    text = str(given).strip().lower()
    if re.fullmatch("#[0-9a-f]{6}", text):
        return int(text[1:3], 16) if text[1:3] * 3 == text[1:] else COLOUR + int(text[1:], 16)
    if text in ("false", "true"):
        return int(text == "true")
    if not (whole := re.fullmatch(r"([+-]?\d{1,20})(\.0*)?", text)):
        raise InputError(f"the label {given!r} is neither a whole number nor a colour such as #ff0000")
    return int(whole[1])


def label_name(label: int) -> str:
    return f"#{label - COLOUR:06x}" if COLOUR <= label < 2 * COLOUR else str(label)


def parse_phases(given: Mapping[Any, Any] | Iterable[str]) -> dict[int, Material]:
    """From a mapping of labels to materials, or from texts `LABEL:MATERIAL`."""
    if isinstance(given, Mapping):
        items = list(given.items())
    else:
        texts = [given] if isinstance(given, str) else list(given)
        if bad := [text for text in texts if not isinstance(text, str) or ":" not in text]:
            raise InputError(f"the phase {bad[0]!r} needs its label, as in 1:E=210,nu=0.3 or 0:void")
        if several := [text for text in texts if text.count(":") > 1]:
            raise InputError(f"{several[0]!r} has several labels; give each its own --phase")
        items = [text.partition(":")[::2] for text in texts]
    phases: dict[int, Material] = {}
    for name, material in items:
        if (label := parse_label(name)) in phases:
            raise InputError(f"label {label_name(label)} is given more than one phase")
        phases[label] = parse_material(material)
    if are_elastic(phases) and any(m.conductivity for m in phases.values()):
        raise InputError("some phases are elastic and some conduct; give all E and nu, or all k")
    return phases
