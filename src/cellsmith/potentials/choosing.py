"""From whatever a user gives as a model, and the options beside it, to a potential."""

from pathlib import Path
from typing import NoReturn

import torch

from cellsmith.core.defaults import PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.potentials.adapters import AseCalculator, adapt
from cellsmith.potentials.dispersion.d3 import with_d3
from cellsmith.potentials.loading import load_model
from cellsmith.potentials.potential import Potential


def _refuse_conflicts(
    potential: Potential, device: str | torch.device | Device | None, precision: str | None, head: str | None
) -> None:
    """An object has its device, precision and head already. A value that is given must agree."""

    def refuse(option: str, value: object, fact: str) -> NoReturn:
        raise InputError(
            f"{option}={value!r} cannot be honoured: {potential.name} {fact}. "
            f"Choose the {option} where the model is made, or give the model by its name or file"
        )

    opaque = all(isinstance(term, AseCalculator) for term in potential.terms)
    if device is not None and str(device).strip().lower() != "auto":
        if opaque:
            refuse("device", device, "is an ASE calculator, which has its own")
        if choose_device(device).where != potential.device.where:
            refuse("device", device, f"is on {potential.device.where}")
    if precision is not None:
        if opaque:
            refuse("precision", precision, "is an ASE calculator, which has its own")
        asked = choose_device("cpu", precision).precision
        for term in potential.terms:
            if term.precision is None:
                refuse("precision", precision, "includes an ASE calculator, which has its own")
            if term.precision != asked:
                refuse("precision", precision, f"computes in {term.precision} precision")
    if head is not None:
        own = potential.describe().get("head")
        if own is None:
            refuse("head", head, "has no heads that cellsmith can choose from")
        if str(head).lower() != str(own).lower():
            refuse("head", head, f"was loaded with the head {own}")


def as_potential(
    model: object,
    device: str | torch.device | Device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
) -> Potential:
    """Whatever `relax` takes as a model. A name or a file is loaded, by default in single precision."""
    if isinstance(model, str | Path):
        return load_model(model, device, PRECISION if precision is None else precision, head, d3)
    potential = adapt(model)
    _refuse_conflicts(potential, device, precision, head)
    return potential if d3 is None else with_d3(potential, d3)
