"""Bands as a task, with the trial that a GPU must pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from cellsmith.atoms.bands.search import BandSearch, Ends
from cellsmith.atoms.bands.settings import BandSettings
from cellsmith.atoms.files import StructureWriter
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.jobs.tasks import ResultWriter, Task
from cellsmith.atoms.placement import STEPS, trial_crystals, trial_potential
from cellsmith.core.device import Device
from cellsmith.core.trust import Trial

IMAGE_CALLS = 6  # of a typical band


def _try_band(device: Device) -> list[np.ndarray]:
    """A vacancy hops. The ends are not at rest after so few steps, so no two images are level."""
    start = trial_crystals([atomic_numbers["Cu"]])[-1]
    end = start.copy()
    end.positions[1] = start.positions[0]
    del start[0]
    del end[0]
    search = BandSearch(trial_potential(device), BandSettings(images=3, fmax=1e-9, steps=STEPS))
    ((_, band),) = search.stream([(0, Ends(0, start, end))])
    return [band.energies, *(image.positions for image in band.images)]


class _ImageWriter(StructureWriter):
    def name_of(self, atoms: Atoms, index: int) -> str:
        """Not the start's name, since several bands may share their start."""
        return f"band{atoms.info['band']}_{atoms.info['image']:02}"


@dataclass(frozen=True)
class Banding(Task):
    name = "neb"
    noun = "band"
    settings = None  # the default optimizer, which relaxes the ends, is always tried
    bands: BandSettings

    @property
    def expected_calls(self) -> int:
        """For each end."""
        return IMAGE_CALLS * self.bands.images // 2

    @property
    def trials(self) -> list[Trial]:
        return [Trial("a band", _try_band)]

    def writer(
        self, outputs: Outputs, format: str | None, overwrite: bool, origin: Mapping[str, object]
    ) -> ResultWriter:
        return _ImageWriter(outputs.results, format, overwrite)
