"""Materials and their labels, as users type them.

`0:void`, `1:E=39.7,nu=0.22,alpha=2e-5`, `2:k=129`, `3:C11=168,C12=121,C44=75,euler=30,45,0`, `4:elastic.json`
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.physics import anisotropy
from cellsmith.voxels.physics.crystals import read_crystal
from cellsmith.voxels.physics.material import Material, Rows, as_rows

COLOUR = 1 << 24  # added to 0xRRGGBB for the label of a pixel that is not grey
FORMS = "void, E=...,nu=..., K=...,G=... or k=..."
ANISOTROPIC_FORMS = (
    "C11,C12,C44 (cubic), with C13,C33 (hexagonal), with C66 (tetragonal), or all nine orthotropic Cij and"
    " any others; E1,E2,nu12,nu23,G12, or all nine orthotropic ones; the whole tensor C; or FILE.json"
)
SYNONYMS = {"young": "e", "bulk": "k", "shear": "g", "conductivity": "k"}
SYNONYMS |= dict.fromkeys(["\N{GREEK SMALL LETTER NU}", "v", "poisson"], "nu")
SYNONYMS |= {"\N{GREEK SMALL LETTER ALPHA}": "alpha"}
LISTS = ("c", "k", "alpha", "euler", "axis")  # the names that may take several numbers
ORIENTATIONS = ("euler", "axis", "angle")
CRYSTAL = re.compile(r"(?i)(?:^|crystal\s*=)\s*([^=]*?\.json(?::[^,;\s]+)?)(?=$|[,;\s])")
TRUTH_LABELS = {"false": 0, "true": 1}
LEAST_MODULUS = 1e-100  # between these, products of three moduli are still numbers
MOST_MODULUS = 1e100
MOST_QUOTED = 80  # characters of a material, in a message
GivenPhases = Mapping[int, object] | Mapping[str, object] | Iterable[str]


def _key(name: object) -> str:
    lower = str(name).lower().replace("_", "")
    return SYNONYMS.get(lower, lower)


def _split_values(text: str, lists: Iterable[str] = ()) -> list[tuple[str, object]]:
    """The names in `lists` may have three or more numbers. Two would be one with a decimal comma."""
    tidy = re.sub(r"\s*=\s*", "=", re.sub(r"[][()]", " ", text)).replace("\N{MINUS SIGN}", "-")
    items: list[tuple[str, object]] = []
    words = re.findall(r"[^\s,;]+", tidy)
    while words:
        word = words.pop(0)
        name, equals, number = word.partition("=")
        if not equals:
            hint = (
                "write decimals with a point" if word[0].isdigit() else "expected name=number, without units"
            )
            raise InputError(f"cannot read {word!r} in {text!r}: {hint}")
        further = list(itertools.takewhile(re.compile(r"[-+.\d]").match, words))
        if _key(name) in lists and len(further) == 1:
            raise InputError(
                f"{name} has two numbers in {text!r}; write decimals with a point, and a list with its"
                " entries for z too, even in 2D"
            )
        if _key(name) in lists and further:
            items.append((name, [number, *further]))
            del words[: len(further)]
        else:
            items.append((name, number))
    return items


def _by_key(items: Iterable[tuple[str, object]], given: object) -> dict[str, object]:
    values = {}
    for name, value in items:
        if _key(name) in values:
            raise InputError(f"{name} is given twice in {given!r} (K and k count as one name)")
        values[_key(name)] = value
    return values


def _numbers(name: str, given: object) -> np.ndarray:
    try:
        is_complex = np.asarray(given).dtype.kind == "c"
        numbers = np.array(math.nan) if is_complex else np.array(given, float)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array(math.nan)
    if not np.isfinite(numbers).all():
        kind = "finite numbers, in rows of one length," if isinstance(given, list) else "a finite number"
        raise InputError(f"{name} must be {kind} without units, not {_quoted(given)}")
    return numbers


def _number(name: str, given: object) -> float:
    numbers = _numbers(name, given)
    if numbers.ndim:
        raise InputError(f"{name} must be one number, not {_quoted(given)}")
    return float(numbers)


def _quoted(given: object) -> str:
    text = " ".join(repr(given).split())
    return text if len(text) <= MOST_QUOTED else f"{text[:MOST_QUOTED]}..."


def parse_values(given: str | Mapping[str, str | float]) -> dict[str, float]:
    """`name=number` pairs, with names in lower case. The delimiters are commas, semicolons or spaces."""
    items = _split_values(given) if isinstance(given, str) else given.items()
    return {name: _number(name, value) for name, value in _by_key(items, given).items()}


def _tensor(name: str, given: object, sizes: tuple[int, int]) -> np.ndarray:
    """A symmetric one of either size, from its rows, its upper triangle, or if it is small, its diagonal."""
    numbers = _numbers(name, given)
    for size in sizes:
        if numbers.shape in ((size, size), (size * size,)):
            return anisotropy.symmetrized(numbers.reshape(size, size), name)
        if numbers.shape == (size,) and max(sizes) == 3:
            return np.diag(numbers)
    if numbers.shape == (len(anisotropy.PLACES),) and max(sizes) == 6:
        upper = np.zeros((6, 6))
        upper[np.triu_indices(6)] = numbers
        return upper + np.triu(upper, 1).T
    shape = " x ".join(map(str, numbers.shape)) or 1
    whole, planar = sizes
    other = "its 3 principal values" if whole == 3 else "the 21 of its upper triangle"
    raise InputError(
        f"{name} has {shape} numbers; give {whole} x {whole}, {other}, or in 2D {planar} x {planar}"
    )


def _check_moduli(moduli: Iterable[float], whose: str) -> None:
    if not all(LEAST_MODULUS <= modulus <= MOST_MODULUS for modulus in moduli):
        limits = f"{LEAST_MODULUS:g} to {MOST_MODULUS:g}"
        raise InputError(f"moduli and conductivities cannot be negative, or outside {limits}: {whose}")


def _definite(tensor: np.ndarray, name: str) -> Rows:
    anisotropy.check_definite(tensor, name)
    _check_moduli(tensor.diagonal(), name)
    return as_rows(tensor)


def _isotropic(values: dict[str, float], given: object) -> Material:
    """K beside G is the bulk modulus, and alone it is the conductivity, in either letter case."""
    _check_moduli([values[name] for name in ("e", "k", "g") if values.get(name)], repr(given))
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
    forms = ANISOTROPIC_FORMS if any(name[-1:].isdigit() for name in values) else FORMS
    lacking = anisotropy.lacking_constants(values.keys())
    if lacking:
        raise InputError(f"the material {_quoted(given)} lacks {', '.join(lacking)}; give {forms}")
    raise InputError(f"the material {_quoted(given)} has {', '.join(values) or 'no values'}; give {forms}")


def _unturned(values: dict[str, object], given: object) -> Material:
    """From the constants alone."""
    if len(values) > 1 and values.keys() & {"crystal", "c"}:
        raise InputError(f"{_quoted(given)} has a whole tensor, so it takes only an orientation and alpha")
    if "crystal" in values:
        values = {"c": read_crystal(str(values["crystal"])).stiffness}
    if "c" in values:
        return Material(stiffness=_definite(_tensor("C", values["c"], (6, 3)), "C"))
    if list(values) == ["k"] and _numbers("k", values["k"]).ndim:
        return Material(conductivities=_definite(_tensor("k", values["k"], (3, 2)), "k"))
    constants = {name: _number(name, value) for name, value in values.items()}
    stiffness = anisotropy.stiffness_of(constants)
    if stiffness is None:
        return _isotropic(constants, given)
    return Material(stiffness=_definite(stiffness, "the stiffness"))


def _expanding(material: Material, alpha: object) -> Material:
    if material.conducts:
        raise InputError("alpha is for elastic phases, and this one conducts")
    numbers = _numbers("alpha", alpha)
    tensor = _tensor("alpha", numbers, (3, 2)) if numbers.ndim else numbers * np.eye(3)
    if len(tensor) == 2 and not material.planar:
        raise InputError("a material in 3D needs alpha along z too, even in a 2D cell")
    if abs(tensor).max() > MOST_MODULUS:
        raise InputError(f"alpha cannot be larger than {MOST_MODULUS:g}")
    return material if material.void else replace(material, expansion=as_rows(anisotropy.in_space(tensor, 3)))


def _euler(material: Material, name: str, given: object) -> Iterable[float]:
    if name == "angle":
        return _number(name, given), 0, 0
    numbers = _numbers(name, given).ravel()
    if name == "euler":
        return numbers
    if material.planar:
        raise InputError("a 2D tensor is oriented by angle, not by axis")
    tensors = (material.stiffness, material.conductivities, material.expansion)
    return anisotropy.along(numbers, [np.array(rows) for rows in tensors if rows])


def _given_values(given: object) -> dict[str, object]:
    if isinstance(given, Mapping):
        return _by_key(given.items(), given)
    if isinstance(given, Path):
        return {"crystal": given}
    if isinstance(given, str) and (crystal := CRYSTAL.search(given)):
        return _by_key([("crystal", crystal[1]), *_split_values(given.replace(crystal[0], ""), LISTS)], given)
    if isinstance(given, str) and "=" in given:
        return _by_key(_split_values(given, LISTS), given)
    raise InputError(f"cannot read the material {_quoted(given)}; give {FORMS}")


def parse_material(given: object) -> Material:
    if isinstance(given, Material):
        return given
    if isinstance(given, str) and given.strip().lower() == "void":
        return Material()
    values = _given_values(given)
    turns = {name: values.pop(name) for name in ORIENTATIONS if name in values}
    if len(turns) > 1:
        raise InputError(f"give one orientation, not {' and '.join(turns)}")
    alpha = values.pop("alpha", None)
    material = _unturned(values, given)
    if alpha is not None:
        material = _expanding(material, alpha)
    for name, numbers in turns.items():
        material = material.oriented(_euler(material, name, numbers))
    return material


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
    if ":" in CRYSTAL.sub("", material):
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
        try:
            phases[label] = parse_material(material)
        except InputError as error:
            raise InputError(f"phase {label_name(label)}: {error}") from error
    if any(m.elastic for m in phases.values()) and any(m.conducts for m in phases.values()):
        raise InputError("some phases are elastic and some conduct; give all E and nu, or all k")
    lacking = [label for label, material in phases.items() if not (material.void or material.expands)]
    if lacking and any(material.expands for material in phases.values()):
        raise InputError(f"phase {label_name(lacking[0])} has no alpha; give it to every solid, if only as 0")
    return phases
