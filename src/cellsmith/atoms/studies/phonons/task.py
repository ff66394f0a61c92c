"""Phonons as a job from files to a folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from cellsmith.atoms.calls import Streamer
from cellsmith.atoms.driver.recorder import Recorder
from cellsmith.atoms.driver.results import provenance
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.jobs.tasks import ResultWriter, Task
from cellsmith.atoms.studies.phonons.folder import STRUCTURES, PhononWriter
from cellsmith.atoms.studies.phonons.settings import PhononSettings, as_temperatures
from cellsmith.atoms.studies.phonons.study import EXPECTED_CALLS, PhononStudy
from cellsmith.core.timers import Timers
from cellsmith.potentials.potential import Potential


class Vibrating(Task):
    name = "phonons"
    suffix = ""

    def __init__(self, options: PhononSettings, temperature_k: object) -> None:
        self.settings = options.relaxation
        self._options = options
        self._temperatures = as_temperatures(temperature_k)

    @property
    def expected_calls(self) -> int:
        return EXPECTED_CALLS

    def streamer(self, potential: Potential, timers: Timers, recorder: Recorder | None) -> Streamer:
        stored = self._options.stored() | {"temperature_k": self._temperatures}
        return PhononStudy(potential, self._options, provenance(potential, stored), timers)

    def writer(
        self, outputs: Outputs, format: str | None, overwrite: bool, origin: Mapping[str, object]
    ) -> ResultWriter:
        return PhononWriter(outputs.results, overwrite, self._temperatures)

    def stored_results(self, path: Path, format: str | None) -> Iterator[Mapping[str, object]]:
        return super().stored_results(path / STRUCTURES, format) if (path / STRUCTURES).exists() else iter([])
