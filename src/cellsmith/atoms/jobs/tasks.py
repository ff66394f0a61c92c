"""What a job does with each structure, and how it stores the results."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.calls import Streamer
from cellsmith.atoms.driver.recorder import Recorder
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.placement import expected_calls
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.settings import Settings
from cellsmith.atoms.studies.elastic import EXPECTED_CALLS, Elastic, check_options
from cellsmith.atoms.studies.elastic_file import ElasticWriter
from cellsmith.core.errors import InputError
from cellsmith.core.timers import Timers
from cellsmith.core.trust import Trial
from cellsmith.potentials.potential import Potential


class ResultWriter(Protocol):
    is_folder: bool
    remarks: list[str]  # on what the output could not hold, once it is written

    def encode(self, atoms: Atoms) -> bytes: ...

    def write(self, records: Iterable[bytes]) -> None: ...


class Task(ABC):
    name: ClassVar[str]
    noun: ClassVar[str] = "structure"  # what it has one result for
    success: ClassVar[str] = "converged"
    suffix: ClassVar[str] = ".extxyz"  # of an output that has no name to tell its format
    settings: Settings | None  # of its relaxations, if it has any

    @property
    @abstractmethod
    def expected_calls(self) -> int:
        """Of a typical structure."""

    @property
    def trials(self) -> list[Trial]:
        """What a GPU must pass for it, beside the trials of its model and its relaxations."""
        return []

    def streamer(self, potential: Potential, timers: Timers, recorder: Recorder | None) -> Streamer:
        """A task whose items are not single structures has none, and a job of its own."""
        raise NotImplementedError

    def writer(
        self, outputs: Outputs, format: str | None, overwrite: bool, origin: Mapping[str, object]
    ) -> ResultWriter:
        """Making one checks the outputs."""
        return files.StructureWriter(outputs.results, format, overwrite, outputs.summary)

    def stored_results(self, path: Path, format: str | None) -> Iterator[Mapping[str, object]]:
        """The `info` of each result in an output. Anything else in it is passed over."""
        items = files.read_structures([path], files.StructureWriter(path, format, overwrite=True).format)
        return (item.info for item in items if isinstance(item, Atoms))


@dataclass(frozen=True)
class Relaxing(Task):
    name = "relax"
    settings: Settings

    @property
    def expected_calls(self) -> int:
        return expected_calls(self.settings)

    def streamer(self, potential: Potential, timers: Timers, recorder: Recorder | None) -> Streamer:
        return Runner(potential, Relaxation(self.settings), timers=timers, recorder=recorder)


class Evaluating(Task):
    name = "evaluate"
    success = "evaluated"
    settings = None

    @property
    def expected_calls(self) -> int:
        return 1

    def streamer(self, potential: Potential, timers: Timers, recorder: Recorder | None) -> Streamer:
        return Runner(potential, SinglePoint(), timers=timers, recorder=recorder)


@dataclass(frozen=True)
class Straining(Task):
    name = "elastic"
    suffix = ".json"
    settings: Settings
    strain: float

    def __post_init__(self) -> None:
        check_options(self.settings, self.strain)

    @property
    def expected_calls(self) -> int:
        return EXPECTED_CALLS

    def streamer(self, potential: Potential, timers: Timers, recorder: Recorder | None) -> Streamer:
        return Elastic(potential, self.settings, self.strain, timers)

    def writer(
        self, outputs: Outputs, format: str | None, overwrite: bool, origin: Mapping[str, object]
    ) -> ResultWriter:
        if outputs.results.suffix.lower() not in ("", self.suffix):
            raise InputError(f"elastic tensors are written as JSON, so {outputs.results} must end in .json")
        return ElasticWriter(outputs.results, overwrite, origin)

    def stored_results(self, path: Path, format: str | None) -> Iterator[Mapping[str, object]]:
        try:
            head = json.loads(path.read_bytes())
            return iter([head | result for result in head.pop("results")])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return iter([])
