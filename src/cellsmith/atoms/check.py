"""Compares a model on the fused engine with the same file in its makers' package."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.data import covalent_radii

from cellsmith.atoms.calls import evaluate
from cellsmith.core.errors import InputError
from cellsmith.potentials.catalogue import locate
from cellsmith.potentials.checkpoints.readers import reader_for
from cellsmith.potentials.loading import load_model
from cellsmith.potentials.potential import Description

SITES = 4  # of each kind, in a cubic rock-salt cell
FEWEST_SAMPLES = 4
SHORTEST_BOND = 1.8  # A
RATTLE = 0.15  # A, so that forces are far from zero
TOLERANCE = 1e-4  # relative, where either side computes in single precision
DOUBLE_TOLERANCE = 1e-7
PROPERTIES = ("energy", "forces", "stress")


class Reference(NamedTuple):
    name: str
    calculator: Calculator
    is_double: bool


class Comparison(NamedTuple):
    description: Description  # of the model
    package: str
    structures: int
    errors: dict[str, float]  # the largest of each property, relative to its largest value
    tolerance: float

    @property
    def agrees(self) -> bool:
        return all(error < self.tolerance for error in self.errors.values())


def _samples(numbers: list[int]) -> list[Atoms]:
    """Rattled rock-salt cells of mixed elements, which together hold every element of the model."""
    rng = np.random.default_rng(0)
    count = max(math.ceil(len(numbers) / SITES), FEWEST_SAMPLES)
    structures = []
    for elements in np.resize(rng.permutation(numbers), (count, SITES)):
        bond = max(2 * covalent_radii[elements].mean(), SHORTEST_BOND)
        atoms = bulk("NaCl", "rocksalt", a=2 * bond, cubic=True)
        atoms.numbers = np.tile(elements, 2)
        atoms.rattle(RATTLE, rng=rng)
        structures.append(atoms)
    return structures


def _sevenn(path: Path, head: str | None) -> Reference:
    from sevenn.calculator import SevenNetCalculator

    calculator = SevenNetCalculator(str(path), device="cpu", modal=head)
    return Reference("sevenn in float32", calculator, is_double=False)


def _nequix(path: Path, head: str | None) -> Reference:
    from nequix.calculator import NequixCalculator

    return Reference(
        "nequix in float32", NequixCalculator(model_path=path, use_kernel=False), is_double=False
    )


def _mace(path: Path, head: str | None) -> Reference:
    from mace.calculators import MACECalculator

    options = {"head": head} if head else {}
    calculator = MACECalculator(model_paths=str(path), device="cpu", default_dtype="float64", **options)
    return Reference("mace-torch in float64", calculator, is_double=True)


# By the name that Python imports: the name that pip installs, and the calculator.
PACKAGES = {"sevenn": ("sevenn", _sevenn), "nequix": ("nequix", _nequix), "mace": ("mace-torch", _mace)}


def _reference(path: Path, head: str | None) -> Reference:
    module = reader_for(path.read_bytes()).package
    package, reference = PACKAGES[module]
    if find_spec(module) is None:
        raise InputError(f"the check needs the model's own package: pip install {package}")
    return reference(path, head)


def check_model(name: str, device: str, precision: str, head: str | None) -> Comparison:
    model = load_model(name, device, precision, head)
    try:
        reference = _reference(locate(name)[1], model.head)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the model's own package could not load {name}, so there is nothing to compare with. "
            "Install it afresh in an environment of its own: mace-torch and sevenn need different e3nn"
        ) from error
    structures = _samples(model.numbers)
    ours = evaluate(structures, model)
    theirs = []
    for atoms in structures:
        # Each calculator computes afresh all the same, but Nequix's would compile again for new numbers.
        reference.calculator.calculate(atoms, list(PROPERTIES), system_changes=["positions"])
        theirs.append(dict(reference.calculator.results))
    errors = {}
    for key in PROPERTIES:
        found = np.array([atoms.calc.results[key] for atoms in ours])
        exact = np.array([results[key] for results in theirs])
        errors[key] = float(np.abs(found - exact).max() / np.abs(exact).max())
    both_double = model.device.precision == "double" and reference.is_double
    tolerance = DOUBLE_TOLERANCE if both_double else TOLERANCE
    return Comparison(model.describe(), reference.name, len(structures), errors, tolerance)
