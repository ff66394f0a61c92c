"""The error of the grid: its estimate from one solve, and its removal with two.

An element's energy in its higher modes, those beyond a uniform strain, falls as its error does: with h^2
where the fields are smooth, and more slowly at re-entrant corners and at the steps of a staircase. So that
energy's share measures the error, and its fall from one grid to the next gives the rate of convergence.

Errors are relative, in the Mandel norm. The factors below were fitted on cells of known shape, and
`benchmarks/grid_error.py` judges them on others.
"""

from typing import NamedTuple

import numpy as np

from cellsmith.voxels.answer import Answer
from cellsmith.voxels.geometry.levels import block_means
from cellsmith.voxels.physics.physics import Conduction, Physics
from cellsmith.voxels.result import in_percent
from cellsmith.voxels.solver.cg import Convergence
from cellsmith.voxels.specimens import Outline

# The error over the higher modes' share, such that nine cells in ten are covered. Its median was under 3.
SMOOTH_FACTOR = 6  # from the smooth shape
SHARP_FACTOR = 7  # from the voxels' own
CREASED_FACTOR = 11  # beside void, at the most: a crease within a voxel is filled, and has less such energy
CREASED_REFINED_FACTOR = 2.5  # after extrapolating, as it lies otherwise in the finer grid's voxels
REBUILT_FACTOR = 8  # after extrapolating, as a boundary that is rebuilt from labels is not the true one
REBUILT_BONDED_FACTOR = 4  # likewise between solids, whose mixtures swell the share
DOUBT = 0.3  # the share of its own correction by which an extrapolation may be off
CREASED_DOUBT = 1  # as the finer grid may happen to fit the creases
FALLS = (2, 4)  # of the error from grid to grid: at first order, and at second
SMOOTH_FALL = 3.75  # without creases: fitted on designed parts, against grids up to 8 times finer
# A staircase's higher modes fall too slowly at first, so its rate is fixed: that of three grids, on average.
SHARP_FALL = 2.3
SHARP_CONDUCTION_FALL = 2.6
MOST_CHANGE = 4  # of a mode's stiffness between two grids, that is still taken for a trend
SLOW_MARGIN = 2  # on what is left if the error falls only as the higher modes do
SLOWEST_FALL = 1.1  # a slower one is no more certain
SINGULAR = 1e-12  # eigenvalues below this share of the largest belong to loads that nothing resists
SOFT_EXCESS = 3  # a load gets a note if its own error is so many times the tensor's,
SOFT_ERROR = 0.02  # and at least this


class Assessed(NamedTuple):
    answer: Answer
    grid_error: float


def mandel_norm(tensor: np.ndarray, physics: Physics) -> float:
    """The norm that does not depend on the axes."""
    weights = np.sqrt(physics.gradient.sum((1, 2)))
    return float(np.linalg.norm(tensor * np.outer(weights, weights)))


def relative_size(part: np.ndarray, tensor: np.ndarray, physics: Physics) -> float:
    whole = mandel_norm(tensor, physics)
    return mandel_norm(part, physics) / whole if whole else 0.0


def _higher_share(answer: Answer, physics: Physics) -> float:
    return relative_size(np.diag(answer.higher), np.diag(answer.tensor.diagonal()), physics)


def _assessed(answer: Answer, error: float, physics: Physics) -> Assessed:
    """The norm hardly sees a soft load, so one that is far less exact gets a note."""
    diagonal = answer.tensor.diagonal()
    shares = np.divide(answer.higher, diagonal, out=np.zeros(physics.cases), where=diagonal > 0)
    errors = error * shares / (_higher_share(answer, physics) or 1)
    if errors.max() > max(SOFT_EXCESS * error, SOFT_ERROR):
        name = physics.names[errors.argmax()]
        verdict = f"has a larger grid error: {in_percent(errors.max())}"
        if errors.max() > 1:
            verdict = "rests on parts too thin for its grid error to be estimated; compare with a finer grid"
        answer.notes.append(f"The soft load {name} {verdict}.")
    return Assessed(answer, max(error, relative_size(answer.on_contacts, answer.tensor, physics)))


def on_one_grid(answer: Answer, physics: Physics, sharp: bool, outline: Outline) -> Assessed:
    share = _higher_share(answer, physics)
    if sharp:
        return _assessed(answer, SHARP_FACTOR * share, physics)
    factor = CREASED_FACTOR if outline is Outline.CREASED and not answer.blur else SMOOTH_FACTOR
    return _assessed(answer, factor * share + answer.blur, physics)


def extrapolated(coarse: np.ndarray, fine: np.ndarray, fall: float) -> np.ndarray:
    """The limit of tensors whose error falls by this factor from grid to grid.

    It extrapolates the logarithm of each mode's stiffness, so the tensor stays positive.
    """
    values, vectors = np.linalg.eigh(fine)
    resisted = values > SINGULAR * values.max()
    root = vectors[:, resisted] * np.sqrt(values[resisted])
    whitening = root / values[resisted]
    changes, modes = np.linalg.eigh(whitening.T @ coarse @ whitening)
    factors = np.clip(changes, 1 / MOST_CHANGE, MOST_CHANGE) ** (-1 / (fall - 1))
    limit = root @ modes * factors @ (root @ modes).T
    return (limit + limit.T) / 2


def _observed_fall(coarse: Answer, fine: Answer) -> float:
    return float(coarse.higher.sum() / (fine.higher.sum() or 1))


def _fall(coarse: Answer, fine: Answer, physics: Physics, sharp: bool, outline: Outline) -> float:
    if sharp:
        return SHARP_CONDUCTION_FALL if isinstance(physics, Conduction) else SHARP_FALL
    if outline is Outline.SMOOTH and not coarse.blur:
        return SMOOTH_FALL
    return float(np.clip(_observed_fall(coarse, fine), *FALLS))


def _doubt(coarse: Answer, fine: Answer, fall: float, outline: Outline) -> float:
    """The share of its correction by which an extrapolation at this `fall` may be off.

    Corners where solids meet may converge more slowly than that. Steps in void only seem to.
    """
    if fine.has_void:
        return CREASED_DOUBT if outline is Outline.CREASED else DOUBT
    observed = max(_observed_fall(coarse, fine), SLOWEST_FALL)
    return DOUBT + SLOW_MARGIN * max((fall - 1) / (observed - 1) - 1, 0)


def _least_error(coarse: Answer, physics: Physics, outline: Outline) -> float:
    """What no extrapolation removes."""
    factors = {
        Outline.REBUILT: REBUILT_BONDED_FACTOR if coarse.blur else REBUILT_FACTOR,
        Outline.CREASED: 0 if coarse.blur else CREASED_REFINED_FACTOR,
    }
    return factors.get(outline, 0) * _higher_share(coarse, physics)


def on_two_grids(coarse: Answer, fine: Answer, physics: Physics, sharp: bool, outline: Outline) -> Assessed:
    """Extrapolated. The fields are the finer grid's, as means over the coarser's voxels."""
    fall = _fall(coarse, fine, physics, sharp, outline)
    tensor = extrapolated(coarse.tensor, fine.tensor, fall)
    expansion = fine.expansion
    if expansion is not None and coarse.expansion is not None:
        expansion = expansion + np.nan_to_num(expansion - coarse.expansion) / (fall - 1)
    convergence = Convergence(
        iterations=coarse.convergence.iterations + fine.convergence.iterations,
        error=np.maximum(coarse.convergence.error, fine.convergence.error),
        converged=coarse.convergence.converged & fine.convergence.converged,
    )
    fields = {}
    for name, field in fine.fields.items():
        fields[name] = block_means(field, [count // 2 for count in field.shape[:-1]])
    correction = relative_size(tensor - fine.tensor, tensor, physics)
    error = max(_doubt(coarse, fine, fall, outline) * correction, _least_error(coarse, physics, outline))
    answer = fine._replace(
        tensor=tensor, expansion=expansion, convergence=convergence, fields=fields, fractions=coarse.fractions
    )
    return _assessed(answer, error, physics)
