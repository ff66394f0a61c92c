"""What the host works out for one run: its masses, freedom, momenta, time step and couplings."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.units import kB

from cellsmith.atoms.dynamics.molecules import is_isolated, rigid_rotation
from cellsmith.atoms.dynamics.replicas import conditions_of, keeps_momenta, random_key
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
VELOCITY_NAMES = ("velocities", "velocity", "velo", "vel")  # of arrays whose unit differs among programs


class Mechanics(NamedTuple):
    """How the atoms of a structure may move. The names are those of `integrator`."""

    masses: np.ndarray
    free: np.ndarray  # Q
    inverse_mass: np.ndarray  # W
    has_fixed_centre: bool  # by a constraint

    @property
    def is_free(self) -> np.ndarray:
        """For each atom: in every direction."""
        return (self.free == np.eye(3)).all(axis=(1, 2))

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
    if not keeps_momenta(atoms, settings):
        return None
    momenta = atoms.arrays["momenta"]
    if momenta.shape != atoms.positions.shape or not np.isfinite(momenta).all():
        raise InputError("its momenta must be three finite numbers for each atom")
    if settings.ensemble == "nve" and len(set(settings.temperatures)) > 1:
        raise InputError("nve keeps its momenta, so its runs would be the same at each temperature")
    momenta = mechanics.allowed(momenta)
    return mechanics.without_drift(momenta) if mechanics.has_fixed_centre else momenta


def _check_may_draw(atoms: Atoms, settings: DynamicsSettings) -> None:
    """A thermostat forgets the first momenta. Without one, they are the whole run."""
    has_velocities = any(np.any(atoms.arrays.get(name)) for name in VELOCITY_NAMES)
    if has_velocities and settings.ensemble == "nve" and settings.temperature_k is None:
        raise InputError(
            "the unit of its velocities is unknown; give them as momenta, or state LAMMPS's units in the "
            "file, or give a temperature to draw new ones at"
        )


def _conserves_rotation(atoms: Atoms, mechanics: Mechanics, settings: DynamicsSettings) -> bool:
    if len(atoms) == 1 or settings.ensemble == "npt" or settings.thermostat_in_use == "langevin":
        return False
    return bool(mechanics.is_free.all()) and is_isolated(atoms)


def _first_motion(
    atoms: Atoms, mechanics: Mechanics, settings: DynamicsSettings, key: np.ndarray
) -> tuple[np.ndarray, int]:
    """The momenta, and the degrees of freedom. Those that are drawn have exactly the temperature.

    A rotation that is conserved stays zero if it starts so. If not, a thermostat that scales the momenta can
    change only its speed, which is one degree of freedom.
    """
    degrees = mechanics.degrees_of_freedom
    if degrees == 0:
        raise InputError("its constraints leave no atom free to move")
    axes = min(len(atoms), 3) if _conserves_rotation(atoms, mechanics, settings) else 0
    momenta = _given_momenta(atoms, mechanics, settings)
    if momenta is None:
        _check_may_draw(atoms, settings)
        normals = np.random.Generator(np.random.Philox(key=key)).standard_normal(atoms.positions.shape)
        momenta = mechanics.without_drift(mechanics.allowed(np.sqrt(mechanics.masses)[:, None] * normals))
        if axes:
            momenta -= rigid_rotation(atoms.positions, mechanics.masses, momenta)
        wanted = 0.5 * (degrees - axes) * kB * conditions_of(atoms, settings).temperature_k
        return momenta * np.sqrt(wanted / mechanics.kinetic(momenta)), degrees - axes
    if axes:
        rotation = rigid_rotation(atoms.positions, mechanics.masses, momenta)
        if mechanics.kinetic(rotation) > NO_ROTATION * mechanics.kinetic(momenta):
            axes = axes - 1 if settings.thermostat_in_use else 0
    return momenta, degrees - axes


def _strains(
    atoms: Atoms, lattice: np.ndarray, constraints: Constraints | None, rules: CellRules
) -> np.ndarray:
    """As in a relaxation, vacuum is not strained. But a periodic box of loose atoms is a gas."""
    try:
        strains = cell_freedom(atoms, lattice, constraints, False, rules).strains
    except InputError:
        is_one_molecule = len(atoms) > 1 and is_isolated(atoms)
        if not atoms.pbc.all() or is_one_molecule or len(shape_of(atoms, lattice).directions):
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
    return find_candidates(atoms.numbers, mechanics.is_free, settings.swap_pairs)


def prepare_run(atoms: Atoms, lattice: np.ndarray, settings: DynamicsSettings) -> Prepared:
    """Raise InputError where the structure cannot run with these settings."""
    constraints = read_constraints(atoms, projects_centre=True) if atoms.constraints else None
    mechanics = _mechanics(atoms, constraints)
    conditions = conditions_of(atoms, settings)
    settings.check_holds(conditions.temperature_k)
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
        conditions=conditions,
        random_key=key,
        mechanics=mechanics,
        momenta=momenta,
        degrees_of_freedom=degrees,
        timestep_fs=timestep_fs,
        couplings=settings.couplings(timestep_fs),
        strains=_strains(atoms, lattice, constraints, settings.cell_rules) if is_strained else None,
        candidates=_candidates(atoms, mechanics, settings) if settings.swap else None,
    )
