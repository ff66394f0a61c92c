"""Relaxed-ion stiffness: C_ij = (stress_i(+h e_j) - stress_i(-h e_j)) / 2h about the relaxed cell.

The twelve strained copies of every structure share one batch, in which their ions relax at fixed cell.
So do an unstrained copy, and two with rattled ions, which fall to a lower energy on a saddle.
Tensors are in GPa, in Voigt order (xx yy zz yz xz xy) with engineering shear, in the axes of the input.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from ase import Atoms
from ase.units import GPa

from cellsmith.atoms import defaults
from cellsmith.atoms.calls import collect, run, structures_of
from cellsmith.atoms.driver.results import failure, moved, provenance
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.placement import placed, sized
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.settings import Settings
from cellsmith.core import voigt
from cellsmith.core.defaults import MODEL
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.options import as_in_range
from cellsmith.core.timers import Timers
from cellsmith.potentials.potential import Potential

EXPECTED_CALLS = 60  # of a typical crystal, with its strained copies
MEASURED_KEY = "cellsmith_elastic"  # in the info of a streamed result
STRAIN_LIMITS = (1e-5, 0.1)  # below, rounding decides; above, no crystal is linear
STRAINED_COPIES = 12
RATTLED_COPIES = 2
COPIES = STRAINED_COPIES + 1 + RATTLED_COPIES
# The forces that a strain induces grow with it, so the copies' tolerance does too. Ions that stopped early
# would give the clamped-ion tensor.
FORCE_PER_STRAIN = 0.02  # eV/A
FORCE_NOISE = 2e-5  # eV/A, which a model in single precision still reaches
RATTLE = 0.03  # A, the deviation of each coordinate: less than the thermal motion at room temperature
ENERGY_NOISE = 2e-5  # eV an atom; several times that of a model in single precision
# As shares of the tensor's largest entry. Ions that jump under strain pass these.
LARGEST_ASYMMETRY = 0.05
LARGEST_KINK = 0.15  # a one-sided difference less the central one
CURVATURE = 20  # more, for each unit of strain: third-order constants are about 10 times second-order ones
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

        upper = float(sums(self.stiffness) @ weights)
        lower = float(1 / (sums(np.linalg.inv(self.stiffness)) @ inverse_weights)) if self.stable else np.nan
        return {"voigt": upper, "reuss": lower, "hill": (upper + lower) / 2}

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
    """Strained by each component in turn, with both signs; then unstrained; then rattled."""
    cell = atoms.cell.array
    loose = moved(atoms, atoms.positions, cell, atoms.info)  # a runner only reads the info
    if loose.constraints:  # strain and rattling break the symmetry, and the ions must be free to follow
        from ase.constraints import FixSymmetry

        loose.set_constraint([c for c in loose.constraints if not isinstance(c, FixSymmetry)])
    for component in range(6):
        is_shear = component >= 3
        unit_strain = np.where(component == voigt.PLACES, 0.5 if is_shear else 1.0, 0.0)
        for sign in (1, -1):
            deformation = np.eye(3) + sign * size * unit_strain
            yield moved(loose, atoms.positions @ deformation, cell @ deformation, atoms.info)
    yield loose
    for seed in range(RATTLED_COPIES):
        copy = moved(loose, atoms.positions, cell, atoms.info)
        copy.set_positions(atoms.positions + np.random.default_rng(seed).normal(0, RATTLE, (len(atoms), 3)))
        yield copy


def _computed(atoms: Atoms, name: str) -> np.ndarray:
    """Without constraints. ASE's getters compare the atoms first, which costs a small force call."""
    return atoms.calc.results[name]


def _fell(rattled: Atoms, atoms: Atoms) -> bool:
    """Whether the energy fell by more than the forces that were left explain, which a convex one cannot."""
    if rattled.info["status"] == "failed":
        return True
    work = np.vdot(_computed(atoms, "forces"), rattled.positions - atoms.positions)
    drop = _computed(atoms, "energy") - _computed(rattled, "energy")
    return bool(drop > max(work, 0) + ENERGY_NOISE * len(atoms))


def _unsuitability(relaxed: Atoms) -> str | None:
    if not (relaxed.info["cell_relaxed"] and relaxed.pbc.all()):
        return "it is no bulk crystal: it has an open direction, a vacuum gap or a fixed atom"
    names = {type(constraint).__name__ for constraint in relaxed.constraints} - {"FixSymmetry", "FixCom"}
    if names:
        return f"its {min(names)} holds atoms, which must be free to relax under strain; remove it"
    return None


class Elastic:
    """Streams structures like a `Runner`. `elasticity` gives a result's tensor."""

    def __init__(
        self, potential: Potential, settings: Settings, strain: float, timers: Timers | None = None
    ) -> None:
        check_options(settings, strain)
        self.strain = float(strain)
        stored = {name: getattr(settings, name) for name in ("fmax", "steps", "cell", "keep_symmetry")}
        self.provenance = provenance(potential, stored | {"strain": self.strain})
        self._relaxer = Runner(potential, Relaxation(settings), timers=timers, origin=self.provenance)
        noise = 0.0 if potential.precision == "double" else FORCE_NOISE
        fmax = min(settings.fmax, max(FORCE_PER_STRAIN * self.strain, noise))
        ions_only = replace(settings, fmax=fmax, cell="fixed", keep_symmetry=False)
        self._strainer = Runner(potential, Relaxation(ions_only, needs_stress=True), timers=timers)

    def _relaxed(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        for key, atoms in self._relaxer.stream(structures):
            reason = None if atoms.info["status"] == "failed" else _unsuitability(atoms)
            if reason is None:
                yield key, atoms
            else:
                yield key, failure(atoms, reason, self.provenance, atoms.info["force_calls"])

    def stream(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        started: dict[int, tuple[Atoms, dict[int, Atoms]]] = {}
        ended: list[tuple[int, Atoms]] = []

        def copies() -> Iterator[tuple[int, Atoms]]:
            for key, atoms in self._relaxed(structures):
                if atoms.info["status"] == "converged":
                    started[key] = (atoms, {})
                    yield from enumerate(_copies(atoms, self.strain), key * COPIES)
                else:
                    ended.append((key, atoms))

        for copy_key, copy in self._strainer.stream(copies()):
            key, number = divmod(copy_key, COPIES)
            atoms, done = started[key]
            done[number] = copy
            if len(done) == COPIES:
                del started[key]
                atoms.info[MEASURED_KEY] = self._conclude(atoms, [done[n] for n in range(COPIES)])
                ended.append((key, atoms))
            while ended:
                yield ended.pop()
        yield from ended

    def _conclude(self, atoms: Atoms, copies: list[Atoms]) -> Elasticity:
        atoms.info["force_calls"] += sum(copy.info["force_calls"] for copy in copies)
        strained = copies[:STRAINED_COPIES]
        unstrained, *rattled = copies[STRAINED_COPIES:]
        found = Elasticity(atoms, ions_stable=not any(_fell(copy, atoms) for copy in rattled))
        cause = f"; {found.instability}" if found.ions_stable is False else ""
        bad = [copy.info for copy in (*strained, unstrained) if copy.info["status"] != "converged"]
        if bad:
            atoms.info["status"] = bad[0]["status"]
            atoms.info["reason"] = f"under strain, {bad[0].get('reason', 'the ions did not converge')}{cause}"
            return found
        stress = np.array([_computed(copy, "stress") for copy in strained])
        changes = (stress - _computed(unstrained, "stress")) / (self.strain * GPa)
        stretched = changes[::2]
        compressed = -changes[1::2]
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
    as_in_range("strain", strain, *STRAIN_LIMITS)
    if settings.cell == "fixed":
        raise InputError("the stiffness is taken about the relaxed cell, so the cell cannot be fixed")


def elasticity(atoms: Atoms) -> Elasticity:
    """Of a result of `Elastic.stream`."""
    return atoms.info.pop(MEASURED_KEY, None) or Elasticity(atoms)


@known_keywords
def elastic(
    structures: object,
    model: object = MODEL,
    *,
    strain: float = defaults.ELASTIC_STRAIN,
    fmax: float = defaults.ELASTIC_FMAX,
    steps: int = defaults.STEPS,
    cell: str = defaults.CELL,
    keep_symmetry: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> list[Elasticity]:
    """Relax crystals, and return their stiffness in input order. Structures and model are as for `relax`."""
    settings = Settings(fmax=fmax, steps=steps, cell=cell, keep_symmetry=keep_symmetry)
    check_options(settings, strain)
    items = structures_of(structures, format, types)
    seconds, items = sized(items, EXPECTED_CALLS, model, device)
    potential = placed(model, device, precision, head, settings, seconds, d3=d3, symmetry=symmetry)
    streamer = Elastic(potential, settings, strain)
    return list(map(elasticity, collect(run(streamer, items))))
