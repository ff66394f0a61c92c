"""What a job's results depend on, and how its own outputs are known without any other record.

A job's id is a hash of its command, model, settings and input. Every output carries it.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cellsmith.atoms import files
from cellsmith.atoms.driver.results import Provenance
from cellsmith.atoms.files.fields import to_json
from cellsmith.atoms.jobs.campaign import Sources
from cellsmith.atoms.jobs.outputs import JOB_KEY, Outputs, is_made_by, is_occupied
from cellsmith.atoms.jobs.tally import Tally, note_of, note_of_unreadable
from cellsmith.atoms.jobs.tasks import Task
from cellsmith.core.errors import InputError
from cellsmith.core.stored import difference

ID_DIGITS = 16


class Identity(NamedTuple):
    id: str
    provenance: Provenance  # with the id
    description: Mapping[str, object]  # all that the results depend on, as JSON holds it


def identify(task: Task, origin: Provenance, sources: Sources) -> Identity:
    """The inputs' order counts."""
    description: dict[str, object] = {**origin, "command": task.name, "format": sources.format}
    if sources.types is not None:
        description["types"] = sources.types
    for number, item in enumerate(sources.inputs, 1):
        description[f"input {number}"] = item.fingerprint()
    description = json.loads(json.dumps(description))
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
    job = f"j{digest[:ID_DIGITS]}"  # the letter keeps it text in every format
    return Identity(job, {**origin, "cellsmith_job": job}, description)


@dataclass(frozen=True)
class EarlierRun:
    """What lies where a job's outputs go."""

    task: Task
    identity: Identity
    outputs: Outputs
    format: str | None  # of the results

    def check_is_own(self) -> None:
        for path in self.outputs.paths:
            if is_occupied(path) and not is_made_by(path, self.identity.id):
                change = self._change_since() if path == self.outputs.results else None
                cause = "this job did not make it" + (f" ({change})" if change else "")
                raise InputError(f"{path} exists, and {cause}; give --overwrite to replace it")

    def _change_since(self) -> str | None:
        """How the job that made the output differs from this one."""
        try:
            info = next(self.task.stored_results(self.outputs.results, self.format), {})
        except InputError:
            return None
        if JOB_KEY not in info:
            return None
        names = [name for name in self.identity.provenance if name != JOB_KEY]
        then = json.loads(to_json({name: info[name] for name in names if name in info}))
        now = {name: self.identity.description[name] for name in names}
        return difference(then, now) or "its input was another"

    def check_is_whole(self) -> None:
        results = self.outputs.results
        for path in self.outputs.paths:
            if not is_occupied(path):
                raise InputError(
                    f"{results} is finished, but {path} is missing; give --overwrite to run again"
                )

    def tally(self, sources: Sources) -> Tally:
        """From the output, and from the input for what could not be read and so is not in the output."""
        self.check_is_whole()
        results = self.outputs.results
        tally = Tally()
        readable = 0
        for number in range(len(sources.inputs)):
            for _, item in sources.frames(number, lambda _: True):
                if isinstance(item, files.Unreadable):
                    tally.add(note_of_unreadable(item))
                else:
                    readable += 1
        for info in self.task.stored_results(results, self.format):
            if info.get(JOB_KEY) == self.identity.id:
                tally.add(note_of(info))
        if tally.written != readable:
            counts = f"{tally.written} of this job's {readable} results"
            raise InputError(f"{results} holds {counts}; give --overwrite to run again")
        return tally
