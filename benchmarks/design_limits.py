"""Whether designs keep their limits on members, gaps and cavities. docs/form.md holds the results.

python benchmarks/design_limits.py [NAME...] [--seeds 0 1 2] [--bone FILE]

A name may be a pattern, as in '2d-*'. FILE is the 6 x 6 stiffness of a trabecular bone, in GPa.

The check uses none of the design's own measures. It erodes the solid and the void of fine samples.
Wherever a member or a gap is too narrow, that breaks a piece or a loop, or opens a wall.
"""

import argparse
import itertools
import time
import warnings
from fnmatch import fnmatch

import edt
import numpy as np
from measuring import check, conclude

import cellsmith
from cellsmith.voxels.connectivity import find_pieces

FINENESS = {2: 16, 3: 5}  # samples along a voxel's edge
SLACK = 1  # in samples, on a radius: the places that an erosion leaves must hold a chain of them

AUXETIC = {"target": "E=0.08,nu=-0.3"}
CASES = {
    "2d-feature": ((128, 128), AUXETIC | {"min_feature": 8}),
    "2d-gap": ((128, 128), AUXETIC | {"min_gap": 6}),
    "2d-both": ((96, 96), {"target": "E=0.1,nu=-0.2", "min_feature": 4, "min_gap": 4}),
    "2d-dense": ((64, 64), {"target": "E=0.35,nu=0.1", "min_gap": 6}),
    "2d-hinges": ((128, 128), {"minimize": "poisson", "volume": 0.4, "min_feature": 8}),
    "2d-soft-shear": ((128, 128), {"target": "K=0.1,G=0.003", "min_feature": 5}),
    "2d-unequal": ((64, 32), {"target": "K=0.1,G=0.05", "spacing": (1, 2), "min_feature": 4, "min_gap": 4}),
    "3d-closed": ((32, 32, 32), {"target": "K=0.1,G=0.05"}),
    "3d-open": ((32, 32, 32), {"target": "K=0.1,G=0.05", "open": True}),
    "3d-open-wide": ((32, 32, 32), {"target": "K=0.1,G=0.05", "open": True, "min_gap": 6}),
    "3d-open-auxetic": ((32, 32, 32), {"target": "E=0.05,nu=-0.1", "open": True}),
    "3d-open-conducting": ((32, 32, 32), {"target": "k=0.4", "open": True, "min_feature": 4}),
    "3d-open-stiffest": ((32, 32, 32), {"maximize": "bulk", "volume": 0.3, "open": True, "min_gap": 4}),
}


def bone_cases(path):
    bone = {"target": path, "solid": "E=110,nu=0.34", "symmetry": "mirror", "open": True}
    variants = {"": {"volume": 0.2}, "-gap": {"volume": 0.2, "min_gap": 6}, "-light": {}}
    return {f"3d-bone{name}": ((48, 48, 48), bone | options) for name, options in variants.items()}


def euler_number(inside):
    """Of the union of these voxels, with their faces, in a periodic cell."""
    total = 0
    for thin in itertools.product((False, True), repeat=inside.ndim):
        cells = inside
        for axis in np.flatnonzero(thin):
            cells = cells | np.roll(cells, 1, axis)
        total += (-1) ** (inside.ndim - sum(thin)) * np.count_nonzero(cells)
    return total


def topology(inside):
    return find_pieces(inside).count, find_pieces(~inside, faces=True).count, euler_number(inside)


def survives_erosion(inside, width, step):
    margin = int(width / 2 / step) + 2
    depths = edt.edt(np.pad(inside, margin, "wrap"))[(slice(margin, -margin),) * inside.ndim]
    return topology(depths > width / 2 / step - SLACK) == topology(inside)


def faults_of(cell):
    limits = cell.settings.limits
    step = min(cell.settings.spacing) / FINENESS[cell.solid.ndim]
    solid = np.ascontiguousarray(cell.part.samples(np.round(cell.part.lengths / step).astype(int)) < 0)
    faults = {
        "THIN MEMBER": not survives_erosion(solid, limits.min_feature, step),
        "NARROW GAP": limits.min_gap and not survives_erosion(~solid, limits.min_gap, step),
        "SEALED CAVITY": limits.open and find_pieces(~solid, faces=True).floating().any(),
    }
    return [name for name, found in faults.items() if found]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--bone")
    given = parser.parse_args()
    cases = CASES | (bone_cases(given.bone) if given.bone else {})
    chosen = [name for name in cases if any(fnmatch(name, pattern) for pattern in given.names)]
    warnings.simplefilter("ignore", cellsmith.MissedTarget)
    false_successes = 0
    for name, seed in itertools.product(chosen, given.seeds):
        grid, options = cases[name]
        start = time.process_time()
        cell = cellsmith.design(grid, seed=seed, **options)
        seconds = time.process_time() - start
        faults = faults_of(cell)
        false_successes += cell.converged and bool(faults)
        outcome = f"{cell.volume:.1%} solid after {cell.counts['attempts']} attempts and {seconds:.0f} s."
        print(name, seed, outcome, cell.form.lines()[0], *cell.shortfalls, *faults, flush=True)
    check("successes that break a limit", false_successes, most=0)


if __name__ == "__main__":
    main()
    conclude()
