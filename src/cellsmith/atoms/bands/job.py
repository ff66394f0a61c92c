"""Bands from files to files. The structures pair up in the order of the input, and a band is one record."""

import io
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cellsmith.atoms import files
from cellsmith.atoms.bands.band import Band, BandSummary, band_of, summary_of
from cellsmith.atoms.bands.picture import MOST_DRAWN, check_picture, write_picture
from cellsmith.atoms.bands.search import BandSearch, Ends, count_pairs
from cellsmith.atoms.bands.task import Banding
from cellsmith.atoms.files import records
from cellsmith.atoms.jobs.campaign import FRAME_BITS, Campaign, Sources
from cellsmith.atoms.jobs.identity import EarlierRun, Identity, identify
from cellsmith.atoms.jobs.job import Job, Outcome, Progress
from cellsmith.atoms.jobs.journal import Appender
from cellsmith.atoms.jobs.outputs import JOB_KEY
from cellsmith.atoms.jobs.tally import Note, Tally, note_of, note_of_unreadable
from cellsmith.core.claim import on_first_rank
from cellsmith.core.errors import InputError
from cellsmith.potentials.potential import Potential

LENGTH = struct.Struct("<Q")  # stands before each image in a band's record


@dataclass
class BandsOutcome(Outcome):
    bands: list[BandSummary] = field(default_factory=list)


def _packed(band: Band) -> bytes:
    return b"".join(LENGTH.pack(len(record)) + record for record in map(records.encode, band.images))


def _unpacked(packed: bytes) -> list[bytes]:
    stream = io.BytesIO(packed)
    return [stream.read(*LENGTH.unpack(length)) for length in iter(lambda: stream.read(LENGTH.size), b"")]


def _pairs(sources: Sources) -> Iterator[tuple[int, Ends]]:
    """With their keys. Every rank reads them all, which costs little beside their bands."""
    numbers = range(len(sources.inputs))
    items = ((number, item) for number in numbers for _, item in sources.frames(number, lambda _: True))
    for index, ((_, start), (number, end)) in enumerate(zip(items, items, strict=False)):
        yield (number << FRAME_BITS) + index, Ends(index, start, end)


def _count(sources: Sources) -> int:
    return sum(1 for number in range(len(sources.inputs)) for _ in sources.frames(number, lambda _: True))


def _unreadable(ends: Ends) -> Note | None:
    lacking = [item for item in (ends.start, ends.end) if isinstance(item, files.Unreadable)]
    return note_of_unreadable(lacking[0]) if lacking else None


class BandJob(Job):
    task: Banding
    kept = "Finished bands"

    def _check_outputs(self, may_exist: bool) -> None:
        super()._check_outputs(may_exist)
        if self.outputs.plot is not None:
            check_picture(self.outputs.plot, may_exist)

    def _compute(
        self, potential: Potential, sources: Sources, skipped: dict[Path, int], progress: Progress
    ) -> BandsOutcome:
        with self._timers("reading"):
            total = on_first_rank(self.ranks, lambda: count_pairs(_count(sources)))
        search = BandSearch(potential, self.task.bands, self._timers)
        identity = identify(self.task, search.provenance, sources)
        outcome = self._outcome = BandsOutcome(identity.provenance, skipped)
        outcome.finished_before = (
            on_first_rank(self.ranks, lambda: self._begin(identity, sources)) is not None
        )
        if outcome.finished_before:
            return outcome
        campaign = Campaign(sources, self.journal, self.ranks, self._timers, None)

        def fill(appender: Appender) -> None:
            for key, band in search.stream(self._share(campaign, appender)):
                for image in band.images:
                    image.info[JOB_KEY] = identity.id
                appender.append(key, note_of(band.images[0].info), _packed(band))

        self._work(
            sources,
            progress,
            total=lambda: total,
            share=lambda show: campaign.journalled(fill, show),
            publish=lambda count: self._publish(identity, count),
        )
        return outcome

    def _share(self, campaign: Campaign, appender: Appender) -> Iterator[tuple[int, Ends]]:
        turns = campaign.turns("bands")
        done = set(campaign.done)
        for key, ends in _pairs(campaign.sources):
            if (turns is not None and not turns.is_mine()) or key in done:
                continue
            if note := _unreadable(ends):
                appender.append(key, note, b"")
            else:
                yield key, ends

    def _publish(self, identity: Identity, count: int) -> None:
        outcome = self._outcome
        drawn: list[Band] = []

        def images(packed_bands: Iterable[bytes]) -> Iterator[bytes]:
            for each in map(_unpacked, packed_bands):
                structures = list(map(records.decode, each))
                outcome.bands.append(summary_of([image.info for image in structures]))
                if len(drawn) < MOST_DRAWN:
                    drawn.append(band_of(structures))
                yield from each

        writer = self.task.writer(self.outputs, self.request.output_format, True, identity.provenance)
        journalled = self.journal.records(identity.description, count)
        writer.write(images(self._results(journalled, identity.id, outcome.tally)))
        outcome.remarks = writer.remarks
        if self.outputs.plot is not None:
            write_picture(self.outputs.plot, drawn, len(outcome.bands), identity.id)
        self.journal.remove()

    def _recount(self, earlier: EarlierRun, sources: Sources) -> Tally:
        earlier.check_is_whole()
        stored: dict[object, list[Mapping[str, object]]] = defaultdict(list)
        for info in self.task.stored_results(self.outputs.results, self.request.output_format):
            if info.get(JOB_KEY) == earlier.identity.id:
                stored[info["band"]].append(info)
        tally = Tally()
        bands = []
        for _, ends in _pairs(sources):
            if note := _unreadable(ends):
                tally.add(note)
                continue
            labels = sorted(stored[ends.number], key=lambda info: str(info["image"]))
            if not labels or (labels[0]["status"] != "failed" and len(labels) < self.task.bands.images + 2):
                raise InputError(
                    f"{self.outputs.results} lacks band {ends.number}; give --overwrite to run again"
                )
            tally.add(note_of(labels[0]))
            bands.append(summary_of(labels))
        self._outcome.tally = tally
        self._outcome.bands = bands
        return tally
