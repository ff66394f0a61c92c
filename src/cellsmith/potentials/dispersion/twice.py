"""Keeps dispersion from being counted twice. No model declares that it has any, so this goes by signs."""

import re
from collections.abc import Iterator, Mapping, Sequence

from torch.nn import ModuleList

from cellsmith.core.errors import InputError
from cellsmith.potentials.adapters import Outside
from cellsmith.potentials.catalogue import holds_dispersion
from cellsmith.potentials.potential import Potential, Term

# Words in the name of a model, a head or a task: corrections, and data sets and models that include one.
TRAINED_WITH_IT = re.compile(
    r"(?<![a-z0-9])(?<!no[-_])((pbe|scan)?d[34](bj|zero)?(?![0-9])|vdw|r?vv10"
    r"|mace.?off|spice|omol|omc|odac|oc25|qcml|rgd1|aimnet|egret)(?![a-z])",
    re.IGNORECASE,
)
CORRECTING_CLASS = re.compile(r"D[34](?![a-z0-9])|Dispersion|AIMNet|vdWTkatchenko")
NAMING_ATTRIBUTES = ("head", "modal", "task_name")  # as MACE, SevenNet and FAIRChem call the choice of data
SWITCHES = ("ivdw", "luse_vdw", "vdw_corr")  # of VASP and Quantum ESPRESSO
MACE_OFF_ELEMENTS = [1, 6, 7, 8, 9, 15, 16, 17, 35, 53]


def _parts(model: object) -> Iterator[object]:
    """Another library's model, and those within it where it is one of ASE's or TorchSim's sums."""
    yield model
    for inner in (getattr(getattr(model, "mixer", None), "calcs", None), getattr(model, "models", None)):
        if isinstance(inner, list | tuple | ModuleList):
            for part in inner:
                yield from _parts(part)


def _trained_with_it(names: Sequence[object]) -> str | None:
    marked = [name for name in names if isinstance(name, str) and TRAINED_WITH_IT.search(name)]
    return f"to judge by the name {marked[0]}" if marked else None


def _outside_sign(model: object) -> str | None:
    own = getattr(model, "potential", None)
    if isinstance(own, Potential):
        return next(filter(None, map(_sign, own.terms)), None)
    for kind in type(model).__mro__:
        if CORRECTING_CLASS.search(kind.__name__):
            return f"{kind.__name__} computes it"
    settings = getattr(model, "parameters", None)
    for switch in SWITCHES:
        if isinstance(settings, Mapping) and settings.get(switch) not in (None, 0, "none"):
            return f"{switch} is set"
    if getattr(getattr(model, "z_table", None), "zs", None) == MACE_OFF_ELEMENTS:
        return "it has the ten elements of MACE-OFF, whose training data include it"
    return _trained_with_it([getattr(model, name, None) for name in NAMING_ATTRIBUTES])


def _sign(term: Term) -> str | None:
    """What shows that a term has dispersion."""
    if term.is_dispersion:
        return "it is a D3 term"
    if isinstance(term, Outside):
        return next(filter(None, map(_outside_sign, _parts(term.model))), None)
    described = term.describe()
    head = described.get("head")
    if holds_dispersion(str(described.get("model_sha256")), None if head is None else str(head)):
        return "its training data include it"
    return _trained_with_it([head, term.name])


def refuse_double_counting(terms: Sequence[Term]) -> None:
    """Where one of a sum's terms is D3, no other may have dispersion."""
    corrections = [n for n, term in enumerate(terms) if term.is_dispersion]
    if not corrections:
        return
    added = corrections[-1]
    for term in (*terms[:added], *terms[added + 1 :]):
        sign = _sign(term)
        if sign:
            raise InputError(
                f"{term.name} has dispersion already ({sign}), so D3 would count it twice; leave D3 out"
            )
