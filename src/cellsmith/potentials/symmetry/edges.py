"""The edges that differ: of each representative, one from each orbit under the point group H of its site.

A sum over all edges of an atom is the mean over H of the rotated sum over these, each weighted by the size of
its orbit. The edge that is kept reaches furthest along a fixed direction. Where that is nearly a tie, the
atom keeps all of its edges.
"""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import array, dot
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.potentials.batch import COINCIDENT
from cellsmith.potentials.neighbours import EdgeLists, Neighbours
from cellsmith.potentials.symmetry.orbits import Orbits

DIRECTION = (0.2873, 0.5219, 0.8032)  # far from the axes and mirrors of a cell in a usual setting
TIE = 3e-4  # A; far above the tolerance of the search
DISTINCT_EDGE_ITEMS = 6  # a partner, an image, a vector and a weight


class _Kept(NamedTuple, Generic[Array]):
    counts: Array
    partners: Array
    vectors: Array
    weights: Array


@kernel
def _keep_distinct(
    k: Trace, kept: _Kept[Pointer], edges: EdgeLists[Pointer, Value], orbits: Orbits[Pointer]
) -> None:
    atom = k.program
    dtype = kept.vectors.dtype

    def append(edge: Value, keep: Value, weight: Number) -> None:
        place = atom * edges.width + count
        k.compress(kept.partners, place, orbits.originals.load(edges.partners.load(edge, keep), keep), keep)
        k.compress(kept.weights, place, k.convert(weight, dtype, True), keep)
        for axis, item in enumerate(edges.vector(atom, edge, keep)):
            k.compress(kept.vectors, edges.component(atom, place, axis), item, keep)
        count.set(count + k.sum(keep.to(torch.int32)))

    with k.when(orbits.is_computed[atom]):
        site_order = orbits.site_orders[atom]
        count = k.variable(0, torch.int64)
        ties = k.variable(0, torch.int32, wide=True)
        with k.when(site_order > 1):
            for edge, exists in edges.of(k, atom):
                vector = array(edges.vector(atom, edge, exists))
                fixing = k.variable(0, dtype, wide=True)  # the operations that leave the edge where it is
                lead = k.variable(1, dtype, wide=True)  # over the rest of its orbit
                for rotation in orbits.coset(k, atom, dtype):
                    change = vector - vector @ rotation
                    stays = change @ change < (COINCIDENT / 2) ** 2
                    fixing += stays
                    lead.set(k.where(stays, lead, k.minimum(lead, dot(change, DIRECTION))))
                ties += exists & (abs(lead) < TIE)
                append(edge, exists & (lead > 0), site_order.to(dtype) / fixing)
        with k.when((site_order == 1) | (k.sum(ties) > 0)):
            count.set(0)
            k.barrier()
            for edge, exists in edges.of(k, atom):
                append(edge, exists, 1)
        kept.counts[atom] = count


class DistinctEdges:
    """A call fills `edges` and their `weights`. In a structure without symmetry they are all of its edges.

    An edge's partner is the original of its atom, so pure translations need no features of their own.
    """

    def __init__(self, neighbours: Neighbours, orbits: Orbits[Tensor], weights: Tensor) -> None:
        every = neighbours.edges
        counts, partners, vectors = map(torch.zeros_like, (every.counts, every.partners, every.vectors))
        self.edges = every._replace(counts=counts, partners=partners, vectors=vectors)
        kept = _Kept(counts, partners, vectors, weights)
        self._keep = _keep_distinct.bind(len(counts), kept, every, orbits, threaded=None)

    def __call__(self) -> None:
        self._keep()
