"""Grimme's D3 dispersion between pairs of atoms, as a potential."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from ase.data import chemical_symbols
from ase.units import Bohr

from cellsmith.core.defaults import PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.trust import place
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.dispersion.formulas import Damping
from cellsmith.potentials.dispersion.functionals import find_functional
from cellsmith.potentials.dispersion.passes import Passes
from cellsmith.potentials.dispersion.tables import ELEMENTS, ElementData, element_data
from cellsmith.potentials.neighbours import Neighbours
from cellsmith.potentials.potential import Description, Potential, Term
from cellsmith.potentials.sums import Additive, Sum


class D3(Additive, Term):
    """The correction for a density functional, which should be the one that the model was trained on.

    `damping` is bj (Becke-Johnson), zero or bjm; by default the first of these that the functional has.
    It may also end the name, as in "pbe-zero".
    """

    is_dispersion = True
    bytes_per_atom = 2_200  # in double precision, on a GPU

    @known_keywords
    def __init__(
        self,
        functional: str,
        damping: str | None = None,
        device: str | torch.device | Device | None = None,
        precision: str = PRECISION,
    ) -> None:
        self._functional = find_functional(functional, damping)
        self.name = f"d3-{self._functional.name}-{self._functional.damping}"
        self.device = place(choose_device(device, precision), [])

    def __repr__(self) -> str:
        return f"<cellsmith model {self.name}, {self.device.precision} precision, on {self.device.where}>"

    def on_cpu(self) -> "D3":
        twin = copy.copy(self)
        twin.device = self.device.on_cpu()
        return twin

    def describe(self) -> Description:
        functional = self._functional
        described = {"model": self.name, "functional": functional.name, "damping": functional.damping}
        return {**described, **functional.parameters}

    def admit(self, numbers: np.ndarray) -> None:
        unknown = numbers[(numbers < 1) | (numbers >= ELEMENTS)]
        if unknown.size:
            missing = ", ".join(chemical_symbols[z] for z in np.unique(unknown))
            last = chemical_symbols[ELEMENTS - 1]
            raise InputError(f"D3 has no data for the element {missing}; its tables go from H to {last}")

    def bind(self, batch: Batch, neighbours: Neighbours) -> Callable[[], None]:
        given = self._functional.parameters
        zero_damping = self._functional.damping == "zero"
        lengths = (given["rs6"], given["rs8"]) if zero_damping else (given["a1"], Bohr * given["a2"])
        tables = ElementData(*map(self.device.tensor, element_data()))
        return Passes(batch, tables, Damping(given["s6"], given["s8"], *lengths), zero_damping)


def with_d3(potential: Potential, functional: str) -> Sum:
    """On the potential's device, and in its precision. Where that is not known, in single precision."""
    precision = "double" if potential.precision == "double" else PRECISION
    return Sum(potential, D3(functional, device=potential.device, precision=precision))
