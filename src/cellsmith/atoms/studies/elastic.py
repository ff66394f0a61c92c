"""Relaxed-ion stiffness: C_ij = (stress_i(+h e_j) - stress_i(-h e_j)) / 2h about the relaxed cell.

The twelve strained copies of every structure share one batch, in which their ions relax at fixed cell.
So do two copies with rattled ions, which fall to a lower energy if the ions sit on a saddle.
Tensors are in GPa, in Voigt order (xx yy zz yz xz xy) with engineering shear, in the axes of the input.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.units import GPa

from cellsmith.atoms.calls import collect, run, structures_of
from cellsmith.atoms.driver.results import failure, provenance
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.placement import placed, sized
from cellsmith.atoms.relax.settings import Settings
from cellsmith.atoms.space.constraints import VOIGT
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.output import check_output, replacing
from cellsmith.core.timers import Timers
from cellsmith.potentials.potential import Potential

FORMAT = {"format": "cellsmith-elastic", "format_version": 2}
EXPECTED_CALLS = 60  # of a typical crystal, with its strained copies
CONVENTION = "GPa; Voigt order xx yy zz yz xz xy, with engineering shear"
MEASURED_KEY = "cellsmith_elastic"  # in the info of a streamed result
STRAINED_COPIES, RATTLED_COPIES = 12, 2
RATTLE = 0.03  # A, the deviation of each coordinate: less than the thermal motion at room temperature
ENERGY_NOISE = 2e-5  # eV an atom; several times that of a model in single precision
# As shares of the tensor's largest entry. Ions that jump under strain pass these.
LARGEST_ASYMMETRY = 0.05
LARGEST_KINK = 0.15  # a one-sided difference less the central one
CURVATURE = (
    20  # of that, for each unit of strain: third-order constants are about 10 times the second-order ones
)
# The weights of the sums of the normal, cross and shear entries: of the stiffness, and of the compliance.
BULK_WEIGHTS = ((1 / 9, 2 / 9, 0), (1, 2, 0))
SHEAR_WEIGHTS = ((1 / 15, -1 / 15, 3 / 15), (4 / 15, -4 / 15, 3 / 15))


@dataclass(frozen=True)
class Elasticity:
    atoms: Atoms  # relaxed; its info holds the status and force calls of the whole calculation
    # Symmetrized, and NaN unless the status is converged.
    stiffness: np.ndarray = field(default_factory=lambda: np.full((6, 6), np.nan))
    asymmetry: float = np.nan  # the largest |C_ij - C_ji| before that, over the largest |C_ij|
    ions_stable: bool | None = None  # rattled ions come back; None where that was not found out

    @property
    def status(self) -> str:
        return self.atoms.info["status"]

    @property
    def stable(self) -> bool:
        """Every strain costs energy, which is Born's criterion, and so does every move of the ions."""
        return self.status == "converged" and self.instability is None

    @property
    def instability(self) -> str | None:
        """Its cause in words, where one was found."""
        if self.ions_stable is False:
            return "its ions are on a saddle: when rattled, they fall to a lower energy"
        if self.status == "converged" and np.linalg.eigvalsh(self.stiffness)[0] <= 0:
            return "a strain lowers its energy: the stiffness is not positive definite"
        return None

    def _averages(self, weights: tuple[float, ...], inverse_weights: tuple[float, ...]) -> dict[str, float]:
        def sums(m: np.ndarray) -> np.ndarray:
            return np.array([m[:3, :3].trace(), m[0, 1] + m[0, 2] + m[1, 2], m[3:, 3:].trace()])

        voigt = float(sums(self.stiffness) @ weights)
        reuss = float(1 / (sums(np.linalg.inv(self.stiffness)) @ inverse_weights)) if self.stable else np.nan
        return {"voigt": voigt, "reuss": reuss, "hill": (voigt + reuss) / 2}

    @property
    def bulk_modulus(self) -> dict[str, float]:
        """The voigt, reuss and hill averages. The last two are NaN for an unstable crystal."""
        return self._averages(*BULK_WEIGHTS)

    @property
    def shear_modulus(self) -> dict[str, float]:
        return self._averages(*SHEAR_WEIGHTS)

    def _moduli(self) -> Iterator[tuple[str, float, float]]:
        """Each average's name, with K and G. They are NaN where 3 K + G gives no isotropic solid."""
        shear = self.shear_modulus
        for name, bulk in self.bulk_modulus.items():
            yield name, bulk, shear[name] if 3 * bulk + shear[name] > 0 else np.nan

    @property
    def youngs_modulus(self) -> dict[str, float]:
        return {name: 9 * bulk * shear / (3 * bulk + shear) for name, bulk, shear in self._moduli()}

    @property
    def poissons_ratio(self) -> dict[str, float]:
        return {name: (1.5 * bulk - shear) / (3 * bulk + shear) for name, bulk, shear in self._moduli()}


def _copies(atoms: Atoms, size: float) -> Iterator[Atoms]:
    """Strained by each component in turn, with both signs; then rattled."""
    loose = atoms.copy()
    if loose.constraints:  # strain and rattling break the symmetry, and the ions must be free to follow
        from ase.constraints import FixSymmetry

        loose.set_constraint([c for c in loose.constraints if not isinstance(c, FixSymmetry)])
    for component in range(6):
        for sign in (1, -1):
            copy = loose.copy()
            strain = sign * size * (component == VOIGT) / (1 if component < 3 else 2)
            copy.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True, apply_constraint=False)
            yield copy
    for seed in range(RATTLED_COPIES):
        copy = loose.copy()
        copy.set_positions(atoms.positions + np.random.default_rng(seed).normal(0, RATTLE, (len(atoms), 3)))
        yield copy


def _fell(rattled: Atoms, atoms: Atoms) -> bool:
    """Whether the energy fell by more than the forces that were left explain, which a convex one cannot."""
    if rattled.info["status"] == "failed":
        return True
    work = np.vdot(atoms.get_forces(apply_constraint=False), rattled.positions - atoms.positions)
    drop = atoms.get_potential_energy() - rattled.get_potential_energy()
    return bool(drop > max(work, 0) + ENERGY_NOISE * len(atoms))


class Elastic:
    """Streams structures like a `Runner`. `elasticity` gives a result's tensor."""

    def __init__(
        self, potential: Potential, settings: Settings, strain: float, timers: Timers | None = None
    ) -> None:
        check_options(settings, strain)
        self.strain = strain
        stored = {name: getattr(settings, name) for name in ("fmax", "steps", "cell", "keep_symmetry")}
        self.provenance = provenance(potential, stored | {"strain": strain})
        self.relaxer = Runner(potential, settings, timers)
        self.relaxer.provenance = self.provenance
        ions_only = replace(settings, cell="fixed", keep_symmetry=False)
        self.strainer = Runner(potential, ions_only, timers, needs_stress=True)

    def stream(self, structures: Iterable[tuple[Any, Atoms]]) -> Iterator[tuple[Any, Atoms]]:
        started: dict[Any, tuple[Atoms, dict[int, Atoms]]] = {}
        ended: list[tuple[Any, Atoms]] = []

        def copies() -> Iterator[tuple[tuple[Any, int], Atoms]]:
            for key, atoms in self.relaxer.stream(structures):
                if atoms.info["status"] != "failed" and not (atoms.info["cell_relaxed"] and atoms.pbc.all()):
                    reason = "it is no bulk crystal: it has an open direction, a vacuum gap or a fixed atom"
                    atoms = failure(atoms, reason, self.provenance, atoms.info["force_calls"])
                if atoms.info["status"] == "converged":
                    started[key] = (atoms, {})
                    yield from (((key, n), copy) for n, copy in enumerate(_copies(atoms, self.strain)))
                else:
                    ended.append((key, atoms))

        for (key, number), copy in self.strainer.stream(copies()):
            atoms, done = started[key]
            done[number] = copy
            if len(done) == STRAINED_COPIES + RATTLED_COPIES:
                del started[key]
                atoms.info[MEASURED_KEY] = self._conclude(atoms, [done[n] for n in sorted(done)])
                ended.append((key, atoms))
            while ended:
                yield ended.pop()
        yield from ended

    def _conclude(self, atoms: Atoms, copies: list[Atoms]) -> Elasticity:
        atoms.info["force_calls"] += sum(copy.info["force_calls"] for copy in copies)
        strained = copies[:STRAINED_COPIES]
        found = Elasticity(
            atoms, ions_stable=not any(_fell(copy, atoms) for copy in copies[STRAINED_COPIES:])
        )
        cause = f"; {found.instability}" if found.ions_stable is False else ""
        if bad := [copy.info for copy in strained if copy.info["status"] != "converged"]:
            atoms.info["status"] = bad[0]["status"]
            atoms.info["reason"] = f"under strain, {bad[0].get('reason', 'the ions did not converge')}{cause}"
            return found
        stress = np.array([copy.get_stress(apply_constraint=False) for copy in strained])
        changes = (stress - atoms.get_stress(apply_constraint=False)) / (self.strain * GPa)
        stretched, compressed = changes[::2], -changes[1::2]
        slopes = (stretched + compressed) / 2
        scale = max(np.abs(slopes).max(), np.finfo(float).tiny)
        asymmetry = float(np.abs(slopes - slopes.T).max() / scale)
        kink = float(np.abs(stretched - slopes).max() / scale)
        if asymmetry <= LARGEST_ASYMMETRY and kink <= LARGEST_KINK + CURVATURE * self.strain:
            return replace(found, stiffness=(slopes + slopes.T) / 2, asymmetry=asymmetry)
        atoms.info["status"] = "failed"
        atoms.info["reason"] = (
            f"its stress is not linear in the strain, so it has no stiffness: the tensor is {asymmetry:.0%} "
            f"asymmetric, and one-sided differences are {kink:.0%} off"
            + (cause or "; it may be unstable under strain, or need a smaller fmax or another strain")
        )
        return replace(found, asymmetry=asymmetry)


def check_options(settings: Settings, strain: float) -> None:
    if not (isinstance(strain, Real) and 1e-5 <= strain <= 0.1):
        raise InputError(f"the strain must be from 0.00001 to 0.1, not {strain!r}")
    if settings.cell == "fixed":
        raise InputError("the stiffness is taken about the relaxed cell, so the cell cannot be fixed")


def elasticity(atoms: Atoms) -> Elasticity:
    """Of a result of `Elastic.stream`."""
    return atoms.info.pop(MEASURED_KEY, None) or Elasticity(atoms)


@known_keywords
def elastic(
    structures: Any,
    model: Any = "sevennet-0",
    *,
    strain: float = 0.005,
    fmax: float = 0.001,
    steps: int = Settings.steps,
    cell: str = Settings.cell,
    keep_symmetry: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
) -> list[Elasticity]:
    """Relax crystals, and return their stiffness in input order. Structures and model are as for `relax`."""
    settings = Settings(fmax=fmax, steps=steps, cell=cell, keep_symmetry=keep_symmetry)
    check_options(settings, strain)
    items = structures_of(structures, format, types)
    seconds, items = sized(items, EXPECTED_CALLS, model, device)
    streamer = Elastic(placed(model, device, precision, head, settings, seconds), settings, strain)
    return list(map(elasticity, collect(run(streamer, items))))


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
        result, info = elasticity(atoms), atoms.info
        record = {
            "id": str(info["id"]),
            "source": str(info["source"]),
            "formula": atoms.get_chemical_formula(),
        }
        noted = ("status", "reason", "force_calls", "cell_relaxed", "volume_change")
        record |= {key: info[key] for key in noted if key in info}
        record |= {"ions_stable": result.ions_stable, "instability": result.instability}
        numbers = {
            "stable": result.stable,
            "stiffness_gpa": result.stiffness,
            "bulk_modulus_gpa": result.bulk_modulus,
            "shear_modulus_gpa": result.shear_modulus,
            "youngs_modulus_gpa": result.youngs_modulus,
            "poissons_ratio": result.poissons_ratio,
            "asymmetry": result.asymmetry,
            "structure": {"numbers": atoms.numbers, "cell": atoms.cell.array, "positions": atoms.positions},
        }
        return json.dumps(record | _plain(numbers)).encode()

    def write(self, records: Iterable[bytes]) -> None:
        with replacing(self.path) as partial, partial.open("wb") as file:
            head = json.dumps(FORMAT | self.job | {"convention": CONVENTION})
            file.write(head.removesuffix("}").encode() + b', "results": [')
            for number, record in enumerate(records):
                file.write((b",\n" if number else b"\n") + record)
            file.write(b"\n]}\n")
