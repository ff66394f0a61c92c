"""Densities to start from where the user gives none. They are host arrays, and do not depend on the ranks."""

import numpy as np
import torch

from cellsmith.core.device import choose_device
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.topology.problem.symmetry import symmetrize
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.solver.grid import Grid

SAMPLES_PER_GRAIN = 2  # enough to interpolate noise that is so smooth
NEARLY_SYMMETRIC = 0.01  # the mean distance from the symmetric part, over the field's range


def _symmetric(group: SymmetryGroup, field: np.ndarray, nodal: bool = False) -> np.ndarray:
    """The mean of a host array's images."""
    if not group.mirrors:
        return field
    mean = field.copy()
    symmetrize(group, Grid.of(field.shape, choose_device("cpu")), torch.from_numpy(mean), nodal)
    return mean


def has_symmetry(group: SymmetryGroup, field: np.ndarray) -> bool:
    if not group.fits(field.shape, [1] * field.ndim):
        return False
    return bool(abs(_symmetric(group, field) - field).mean() <= NEARLY_SYMMETRIC * np.ptp(field))


def first_density(settings: DesignSettings, grain: float, attempt: int, scout: int = 0) -> np.ndarray:
    """Noise of about the volume. `grain` is its filter's standard deviation, in the spacing's units."""
    noise = _noise(settings, settings.lengths / grain, np.random.default_rng([settings.seed, attempt, scout]))
    mean = settings.starting_volume
    if mean > 0.5:  # it must dip below the thresholds somewhere, or no void would open
        return np.clip(0.5 + 0.5 * (noise - np.quantile(noise, 1 - mean)), 0, 1)
    return np.clip(mean + mean * noise, 0, 1)


def _noise(settings: DesignSettings, lengths: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Gaussian-filtered, of mean 0 and variance 1, in a cell whose edges are so many grains long."""
    shape = np.maximum(np.round(SAMPLES_PER_GRAIN * lengths).astype(int), 1)
    field = random.standard_normal(shape)
    for axis, (count, length) in enumerate(zip(shape, lengths, strict=True)):
        waves = 2 * np.pi * np.fft.rfftfreq(count, length / count)
        damping = np.expand_dims(np.exp(-0.5 * waves**2), tuple(range(1, len(shape) - axis)))
        field = np.fft.irfft(np.fft.rfft(field, axis=axis) * damping, count, axis)
    field = _symmetric(settings.group, field, settings.nodal)
    return (field - field.mean()) / (field.std() or 1)
