"""FIRE and L-BFGS follow ASE step by step, on the same forces."""

import ase.io
import numpy as np
import pytest
from ase.constraints import FixAtoms, FixCartesian, FixCom, FixedLine, FixedPlane
from ase.filters import FrechetCellFilter, UnitCellFilter
from ase.optimize import FIRE, LBFGS
from ase.units import GPa
from support import data
from support.methods import relax_in_batches
from support.structures import attached, crystals, lennard_jones, residual

import cellsmith

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

FILTERS = {"frechet": FrechetCellFilter, "unit": UnitCellFilter}
ASE = {"fire": FIRE, "lbfgs": LBFGS}


def steps_of_ase(atoms, calculator, optimizer, steps, cell_filter=None, **options):
    atoms, frames = attached(atoms, calculator), []
    run = ASE[optimizer](FILTERS[cell_filter](atoms, **options) if cell_filter else atoms, logfile=None)
    run.attach(lambda: frames.append(np.vstack([atoms.positions, atoms.cell])))
    run.run(fmax=0.05, steps=steps)
    return np.array(frames)


def our_steps(structures, model, tmp_path, batch_edges=None, **options):
    relax_in_batches(structures, model, batch_edges, tmp_path / "steps.traj", **options)
    frames = ase.io.read(tmp_path / "steps.traj", ":")
    for n in range(len(structures)):
        own = [frame for frame in frames if frame.info["structure"] == n]
        assert [frame.info["step"] for frame in own] == list(range(len(own)))
        yield np.array([np.vstack([frame.positions, frame.cell]) for frame in own])


@pytest.mark.parametrize("cell_filter", [None, "frechet", "unit"])
@pytest.mark.parametrize("optimizer", ["fire", "lbfgs"])
def test_every_step_is_ases(tmp_path, model64, optimizer, cell_filter):
    """The batch has room for two or three of the structures, so the others join while some are under way."""
    structures, calculator = crystals(6), cellsmith.Calculator(model64)
    cell = {"cell_filter": cell_filter, "pressure_gpa": 2.0} if cell_filter else {"cell": "fixed"}
    ours = list(our_steps(structures, model64, tmp_path, 350, optimizer=optimizer, steps=40, **cell))
    assert len({len(frames) for frames in ours}) > 2
    for atoms, frames in zip(structures, ours, strict=True):
        theirs = steps_of_ase(atoms, calculator, optimizer, 40, cell_filter, scalar_pressure=2 * GPa)
        np.testing.assert_allclose(frames, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("constraint", "ours", "theirs"),
    [
        (FixAtoms([0, 2]), {}, {}),
        (FixCartesian([1, 3], (True, False, True)), {"cell": "fixed"}, None),
        (FixedLine([1, 2], (1, 2, 3)), {"cell": "fixed"}, None),
        (FixedPlane([0, 3], (1, -1, 2)), {"cell": "fixed"}, None),
        (FixCom(), {"cell": "fixed"}, None),
        (None, {"strain_mask": (1, 0, 1, 0, 1, 0)}, {"mask": (1, 0, 1, 0, 1, 0)}),
        (None, {"hydrostatic_strain": True}, {"hydrostatic_strain": True}),
        (None, {"constant_volume": True}, {"constant_volume": True}),
    ],
)
def test_constrained_steps_are_ases(tmp_path, model64, constraint, ours, theirs):
    atoms = crystals(3)[2]
    atoms.set_constraint(constraint)
    (frames,) = our_steps([atoms], model64, tmp_path, optimizer="fire", steps=20, **{"cell": "free"} | ours)
    cell_filter = None if theirs is None else "frechet"
    expected = steps_of_ase(atoms, cellsmith.Calculator(model64), "fire", 20, cell_filter, **theirs or {})
    np.testing.assert_allclose(frames, expected, atol=1e-6)


def test_fire_reproduces_the_stored_runs_of_ase_and_sevenn(model):
    stored = np.genfromtxt(data("wbm-100-reference.tsv"), names=True, dtype=None)
    results = cellsmith.relax(ase.io.read(data("wbm-500.extxyz"), ":100"), model, optimizer="fire")
    calls = np.array([atoms.info["force_calls"] for atoms in results])
    energies = np.array([atoms.get_potential_energy() / len(atoms) for atoms in results])
    same = (np.abs(calls - stored["fire_calls"]) <= 1) & (
        np.abs(energies - stored["fire_eV_per_atom"]) < 1e-3
    )
    assert same.sum() >= 97


def test_fire_vv_takes_the_steps_of_the_paper(tmp_path):
    """Velocity Verlet, then the paper's four rules, written out for one structure at fixed cell."""
    ours, theirs = lennard_jones()
    atoms = attached(crystals(3)[2], theirs)
    (frames,) = our_steps([atoms], ours, tmp_path, optimizer="fire-vv", steps=30, fmax=1e-9, cell="fixed")
    v, force, dt, mixing, streak, stops = 0, atoms.get_forces(), 0.1, 0.1, 0, 0
    for frame in frames[1:]:
        atoms.positions += dt * v + 0.5 * dt**2 * force
        np.testing.assert_allclose(frame[:-3], atoms.positions, atol=1e-9)
        v, force = v + 0.5 * dt * (force + atoms.get_forces()), atoms.get_forces()
        if np.vdot(force, v) > 0:
            v = (1 - mixing) * v + mixing * force * np.linalg.norm(v) / np.linalg.norm(force)
            dt, mixing = (min(1.1 * dt, 1.0), 0.99 * mixing) if streak > 5 else (dt, mixing)
            streak += 1
        else:
            v, dt, mixing, streak, stops = 0, dt / 2, 0.1, 0, stops + 1
    assert stops


@pytest.mark.parametrize("cell_filter", FILTERS)
@pytest.mark.parametrize("optimizer", ["precon", "fire-vv"])
def test_the_cell_relaxes_to_the_pressure(model, sevenn, optimizer, cell_filter):
    options = {"optimizer": optimizer, "cell_filter": cell_filter, "fmax": 0.005, "pressure_gpa": 5}
    for result in cellsmith.relax(crystals(4), model, **options):
        assert result.info["status"] == "converged"
        assert residual(attached(result, sevenn), 5 * GPa) < 0.0052
