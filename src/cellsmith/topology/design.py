"""Design a unit cell: check the options, choose the recipe and the device, and follow it in a run."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cellsmith.core.defaults import PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.ranks import Ranks
from cellsmith.topology.files.checkpoint import holding
from cellsmith.topology.inputs.options import DesignOptions, GivenSpacing
from cellsmith.topology.inputs.starts import GivenStart, as_start
from cellsmith.topology.inputs.targets import GivenSolid, GivenTarget
from cellsmith.topology.problem.objectives import TensorFunction
from cellsmith.topology.recipes import recipe_for
from cellsmith.topology.result import Design
from cellsmith.topology.running.logbook import Progress
from cellsmith.topology.running.run import DesignRun, StopTest
from cellsmith.topology.settings import DesignSettings
from cellsmith.topology.trial import place_design
from cellsmith.voxels.homogenize import check_hooks
from cellsmith.voxels.solver.grid import ALONE

# The tensor that a function is probed with: a share of the solid's, with noise so that every entry counts.
# Stored settings hold the value there, so these cannot change.
PROBE_SHARE = 0.2
PROBE_NOISE = 0.01


class MissedTarget(RuntimeWarning):
    """The best cell that was found falls short of what was asked."""


@known_keywords
def design(
    grid: Sequence[int],
    *,
    target: GivenTarget | None = None,
    maximize: str | None = None,
    minimize: str | None = None,
    objective: TensorFunction | None = None,
    volume: float | None = None,
    solid: GivenSolid | None = None,
    spacing: GivenSpacing | None = None,
    plane: str | None = None,
    symmetry: str | None = None,
    min_feature: float | None = None,
    min_gap: float | None = None,
    open: bool = False,
    tolerance: float | None = None,
    attempts: int | None = None,
    seed: int | None = None,
    phase_field: float | None = None,
    density: str | None = None,
    interface_width: float | None = None,
    void: float | None = None,
    penalty: float | None = None,
    optimizer: str | None = None,
    max_evaluations: int | None = None,
    frames: int | None = None,
    start: GivenStart | None = None,
    device: str | torch.device | Device | None = None,
    precision: str = PRECISION,
    ranks: Ranks = ALONE,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    stop: StopTest | None = None,
    progress: Progress | None = None,
) -> Design:
    """Design a periodic cell of `grid` voxels, by default a smooth, light part that is on target.

    Give one of `target` ({"K": ..., "G": ...}, {"E": ..., "nu": ...}, {"k": ...}, a Voigt matrix or a file),
    `maximize`, `minimize`, and `objective`, a differentiable PyTorch function of the tensor, to be minimized.
    An option left at None has the command's default. A result that misses gives a `MissedTarget` warning.

    The run keeps the file `checkpoint` current, and with `resume` goes on from it. Once `stop()` is true, it
    saves and raises `Interrupted`. With several `ranks`, only the first one's result holds the density.
    """
    options = DesignOptions(
        grid,
        target=target,
        maximize=maximize,
        minimize=minimize,
        objective=objective,
        volume=volume,
        solid=solid,
        spacing=spacing,
        plane=plane,
        symmetry=symmetry,
        min_feature=min_feature,
        min_gap=min_gap,
        open=open,
        tolerance=tolerance,
        attempts=attempts,
        seed=seed,
        phase_field=phase_field,
        density=density,
        interface_width=interface_width,
        void=void,
        penalty=penalty,
        optimizer=optimizer,
        max_evaluations=max_evaluations,
        frames=frames,
        start=start,
    )
    check_hooks(ranks, stop=stop, progress=progress)
    if not isinstance(checkpoint, str | Path | None):
        raise InputError(f"checkpoint must be a file's name; got {checkpoint!r}")
    if resume and checkpoint is None:
        raise InputError("resume needs the checkpoint to go on from")
    path = None if checkpoint is None else Path(checkpoint)
    result = run_design(options, choose_device(device, precision), ranks, path, resume, stop, progress)
    if not result.converged:
        warnings.warn(" ".join(result.shortfalls), MissedTarget, stacklevel=3)
    return result


def run_design(
    options: DesignOptions,
    device: Device,
    ranks: Ranks,
    checkpoint: Path | None,
    resume: bool,
    stop: StopTest | None,
    progress: Progress | None,
) -> Design:
    """What `design` and the command share."""
    settings = options.checked()
    recipe = recipe_for(settings)
    device = place_design(recipe, device, ranks)
    recipe.check_memory(options.start is not None, device, ranks)
    start = as_start(options.start, settings.grid, settings.starting_volume)
    stored = described(settings, start, device)
    with holding(checkpoint, options.files().values(), ranks):
        run = DesignRun(stored, device, ranks, checkpoint, resume, stop, progress)
        return recipe.follow(run, start)


def described(settings: DesignSettings, start: np.ndarray | None, device: Device) -> DesignSettings:
    """The settings as a result or a checkpoint holds them, with all else that those depend on."""
    settings = replace(settings, precision=device.precision)
    if start is not None:
        settings = replace(settings, start=f"{start.shape} sha256:{hashlib.sha256(start.data).hexdigest()}")
    if callable(settings.objective):
        settings = replace(settings, objective=_signature(settings.objective, settings))
    return settings


def _signature(function: TensorFunction, settings: DesignSettings) -> str:
    """A function is told from another by its name, and by its value for one tensor."""
    solid = settings.solid_tensor
    noise = np.random.default_rng(0).uniform(0, PROBE_NOISE * settings.unit, solid.shape)
    value = function(torch.from_numpy(PROBE_SHARE * solid + noise + noise.T))
    name = getattr(function, "__qualname__", type(function).__name__)
    return f"{name} ({torch.as_tensor(value).detach().sum():.6g} at a probe)"
