"""Isotropic materials and their labels, as users type them: `87:E=39.7,nu=0.2225`, `87:k=129` or `0:void`."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cellsmith.core.errors import InputError

COLOUR = 1 << 24  # added to 0xRRGGBB for the label of a pixel that is not grey
FORMS = "void, E=...,nu=..., K=...,G=... or k=..."
SYNONYMS = {"young": "e", "bulk": "k", "shear": "g", "conductivity": "k"}
SYNONYMS |= dict.fromkeys(["\N{GREEK SMALL LETTER NU}", "v", "poisson"], "nu")
TRUTH_LABELS = {"false": 0, "true": 1}
LEAST_MODULUS = 1e-100  # between these, products of three moduli are still numbers
MOST_MODULUS = 1e100
GivenPhases = Mapping[int, object] | Mapping[str, object] | Iterable[str]


@dataclass(frozen=True)
class Material:
    """Elastic, conducting, or with neither, void. The constants are those of the material in 3D."""

    young: float = 0.0
    poisson: float = 0.0
    conductivity: float = 0.0

    @property
    def void(self) -> bool:
        return not (self.young or self.conductivity)

    def stored(self) -> str | dict[str, float]:
        """A form that `parse_material` reads."""
        if self.void:
            return "void"
        return {"E": self.young, "nu": self.poisson} if self.young else {"k": self.conductivity}


def _split_values(text: str) -> list[tuple[str, str]]:
    tidy = re.sub(r"\s*=\s*", "=", text).replace("\N{MINUS SIGN}", "-")
    items = []
    for word in re.findall(r"[^\s,;]+", tidy):
        name, equals, number = word.partition("=")
        if not equals:
            hint = (
                "write decimals with a point" if word[0].isdigit() else "expected name=number, without units"
            )
            raise InputError(f"cannot read {word!r} in {text!r}: {hint}")
        items.append((name, number))
    return items


def parse_values(given: str | Mapping[str, str | float]) -> dict[str, float]:
    """`name=number` pairs, with names in lower case. The delimiters are commas, semicolons or spaces."""
    items = _split_values(given) if isinstance(given, str) else given.items()
    values: dict[str, float] = {}
    for name, text in items:
        key = str(name).lower()
        key = SYNONYMS.get(key, key)
        if key in values:
            raise InputError(f"{name} is given twice in {given!r} (K and k count as one name)")
        try:
            values[key] = float(text)
        except (TypeError, ValueError):
            values[key] = math.nan
        if not math.isfinite(values[key]):
            raise InputError(f"{name} must be a finite number without units, not {text!r}")
    return values


def parse_material(given: object) -> Material:
    """K beside G is the bulk modulus, and alone it is the conductivity, in either letter case."""
    if isinstance(given, Material):
        return given
    if isinstance(given, str) and given.strip().lower() == "void":
        return Material()
    if not (isinstance(given, Mapping) or (isinstance(given, str) and "=" in given)):
        raise InputError(f"cannot read the material {given!r}; give {FORMS}")
    values = parse_values(given)
    moduli = [value for name, value in values.items() if name != "nu" and value]
    if not all(LEAST_MODULUS <= modulus <= MOST_MODULUS for modulus in moduli):
        limits = f"{LEAST_MODULUS:g} to {MOST_MODULUS:g}"
        raise InputError(f"moduli and conductivities cannot be negative, or outside {limits}: {given!r}")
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


def parse_label(given: object) -> int:
    text = str(given).strip().lower()
    if re.fullmatch("#[0-9a-f]{6}", text):
        red, green, blue = bytes.fromhex(text[1:])
        return red if red == green == blue else COLOUR + int(text[1:], 16)
    if text in TRUTH_LABELS:
        return TRUTH_LABELS[text]
    whole = re.fullmatch(r"([+-]?\d{1,20})(\.0*)?", text)
    if not whole:
        raise InputError(f"the label {given!r} is neither a whole number nor a colour such as #ff0000")
    return int(whole[1])


def label_name(label: int) -> str:
    return f"#{label - COLOUR:06x}" if COLOUR <= label < 2 * COLOUR else str(label)


def _split_phase(text: object) -> tuple[str, str]:
    if not isinstance(text, str) or ":" not in text:
        raise InputError(f"the phase {text!r} needs its label, as in 1:E=210,nu=0.3 or 0:void")
    label, _, material = text.partition(":")
    if ":" in material:
        raise InputError(f"{text!r} has several labels; give each its own --phase")
    return label, material


def parse_phases(given: GivenPhases) -> dict[int, Material]:
    """From a mapping of labels to materials, or from texts `LABEL:MATERIAL`."""
    if isinstance(given, str):
        given = [given]
    items = list(given.items()) if isinstance(given, Mapping) else [_split_phase(text) for text in given]
    phases: dict[int, Material] = {}
    for name, material in items:
        label = parse_label(name)
        if label in phases:
            raise InputError(f"label {label_name(label)} is given more than one phase")
        phases[label] = parse_material(material)
    if any(m.young for m in phases.values()) and any(m.conductivity for m in phases.values()):
        raise InputError("some phases are elastic and some conduct; give all E and nu, or all k")
    return phases
