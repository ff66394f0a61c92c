"""A cellsmith model as an ASE calculator."""

from typing import Any

from ase import Atoms
from ase.calculators import calculator

from cellsmith.atoms.runner import Runner
from cellsmith.atoms.settings import SINGLE_POINT
from cellsmith.potentials.adapters import as_potential


class Calculator(calculator.Calculator):
    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: Any = "sevennet-0", **options: Any) -> None:
        super().__init__(**options)
        self.potential = as_potential(model)
        self._runner: Runner | None = None  # kept, so that a call allocates nothing

    def calculate(
        self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = calculator.all_changes
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        runner, self._runner = self._runner or Runner(self.potential, SINGLE_POINT), None
        ((_, done),) = runner.stream([(0, self.atoms)])
        self._runner = runner  # one that was interrupted still holds its structure, and is dropped
        if done.info["status"] == "failed":
            raise calculator.CalculationFailed(done.info["reason"])
        self.results = done.calc.results | {"free_energy": done.calc.results["energy"]}
