"""What all layers share on an edge: spline weights and harmonics going in, and dE/d(vector) coming out.

An edge's record is [B_n, dB_n/dr, Y_lm for l > 0]. Its adjoint, to which every layer adds, is
[dE/dr, dE/dY_lm for l > 0], once for each share of the backward convolution.
Both kernels give a lane to each edge.
"""

from collections.abc import Iterator
from typing import Any

import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.assembly import Assembly
from cellsmith.potentials.engine.harmonics import harmonics
from cellsmith.potentials.engine.layout import Graph, Plan, node
from cellsmith.potentials.engine.network import Network, Repulsion
from cellsmith.potentials.engine.radial import Tables


class Record:
    """Reads the record of edge `atom * width + e`, or with `wide` those of a lane each from there on."""

    def __init__(self, k: Trace, records: Pointer, edge: Value, plan: Plan, wide: bool = False) -> None:
        self.records, self.lanes, self.order = records, k.lanes, plan.order
        self.start = (edge & -k.lanes) * plan.fields + (k.lane if wide else edge & (k.lanes - 1))

    def field(self, number: int) -> Value:
        return self.records[self.start + number * self.lanes]

    def spline(self, slope: bool = False) -> list[Value]:
        return [self.field(slope * self.order + n) for n in range(self.order)]

    def harmonics(self, l: int) -> list[Any]:
        return [self.field(2 * self.order + i - 1) if l else 1 for i in range(l * l, (l + 1) ** 2)]


def _edges(
    k: Trace, atom: Value, counts: Pointer, vectors: Pointer, width: Value
) -> Iterator[tuple[Value, Value, Value, list[Value]]]:
    """Yield edges, which of them exist, their lengths and their directions."""
    for edge, exists in span(k, atom * width, counts[atom]):
        vector = [vectors.load(edge + (2 * atom + a) * width, exists) for a in range(3)]
        r = k.where(exists, k.sqrt(sum(v * v for v in vector)), 1.0)  # type: ignore[arg-type]
        yield edge, exists, r, [v / r for v in vector]


@kernel
def _describe_edges(
    k: Trace,
    knots: Pointer,
    records: Pointer,
    adjoints: Pointer,
    pieces: Pointer,
    grids: Pointer,
    nodes: Pointer,
    elements: Pointer,
    counts: Pointer,
    index: Pointer,
    vectors: Pointer,
    width: Value,
    *,
    plan: Plan,
) -> None:
    order = plan.order
    for atom in node(k, nodes):
        for edge, exists, r, direction in _edges(k, atom, counts, vectors, width):
            pair = elements[atom] * plan.elements + elements[index.load(edge, exists)]
            row, first_piece, intervals, density = (grids[4 * pair + i] for i in range(4))
            t = (plan.root - k.sqrt(r.to(torch.float64))) * density  # float32 would blur its fraction
            interval = k.minimum(k.maximum(k.floor(t), 0.0), intervals - 1)
            s, piece = (t - interval).to(r.dtype), (first_piece + interval).to(torch.int32) * (1 + order**2)
            knots[edge] = row.to(torch.int32) + pieces[piece].to(torch.int32)
            values, slopes = [], []
            for n in range(order):
                value: Any = 0.0
                slope: Any = 0.0
                for power in reversed(range(order)):
                    value, slope = value * s + pieces[piece + (1 + n * order + power)], slope * s + value
                values.append(value)
                slopes.append(slope * (-0.5 * density.to(r.dtype) / k.sqrt(r)))
            start = Record(k, records, edge.start, plan, wide=True).start  # type: ignore[arg-type]
            for number, field in enumerate(values + slopes + harmonics(plan.degree, *direction)[0][1:]):
                records[start + number * k.lanes] = field
        for item in k.range(0, counts[atom] * plan.adjoints, k.lanes):
            adjoints[atom * width * plan.adjoints + item + k.lane] = 0


def _repulsion(k: Trace, r: Value, pair: list[Value], zbl: Repulsion) -> tuple[Value, Value]:
    """The screened Coulomb energy of an edge, and its slope."""
    (strength, screening, reach), p = pair, zbl.power
    decays = [w * k.exp(-rate * r / screening) for w, rate in zip(zbl.weights, zbl.rates, strict=True)]
    core = strength / r * sum(decays)
    core_slope = -core / r - strength / (r * screening) * sum(map(Value.__mul__, decays, zbl.rates))
    x = k.minimum(r / reach, 1.0)
    envelope = 1 - x**p * (1 + p * (1 - x) + p * (p + 1) / 2 * (1 - x) ** 2)
    envelope_slope = -p * (p + 1) * (p + 2) / 2 * x**p * (1 - x) ** 2 / r
    return core * envelope, core_slope * envelope + core * envelope_slope


@kernel
def _close_edges(
    k: Trace,
    gradients: Pointer,
    energies: Pointer,
    readout: Pointer,
    offsets: Pointer,
    adjoints: Pointer,
    pairs: Pointer,
    nodes: Pointer,
    elements: Pointer,
    counts: Pointer,
    index: Pointer,
    vectors: Pointer,
    width: Value,
    *,
    plan: Plan,
) -> None:
    for atom in node(k, nodes):
        repulsion = k.variable(0, torch.float64, wide=True)
        for edge, exists, r, direction in _edges(k, atom, counts, vectors, width):
            first = k.lane * plan.adjoints + edge.start * plan.adjoints
            slopes_by = [k.variable(0, adjoints.dtype, wide=True) for _ in range((plan.degree + 1) ** 2)]
            for share in k.range(0, plan.adjoints, plan.adjoint):
                for i, total in enumerate(slopes_by):
                    total += adjoints.load(first + share + i, exists)
            radial, *angular = slopes_by
            if plan.repulsion is not None:
                pair = elements[atom] * plan.elements + elements[index.load(edge, exists)]
                energy, slope = _repulsion(k, r, [pairs[3 * pair + i] for i in range(3)], plan.repulsion)
                repulsion += k.where(exists, energy, 0.0)
                radial = radial + slope
            slopes = harmonics(plan.degree, *direction)[1][1:]
            turn = [sum(g * s[a] for g, s in zip(angular, slopes, strict=True)) / r for a in range(3)]
            along = radial - sum(t * n for t, n in zip(turn, direction, strict=True))
            for a in range(3):
                gradients.store(edge + (2 * atom + a) * width, turn[a] + along * direction[a], exists)
        energies[atom] = offsets[elements[atom]] + readout[atom * k.lanes] + k.sum(repulsion)


class Edges:
    def __init__(self, device: Device, network: Network, degree: int, tables: Tables, shares: int) -> None:
        adjoint = blocks((degree + 1) ** 2, 16) * 16
        self.tables, order, count = tables, tables.order, len(network.numbers)
        self.plan = Plan(
            root=network.cutoff**0.5,
            order=order,
            degree=degree,
            fields=2 * order + (degree + 1) ** 2 - 1,
            adjoint=adjoint,
            adjoints=shares * adjoint,
            elements=count,
            repulsion=network.repulsion,
        )
        self.pairs = device.tensor(network.repulsion.pairs if network.repulsion else [0.0])
        bias = torch.zeros(1, 1) if network.energy.bias is None else network.energy.bias
        self.offsets = device.tensor(bias[:, 0].expand(count), torch.float64)

    def _lists(self, graph: Graph) -> tuple:
        n = graph.neighbours
        return graph.nodes, graph.elements, n.counts, n.index, n.vectors, n.width

    def describe(self, graph: Graph) -> None:
        out, tables = (graph.knots, graph.records, graph.adjoints), (self.tables.pieces, self.tables.grids)
        _describe_edges(graph.atoms, *out, *tables, *self._lists(graph), plan=self.plan)

    def close(self, graph: Graph, readout: torch.Tensor, assembly: Assembly) -> None:
        args = (assembly.gradients, assembly.energies, readout, self.offsets, graph.adjoints, self.pairs)
        _close_edges(graph.atoms, *args, *self._lists(graph), plan=self.plan)
