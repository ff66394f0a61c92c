"""Whether `relax --minimum` ends at minima, by full Hessians from central differences, and what it costs.

python minima.py STRUCTURES [SLICE]    as in wbm-500.extxyz 250:
"""

import sys
import warnings

import ase.io
import numpy as np
from measuring import check, conclude

import cellsmith
from cellsmith.atoms.relax.minima import SYMMETRY_TOLERANCE
from cellsmith.atoms.space.space_group import space_group

STEP = 0.005  # A
THZ = 15.633302
UNSTABLE_THZ = -0.3


def displaced(atoms):
    for coordinate in range(3 * len(atoms)):
        for step in (STEP, -STEP):
            copy = atoms.copy()
            copy.positions.flat[coordinate] += step
            yield copy


def lowest_frequency(atoms, model):
    """At Gamma, in THz. The translations are there as zeros."""
    forces = np.array([copy.get_forces().ravel() for copy in cellsmith.evaluate(displaced(atoms), model)])
    hessian = (forces[1::2] - forces[::2]) / (2 * STEP)
    roots = np.sqrt(atoms.get_masses()).repeat(3)
    translations = np.linalg.qr(roots[:, None] * np.tile(np.eye(3), (len(atoms), 1)))[0]
    inner = np.eye(len(roots)) - translations @ translations.T
    square = np.linalg.eigvalsh(inner @ ((hessian + hessian.T) / 2 / np.outer(roots, roots)) @ inner)[0]
    return THZ * np.sign(square) * np.sqrt(abs(square))


def wrong_groups(results, model):
    """How many report another space group than they have after a tight relaxation."""
    tight = cellsmith.relax(results, model, fmax=1e-4, steps=100)
    groups = [space_group(atoms, SYMMETRY_TOLERANCE).international for atoms in tight]
    return sum(atoms.info["space_group_after"] != group for atoms, group in zip(results, groups, strict=True))


def main(path, part=":"):
    warnings.simplefilter("ignore", cellsmith.NotConverged)
    model = cellsmith.load_model(device="cpu")
    structures = ase.io.read(path, part)
    plain = np.array([lowest_frequency(atoms, model) for atoms in cellsmith.relax(structures, model)])
    print(f"a plain relaxation leaves {(plain < UNSTABLE_THZ).sum()} with an imaginary mode")
    results = cellsmith.relax(structures, model, minimum=True)
    lowest = np.array([lowest_frequency(atoms, model) for atoms in results])
    confirmed = np.array([atoms.info.get("is_minimum", False) for atoms in results])
    calls = np.array([atoms.info["force_calls"] for atoms in results])
    escaped = np.array([atoms.info.get("saddles_escaped", 0) > 0 for atoms in results])
    gains = np.array([1000 * atoms.info.get("energy_gain", 0) / len(atoms) for atoms in results])[escaped]
    print(
        f"{confirmed.sum()} of {len(results)} confirmed; the lowest modes are {np.sort(lowest)[:5].round(2)}"
    )
    print(f"{escaped.sum()} left a saddle, in {calls[escaped].mean():.1f} calls")
    print(f"  and gained from {gains.min():.2f} to {gains.max():.0f} meV/atom, median {np.median(gains):.1f}")
    print(f"the others took {calls[~escaped].mean():.1f} calls")
    print(f"{wrong_groups(results, model)} change their space group when relaxed on to 0.0001 eV/A")
    check("share left with an imaginary mode", (lowest < UNSTABLE_THZ).mean(), most=0.01)
    check("of those, called a minimum", (confirmed & (lowest < UNSTABLE_THZ)).sum(), most=0)
    check("force calls a structure", calls.mean(), most=25)
    conclude()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
