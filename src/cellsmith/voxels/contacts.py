"""Loads that voxels pass on where they meet only at edges or corners.

Elements that share a node are joined there. A true point or line carries nothing, and a neck that the image
does not resolve carries an unknown load, so such a tensor says more of the grid than of the material.
"""

from typing import NamedTuple

import numpy as np

from cellsmith.voxels.cell import LabelledCell
from cellsmith.voxels.connectivity import Pieces, find_pieces
from cellsmith.voxels.labels import look_up

SKELETON_CONTRAST = 30  # a phase that is so much stiffer than the next carries the load as it would in void
HANGING_SHARE = 0.1  # of the skeleton; from here, what only contacts hold is worth a note
ROUNDING = 1e-9  # of a projector's entries
ADVICE = "The tensor then depends on the grid; use an image that resolves those joints."


class Hinges(NamedTuple):
    loads: np.ndarray  # the projector on those that have no path through faces
    hanging: float = 0  # the share of the skeleton that only contacts hold

    def carried(self, tensor: np.ndarray) -> np.ndarray:
        """The part of an effective tensor that may rest on them."""
        lost = self.loads @ tensor @ self.loads
        return lost + self.hanging * (tensor - lost)


def _skeleton(cell: LabelledCell) -> np.ndarray:
    """Whether each row is solid, and above any wide gap between the solids' moduli."""
    moduli = cell.tensors.trace(0, 1, 2)
    ranked = np.unique(moduli[cell.solid])
    gaps = np.flatnonzero(ranked[1:] >= SKELETON_CONTRAST * ranked[:-1])
    return moduli > ranked[gaps[-1]] if len(gaps) and not cell.is_mixed else cell.solid


def _carrying_voxels(pieces: Pieces) -> int:
    return int(pieces.sizes()[list(pieces.periods)].sum())


def find_contacts(cell: LabelledCell) -> Hinges:
    """In a cell whose islands are dropped. It gets a note where they matter."""
    rows = _skeleton(cell)
    if rows[:-1].all():
        return Hinges(np.zeros_like(cell.resisted))
    stiff = look_up(rows, cell.index)
    by_faces = find_pieces(stiff, faces=True, boundary=cell.boundary)
    firm = cell.resisted_by(by_faces)
    if by_faces.count == len(by_faces.periods) and np.allclose(firm, cell.resisted):
        return Hinges(np.zeros_like(cell.resisted))
    joined = _carrying_voxels(by_faces)
    del by_faces  # its memory is needed
    resisted = cell.resisted
    carrying = int(np.count_nonzero(stiff))
    if not np.array_equal(rows, cell.solid):  # the soft solids hold the stiff one's islands
        by_nodes = find_pieces(stiff, boundary=cell.boundary)
        resisted = cell.resisted_by(by_nodes)
        carrying = _carrying_voxels(by_nodes)
    lost = resisted - firm
    loads = cell.load_names(lost.diagonal() > ROUNDING)
    hanging = 1 - joined / carrying if carrying else 0
    if loads:
        cell.notes.append(f"Contacts at edges or corners carry the load {', '.join(loads)}. {ADVICE}")
    elif hanging > HANGING_SHARE:
        cell.notes.append(f"Contacts at edges or corners hold {hanging:.0%} of what carries load. {ADVICE}")
    return Hinges(lost, hanging)
