"""From pairs of ends to bands: one runner relaxes the ends, and hands them on to another for the images."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.bands.band import Band, labelled, make_room
from cellsmith.atoms.bands.ends import free_directions, is_held, matched_end
from cellsmith.atoms.bands.idpp import interpolate
from cellsmith.atoms.bands.method import Nudging
from cellsmith.atoms.bands.settings import BandSettings
from cellsmith.atoms.calls import Item
from cellsmith.atoms.driver.results import failure, provenance
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.files.fields import attach_results, results_of
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.core.errors import InputError
from cellsmith.core.timers import Timers
from cellsmith.potentials.potential import Potential

SIDES = ("start", "end")
SHORTEST_WAY = 0.05  # A. Relaxed ends in which no atom differs by more are the same state
INHERITED_KEYS = ("id", "source", "charge", "spin")  # some outside models read the last two
RELAXATION_KEYS = ("enthalpy", "volume_change")  # which say nothing in a fixed cell


class Ends(NamedTuple):
    number: int  # of the pair in the input
    start: Item
    end: Item


def count_pairs(structures: int) -> int:
    """With one left over, any pair may be the wrong one."""
    if structures % 2:
        raise InputError(
            f"structures pair up as start and end, but the input has an odd number: {structures}"
        )
    return structures // 2


def _shifted(atoms: Atoms, shift: np.ndarray) -> Atoms:
    """In place, with the same results."""
    atoms.positions += shift
    attach_results(atoms, results_of(atoms))
    return atoms


def _largest_force(atoms: Atoms) -> float:
    """That the constraints leave."""
    forces = np.einsum("aij,aj->ai", free_directions(atoms), results_of(atoms)["forces"])
    return float(np.linalg.norm(forces, axis=1).max())


def _image(start: Atoms, positions: np.ndarray) -> Atoms:
    """It takes the start's name, but none of the labels that hold only there."""
    image = start.copy()
    image.info = {key: start.info[key] for key in INHERITED_KEYS if key in start.info}
    image.arrays = {name: array for name, array in image.arrays.items() if not name.startswith("input_")}
    image.positions = positions
    return image


class _Underway:
    """A band between its input and its result."""

    def __init__(self, given: Ends) -> None:
        self.index = given.number
        self.given = [
            item if isinstance(item, Atoms) else Atoms(info={"source": item.source}) for item in given[1:]
        ]
        self.relaxed: dict[int, Atoms] = {}  # by side
        self.renumbered = 0  # atoms of the end
        self.drift = np.zeros(3)  # of the end's centre, which the images do not see

    @property
    def calls(self) -> int:
        return sum(atoms.info["force_calls"] for atoms in self.relaxed.values())


class BandSearch:
    """Our own potentials do not change when all atoms move as one. An outside model may have a field."""

    def __init__(self, potential: Potential, settings: BandSettings, timers: Timers | None = None) -> None:
        self.provenance = provenance(potential, asdict(settings))
        self._images = settings.images
        self._fmax = settings.fmax
        self._as_given = settings.as_given
        self._is_invariant = potential.on_device
        self._timers = timers or Timers()
        self._relaxer = Runner(potential, Relaxation(settings.of_ends), timers=timers, origin=self.provenance)
        nudging = Nudging(settings, self._is_invariant)
        self._nudger = Runner(potential, nudging, timers=timers, origin=self.provenance)
        self._underway: dict[int, _Underway] = {}
        self._failed: deque[tuple[int, Band]] = deque()

    def stream(self, pairs: Iterable[tuple[int, Ends]]) -> Iterator[tuple[int, Band]]:
        """Yield each key with its band, as soon as that is known."""
        for key, images in self._nudger.stream_groups(self._first_paths(pairs)):
            if images[1].info["status"] == "failed":
                self._fail(key, images[1].info["reason"].replace("in its structure", "in image", 1))
            else:
                yield key, self._band(self._underway.pop(key), images[1:-1])
            while self._failed:
                yield self._failed.popleft()
        while self._failed:
            yield self._failed.popleft()

    def _fail(self, key: int, reason: str) -> None:
        band = self._underway.pop(key)
        ends = [failure(atoms, reason, self.provenance) for atoms in band.given]
        self._failed.append((key, labelled(ends, band.index, "failed", reason, band.calls)))

    def _matched(self, pairs: Iterable[tuple[int, Ends]]) -> Iterator[tuple[int, Atoms]]:
        for key, given in pairs:
            self._underway[key] = _Underway(given)
            start, end = self._underway[key].given
            make_room(start)
            make_room(end)
            try:
                for side, item in zip(SIDES, given[1:], strict=True):
                    if isinstance(item, files.Unreadable):
                        raise InputError(f"its {side}, {item.source}, cannot be read: {item.reason}")
                end, self._underway[key].renumbered = matched_end(start, end, self._as_given)
            except InputError as error:
                self._fail(key, str(error))
                continue
            yield from enumerate((start, end), len(SIDES) * key)

    def _first_paths(self, pairs: Iterable[tuple[int, Ends]]) -> Iterator[tuple[int, list[Atoms]]]:
        for number, atoms in self._relaxer.stream(self._matched(pairs)):
            key, side = divmod(number, len(SIDES))
            band = self._underway[key]
            band.relaxed[side] = atoms
            if len(band.relaxed) < len(SIDES):
                continue
            try:
                with self._timers("first paths"):
                    path = self._first_path(band)
            except InputError as error:
                self._fail(key, str(error))
                continue
            yield key, path

    def _first_path(self, band: _Underway) -> list[Atoms]:
        """A path that carried the centre along could slip past its barrier by shifting all other atoms."""
        for side, atoms in sorted(band.relaxed.items()):
            if atoms.info["status"] == "failed":
                raise InputError(f"at its {SIDES[side]}, {atoms.info['reason']}")
            for key in RELAXATION_KEYS:
                del atoms.info[key]
        start = band.relaxed[0]
        end = band.relaxed[1]
        free = free_directions(start)
        floats = self._is_invariant and not is_held(free)
        if floats:
            band.drift = (end.positions - start.positions).mean(axis=0)
        way = end.positions - band.drift - start.positions
        if np.linalg.norm(way, axis=1).max() < SHORTEST_WAY:
            raise InputError("the ends relax to the same structure, so no barrier lies between them")
        path = interpolate(start, way, self._images, free)
        if (
            floats
        ):  # no step moves an image's centre, so one that began aside would tilt the tangents for good
            path -= (path - start.positions).mean(axis=1, keepdims=True)
        inner = [_image(start, positions) for positions in path]
        last = end.copy()
        attach_results(last, results_of(end))
        return [start, *inner, _shifted(last, -band.drift)]

    def _band(self, band: _Underway, inner: list[Atoms]) -> Band:
        """The images lie halfway along the drift, which leaves the forces across the band as they were."""
        images = [band.relaxed[0], *(_shifted(image, band.drift / 2) for image in inner), band.relaxed[1]]
        calls = band.calls + sum(image.info["force_calls"] for image in inner)
        unrelaxed = [side for side, atoms in band.relaxed.items() if _largest_force(atoms) >= self._fmax]
        status = "step_limit" if unrelaxed else inner[0].info["status"]
        reason = f"its {SIDES[min(unrelaxed)]} did not relax" if unrelaxed else None
        return labelled(images, band.index, status, reason, calls, band.renumbered)
