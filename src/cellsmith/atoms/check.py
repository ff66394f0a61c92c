"""Compares a model on the fused engine with the same file in its makers' package."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.data import covalent_radii

from cellsmith.atoms.calls import evaluate
from cellsmith.core.errors import InputError
from cellsmith.potentials.catalogue import locate
from cellsmith.potentials.checkpoints.readers import reader_for
from cellsmith.potentials.loading import load_model


def _samples(numbers: list[int]) -> list[Atoms]:
    """Rattled rock-salt cells of mixed elements, which together hold every element of the model."""
    rng = np.random.default_rng(0)
    structures = []
    for group in np.resize(rng.permutation(numbers), (max(-(-len(numbers) // 4), 4), 4)):
        atoms = bulk("NaCl", "rocksalt", a=2 * max(2 * covalent_radii[group].mean(), 1.8), cubic=True)
        atoms.numbers = np.tile(group, 2)
        atoms.rattle(0.15, rng=rng)
        structures.append(atoms)
    return structures


def _reference(path: Path, head: str | None) -> tuple[str, Any]:
    package = reader_for(path.read_bytes()).package
    if find_spec(package) is None:
        raise InputError(
            f"the check needs the model's own package: pip install {package.replace('mace', 'mace-torch')}"
        )
    if package == "sevenn":
        from sevenn.calculator import SevenNetCalculator

        return "sevenn in float32", SevenNetCalculator(str(path), device="cpu", modal=head)
    from mace.calculators import MACECalculator

    options = {"head": head} if head else {}
    return "mace-torch in float64", MACECalculator(
        model_paths=str(path), device="cpu", default_dtype="float64", **options
    )


def check_model(name: str, device: str, precision: str, head: str | None) -> dict[str, Any]:
    model = load_model(name, device, precision, head)
    try:
        package, calculator = _reference(locate(name)[1], model.head)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the model's own package could not load {name}, so there is nothing to compare with. "
            "Install it afresh in an environment of its own: mace-torch and sevenn need different e3nn"
        ) from error
    structures = _samples(model.numbers)
    ours, theirs = evaluate(structures, model), []
    for atoms in structures:
        atoms.calc = calculator
        theirs.append({key: calculator.get_property(key, atoms) for key in ("energy", "forces", "stress")})
    errors = {}
    for key in theirs[0]:
        mine = np.array([atoms.calc.results[key] for atoms in ours])
        exact = np.array([results[key] for results in theirs])
        errors[key] = float(np.abs(mine - exact).max() / np.abs(exact).max())
    tolerance = 1e-7 if model.device.precision == "double" and package.endswith("64") else 1e-4
    result = {"package": package, "structures": len(structures), "errors": errors, "tolerance": tolerance}
    return model.describe() | result | {"agrees": all(error < tolerance for error in errors.values())}
