"""A design from options to a file, with its checkpoint beside it."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellsmith.core.claim import claiming, on_first_rank
from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_apart
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.topology.design import MissedTarget, described, design
from cellsmith.topology.files.checkpoint import check_same, crystal_choice, input_files
from cellsmith.topology.logbook import Progress
from cellsmith.topology.result import Design
from cellsmith.topology.settings import Settings
from cellsmith.topology.starts import as_start

Stopping = Callable[[], AbstractContextManager[Callable[[], bool]]]


@dataclass(frozen=True)
class DesignJob:
    output: Path
    options: dict[str, Any]  # the keywords of `design` that say what to design
    device: Device
    ranks: Ranks
    resume: bool
    overwrite: bool

    @property
    def checkpoint(self) -> Path:
        return self.output.with_name(self.output.name + ".resume")

    def run(self, stopping: Stopping, progress: Progress | None) -> Design:
        """Write the design, or load it if it is finished. While it runs, `stopping()` yields its `stop`."""
        if self.output.suffix.lower() != ".nc":
            raise InputError(f"{self.output} must end in .nc; `cellsmith export` makes other formats from it")
        files = input_files(self.options)
        check_apart([self.output, self.checkpoint], files.values())
        with claiming([self.output], [*files.values()], self.overwrite or self.resume, self.ranks) as claim:
            options = dict(self.options)
            for option, name in files.items():
                options[option] = f"{claim.path_of(name)}{crystal_choice(options[option])}"
            if finished := on_first_rank(self.ranks, lambda: self._finished(options)):
                return finished
            with stopping() as stop, warnings.catch_warnings(action="ignore", category=MissedTarget):
                result = design(
                    **options,
                    device=self.device,
                    precision=self.device.precision,
                    ranks=self.ranks,
                    checkpoint=self.checkpoint,
                    resume=self.resume,
                    stop=stop,
                    progress=progress,
                )
            if self.ranks.rank == 0:
                claim.check_unchanged()
                self._save(result)
        return result

    def _finished(self, options: dict[str, Any]) -> Design | None:
        """The result of this very job, if nothing is left to resume."""
        unfinished = self.checkpoint.exists()
        if unfinished and not (self.resume or self.overwrite):
            raise InputError(
                f"{self.checkpoint} holds an unfinished run; give --resume to go on,"
                " or --overwrite to start anew"
            )
        if not (self.resume and self.output.exists()) or (unfinished and self.overwrite):
            return None
        settings = Settings.of(**options)
        wanted = described(settings, as_start(options["start"], len(settings.grid)), self.device)
        try:
            result = Design.load(self.output)
            check_same(self.output, result.settings, wanted)
        except InputError:
            if self.overwrite:
                return None
            raise
        return result

    def _save(self, result: Design) -> None:
        timers = Timers()
        try:
            with timers("write"):
                result.save(self.output)
        except OSError as error:
            raise OSError(f"{error}; make room, and resume") from error
        self.checkpoint.unlink(missing_ok=True)
        result.seconds.update(timers.seconds())
