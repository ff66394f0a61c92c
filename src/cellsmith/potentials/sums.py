"""Potentials that add: `a + b`."""

from pathlib import Path

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.potentials.adapters import adapt
from cellsmith.potentials.dispersion.twice import refuse_double_counting
from cellsmith.potentials.potential import Description, Potential, Term

CHECKPOINT_KEYS = ("model_sha256", "head")


class Additive:
    """Gives a potential its `+`. The other operand may be a model of another library."""

    def __add__(self, other: object) -> "Sum":
        return Sum(self, other)

    def __radd__(self, other: object) -> "Sum":
        return Sum(other, self)


def _terms(model: object) -> tuple[Term, ...]:
    if isinstance(model, str | Path):
        raise InputError(f"a model's name or file cannot be added; add load_model({str(model)!r})")
    return adapt(model).terms


def _on_one_device(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    """Terms that are on a GPU only because there is one follow the others to the CPU."""
    if len({term.device.where for term in terms}) == 1:
        return terms
    if all(term.device.automatic or term.device.where.type == "cpu" for term in terms):
        return _on_cpu(terms)
    places = ", ".join(f"{term.name} is on {term.device.where}" for term in terms)
    raise InputError(f"the terms of a sum must be on one device, but {places}; give them the same device")


def _on_cpu(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    return tuple(term if term.device.where.type == "cpu" else term.on_cpu() for term in terms)


class Sum(Additive, Potential):
    """The sum of models, each with its own cutoff and precision. `a + b` is `Sum(a, b)`."""

    @known_keywords
    def __init__(self, first: object, *others: object) -> None:
        terms = _on_one_device(tuple(term for model in (first, *others) for term in _terms(model)))
        refuse_double_counting(terms)
        self._terms = terms
        self.name = " + ".join(term.name for term in terms)
        self.on_device = all(term.on_device for term in terms)
        self.batched = all(term.batched for term in terms)
        self.learned = any(term.learned for term in terms)
        single = any(term.device.dtype == torch.float32 for term in terms)
        automatic = all(term.device.automatic for term in terms)
        self.device = Device(terms[0].device.where, torch.float32 if single else torch.float64, automatic)

    def __repr__(self) -> str:
        return f"<cellsmith model {self.name}, on {self.device.where}>"

    @property
    def terms(self) -> tuple[Term, ...]:
        return self._terms

    @property
    def precision(self) -> str | None:
        """That of the least precise term."""
        precisions = {term.precision for term in self.terms}
        if "single" in precisions:
            return "single"
        return "double" if precisions == {"double"} else None

    def admit(self, numbers: np.ndarray) -> None:
        for term in self.terms:
            term.admit(numbers)

    def on_cpu(self) -> "Sum":
        return Sum(*_on_cpu(self.terms))

    def without_symmetry(self) -> "Sum":
        return Sum(*(term.without_symmetry() for term in self.terms))

    def describe(self) -> Description:
        """Where only one term comes from a checkpoint, its checksum and head are the sum's too."""
        described = [term.describe() | {"precision": term.precision} for term in self.terms]
        checkpoints = [own for own in described if "model_sha256" in own]
        identity: Description = {"model": self.name}
        if len(checkpoints) == 1:
            identity |= {key: value for key, value in checkpoints[0].items() if key in CHECKPOINT_KEYS}
        return identity | {"terms": described}
