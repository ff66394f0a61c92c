"""The block of cells that is exported, as voxels and as a closed surface."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.topology.files.subjects import Subject
from cellsmith.topology.surfaces.staircase import Staircase, has_hinges, repeated
from cellsmith.topology.surfaces.surface import ClosedMesh, Meshable
from cellsmith.voxels.connectivity import find_parts, part_sizes

HINGE_NOTE = "Voxels that meet only at an edge or a corner are not joined: a hairline parts them."


class Meshed(NamedTuple):
    surface: ClosedMesh
    smooth: bool
    pieces: int
    notes: list[str]  # for the user


@dataclass(frozen=True)
class CellBlock:
    subject: Subject
    counts: list[int]  # of cells
    spacing: np.ndarray
    thickness: float | None = None  # of a 2D cell's plate
    one_piece: bool = False  # whether to leave out all pieces but the largest
    staircase: bool = False  # whether that was asked for

    @property
    def dimension(self) -> int:
        return len(self.counts)

    @property
    def extent(self) -> np.ndarray:
        return self.spacing * self.subject.shape * self.counts

    @property
    def solid_extent(self) -> np.ndarray:
        """With the thickness of a plate, which is the cell's shorter edge unless it is given."""
        if self.dimension == 3:
            return self.extent
        return np.append(self.extent, self.thickness or min(self.spacing * self.subject.shape))

    def of(self, voxels: np.ndarray) -> np.ndarray:
        return repeated(voxels, self.counts, self.subject.boundary)

    def meshed(self) -> Meshed:
        smooth = None if self.staircase else self.subject.smooth()
        cell: Meshable = smooth or self._staircase()
        counts = [*self.counts, 1][:3]
        solid = cell.block(counts)
        notes = [HINGE_NOTE] if smooth is None and has_hinges(solid) else []
        labels, pieces = find_parts(solid, faces=True)
        if pieces > 1:
            sizes = part_sizes(labels, pieces)[1:]
            bits = "1 loose bit" if pieces == 2 else f"{pieces - 1} loose bits"
            loose = f"{bits}, with {1 - sizes.max() / sizes.sum():.2%} of the solid"
            if self.one_piece:
                solid = labels == 1 + sizes.argmax()
                notes.append(f"Left out: {loose}.")
            else:
                notes.append(f"The block has {loose}; --one-piece keeps only the main piece.")
        del labels
        surface = cell.surface(solid, counts).scaled(self.solid_extent / counts)
        return Meshed(surface, smooth is not None, 1 if self.one_piece else pieces, notes)

    def _staircase(self) -> Staircase:
        solid = self.subject.voxels()
        if not solid.any():
            raise InputError("the cell has no solid, so it has no surface")
        return Staircase(np.atleast_3d(solid), self.subject.boundary)
