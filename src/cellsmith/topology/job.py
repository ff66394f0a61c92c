"""A design from options to a file, with its checkpoint beside it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cellsmith.core.claim import Claim, claiming, on_first_rank
from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_apart
from cellsmith.core.ranks import Ranks
from cellsmith.core.signals import StopRequest
from cellsmith.core.timers import Timers
from cellsmith.topology.design import described, run_design
from cellsmith.topology.inputs.options import DesignOptions
from cellsmith.topology.inputs.starts import as_start
from cellsmith.topology.result import Design
from cellsmith.topology.running.logbook import Progress
from cellsmith.voxels.physics.crystals import crystal_choice


@dataclass(frozen=True)
class DesignJob:
    output: Path
    options: DesignOptions
    device: Device
    ranks: Ranks
    resume: bool
    overwrite: bool

    @property
    def checkpoint(self) -> Path:
        return self.output.with_name(self.output.name + ".resume")

    def run(self, signals: StopRequest, progress: Progress | None) -> Design:
        """Write the design, or load it if it is finished. Signals are held back only while it runs."""
        if self.output.suffix.lower() != ".nc":
            raise InputError(f"{self.output} must end in .nc; `cellsmith export` makes other formats from it")
        files = self.options.files()
        inputs = list(files.values())
        check_apart([self.output, self.checkpoint], inputs)
        with claiming([self.output], inputs, self.overwrite or self.resume, self.ranks) as claim:
            options = self._reading_from(claim, files)
            finished = on_first_rank(self.ranks, lambda: self._finished(options))
            if finished:
                return finished
            with signals.listening() as stop:
                result = run_design(
                    options, self.device, self.ranks, self.checkpoint, self.resume, stop, progress
                )
            if self.ranks.rank == 0:
                claim.check_unchanged()
                self._save(result)
        return result

    def _reading_from(self, claim: Claim, files: dict[str, Path]) -> DesignOptions:
        """The options, with the name of a pipe replaced by that of its copy."""
        names: dict[str, Any] = {}
        for option, path in files.items():
            names[option] = f"{claim.path_of(path)}{crystal_choice(getattr(self.options, option))}"
        return replace(self.options, **names)

    def _finished(self, options: DesignOptions) -> Design | None:
        """The result of this very job, if nothing is left to resume."""
        unfinished = self.checkpoint.exists()
        if unfinished and not (self.resume or self.overwrite):
            raise InputError(
                f"{self.checkpoint} holds an unfinished run; give --resume to go on,"
                " or --overwrite to start anew"
            )
        if not (self.resume and self.output.exists()) or (unfinished and self.overwrite):
            return None
        settings = options.checked()
        start = as_start(options.start, settings.grid, settings.starting_volume)
        wanted = described(settings, start, self.device)
        try:
            result = Design.load(self.output)
            wanted.check_resumes(self.output, result.settings.stored(), first_format=result.part is None)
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
