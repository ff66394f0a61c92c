"""How often the part that `design` exports meets its target. docs/performance-design.md holds the results.

python benchmarks/design_success.py [NAME...] [--seeds 0 1 2] [--bone FILE] [--keep FOLDER] [--list]

A name may be a pattern, as in '2d-*'. FILE is the 6 x 6 stiffness of a trabecular bone, in GPa. FOLDER keeps
each design and its verdict, and what it holds is not made again.

The check shares only the solver with the run. It reads the exported STL, gives each voxel of two finer grids
its exact share of that mesh, solves both, and extrapolates. The miss is that of the worst mode.
"""

import argparse
import json
import math
import time
import warnings
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring import check, conclude, scratch
from scipy.linalg import eigh

import cellsmith
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.files.stl import read_stl
from cellsmith.voxels.geometry.levels import block_means
from cellsmith.voxels.geometry.mesh import Mesh

GOOD = 0.01  # the miss that nine runs in ten must stay within
FALSE_SUCCESS = 0.015  # and that none may pass which reports success
FINENESS = (
    8,
    6,
    4,
    3,
)  # of the finer grid, over the design's: the first that fits the next line, or the last
MOST_VOXELS = {2: 1024**2, 3: 128**3}
MIRRORED = (
    2e-3  # the mean difference of fractions between mirror images that triangles leave, over the volume
)
SOLVER_ERROR = 2e-4  # in the softest mode

ORTHOTROPIC = np.diag([0.2, 0.1, 0.06, 0.02, 0.03, 0.04]) + 0.02 * np.pad(np.ones((3, 3)), (0, 3))
CASES = {
    "2d-64-plain": ((64, 64), {"target": "K=0.1,G=0.05"}),
    "2d-64-auxetic": ((64, 64), {"target": "E=0.08,nu=-0.3"}),
    "2d-64-plate": ((64, 64), {"target": "E=0.08,nu=-0.3", "plane": "stress"}),
    "2d-64-conducting": ((64, 64), {"target": "k=0.3"}),
    "2d-64-rubber": ((64, 64), {"target": "E=0.1,nu=0.2", "solid": "E=1,nu=0.49"}),
    "2d-96-stiff": ((96, 96), {"target": "E=0.3,nu=0.2"}),
    "2d-96-orthotropic": ((96, 64), {"target": [[0.3, 0.05, 0], [0.05, 0.1, 0], [0, 0, 0.04]]}),
    "2d-128-plain": ((128, 128), {"target": "K=0.2,G=0.1"}),
    "2d-128-auxetic": ((128, 128), {"target": "E=0.05,nu=-0.5"}),
    "2d-128-yielding": ((128, 128), {"target": "E=0.1,nu=0.4"}),
    "2d-128-soft-shear": ((128, 128), {"target": "K=0.03,G=0.0003", "plane": "stress"}),
    "2d-128-conducting": ((128, 128), {"target": [[0.4, 0.08], [0.08, 0.2]]}),
    "2d-150-coupled": ((150, 150), {"target": [[0.2, 0.04, 0.03], [0.04, 0.12, 0.02], [0.03, 0.02, 0.05]]}),
    "2d-200-cork": ((200, 200), {"target": "E=0.15,nu=0"}),
    "2d-256-light": ((256, 256), {"target": "K=0.06,G=0.02"}),
    "2d-256-auxetic": ((256, 256), {"target": "E=0.1,nu=-0.2"}),
    "2d-256-conducting": ((256, 256), {"target": "k=0.15"}),
    "3d-32-plain": ((32, 32, 32), {"target": "K=0.1,G=0.05"}),
    "3d-32-conducting": ((32, 32, 32), {"target": "k=0.25"}),
    "3d-32-auxetic": ((32, 32, 32), {"target": "E=0.08,nu=-0.3"}),
    "3d-32-rubber": ((32, 32, 32), {"target": "K=0.1,G=0.05", "solid": "E=1,nu=0.49"}),
    "3d-48-cork": ((48, 48, 48), {"target": "E=0.1,nu=0"}),
    "3d-48-orthotropic": ((48, 48, 48), {"target": ORTHOTROPIC}),
    "3d-64-auxetic": ((64, 64, 64), {"target": "E=0.08,nu=-0.3"}),
    "3d-64-light": ((64, 64, 64), {"target": "K=0.06,G=0.04"}),
    "3d-64-soft-shear": ((64, 64, 64), {"target": "K=0.003,G=0.0001"}),
    "3d-64-conducting": ((64, 64, 64), {"target": [[0.3, 0.04, 0], [0.04, 0.2, 0], [0, 0, 0.1]]}),
    "3d-96-stiff": ((96, 96, 96), {"target": "E=0.25,nu=0.25"}),
}


def bone_case(path):
    options = {"target": path, "solid": "E=110,nu=0.34", "volume": 0.2, "open": True}
    return {"3d-48-bone": ((48, 48, 48), options)}


class Verdict(NamedTuple):
    miss: float  # of the exported part, from the target
    claimed_miss: float
    from_claim: float  # between its tensor and the reported one
    correction: float  # by the extrapolation, from the finer grid
    faults: list[str]
    claims_success: bool
    volume: float
    attempts: int
    design_seconds: float
    check_seconds: float

    def __str__(self):
        return (
            f"{self.miss:6.2%} (claims {self.claimed_miss:.2%}, {'met' if self.claims_success else 'MISSED'};"
            f" {self.from_claim:.2%} apart; extrapolated by {self.correction:.2%}), {self.volume:.1%} solid,"
            f" {self.attempts} attempts, {self.design_seconds:.1f} s + {self.check_seconds:.1f} s to check"
            f" {', '.join(self.faults)}"
        )


def worst_mode(tensor, reference):
    """The largest |eigenvalue of reference^-1 tensor, less 1|."""
    return float(abs(eigh(tensor, reference, eigvals_only=True) - 1).max())


def fractions_of(triangles, lengths, shape):
    """Of the box from the origin to `lengths`."""
    if len(shape) == 3:
        return Mesh("the part", triangles, np.stack([0 * lengths, lengths], 1)).fractions(shape)
    upright = triangles[..., [0, 2, 1]]  # its caps then cast no shadow, and need not be cut up
    box = np.array([[0, lengths[0]], [0, upright[..., 1].max()], [0, lengths[1]]])
    return Mesh("the part", upright, box).fractions((shape[0], 1, shape[1]))[:, 0]


def is_mirrored(fractions):
    differences = (abs(fractions - np.flip(fractions, axis)).sum() for axis in range(fractions.ndim))
    return max(differences) < MIRRORED * fractions.sum()


def voxelized(triangles, lengths, grid):
    """The fractions on the finer grid, and its boundary. Of a mirrored part, one corner stands for all."""
    counts = np.array(grid)
    boundary = "periodic"
    if not (counts % 4).any() and is_mirrored(fractions_of(triangles, lengths, grid)):
        counts, lengths, boundary = counts // 2, lengths / 2, "mirror"
    fitting = [factor for factor in FINENESS if math.prod(factor * counts) <= MOST_VOXELS[len(grid)]]
    return fractions_of(triangles, lengths, max(fitting, default=FINENESS[-1]) * counts), boundary


def faults_of(fractions, boundary, must_be_open):
    solid = fractions > 0.5
    if boundary == "mirror":
        solid = np.pad(solid, [(0, count) for count in solid.shape], "symmetric")
    pieces = find_pieces(solid)
    faults = []
    if pieces.count != 1 or len(pieces.periods.get(1, ())) < solid.ndim:
        faults.append("NOT ONE JOINED PIECE")
    if must_be_open and find_pieces(~solid).floating().any():
        faults.append("SEALED CAVITY")
    return faults


def tensor_of(fractions, boundary, cell):
    settings = cell.settings
    moduli = np.linalg.eigvalsh(cell.target)
    tensor = cellsmith.homogenize(
        {1: fractions},
        {1: settings.solid},
        spacing=settings.spacing,
        plane=settings.plane if cell.physics.planar else None,
        boundary=boundary,
        tolerance=SOLVER_ERROR * moduli[0] / moduli[-1],
    ).tensor
    if boundary == "periodic":
        return tensor
    uncoupled = np.diag(tensor.diagonal())  # the couplings of a corner cancel with those of its reflections
    if cell.stiffness is not None:
        normal = slice(fractions.ndim)
        uncoupled[normal, normal] = tensor[normal, normal]
    return uncoupled


def judge(cell, design_seconds, must_be_open):
    start = time.process_time()
    cellsmith.export(cell, scratch("part.stl"), overwrite=True)
    triangles = read_stl(scratch("part.stl"))  # which refuses an open mesh
    fractions, boundary = voxelized(triangles, cell.settings.lengths, cell.settings.grid)
    fine = tensor_of(fractions, boundary, cell)
    coarse = tensor_of(block_means(fractions, np.array(fractions.shape) // 2), boundary, cell)
    limit = fine + (fine - coarse) / 3
    return Verdict(
        miss=worst_mode(limit, cell.target),
        claimed_miss=cell.miss,
        from_claim=worst_mode(limit - cell.tensor + cell.target, cell.target),
        correction=worst_mode(limit - fine + cell.target, cell.target),
        faults=faults_of(fractions, boundary, must_be_open),
        claims_success=cell.converged,
        volume=float(fractions.mean()),
        attempts=cell.counts["attempts"],
        design_seconds=design_seconds,
        check_seconds=time.process_time() - start,
    )


def verdict_on(grid, options, seed, kept):
    """`kept` is the design's file, beside which the verdict lies."""
    record = kept.with_suffix(".json")
    if not record.exists():
        start = time.process_time()
        cell = cellsmith.design(grid, seed=seed, **options)
        seconds = time.process_time() - start
        cell.save(kept)
        record.write_text(json.dumps(judge(cell, seconds, options.get("open", False))._asdict()))
    return Verdict(**json.loads(record.read_text()))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--bone", type=Path)
    parser.add_argument("--keep", type=Path, default=scratch("designs"))
    parser.add_argument("--list", action="store_true")
    given = parser.parse_args()
    cases = CASES | (bone_case(given.bone) if given.bone else {})
    for pattern in given.names:
        if not any(fnmatch(name, pattern) for name in cases):
            parser.error(f"no case is named {pattern}; the bone needs --bone")
    names = [name for name in cases if any(fnmatch(name, pattern) for pattern in given.names)]
    if given.list:
        print(*names, sep="\n")
        return
    warnings.simplefilter("ignore", cellsmith.MissedTarget)
    given.keep.mkdir(parents=True, exist_ok=True)
    verdicts = []
    for name in names:
        for seed in given.seeds:
            verdicts.append(verdict_on(*cases[name], seed, given.keep / f"{name}-{seed}.nc"))
            print(f"{name:<18} seed {seed} {verdicts[-1]}", flush=True)
    good = sum(verdict.miss <= GOOD and not verdict.faults for verdict in verdicts)
    successes = [verdict for verdict in verdicts if verdict.claims_success]
    false = sum(verdict.miss > FALSE_SUCCESS or bool(verdict.faults) for verdict in successes)
    print(f"{good} of {len(verdicts)} runs within {GOOD:.0%} in every mode; seconds are CPU time")
    check(f"share within {GOOD:.0%}", good / len(verdicts), least=0.9)
    check(f"reported successes with a fault, or beyond {FALSE_SUCCESS:.1%}", false, most=0)


if __name__ == "__main__":
    main()
    conclude()
