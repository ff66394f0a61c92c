"""How often `design` meets its target with default settings. docs/performance-design.md holds the results.

python benchmarks/design_success.py [2|3|23] [FIRST_SEED [SEEDS]]

Each cell is checked apart from the run that made it: by a tighter solve in double precision, and by labelling
a tiled copy. A run that claims success and fails that check is a false success.
"""

import sys
import time
import warnings

import numpy as np
from measuring import check, conclude
from scipy import ndimage

import cellsmith

TARGETS = [
    ((64, 64), "K=0.1,G=0.05"),
    ((64, 64), "E=0.08,nu=-0.3"),
    ((64, 64), "k=0.3"),
    ((96, 96), "E=0.3,nu=0.2"),
    ((96, 64), [[0.3, 0.05, 0], [0.05, 0.1, 0], [0, 0, 0.04]]),
    ((128, 128), "K=0.2,G=0.1"),
    ((128, 128), "E=0.05,nu=-0.5"),
    ((128, 128), "E=0.1,nu=0.4"),
    ((128, 128), [[0.4, 0.08], [0.08, 0.2]]),
    ((150, 150), [[0.2, 0.04, 0.03], [0.04, 0.12, 0.02], [0.03, 0.02, 0.05]]),
    ((200, 200), "E=0.15,nu=0"),
    ((256, 256), "K=0.06,G=0.02"),
    ((256, 256), "E=0.1,nu=-0.2"),
    ((256, 256), "k=0.15"),
    ((32, 32, 32), "K=0.1,G=0.05"),
    ((32, 32, 32), "k=0.25"),
    ((32, 32, 32), "E=0.08,nu=-0.3"),
    ((48, 48, 48), "E=0.1,nu=0"),
    ((48, 48, 48), np.diag([0.2, 0.1, 0.06, 0.02, 0.03, 0.04]) + 0.02 * np.pad(np.ones((3, 3)), (0, 3))),
    ((64, 64, 64), "E=0.08,nu=-0.3"),
    ((64, 64, 64), "K=0.06,G=0.04"),
    ((64, 64, 64), [[0.3, 0.04, 0], [0.04, 0.2, 0], [0, 0, 0.1]]),
    ((96, 96, 96), "E=0.25,nu=0.25"),
]


def true_miss(result):
    phases = {0: "void", 1: result.settings.solid}
    tensor = cellsmith.homogenize(result.solid, phases, precision="double", tolerance=1e-7).tensor
    rows = np.where(np.arange(len(tensor)) < result.solid.ndim, 1, 2**0.5)
    mandel = np.outer(rows, rows)
    return np.linalg.norm(mandel * (tensor - result.target)) / np.linalg.norm(mandel * result.target)


def in_one_piece(solid):
    """Whether, among its neighbours, all of the middle cell lies in one piece that is joined by faces."""
    labels = ndimage.label(np.tile(solid, [3] * solid.ndim))[0]
    middle = labels[tuple(slice(n, 2 * n) for n in solid.shape)]
    return len(np.unique(middle[solid])) == 1


def main(dimensions="23", first_seed="0", seeds="3"):
    warnings.simplefilter("ignore", RuntimeWarning)
    met, false = [], 0
    for grid, target in (case for case in TARGETS if str(len(case[0])) in dimensions):
        reports = []
        for seed in range(int(first_seed), int(first_seed) + int(seeds)):
            start = time.process_time()
            result = cellsmith.design(grid, target=target, seed=seed)
            seconds, miss = time.process_time() - start, true_miss(result)
            met.append(miss <= 0.01 and in_one_piece(result.solid))
            false += result.converged and not met[-1]
            reports.append(f"{miss:6.2%} ({result.counts['attempts']} starts, {seconds:5.1f} s)")
        name = target if isinstance(target, str) else f"{len(target)} x {len(target)} tensor"
        print(f"{'x'.join(map(str, grid)):<9} {name:<15}", *reports, flush=True)
    print(f"{sum(met)} of {len(met)} runs within 1%; {false} false successes; seconds are CPU time")
    check("share within 1%", np.mean(met), least=0.9)
    check("false successes", false, most=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
    conclude()
