"""A periodic grid, and this rank's slab of it along x. Node i is the low corner of voxel i.

A field is a contiguous tensor [..., planes, (ny,) nz]. Plane indices wrap around. One rank stores just its nx
planes, and is its own neighbour. With more ranks, two ghost planes follow a rank's own: the next rank's
first, then the previous rank's last, so that the same wrapped index finds them. Kernels call the last axis z.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.kernels.launch import blocks
from cellsmith.core.ranks import Ranks
from cellsmith.voxels.solver import pointwise

Launch = Callable[[], object]
ALONE = Ranks()
GATHERED_NODES = 40_000  # a coarse grid this small costs less to repeat on every rank than to exchange
THREADED_NODES = 8_000  # below this, waking threads costs more than it saves
HUGE_ITEMS = 1 << 20  # from here NumPy allocates, which asks for huge pages and so faults far less often
GPU_LANES = 32  # of a stencil
GPU_TILE = 16  # the longest edge across the lanes
GPU_WARPS = 4_096  # tiles shrink until a launch has this many: a program walks its rows in turn
_stagger = itertools.cycle(range(0, 4096, 448))


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]  # of the whole cell
    spacing: tuple[float, ...]  # in units of the finest grid's shortest voxel edge
    device: Device
    ranks: Ranks
    cuts: tuple[int, ...]  # rank r owns the planes from cuts[r] up to cuts[r + 1]

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        device: Device,
        spacing: Sequence[float] | None = None,
        ranks: Ranks = ALONE,
    ) -> "Grid":
        spacing = spacing or [1.0] * len(shape)
        edges = tuple(float(h) / min(spacing) for h in spacing)
        return cls(tuple(int(n) for n in shape), edges, device, ranks, _cut(int(shape[0]), ranks.size))

    @property
    def dimension(self) -> int:
        return len(self.shape)

    @property
    def voxels(self) -> int:
        """In the whole cell."""
        return math.prod(self.shape)

    @property
    def slab(self) -> slice:
        """This rank's planes of the whole cell."""
        return slice(self.cuts[self.ranks.rank], self.cuts[self.ranks.rank + 1])

    @property
    def owned(self) -> int:
        return self.slab.stop - self.slab.start

    @property
    def stored(self) -> tuple[int, ...]:
        """The shape of a field, with ghost planes."""
        return (self.owned + 2 * (self.ranks.size > 1), *self.shape[1:])

    @property
    def extents(self) -> tuple[int, int, int]:
        """The stored shape as kernels see it: in 2D the middle axis has length 1."""
        return self.stored[0], math.prod(self.shape[1:-1]), self.shape[-1]

    @property
    def size(self) -> int:
        return math.prod(self.stored)

    @property
    def lanes(self) -> int:
        """Of a stencil kernel."""
        return GPU_LANES if self.device.triton else self.device.lanes

    @property
    def plane_programs(self) -> int:
        """The programs that share a plane, in a kernel that has no tiles."""
        return self.extents[1] if self.device.triton else 1

    def field(self, *leading: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Zeros. Fields start on different cache sets, or those of a power-of-two grid evict each other."""
        items = math.prod(leading) * self.size
        dtype = dtype or self.device.dtype
        if self.device.where.type == "cuda":
            return self.device.zeros(*leading, *self.stored, dtype=dtype)
        if items < HUGE_ITEMS:
            memory = self.device.zeros(items + 4096 // dtype.itemsize, dtype=dtype)
        else:
            memory = torch.from_numpy(np.zeros(items * dtype.itemsize + 4096, np.uint8)).view(dtype)
        first = (next(_stagger) - memory.data_ptr()) % 4096 // dtype.itemsize
        return memory[first : first + items].view(*leading, *self.stored)

    def own(self, field: torch.Tensor) -> torch.Tensor:
        """A view without the ghost planes."""
        return field.narrow(-self.dimension, 0, self.owned)

    def options(self, slots: int = 1) -> dict:
        """Launch options for a stencil kernel over `slots` fields."""
        return {"lanes": self.lanes, "threaded": slots * self.size >= THREADED_NODES}

    def pointwise_options(self, slots: int = 1) -> dict:
        return self.options(slots) | {"lanes": pointwise.lanes(self.device)}

    def tiles(self, first: int, last: int, slots: int = 1) -> torch.Tensor:
        """Boxes [x0, x1, y0, y1, z0, z1] that cover the planes from `first` up to `last`, one for a program.

        The operator repeats one layer of elements below a box, so boxes are as large as the workers allow.
        """
        _, ny, nz = self.extents
        edges = (
            self._gpu_edges(last - first, slots)
            if self.device.triton
            else self._cpu_edges(last - first, slots)
        )
        cuts = [_even_cuts(first, last, edges[0]), _even_cuts(0, ny, edges[1]), np.r_[0 : nz : edges[2], nz]]
        places = np.indices([len(along) - 1 for along in cuts]).reshape(3, -1)
        bounds = [along[place + side] for along, place in zip(cuts, places, strict=True) for side in (0, 1)]
        return self.device.tensor(np.column_stack(bounds), torch.int32)

    def _cpu_edges(self, planes: int, slots: int) -> list[int]:
        _, ny, nz = self.extents
        edges = [32, 64, nz]
        wanted = 1 if torch.get_num_threads() == 1 else 4 * torch.get_num_threads()
        while slots * blocks(planes, edges[0]) * blocks(ny, edges[1]) < wanted and edges[0] > 8:
            edges[1 if edges[1] > 2 * edges[0] else 0] //= 2
        return edges

    def _gpu_edges(self, planes: int, slots: int) -> list[int]:
        """A box is one run of lanes deep."""
        _, ny, nz = self.extents
        edges = [GPU_TILE, GPU_TILE, self.lanes]
        warps = slots * blocks(nz, self.lanes) * self.lanes // self.device.lanes  # of a column of boxes
        while warps * blocks(planes, edges[0]) * blocks(ny, edges[1]) < GPU_WARPS and edges[1] > 1:
            edges[1 if edges[1] > edges[0] else 0] //= 2
        return edges

    def coarser(self) -> "Grid":
        """The grid with the shortest edges about doubled. It is gathered, whole on every rank, once small."""
        finest = min(h for n, h in zip(self.shape, self.spacing, strict=True) if n > 1)
        halved = [h < 1.45 * finest for h in self.spacing]
        shape = tuple(blocks(n, 2) if half else n for n, half in zip(self.shape, halved, strict=True))
        spacing = tuple(h * n / m for h, n, m in zip(self.spacing, self.shape, shape, strict=True))
        step = 2 if shape[0] < self.shape[0] else 1
        if math.prod(shape) <= GATHERED_NODES or any(cut % step for cut in self.cuts[:-1]):
            return Grid(shape, spacing, self.device, ALONE, (0, shape[0]))
        return replace(self, shape=shape, spacing=spacing, cuts=tuple(blocks(cut, step) for cut in self.cuts))

    def halo(self, field: torch.Tensor) -> "Halo":
        return Halo(self, field)


def _even_cuts(first: int, last: int, longest: int) -> np.ndarray:
    count = blocks(last - first, longest)
    return first + (last - first) * np.arange(count + 1) // count


def _cut(planes: int, parts: int) -> tuple[int, ...]:
    """Cut at multiples of the largest power of two that keeps the balance, so coarse grids share cuts."""
    if planes < parts:
        raise InputError(f"a grid with {planes} planes along x cannot be split among {parts} ranks")
    unit = 1
    for trial in (2**power for power in range(1, planes.bit_length())):
        units = blocks(planes, trial)
        thickest = blocks(units, parts) * trial
        if units >= parts and thickest <= max(1.1 * planes / parts, blocks(planes, parts) + 1):
            unit = trial
    units = blocks(planes, unit)
    return tuple(min(units * part // parts * unit, planes) for part in range(parts + 1))


class Halo:
    """Keeps one field's ghost planes. On one rank there are none, and every call returns at once."""

    def __init__(self, grid: Grid, field: torch.Tensor) -> None:
        self.ranks = ranks = grid.ranks
        self._wait: Launch | None = None
        if ranks.size > 1:
            planes = field.unbind(-grid.dimension)
            self._first, self._last, self._above, self._below = (planes[i] for i in (0, -3, -2, -1))
            self._next, self._previous = (ranks.rank + 1) % ranks.size, (ranks.rank - 1) % ranks.size
            self._out, self._in = field.new_empty(2, 2, *self._first.shape)

    def start(self) -> None:
        """Send the boundary planes. Work that reads no ghost plane may run until `finish`."""
        if self.ranks.size > 1:
            torch.stack([self._first, self._last], out=self._out)
            send = [(self._out[0], self._previous), (self._out[1], self._next)]
            self._wait = self.ranks.swap(send, [(self._in[0], self._next), (self._in[1], self._previous)])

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
            self.ranks.swap([(self._out[0], self._next)], [(self._in[0], self._previous)])()
            self._first.add_(self._in[0])
