"""A cellsmith model as an ASE calculator."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator

from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint
from cellsmith.atoms.placement import placed
from cellsmith.core.defaults import MODEL
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.potentials.extras import same_extras

OPTIONS = ("device", "precision", "head", "d3")


class Calculator(calculator.Calculator):
    """`model` is whatever `relax` takes. A name or a file is loaded with `device`, `precision` and `head`.

    Copies share the model, and nothing else. Like any ASE calculator, one of these serves one thread.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    @known_keywords
    def __init__(
        self,
        model: object = MODEL,
        *,
        device: str | torch.device | None = None,
        precision: str | None = None,
        head: str | None = None,
        d3: str | None = None,
        atoms: Atoms | None = None,
    ) -> None:
        self._model = model.absolute() if isinstance(model, Path) else model
        super().__init__()
        self._use(device=device, precision=precision, head=head, d3=d3)
        if atoms is not None:
            atoms.calc = self

    def _use(
        self,
        device: str | torch.device | None = None,
        precision: str | None = None,
        head: str | None = None,
        d3: str | None = None,
    ) -> None:
        self.potential = placed(self._model, device, precision, head, settings=None, d3=d3)
        options = {"device": device, "precision": precision, "head": head, "d3": d3}
        given = {name: str(value) for name, value in options.items() if value is not None}
        self.parameters = calculator.Parameters(given)
        self._runner: Runner[None] | None = None  # kept, so that a call allocates nothing
        if not self.potential.on_device:  # what an outside model gives is known only once it has run
            self.implemented_properties = list(calculator.all_properties)
        self.reset()

    def set(self, **options: str | None) -> dict[str, str | None]:
        """Load the model anew with another device, precision, head or d3. Return the options that changed."""
        unknown = sorted(options.keys() - set(OPTIONS))
        if unknown:
            raise InputError(f"unknown option {', '.join(unknown)}; the options are {', '.join(OPTIONS)}")
        changed = {name: value for name, value in options.items() if value != self.parameters.get(name)}
        if changed:
            self._use(**dict(self.parameters) | changed)
        return changed

    def __getstate__(self) -> dict[str, object]:
        """A runner's kernels are bound to its own buffers, so a copy must make another."""
        return vars(self) | {"_runner": None, "results": copy.deepcopy(self.results)}

    def get_spin_polarized(self) -> bool:
        """ASE would put a bound method here, and that cycle would keep a dropped model in memory."""
        return False

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        changes = super().check_state(atoms, tol)
        if changes or self.potential.on_device or same_extras(self.atoms, atoms):
            return changes
        return ["info"]  # such as the charge, which an outside model may read and ASE does not compare

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = None,
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results = {}
        # The caller may be dynamics, which rounding alone leads out of a symmetry.
        method = SinglePoint(atom_energies=self.potential.on_device, uses_symmetry=False)
        runner = self._runner or Runner(self.potential, method)
        self._runner = None  # one that is interrupted still holds its structure, and is dropped
        ((_, done),) = runner.stream([(0, self.atoms)])
        self._runner = runner
        if done.info["status"] == "failed":
            raise calculator.CalculationFailed(done.info["reason"])
        self.results = {"free_energy": done.calc.results["energy"]} | done.calc.results
        if np.isnan(self.results["stress"]).any():  # an outside model gave none
            del self.results["stress"]
