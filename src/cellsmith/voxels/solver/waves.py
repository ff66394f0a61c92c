"""Expands fields in the waves that fit a boundary, in which a uniform material's K is block diagonal."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.fixed import odd_components
from cellsmith.voxels.solver.grid import Grid, Launch

DENSE_NODES = 256  # up to here, a matrix of waves is faster than an FFT of twice the length


class WaveExpansion(NamedTuple):
    """Its `back` after its `forward` multiplies by the number of voxels, once the `weights` are applied."""

    spectrum: Tensor  # [slot, component, waves along each axis]
    half_angles: list[np.ndarray]  # for each axis: half of what each wave turns in a voxel
    weights: list[np.ndarray]  # likewise: how many waves each stands for
    forward: list[Launch]
    back: list[Launch]


def _groups(field: Tensor) -> list[slice]:
    """Of the fields [slot x component]. One slot goes a component at a time, which keeps scratch small."""
    slots, components = field.shape[:2]
    return [slice(None)] if slots > 1 else [slice(i, i + 1) for i in range(components)]


def travelling_waves(grid: Grid, z: Tensor, r: Tensor) -> WaveExpansion:
    """From r and back to z, on a periodic grid. Along the last axis, real and imaginary parts alternate."""
    *across, nz = grid.shape
    spectrum = grid.device.zeros(*r.shape[:-1], nz // 2 + 1, 2)
    waves = torch.view_as_complex(spectrum).flatten(0, 1)
    axes = tuple(range(-grid.dimension, 0))
    turns = [*(np.arange(n) / n for n in across), np.arange(nz // 2 + 1).repeat(2) / nz]
    forward: list[Launch] = []
    back: list[Launch] = []
    for group in _groups(r):
        forward.append(partial(torch.fft.rfftn, r.flatten(0, 1)[group], dim=axes, out=waves[group]))
        back.append(
            partial(torch.fft.irfftn, waves[group], grid.shape, axes, "forward", out=z.flatten(0, 1)[group])
        )
    half_angles = [np.pi * turn for turn in turns]
    return WaveExpansion(spectrum.flatten(-2), half_angles, [np.ones_like(t) for t in turns], forward, back)


def _wave_shares(physics: Physics) -> np.ndarray:
    """[axis, case, component, 2]: how much of the cosine and of the sine a component takes.

    Each sine lacks the factor i that it has in a Fourier series, so two of them leave a sign.
    """
    odd = odd_components(physics).transpose(2, 0, 1)
    shares = np.stack([~odd, odd], -1).astype(float)
    shares[0, odd.sum(0) >= 2] *= -1
    return shares


def _by_matrix(out: Tensor, field: Tensor, shares: Tensor, tables: Tensor) -> None:
    torch.bmm(torch.tensordot(shares, tables, 1), field.mT, out=out.mT)


def _by_fft(out: Tensor, field: Tensor, shares: Tensor) -> None:
    sums = torch.fft.rfft(field, 2 * (field.shape[-1] - 1))
    torch.mul(sums.real, shares[:, 0, None, None], out=out)
    out.addcmul_(sums.imag, shares[:, 1, None, None], value=-1)


def _along_last_axis(grid: Grid, nodes: int, out: Tensor, field: Tensor, shares: Tensor) -> list[Launch]:
    """Sum each field's waves along its last axis, which becomes the first. The reverse is slower."""
    source = field.view(len(shares), -1, nodes)
    target = out.view(len(shares), nodes, -1).mT
    if nodes > DENSE_NODES:
        return [partial(_by_fft, target[g], source[g], shares[g]) for g in _groups(field)]
    angles = np.pi * np.outer(np.arange(nodes), np.arange(nodes)) / (nodes - 1)
    sines = np.sin(angles)
    sines[-1] = sines[:, -1] = 0
    return [
        partial(_by_matrix, target, source, shares, grid.device.tensor(np.array([np.cos(angles), sines])))
    ]


def standing_waves(
    grid: Grid, physics: Physics, z: Tensor, r: Tensor, t: Tensor, cases: Tensor
) -> WaveExpansion:
    """From r and back to z, on a mirrored grid: cosines where a component is even, and else sines.

    The same sums lead both ways. They pass between z and the scratch field t.
    """
    table = grid.device.tensor(_wave_shares(physics))
    shares = grid.device.zeros(grid.dimension, *r.shape[:2], 2)

    def choose_waves() -> None:
        torch.index_select(table, 1, cases.clamp(min=0), out=shares)

    fields = [r, *[t, z] * grid.dimension]
    passes: list[list[Launch]] = [[choose_waves], []]
    for step in range(2 * grid.dimension):
        way = step // grid.dimension
        axis = -1 - step % grid.dimension
        of_fields = shares[axis].flatten(0, 1)
        passes[way] += _along_last_axis(grid, grid.shape[axis], fields[step + 1], fields[step], of_fields)
    half_angles = [np.linspace(0, np.pi / 2, nodes) for nodes in grid.shape]
    weights = [np.r_[1, np.full(nodes - 2, 2), 1] for nodes in grid.shape]
    return WaveExpansion(fields[grid.dimension], half_angles, weights, *passes)
