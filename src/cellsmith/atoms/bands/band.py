"""A finished band: its images, and the profile of the energy along them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from cellsmith.atoms.files.fields import BARRIER_KEYS, input_name, is_band_image, mark_results, results_of

SHALLOWEST_MINIMUM = 0.005  # eV below the lower of the humps beside it. Forces that are left blur less
LOWEST_HUMP = 0.001  # eV above the higher end
BAND_KEYS = ("band", "image", "path_length", *BARRIER_KEYS)


class Profile(NamedTuple):
    """Of each image. Distances are in the space of all atoms' coordinates."""

    lengths: np.ndarray  # A, along the band
    energies: np.ndarray  # eV, above the start
    slopes: np.ndarray  # eV/A


def _energies(images: Sequence[Atoms]) -> np.ndarray:
    energies = np.array([results_of(image)["energy"] for image in images])
    return energies - energies[0]


def profile_of(images: Sequence[Atoms]) -> Profile:
    positions = np.array([image.positions.ravel() for image in images])
    forces = np.array([results_of(image)["forces"].ravel() for image in images])
    segments = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    tangents = np.gradient(positions, axis=0)
    slopes = -(forces * tangents).sum(axis=1) / np.linalg.norm(tangents, axis=1)
    return Profile(np.append(0, segments.cumsum()), _energies(images), slopes)


def intermediate_minima(energies: np.ndarray) -> list[int]:
    """The images that are the lowest of a dip."""
    rims = np.minimum(np.maximum.accumulate(energies), np.maximum.accumulate(energies[::-1])[::-1])
    is_lowest = (energies[1:-1] < energies[:-2]) & (energies[1:-1] <= energies[2:])
    return (1 + np.flatnonzero(is_lowest & ((rims - energies)[1:-1] > SHALLOWEST_MINIMUM))).tolist()


@dataclass(frozen=True, kw_only=True)
class BandSummary:
    """Energies are in eV, and NaN where the band failed."""

    index: int  # of its pair in the input
    id: str  # its start's, or else the index
    status: str  # converged, step_limit or failed
    reason: str | None
    remark: str | None  # what to know before using the barrier
    barrier: float  # from the start to the highest image
    reverse_barrier: float
    intermediate_minima: list[int]  # the numbers of those images; the start is 0
    force_calls: int  # of single images, with those that relaxed the ends


@dataclass(frozen=True, kw_only=True)
class Band(BandSummary):
    images: list[Atoms] = field(repr=False)  # with the ends. A band that failed has only those, as given

    @property
    def energies(self) -> np.ndarray:
        """Of the images, above the start."""
        return _energies(self.images)

    @property
    def saddle(self) -> Atoms:
        """The highest image."""
        return self.images[int(np.argmax(self.energies))]


def summary_of(labels: Sequence[Mapping[str, Any]]) -> BandSummary:
    """From the `info` of a band's images, which ASE leaves untyped."""
    first = min(labels, key=itemgetter("image"))
    return BandSummary(
        index=int(first["band"]),
        id=str(first.get("id", first["band"])),
        status=first["status"],
        reason=first.get("reason"),
        remark=first.get("remark"),
        barrier=float(first.get("barrier", math.nan)),
        reverse_barrier=float(first.get("reverse_barrier", math.nan)),
        intermediate_minima=sorted(int(info["image"]) for info in labels if info.get("intermediate_minimum")),
        force_calls=int(first["force_calls"]),
    )


def band_of(images: list[Atoms]) -> Band:
    return Band(**vars(summary_of([image.info for image in images])), images=images)


def _remark(energies: np.ndarray, renumbered: int) -> str:
    remarks = [f"{renumbered} atoms of the end were renumbered, for a shorter path"] if renumbered else []
    if energies.max() < max(energies[0], energies[-1]) + LOWEST_HUMP:
        side = "start" if energies[0] > energies[-1] else "end"
        remarks.append(f"no hump was found, so the {side} may be no minimum")
    return "; ".join(remarks)


def _label_profile(images: Sequence[Atoms], renumbered: int) -> None:
    lengths, energies, _ = profile_of(images)
    minima = intermediate_minima(energies)
    remark = _remark(energies, renumbered)
    for place, image in enumerate(images):
        if remark:
            image.info["remark"] = remark
        image.info["path_length"] = float(lengths[place])
        image.info["barrier"] = float(energies.max())
        image.info["reverse_barrier"] = float(energies.max() - energies[-1])
        image.info["intermediate_minimum"] = place in minima


def labelled(
    images: list[Atoms], index: int, status: str, reason: str | None, calls: int, renumbered: int = 0
) -> Band:
    """Each image's `info` gets what belongs to the whole band, too."""
    for place, image in enumerate(images):
        image.info |= {"band": index, "image": place, "status": status, "force_calls": calls}
        if reason is not None:
            image.info["reason"] = reason
        mark_results(image)
    if status != "failed":
        _label_profile(images, renumbered)
    return band_of(images)


def make_room(atoms: Atoms) -> None:
    """Drop an earlier band's labels from an input. A user's own of those names become input_*."""
    is_image = is_band_image(atoms.info)
    for key in BAND_KEYS:
        if key in atoms.info:
            value = atoms.info.pop(key)
            if not is_image:
                atoms.info[input_name(key, atoms.info)] = value
