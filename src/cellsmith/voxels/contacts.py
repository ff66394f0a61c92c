"""Loads that voxels pass on where they meet only at edges or corners, or across a gap.

Elements that share a node are joined there. A true point or line carries nothing, and a neck that the image
does not resolve carries an unknown load, so such a tensor says more of the grid than of the material.
Likewise, a voxel that is partly solid joins its neighbours, though its void may be a slit that parts them.
"""

from typing import Literal, NamedTuple

import numpy as np

from cellsmith.voxels.boundary import PERIODIC
from cellsmith.voxels.cell import LabelledCell
from cellsmith.voxels.connectivity import Pieces, find_pieces
from cellsmith.voxels.labels import look_up

SKELETON_CONTRAST = 30  # a phase that is so much stiffer than the next carries the load as it would in void
HANGING_SHARE = 0.1  # of the skeleton; from here, what only contacts hold is worth a note
ROUNDING = 1e-9  # of a projector's entries
SOLID_LEVELS = 255  # of a voxel's share of solid, in a byte
GAP_DEPTH = 8  # levels below the voxels on both sides: a slit of 3% of a voxel
GAP_REACH = 3  # voxels; a slit that leaves none of them void cuts at most two in a row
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


def _note(cell: LabelledCell, hinges: Hinges, may_hide_gaps: bool) -> None:
    joints = "Contacts at edges or corners"
    if may_hide_gaps:
        joints += ", or gaps thinner than a voxel,"
    loads = cell.load_names(hinges.loads.diagonal() > ROUNDING)
    if loads:
        cell.notes.append(f"{joints} carry the load {', '.join(loads)}. {ADVICE}")
    elif hinges.hanging > HANGING_SHARE:
        cell.notes.append(f"{joints} hold {hinges.hanging:.0%} of what carries load. {ADVICE}")


def _without_gaps(cell: LabelledCell) -> np.ndarray:
    """The solid voxels, but for those that may hide a slit. Where none is void, any that is not full may."""
    from scipy import ndimage  # it is slow to import, and labels never need it

    levels = look_up(np.ceil(SOLID_LEVELS * cell.solid_shares).astype(np.uint8), cell.index)
    firm = levels > (0 if levels.min() == 0 else SOLID_LEVELS - GAP_DEPTH)
    mode: Literal["wrap", "reflect"] = "wrap" if cell.boundary == PERIODIC else "reflect"
    for axis in range(levels.ndim):
        firm &= ndimage.grey_closing(levels, GAP_REACH, mode=mode, axes=axis) - levels < GAP_DEPTH
    return firm


def find_paths(cell: LabelledCell, sharp: bool) -> Hinges:
    """Drop the cell's islands, and give it a note where contacts matter. `sharp` voxels hide no gaps."""
    rows = _skeleton(cell)
    is_every_solid = np.array_equal(rows, cell.solid)
    may_hide_gaps = cell.is_mixed and cell.has_void and not sharp
    none = Hinges(np.zeros_like(cell.resisted))
    if rows[:-1].all() and not may_hide_gaps:
        return none
    stiff = _without_gaps(cell) if may_hide_gaps else look_up(rows, cell.index)
    by_faces = find_pieces(stiff, faces=True, boundary=cell.boundary)
    firm = cell.resisted_by(by_faces)
    has_islands = by_faces.count > len(by_faces.periods)
    if is_every_solid and not has_islands and np.allclose(firm, cell.resisted):
        return none
    joined = _carrying_voxels(by_faces)
    del by_faces  # its memory is needed
    cell.drop_islands()
    if is_every_solid:
        resisted = cell.resisted
        carrying = int(np.count_nonzero(stiff & (cell.index < len(rows) - 1)))
    else:  # the soft solids hold the stiff one's islands
        by_nodes = find_pieces(stiff, boundary=cell.boundary)
        resisted = cell.resisted_by(by_nodes)
        carrying = _carrying_voxels(by_nodes)
    hinges = Hinges(resisted - firm, 1 - joined / carrying if carrying else 0)
    _note(cell, hinges, may_hide_gaps)
    return hinges
