"""The damping parameters that were fitted for each density functional, by its name."""

import re
import tomllib
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

from cellsmith.core.errors import InputError
from cellsmith.core.options import as_choice
from cellsmith.potentials.dispersion.tables import package_folder

DAMPINGS = ("bj", "zero", "bjm")  # a functional's default is the first that it has
SPELLING = re.compile(rf"(.+?)(?:-d3)?(?:(?:-d3|[-:(])({'|'.join(DAMPINGS)})\)?)?", re.DOTALL)
PARAMETERS = ("s6", "s8", "a1", "a2", "rs6", "rs8")


@dataclass(frozen=True)
class Functional:
    name: str
    damping: str
    parameters: dict[str, float]  # as they are published, so a2 is in bohr


@cache
def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((package_folder() / "param" / name).read_text(encoding="utf-8"))


def _plain(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).replace("ω", "w")


def _table_name(given: str) -> str:
    spellings = {name: name for name in _read("parameters.toml")["parameter"]} | _read("aliases.toml")[
        "alias"
    ]
    names = {_plain(spelling): name for spelling, name in spellings.items()}
    if _plain(given) in names:
        return names[_plain(given)]
    similar = dict.fromkeys(names[near] for near in get_close_matches(_plain(given), names, cutoff=0.5))
    raise InputError(
        f"D3 has no parameters for the functional {given!r}. Give the one that the model was trained on, "
        f"such as {' or '.join(similar) or 'pbe or r2scan'}; for zero damping add -zero"
    )


def find_functional(given: object, damping: str | None) -> Functional:
    """From a name such as PBE, B97-D, pbe-zero or PBE-D3(BJ)."""
    text = given.strip().lower() if isinstance(given, str) else ""
    given_as_d3 = text.endswith("-d3")
    spelled = SPELLING.fullmatch(text.replace("(0)", "(zero)").replace("d3m(bj)", "d3(bjm)"))
    if spelled is None:
        raise InputError(f"d3 must be the name of a functional, such as 'pbe', not {given!r}")
    name = _table_name(spelled[1])
    asked = spelled[2] if damping is None else as_choice("damping", damping, DAMPINGS)
    if spelled[2] not in (None, asked):
        raise InputError(f"{given!r} names its damping, so damping={damping!r} cannot be honoured")
    table = _read("parameters.toml")
    fitted = table["parameter"][name]["d3"]
    available = [kind for kind in DAMPINGS if kind in fitted]
    if asked is None and len(available) > 1 and given_as_d3:
        raise InputError(f"{given!r} stands for zero damping to some, and BJ to others; add (0) or (BJ)")
    chosen = asked or next(iter(available), DAMPINGS[0])
    if chosen not in available:
        others = " and ".join(available) or "dampings that cellsmith lacks"
        raise InputError(f"D3 has no parameters for {name} with {chosen} damping, only with {others}")
    defaults = table["default"]["parameter"]["d3"][chosen]
    values = {"s8": 0.0} | defaults | fitted[chosen]  # CF22D has no r^-8 term, and its entry no s8
    return Functional(name, chosen, {key: float(values[key]) for key in PARAMETERS if key in values})
