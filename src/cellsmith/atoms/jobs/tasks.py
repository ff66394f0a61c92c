"""What a job does with each structure, and how it stores the results."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.calls import Streamer
from cellsmith.atoms.driver.entries import Entry
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.placement import expected_calls
from cellsmith.atoms.relax.settings import SINGLE_POINT, Settings
from cellsmith.atoms.studies.elastic import EXPECTED_CALLS, Elastic, JsonWriter
from cellsmith.core.errors import InputError
from cellsmith.core.timers import Timers
from cellsmith.potentials.potential import Potential

Recorder = Callable[[Entry], None]


class Writer(Protocol):
    def encode(self, atoms: Atoms) -> bytes: ...

    def write(self, records: Iterable[bytes]) -> None: ...


class Task(ABC):
    name: ClassVar[str]
    success: ClassVar[str] = "converged"
    suffix: ClassVar[str] = ".extxyz"  # of an output that has no name to tell its format
    settings: Settings

    @property
    def expected_calls(self) -> int:
        """Of a typical structure."""
        return expected_calls(self.settings)

    @abstractmethod
    def streamer(self, potential: Potential, timers: Timers, record: Recorder | None) -> Streamer: ...

    def writer(
        self, outputs: Outputs, format: str | None, overwrite: bool, provenance: dict[str, Any]
    ) -> Writer:
        """Making one checks the outputs."""
        return files.Writer(outputs.results, format, overwrite, outputs.summary)

    def stored_results(self, path: Path, format: str | None) -> Iterator[Mapping[str, Any]]:
        """The `info` of each result in an output. Anything else in it is passed over."""
        items = files.read_structures([path], files.Writer(path, format, overwrite=True).format)
        return (item.info for item in items if isinstance(item, Atoms))


@dataclass(frozen=True)
class Relaxing(Task):
    name = "relax"
    settings: Settings

    def streamer(self, potential: Potential, timers: Timers, record: Recorder | None) -> Streamer:
        return Runner(potential, self.settings, timers, record)


class Evaluating(Task):
    name = "evaluate"
    success = "evaluated"
    settings = SINGLE_POINT

    def streamer(self, potential: Potential, timers: Timers, record: Recorder | None) -> Streamer:
        return Runner(potential, SINGLE_POINT, timers, record)


@dataclass(frozen=True)
class Straining(Task):
    name = "elastic"
    suffix = ".json"
    settings: Settings
    strain: float

    @property
    def expected_calls(self) -> int:
        return EXPECTED_CALLS

    def streamer(self, potential: Potential, timers: Timers, record: Recorder | None) -> Streamer:
        return Elastic(potential, self.settings, self.strain, timers)

    def writer(
        self, outputs: Outputs, format: str | None, overwrite: bool, provenance: dict[str, Any]
    ) -> Writer:
        if outputs.results.suffix.lower() not in ("", self.suffix):
            raise InputError(f"elastic tensors are written as JSON, so {outputs.results} must end in .json")
        return JsonWriter(outputs.results, overwrite, provenance)

    def stored_results(self, path: Path, format: str | None) -> Iterator[Mapping[str, Any]]:
        try:
            head = json.loads(path.read_bytes())
            return iter([head | result for result in head.pop("results")])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return iter([])
