"""Reads the triangles of an STL file, binary or text, and refuses a mesh that encloses no volume."""

from pathlib import Path

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.memory import check_fits, free_host_bytes

SAME_POINT = 1e-6  # of the mesh's size: about what the six digits of a text file resolve
BYTES_A_FILE_BYTE = 20  # at the peak, while the edges of a binary file are counted


def _triangles(path: Path) -> np.ndarray:
    import trimesh

    check_fits(str(path), BYTES_A_FILE_BYTE * path.stat().st_size, free_host_bytes(), "coarsen the mesh")
    try:
        with path.open("rb") as file:
            triangles = np.array(trimesh.load_mesh(file, "stl", process=False).triangles)
    except (ValueError, LookupError):
        triangles = np.empty((0, 3, 3))
    if not len(triangles):
        raise InputError(
            f"{path} gives no triangles: it is empty, cut short, longer than its header says, written with"
            " decimal commas, or no STL file"
        )
    if not np.isfinite(triangles).all():
        raise InputError(f"{path} has corners that are not finite numbers")
    return triangles


def _unpaired_edges(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each edge that triangles do not run along equally often each way: its middle, and the excess."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree
    from trimesh.grouping import unique_rows

    corners = triangles.reshape(-1, 3)
    size = np.ptp(corners, axis=0).max()
    first, distinct = unique_rows((corners - corners.min(0)) / size, digits=6)
    points = corners[first]
    close = KDTree(points).query_pairs(2 * SAME_POINT * size, output_type="ndarray")
    square = (len(points),) * 2
    _, merged = connected_components(coo_array((np.ones(len(close)), tuple(close.T)), square))
    starts = merged[distinct].reshape(-1, 3)
    edges = coo_array((np.ones(starts.size, int), (starts.ravel(), np.roll(starts, 1, 1).ravel())), square)
    excess = (edges.tocsr() - edges.T.tocsr()).tocoo()
    places = np.empty_like(points)
    places[merged] = points
    once = excess.data > 0
    return (places[excess.row[once]] + places[excess.col[once]]) / 2, excess.data[once]


def read_stl(path: Path) -> np.ndarray:
    """[triangle, 3, axis] of a closed mesh."""
    try:
        triangles = _triangles(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not np.ptp(triangles, axis=(0, 1)).all():
        raise InputError(f"{path} is an open mesh: it is flat, and encloses nothing")
    middles, excess = _unpaired_edges(triangles)
    rim = middles[excess % 2 == 1]
    if len(middles):
        place = ", ".join(f"{value:g}" for value in (rim if len(rim) else middles)[0])
        fault = f"is an open mesh: {len(rim):,} edges border on a hole or on a doubled triangle"
        if not len(rim):
            fault = f"has triangles that face the wrong way: {len(middles):,} edges border on them"
        raise InputError(f"{path} {fault}, one of them at ({place}); repair it, so that it has an inside")
    return triangles
