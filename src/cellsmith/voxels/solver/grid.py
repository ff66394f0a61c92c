"""A grid, and this rank's slab of it along x. Node i is the low corner of voxel i.

A field is a contiguous tensor [..., planes, (ny,) nz]. One rank stores just its nx planes, and every axis
wraps around. With more ranks, two ghost planes follow a rank's own: the plane above its slab, and then the
one below. Kernels call the last axis z.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, NamedTuple, TypedDict, TypeVar

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.kernels.launch import Array, Count, blocks
from cellsmith.core.ranks import Ranks
from cellsmith.voxels.boundary import PERIODIC, Boundary
from cellsmith.voxels.solver import pointwise

Launch = Callable[[], object]
Index = TypeVar("Index", np.ndarray, torch.Tensor)
ALONE = Ranks()
GHOST_PLANES = 2
BOX_NUMBERS = 7
GATHERED_NODES = 40_000  # a coarse grid this small costs less to repeat on every rank than to exchange
THREADED_NODES = {2: 8_000, 3: 6_000}  # by dimension; below this, waking threads costs more than it saves
HALVED_EDGES = 1.45  # edges within about sqrt(2) of the shortest double, which keeps coarse voxels near cubes
IMBALANCE = 1.1  # the thickest slab over the mean one, allowed so that coarse grids can share the cuts
PAGE_BYTES = 4096  # addresses that differ by a multiple of this share a cache set
STAGGER_BYTES = 448  # between the starts of fields in a page: seven cache lines
CPU_TILE = (32, 64)  # the longest edges across the lanes
CPU_THINNEST_TILE = 8  # planes; the operator computes one more, which would then cost over an eighth
CPU_TILES_A_THREAD = 2  # so that threads finish at about the same time
GPU_LANES = 32  # of a stencil
GPU_TILE = 16  # the longest edge across the lanes
GPU_WARPS = 4_096  # tiles shrink until a launch has this many: a program walks its rows in turn
_stagger = itertools.cycle(range(0, PAGE_BYTES, STAGGER_BYTES))


class Extents(NamedTuple, Generic[Count]):
    """The stored shape as kernels see it: in 2D the middle axis has length 1."""

    planes: Count
    ny: Count
    nz: Count


class Tiling(NamedTuple, Generic[Array, Count]):
    """Boxes that cover planes of a grid, one for a program, and that grid's extents."""

    boxes: Array  # [x0, x1, y0, y1, z0, z1, the rows joined to the first]
    tiles: Count
    planes: Count
    ny: Count
    nz: Count


class Indexing(NamedTuple):
    """What a kernel knows of a grid when it is compiled."""

    dimension: int
    ghosts: bool  # planes beyond the slab are stored, so x does not wrap around


class LaunchOptions(TypedDict):
    lanes: int
    threaded: bool


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]  # of the whole cell, with the boundary's margin
    spacing: tuple[float, ...]  # in units of the finest grid's shortest voxel edge
    device: Device
    ranks: Ranks
    cuts: tuple[int, ...]  # rank r owns the planes from cuts[r] up to cuts[r + 1]
    boundary: Boundary

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        device: Device,
        spacing: Sequence[float] | None = None,
        ranks: Ranks = ALONE,
        boundary: Boundary = PERIODIC,
    ) -> "Grid":
        """For an image of this shape."""
        counts = tuple(int(n) + boundary.margin for n in shape)
        spacing = spacing or [1.0] * len(shape)
        edges = tuple(float(h) / min(spacing) for h in spacing)
        starts = _cut(int(shape[0]), ranks.size)[:-1]
        return cls(counts, edges, device, ranks, (*starts, counts[0]), boundary)

    @property
    def dimension(self) -> int:
        return len(self.shape)

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(n - self.boundary.margin for n in self.shape)

    @property
    def voxels(self) -> int:
        """In the whole image."""
        return math.prod(self.image_shape)

    @property
    def slab(self) -> slice:
        """This rank's planes of the whole cell."""
        return slice(self.cuts[self.ranks.rank], self.cuts[self.ranks.rank + 1])

    @property
    def owned(self) -> int:
        return self.slab.stop - self.slab.start

    @property
    def has_ghosts(self) -> bool:
        return self.ranks.size > 1

    @cached_property
    def stored(self) -> tuple[int, ...]:
        """The shape of a field, with ghost planes."""
        planes = self.owned + GHOST_PLANES if self.has_ghosts else self.owned
        return (planes, *self.shape[1:])

    @cached_property
    def extents(self) -> Extents[int]:
        return Extents(self.stored[0], math.prod(self.shape[1:-1]), self.shape[-1])

    @property
    def indexing(self) -> Indexing:
        return Indexing(self.dimension, self.has_ghosts)

    @cached_property
    def size(self) -> int:
        return math.prod(self.stored)

    @property
    def lanes(self) -> int:
        """Of a stencil kernel."""
        return GPU_LANES if self.device.triton else self.device.lanes

    @property
    def plane_programs(self) -> int:
        """The programs that share a plane, in a kernel that has no tiles."""
        return self.extents.ny if self.device.triton else 1

    def stored_plane(self, plane: Index) -> Index:
        """Where a plane is kept that is counted from the slab's first, and may be the one above its last."""
        return plane if self.has_ghosts else plane % self.owned

    def field(self, *leading: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Zeros. Fields start on different cache sets, or those of a power-of-two grid evict each other."""
        items = math.prod(leading) * self.size
        dtype = dtype or self.device.dtype
        if self.device.where.type == "cuda":
            return self.device.zeros(*leading, *self.stored, dtype=dtype)
        memory = self.device.large_zeros(items + PAGE_BYTES // dtype.itemsize, dtype=dtype)
        first = (next(_stagger) - memory.data_ptr()) % PAGE_BYTES // dtype.itemsize
        return memory[first : first + items].view(*leading, *self.stored)

    def own(self, field: torch.Tensor) -> torch.Tensor:
        """A view without the ghost planes."""
        return field.narrow(-self.dimension, 0, self.owned)

    def options(self, slots: int = 1) -> LaunchOptions:
        """For a stencil kernel over `slots` fields."""
        return LaunchOptions(lanes=self.lanes, threaded=slots * self.size >= THREADED_NODES[self.dimension])

    def pointwise_options(self, slots: int = 1) -> LaunchOptions:
        return LaunchOptions(lanes=pointwise.lanes(self.device), threaded=self.options(slots)["threaded"])

    def tiling(self, planes: range | None = None, slots: int = 1) -> Tiling[torch.Tensor, int]:
        """Of some of the slab's planes, or of all.

        The operator repeats one layer of elements below a box, so boxes are as large as the workers allow.
        """
        if planes is None:
            planes = range(self.owned)
        _, ny, nz = self.extents
        choose_edges = self._gpu_edges if self.device.triton else self._cpu_edges
        along_x, along_y, along_z = choose_edges(len(planes), slots)
        cuts = [_even_cuts(planes, along_x), _even_cuts(range(ny), along_y), np.r_[0:nz:along_z, nz]]
        places = np.indices([len(along) - 1 for along in cuts]).reshape(3, -1)
        bounds = []
        for along, place in zip(cuts, places, strict=True):
            bounds += [along[place], along[place + 1]]
        joined = self._joined_rows(np.diff(cuts[1])[places[1]])
        boxes = self.device.tensor(np.column_stack([*bounds, joined]), torch.int32)
        return Tiling(boxes, len(boxes), *self.extents)

    def _joined_rows(self, rows: np.ndarray) -> np.ndarray:
        """Rows that end in void can be walked as one, so the node after 64 voxels needs no run of its own.

        A box's last row stays apart, as its upper nodes are another's. No run may reach from a node to the
        one above it.
        """
        if self.boundary.margin and self.extents.nz >= self.lanes:
            return np.maximum(rows - 2, 0)
        return np.zeros_like(rows)

    def _cpu_edges(self, planes: int, slots: int) -> tuple[int, int, int]:
        """A margin adds no box. Boxes are halved until the threads get equally many, or several each."""
        _, ny, nz = self.extents
        margin = self.boundary.margin
        planes = max(planes - margin, 1)
        ny = max(ny - margin, 1)
        along_x, along_y = CPU_TILE
        threads = torch.get_num_threads()
        while along_x > CPU_THINNEST_TILE:
            tiles = slots * blocks(planes, along_x) * blocks(ny, along_y)
            if tiles % threads == 0 or tiles >= CPU_TILES_A_THREAD * threads:
                break
            if along_y > 2 * along_x:
                along_y //= 2
            else:
                along_x //= 2
        return along_x + margin, along_y + margin, nz

    def _gpu_edges(self, planes: int, slots: int) -> tuple[int, int, int]:
        """A box is one run of lanes deep."""
        _, ny, nz = self.extents
        along_x = along_y = GPU_TILE
        warps = slots * blocks(nz, self.lanes) * self.lanes // self.device.lanes  # of a column of boxes
        while warps * blocks(planes, along_x) * blocks(ny, along_y) < GPU_WARPS and along_y > 1:
            if along_y > along_x:
                along_y //= 2
            else:
                along_x //= 2
        return along_x, along_y, self.lanes

    def coarser(self) -> "Grid":
        """The grid with the shortest edges about doubled. It is gathered, whole on every rank, once small."""
        axes = list(zip(self.image_shape, self.spacing, strict=True))
        finest = min(h for n, h in axes if n > 1)
        counts = tuple(blocks(n, 2) if h < HALVED_EDGES * finest else n for n, h in axes)
        spacing = tuple(h * n / m for (n, h), m in zip(axes, counts, strict=True))
        shape = tuple(m + self.boundary.margin for m in counts)
        step = 2 if shape[0] < self.shape[0] else 1
        if math.prod(shape) <= GATHERED_NODES or any(cut % step for cut in self.cuts[:-1]):
            return replace(self, shape=shape, spacing=spacing, ranks=ALONE, cuts=(0, shape[0]))
        starts = (cut // step for cut in self.cuts[:-1])
        return replace(self, shape=shape, spacing=spacing, cuts=(*starts, shape[0]))

    def coarser_grids(self) -> list["Grid"]:
        """Each coarser than the one before, down to one with at most two nodes along any axis."""
        grids = [self]
        while max(grids[-1].shape) > 2:
            grids.append(grids[-1].coarser())
        return grids[1:]

    def halo(self, field: torch.Tensor) -> "Halo":
        return Halo(self, field)


def _even_cuts(span: range, longest: int) -> np.ndarray:
    count = blocks(len(span), longest)
    return span.start + len(span) * np.arange(count + 1) // count


def _cut(planes: int, parts: int) -> tuple[int, ...]:
    """Cut at multiples of the largest power of two that keeps the balance, so coarse grids share cuts."""
    if planes < parts:
        raise InputError(f"a grid with {planes} planes along x cannot be split among {parts} ranks")
    allowed = max(IMBALANCE * planes / parts, blocks(planes, parts) + 1)
    unit = 1
    for power in range(1, planes.bit_length()):
        trial = 2**power
        units = blocks(planes, trial)
        thickest = blocks(units, parts) * trial
        if units >= parts and thickest <= allowed:
            unit = trial
    units = blocks(planes, unit)
    return tuple(min(units * part // parts * unit, planes) for part in range(parts + 1))


class Halo:
    """Keeps one field's ghost planes. On one rank there are none, and every call returns at once."""

    def __init__(self, grid: Grid, field: torch.Tensor) -> None:
        self.ranks = ranks = grid.ranks
        self._wait: Launch | None = None
        if ranks.size == 1:
            return
        planes = field.unbind(-grid.dimension)
        self._first = planes[0]
        self._last = planes[grid.owned - 1]
        self._above, self._below = planes[grid.owned :]
        self._next = (ranks.rank + 1) % ranks.size
        self._previous = (ranks.rank - 1) % ranks.size
        self._out, self._in = field.new_empty(2, GHOST_PLANES, *self._first.shape)

    def start(self) -> None:
        """Send the outer planes. Work that reads no ghost plane may run until `finish`."""
        if self.ranks.size > 1:
            torch.stack([self._first, self._last], out=self._out)
            send = [(self._out[0], self._previous), (self._out[1], self._next)]
            receive = [(self._in[0], self._next), (self._in[1], self._previous)]
            self._wait = self.ranks.swap(send, receive)

    def finish(self) -> None:
        if self._wait is not None:
            self._wait()
            self._above.copy_(self._in[0])
            self._below.copy_(self._in[1])

    def fill(self) -> None:
        self.start()
        self.finish()

    def fold(self) -> None:
        """Add what was scattered to the upper ghost plane to the plane that it stands for."""
        if self.ranks.size > 1:
            self._out[0].copy_(self._above)
            wait = self.ranks.swap([(self._out[0], self._next)], [(self._in[0], self._previous)])
            wait()
            self._first.add_(self._in[0])
