"""The atoms and edges that a network runs on in one force call: all of them, or those that differ."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from cellsmith.potentials.assembly import Assembly
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.engine.layout import Layout
from cellsmith.potentials.engine.network import Irrep
from cellsmith.potentials.engine.rotation import Rotations
from cellsmith.potentials.engine.stage import Buffer, Call
from cellsmith.potentials.neighbours import Neighbours
from cellsmith.potentials.symmetry.assembly import OrbitAssembly
from cellsmith.potentials.symmetry.edges import DistinctEdges
from cellsmith.potentials.symmetry.search import OrbitSearch


class Turn(NamedTuple):
    """A rotation of a buffer's features, in place. It makes up for the atoms or edges that are left out."""

    buffer: Buffer
    layout: Layout
    spreads: bool  # the representatives' features over their orbits; or else it projects them


class EveryAtom:
    def __init__(self, batch: Batch, neighbours: Neighbours) -> None:
        self._batch = batch
        self.edges = neighbours.edges
        self.assembly = Assembly(batch, neighbours)

    def select(self) -> Tensor:
        """Return which atoms are computed."""
        return self._batch.active[self._batch.slot]

    def bind(self, turns: Iterable[Turn], buffers: Mapping[Buffer, Tensor]) -> list[Call]:
        return []


class Representatives:
    """`irreps` are those of all turns, and `weights` the graph's. `mirrors` needs a network with parity."""

    def __init__(
        self, batch: Batch, neighbours: Neighbours, weights: Tensor, irreps: tuple[Irrep, ...], mirrors: bool
    ) -> None:
        self._search = OrbitSearch(batch, neighbours, mirrors)
        self.orbits = orbits = self._search.orbits
        self._distinct = DistinctEdges(neighbours, orbits, weights)
        device = replace(batch.device, dtype=weights.dtype)
        self._rotations = Rotations(device, orbits, neighbours.edges, irreps)
        self.edges = self._distinct.edges
        self.assembly = OrbitAssembly(batch, neighbours, self.edges, orbits)

    def select(self) -> Tensor:
        """Find the symmetry, update the edges, and return which atoms are computed."""
        self._search()
        self._distinct()
        self._rotations()
        return self.orbits.is_computed

    def bind(self, turns: Iterable[Turn], buffers: Mapping[Buffer, Tensor]) -> list[Call]:
        return [self._rotations.bind(buffers[turn.buffer], turn.layout, turn.spreads) for turn in turns]
