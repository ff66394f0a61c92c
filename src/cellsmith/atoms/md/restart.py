"""OUTPUT.resume, from which a finished job is reported or extended: a zip file of its runs and their logs.

The frames are not in it. They are taken back from the trajectory.
"""

import json
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cellsmith.atoms.jobs.tally import Note
from cellsmith.atoms.md.runs import START_ANEW, Run, RunFolder, load_run
from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing
from cellsmith.core.stored import DAMAGE, DYNAMICS_RESTART, cause_of

MANIFEST = "job.json"


class Manifest(NamedTuple):
    cellsmith_job: str
    description: Mapping[str, object]  # as the journal has it
    steps: int
    runs: int
    unreadable: list[Note]
    written: list[str]  # the kinds of output


def write_restart(path: Path, manifest: Manifest, folder: RunFolder) -> None:
    """A `ZipInfo` of our own keeps the clock out of the file."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        entries = DYNAMICS_RESTART.written() | manifest._asdict()
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(entries, indent=1))
        for place in range(manifest.runs):
            for member in (folder.saved(place), folder.log(place)):
                with (
                    member.open("rb") as source,
                    archive.open(zipfile.ZipInfo(member.name), "w", force_zip64=True) as target,
                ):
                    shutil.copyfileobj(source, target)


class Restart:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._root = zipfile.Path(archive)
        entries = json.loads(archive.read(MANIFEST))
        DYNAMICS_RESTART.check(entries)
        self.manifest = Manifest(*(entries[name] for name in Manifest._fields))

    def runs(self) -> Iterator[Run]:
        return (load_run(self._root, place) for place in range(self.manifest.runs))

    def unpack(self, folder: RunFolder) -> None:
        try:
            for place in range(self.manifest.runs):
                for member in (folder.saved(place), folder.log(place)):
                    self._archive.extract(member.name, folder.path)
        except (zipfile.BadZipFile, KeyError):
            raise InputError(f"{self._archive.filename} is damaged; {START_ANEW}") from None


@contextmanager
def open_restart(path: Path) -> Iterator[Restart]:
    try:
        archive = zipfile.ZipFile(path)
        restart = Restart(archive)
    except (*DAMAGE, zipfile.BadZipFile) as error:
        raise InputError(f"cannot resume from {path}: {cause_of(error)}; {START_ANEW}") from None
    with archive:
        yield restart
