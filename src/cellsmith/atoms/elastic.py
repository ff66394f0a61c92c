"""Relaxed-ion stiffness: C_ij = (stress_i(+h e_j) - stress_i(-h e_j)) / 2h about the relaxed cell.

The twelve strained copies of every structure share one batch, in which their ions relax at fixed cell.
Tensors are in GPa, in Voigt order (xx yy zz yz xz xy) with engineering shear, in the axes of the input.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixSymmetry
from ase.units import GPa

from cellsmith.atoms.constraints import VOIGT
from cellsmith.atoms.entries import failure
from cellsmith.atoms.relax import in_order, run
from cellsmith.atoms.runner import Runner
from cellsmith.atoms.settings import Settings
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, replacing
from cellsmith.core.timers import Timers
from cellsmith.potentials.adapters import as_potential
from cellsmith.potentials.batch import Potential

FORMAT = {"format": "cellsmith-elastic", "format_version": 1}
CONVENTION = "GPa; Voigt order xx yy zz yz xz xy, with engineering shear"


@dataclass(frozen=True)
class Elasticity:
    atoms: Atoms  # relaxed; its info holds the status and force calls of the whole calculation
    stiffness: np.ndarray  # NaN unless the structure and all its strained copies converged

    @property
    def status(self) -> str:
        return self.atoms.info["status"]

    @property
    def stable(self) -> bool:
        """Born's criterion: every strain costs energy."""
        return self.status == "converged" and bool(np.linalg.eigvalsh(self.stiffness)[0] > 0)

    def _averages(self, weights: tuple[float, ...], inverse_weights: tuple[float, ...]) -> dict[str, float]:
        def sums(m: np.ndarray) -> np.ndarray:
            return np.array([m[:3, :3].trace(), m[0, 1] + m[0, 2] + m[1, 2], m[3:, 3:].trace()])

        voigt = float(sums(self.stiffness) @ weights)
        reuss = float(1 / (sums(np.linalg.inv(self.stiffness)) @ inverse_weights)) if self.stable else np.nan
        return {"voigt": voigt, "reuss": reuss, "hill": (voigt + reuss) / 2}

    @property
    def bulk_modulus(self) -> dict[str, float]:
        """The voigt, reuss and hill averages. The last two are NaN for an unstable crystal."""
        return self._averages((1 / 9, 2 / 9, 0), (1, 2, 0))

    @property
    def shear_modulus(self) -> dict[str, float]:
        return self._averages((1 / 15, -1 / 15, 3 / 15), (4 / 15, -4 / 15, 3 / 15))


def _strained(atoms: Atoms, size: float) -> Iterator[Atoms]:
    for component in range(6):
        for sign in (1, -1):
            copy = atoms.copy()  # a strain breaks the symmetry, and the ions must be free to follow
            copy.set_constraint([c for c in copy.constraints if not isinstance(c, FixSymmetry)])
            strain = sign * size * (component == VOIGT) / (1 if component < 3 else 2)
            copy.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
            yield copy


class Elastic:
    """Streams structures like a `Runner`. A result carries its tensor in info["stiffness_gpa"]."""

    def __init__(
        self, potential: Potential, settings: Settings, strain: float, timers: Timers | None = None
    ) -> None:
        if not 1e-5 <= strain <= 0.1:
            raise InputError(f"the strain must be from 0.00001 to 0.1, not {strain}")
        self.strain = strain
        self.relaxer = Runner(potential, settings, timers)
        self.strainer = Runner(potential, replace(settings, cell="fixed", keep_symmetry=False), timers)

    def stream(self, structures: Iterable[tuple[Any, Atoms]]) -> Iterator[tuple[Any, Atoms]]:
        started: dict[Any, tuple[Atoms, dict[int, Atoms]]] = {}
        ended: list[tuple[Any, Atoms]] = []

        def copies() -> Iterator[tuple[tuple[Any, int], Atoms]]:
            for key, atoms in self.relaxer.stream(structures):
                if atoms.info["status"] != "failed" and not atoms.info["cell_relaxed"]:
                    reason = "it is no bulk crystal: it has an open direction, a vacuum gap or a fixed atom"
                    atoms = failure(atoms, reason, atoms.info["force_calls"])
                atoms.info["stiffness_gpa"] = np.full((6, 6), np.nan)
                if atoms.info["status"] == "converged":
                    started[key] = (atoms, {})
                    yield from (((key, n), copy) for n, copy in enumerate(_strained(atoms, self.strain)))
                else:
                    ended.append((key, atoms))

        for (key, number), copy in self.strainer.stream(copies()):
            started[key][1][number] = copy
            if len(started[key][1]) == 12:
                ended.append((key, self._conclude(*started.pop(key))))
            while ended:
                yield ended.pop()
        yield from ended

    def _conclude(self, atoms: Atoms, copies: dict[int, Atoms]) -> Atoms:
        atoms.info["force_calls"] += sum(copy.info["force_calls"] for copy in copies.values())
        if bad := [copies[n].info for n in range(12) if copies[n].info["status"] != "converged"]:
            atoms.info["status"] = bad[0]["status"]
            atoms.info["reason"] = "under strain, " + bad[0].get("reason", "the ions did not converge")
            return atoms
        stress = np.array([copies[n].get_stress(apply_constraint=False) for n in range(12)])
        slopes = (stress[::2] - stress[1::2]) / (2 * self.strain * GPa)
        atoms.info["stiffness_gpa"] = (slopes + slopes.T) / 2
        return atoms


def _elasticity(atoms: Atoms) -> Elasticity:
    return Elasticity(atoms, atoms.info.pop("stiffness_gpa", np.full((6, 6), np.nan)))


def elastic(
    structures: Any,
    model: Any = "sevennet-0",
    *,
    strain: float = 0.005,
    fmax: float = 0.001,
    steps: int = 500,
    cell: str = "auto",
    keep_symmetry: bool = False,
) -> list[Elasticity]:
    """Relax crystals, and return their stiffness in input order. Structures and model are as for `relax`."""
    settings = Settings(fmax=fmax, steps=steps, cell=cell, keep_symmetry=keep_symmetry)
    return [
        _elasticity(atoms)
        for atoms in in_order(run(Elastic(as_potential(model), settings, strain), structures))
    ]


def _plain(value: Any) -> Any:
    """For strict JSON, which has no NaN."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return np.asarray(value).tolist() if np.isfinite(value).all() else None


class JsonWriter:
    def __init__(self, path: Path, overwrite: bool, job: dict[str, Any]) -> None:
        check_output(path, overwrite)
        self.path, self.job = path, job

    def encode(self, atoms: Atoms) -> bytes:
        result, info = _elasticity(atoms), atoms.info
        record = {
            "id": str(info["id"]),
            "source": str(info["source"]),
            "formula": atoms.get_chemical_formula(),
        }
        record |= {key: info[key] for key in ("status", "reason", "force_calls") if key in info}
        numbers = {
            "stable": result.stable,
            "stiffness_gpa": result.stiffness,
            "bulk_modulus_gpa": result.bulk_modulus,
            "shear_modulus_gpa": result.shear_modulus,
            "structure": {"numbers": atoms.numbers, "cell": atoms.cell.array, "positions": atoms.positions},
        }
        return json.dumps(record | _plain(numbers)).encode()

    def write(self, records: Iterable[bytes]) -> None:
        with replacing(self.path) as partial, partial.open("wb") as file:
            head = json.dumps(FORMAT | self.job | {"convention": CONVENTION})
            file.write(head.removesuffix("}").encode() + b', "results": [')
            for number, record in enumerate(records):
                file.write(b",\n"[number == 0 :] + record)
            file.write(b"\n]}\n")
