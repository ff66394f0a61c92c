"""Densities to start from where the user gives none. They are host arrays, and do not depend on the ranks."""

from functools import reduce

import numpy as np
import torch

from cellsmith.core.device import choose_device
from cellsmith.topology.problem.symmetry import symmetrize
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.solver.grid import Grid

SAMPLES_PER_GRAIN = 2  # enough to interpolate noise that is so smooth
FOAM_NOISE = 0.1  # lets a descent leave the foam's own symmetry
LEAST_WALL = 1e-9  # keeps a quotient finite where most samples lie on the walls


def first_density(settings: DesignSettings, grain: float, attempt: int) -> np.ndarray:
    """Noise of about the volume. `grain` is its filter's standard deviation, in the spacing's units."""
    noise = _noise(settings, settings.lengths / grain, attempt)
    mean = settings.starting_volume
    if settings.maximize and noise.ndim == 3 and attempt == 0:
        return np.clip(_foam(noise.shape, mean) + FOAM_NOISE * noise, 0, 1)
    if mean > 0.5:  # it must dip below the thresholds somewhere, or no void would open
        return np.clip(0.5 + 0.5 * (noise - np.quantile(noise, 1 - mean)), 0, 1)
    return np.clip(mean + mean * noise, 0, 1)


def _noise(settings: DesignSettings, lengths: np.ndarray, attempt: int) -> np.ndarray:
    """Gaussian-filtered, of mean 0 and variance 1, in a cell whose edges are so many grains long."""
    shape = np.maximum(np.round(SAMPLES_PER_GRAIN * lengths).astype(int), 1)
    field = np.random.default_rng([settings.seed, attempt]).standard_normal(shape)
    for axis, (count, length) in enumerate(zip(shape, lengths, strict=True)):
        waves = 2 * np.pi * np.fft.rfftfreq(count, length / count)
        damping = np.expand_dims(np.exp(-0.5 * waves**2), tuple(range(1, len(shape) - axis)))
        field = np.fft.irfft(np.fft.rfft(field, axis=axis) * damping, count, axis)
    grid = Grid.of(field.shape, choose_device("cpu"))
    symmetrize(settings.group, grid, torch.from_numpy(field), settings.nodal)
    return (field - field.mean()) / (field.std() or 1)


def _foam(shape: tuple[int, ...], volume: float) -> np.ndarray:
    """Kelvin's foam, with bubbles at the corners and in the middle. Its walls take this share of the cell.

    The stiffest cells have closed walls. From noise, descent ends in struts, which are about a tenth softer.
    """
    from_middle = np.ix_(*(abs((np.arange(n) + 0.5) / n - 0.5) for n in shape))
    corner = 0.75 - sum(from_middle)
    # The distances to the walls across the diagonals, and to those across the axes.
    oblique = abs(corner) / np.sqrt(3)
    straight = [np.where(corner > 0, 0.5 - offset, offset) for offset in from_middle]
    gap = reduce(np.minimum, straight, oblique)
    return np.clip(1.5 - gap / (np.quantile(gap, volume) + LEAST_WALL), 0, 1)
