"""What the host works out for one run: its masses, freedom, momenta, time step and couplings."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.units import kB

from cellsmith.atoms.dynamics.replicas import conditions_of, random_key
from cellsmith.atoms.dynamics.settings import Conditions, Couplings, DynamicsSettings
from cellsmith.atoms.dynamics.swaps import Candidates, find_candidates
from cellsmith.atoms.space.constraints import (
    SINGULAR_SHARE,
    Constraints,
    null_projector,
    read_constraints,
    unconstrained,
)
from cellsmith.atoms.space.freedom import cell_freedom
from cellsmith.atoms.space.strains import CellRules
from cellsmith.atoms.space.vacuum import shape_of
from cellsmith.core.errors import InputError

# The step in fs, for a lightest atom below this mass in amu: about 20 steps in its bonds' period.
TIMESTEPS = {4.0: 0.5, 20.0: 1.0, np.inf: 2.0}
ROUNDING = 1e-8  # of projectors
NO_ROTATION = 1e-6  # of the kinetic energy, below which a molecule's rotation is a file's rounding


class Mechanics(NamedTuple):
    """How the atoms of a structure may move. The names are those of `integrator`."""

    masses: np.ndarray
    free: np.ndarray  # Q
    inverse_mass: np.ndarray  # W
    has_fixed_centre: bool  # by a constraint

    @property
    def held_directions(self) -> np.ndarray:
        """The projector on those in which the centre's motion is no heat."""
        return np.eye(3) - null_projector(self.inverse_mass * self.masses.sum())

    @property
    def degrees_of_freedom(self) -> int:
        return round(np.einsum("iaa", self.free).sum() - self.held_directions.trace())

    def allowed(self, momenta: np.ndarray) -> np.ndarray:
        return np.einsum("iab,ib->ia", self.free, momenta)

    def without_drift(self, momenta: np.ndarray) -> np.ndarray:
        return momenta - self.masses[:, None] * (self.free @ (self.inverse_mass @ momenta.sum(axis=0)))

    def kinetic(self, momenta: np.ndarray) -> float:
        return 0.5 * float((momenta**2 / self.masses[:, None]).sum())


class Prepared(NamedTuple):
    conditions: Conditions
    random_key: np.ndarray
    mechanics: Mechanics
    momenta: np.ndarray
    degrees_of_freedom: int
    timestep_fs: float
    couplings: Couplings
    strains: np.ndarray | None  # the projector on those allowed, if the cell moves
    candidates: Candidates | None  # for swaps

    @property
    def thermostat_time_fs(self) -> float:
        return self.couplings.thermostat


def default_timestep_fs(mechanics: Mechanics) -> float:
    """An atom that is lighter than hydrogen shortens it as its frequency rises."""
    lightest = mechanics.masses[mechanics.free.any(axis=(1, 2))].min()
    timestep = next(step for mass, step in TIMESTEPS.items() if lightest < mass)
    return timestep * min(float(np.sqrt(lightest)), 1.0)


def _mechanics(atoms: Atoms, constraints: Constraints | None) -> Mechanics:
    masses = atoms.get_masses()
    if not (np.isfinite(masses).all() and masses.min() > 0):
        raise InputError("its masses must be positive numbers")
    constraints = constraints or unconstrained(len(atoms))
    if constraints.rotations is not None:
        raise InputError("thermal motion breaks symmetry, so its FixSymmetry cannot hold; remove it")
    free = constraints.free
    has_fixed_centre = bool(constraints.shares.any())
    if has_fixed_centre:
        inverse_mass = np.linalg.pinv(np.tensordot(masses, free, 1), rtol=SINGULAR_SHARE)
    elif len(atoms) > 1:  # momentum is conserved in the directions in which no atom is held
        inverse_mass = null_projector((np.eye(3) - free).sum(axis=0)) / masses.sum()
    else:
        inverse_mass = np.zeros((3, 3))
    return Mechanics(masses, free, inverse_mass, has_fixed_centre)


def _given_momenta(atoms: Atoms, mechanics: Mechanics, settings: DynamicsSettings) -> np.ndarray | None:
    """Many files have zeros for none. Those count only where nothing asks for a temperature."""
    momenta = atoms.arrays.get("momenta")
    if momenta is None:
        return None
    if momenta.shape != atoms.positions.shape or not np.isfinite(momenta).all():
        raise InputError("its momenta must be three finite numbers for each atom")
    if not momenta.any() and (settings.ensemble != "nve" or settings.temperature_k is not None):
        return None
    momenta = mechanics.allowed(momenta)
    return mechanics.without_drift(momenta) if mechanics.has_fixed_centre else momenta


def _rotation(positions: np.ndarray, masses: np.ndarray, momenta: np.ndarray) -> np.ndarray:
    """The part of the momenta that turns the structure as a rigid body."""
    arms = positions - np.average(positions, axis=0, weights=masses)
    second_moment = (masses[:, None] * arms).T @ arms
    inertia = second_moment.trace() * np.eye(3) - second_moment
    spin = np.linalg.pinv(inertia, rtol=SINGULAR_SHARE) @ np.cross(arms, momenta).sum(axis=0)
    return masses[:, None] * np.cross(spin, arms)


def _first_motion(
    atoms: Atoms, mechanics: Mechanics, settings: DynamicsSettings, key: np.ndarray
) -> tuple[np.ndarray, int]:
    """The momenta, and the degrees of freedom. Those that are drawn have exactly the temperature.

    Only Langevin's noise turns a free molecule. Otherwise its rotation stays zero if it starts so; and if
    not, a thermostat that scales the momenta can change only its speed, which is one degree of freedom.
    """
    degrees = mechanics.degrees_of_freedom
    if degrees == 0:
        raise InputError("its constraints leave no atom free to move")
    given = _given_momenta(atoms, mechanics, settings)
    momenta = given
    if momenta is None:
        normals = np.random.Generator(np.random.Philox(key=key)).standard_normal(atoms.positions.shape)
        momenta = mechanics.without_drift(mechanics.allowed(np.sqrt(mechanics.masses)[:, None] * normals))
    thermostat = settings.thermostat_in_use
    is_free_molecule = (
        not atoms.pbc.any() and degrees == 3 * len(atoms) - 3 and (mechanics.free == np.eye(3)).all()
    )
    if is_free_molecule and thermostat != "langevin":
        axes = min(len(atoms), 3)
        rotation = _rotation(atoms.positions, mechanics.masses, momenta)
        if given is None:
            momenta = momenta - rotation
        if given is None or mechanics.kinetic(rotation) <= NO_ROTATION * mechanics.kinetic(momenta):
            degrees -= axes
        elif thermostat:
            degrees -= axes - 1
    if given is None:
        wanted = 0.5 * degrees * kB * conditions_of(atoms, settings).temperature_k
        momenta = momenta * np.sqrt(wanted / mechanics.kinetic(momenta))
    return momenta, degrees


def _strains(
    atoms: Atoms, lattice: np.ndarray, constraints: Constraints | None, rules: CellRules
) -> np.ndarray:
    """As in a relaxation, vacuum is not strained. But a periodic box of loose atoms is a gas."""
    try:
        strains = cell_freedom(atoms, lattice, constraints, False, rules).strains
    except InputError:
        if not atoms.pbc.all() or len(shape_of(atoms, lattice).directions):
            raise
        strains = cell_freedom(atoms, lattice, constraints, False, rules._replace(choice="free")).strains
    assert strains is not None
    if constraints is not None:
        free = np.unique(constraints.free, axis=0)[:, None]
        basis = strains.reshape(9, 3, 3)
        if np.abs(free @ basis - basis @ free).max() > ROUNDING:
            raise InputError(
                "the cell's strains would turn the directions that its constraints hold; "
                "use an isotropic barostat, or a strain mask without those shears"
            )
    return strains


def _candidates(atoms: Atoms, mechanics: Mechanics, settings: DynamicsSettings) -> Candidates:
    if mechanics.has_fixed_centre:
        raise InputError("a swap moves the centre of mass, so its FixCom cannot hold; remove it")
    is_free = (mechanics.free == np.eye(3)).all(axis=(1, 2))
    return find_candidates(atoms.numbers, is_free, settings.swap_pairs)


def prepare_run(atoms: Atoms, lattice: np.ndarray, settings: DynamicsSettings) -> Prepared:
    """Raise InputError where the structure cannot run with these settings."""
    constraints = read_constraints(atoms, projects_centre=True) if atoms.constraints else None
    mechanics = _mechanics(atoms, constraints)
    key = random_key(atoms, settings)
    if settings.swap_only:
        momenta = np.zeros_like(atoms.positions)
        degrees = 0
        timestep_fs = 0.0
    else:
        momenta, degrees = _first_motion(atoms, mechanics, settings, key)
        timestep_fs = settings.timestep_fs or default_timestep_fs(mechanics)
    is_strained = settings.ensemble == "npt"
    return Prepared(
        conditions=conditions_of(atoms, settings),
        random_key=key,
        mechanics=mechanics,
        momenta=momenta,
        degrees_of_freedom=degrees,
        timestep_fs=timestep_fs,
        couplings=settings.couplings(timestep_fs),
        strains=_strains(atoms, lattice, constraints, settings.cell_rules) if is_strained else None,
        candidates=_candidates(atoms, mechanics, settings) if settings.swap else None,
    )
