"""What all layers share on an edge: spline weights and harmonics going in, and dE/d(vector) coming out.

An edge's record is [B_n, dB_n/dr, Y_lm for l > 0]. Its adjoint, to which every layer adds, is
[dE/dr, dE/dY_lm for l > 0], once for each share of the backward convolution.
B and its slope are weighted by the number of edges that the edge stands for, and so are all sums over edges.
Both kernels give a lane to each edge.
"""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import Array, blocks, kernel
from cellsmith.core.kernels.matrices import dot
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.potentials.assembly import Contribution
from cellsmith.potentials.engine.harmonics import harmonics
from cellsmith.potentials.engine.network import Network, Repulsion, polynomial_envelope
from cellsmith.potentials.engine.radial import Grids
from cellsmith.potentials.engine.stage import Call, EdgePlan, FusedStage, Graph, Workspace, node
from cellsmith.potentials.neighbours import EdgeLists

ADJOINT_STEP = 16  # a share's adjoint is whole registers of any CPU, which then stores it without a mask


def first_lane(edge: Value) -> Value:
    """The first of the consecutive edges that the lanes hold."""
    assert edge.start is not None
    return edge.start


class EdgeRecord:
    """The record of one edge, or those of the consecutive edges that the lanes hold."""

    def __init__(self, k: Trace, records: Pointer, edge: Value, plan: EdgePlan) -> None:
        self.records = records
        self.lanes = k.lanes
        self.order = plan.order
        if edge.wide:
            self.start = (first_lane(edge) & -k.lanes) * plan.fields + k.lane
        else:
            self.start = (edge & -k.lanes) * plan.fields + (edge & (k.lanes - 1))

    def write(self, spline_and_slopes: list[Number], harmonics: list[Number]) -> None:
        for number, field in enumerate(spline_and_slopes + harmonics[1:]):
            self.records[self.start + number * self.lanes] = field

    def _fields(self, first: int, count: int) -> list[Number]:
        return [self.records[self.start + number * self.lanes] for number in range(first, first + count)]

    def spline(self) -> list[Number]:
        return self._fields(0, self.order)

    def slopes(self) -> list[Number]:
        return self._fields(self.order, self.order)

    def harmonics(self, l: int) -> list[Number]:
        return self._fields(2 * self.order + l * l - 1, 2 * l + 1) if l else [1]


def _geometry(
    k: Trace, edges: EdgeLists[Pointer, Value], atom: Value
) -> Iterator[tuple[Value, Value, Value, list[Value]]]:
    """Yield edges, which of them exist, their lengths and their directions."""
    for edge, exists in edges.of(k, atom):
        vector = edges.vector(atom, edge, exists)
        r = k.where(exists, k.sqrt(dot(vector, vector)), 1.0)
        yield edge, exists, r, [v / r for v in vector]


def _pair(graph: Graph[Pointer], atom: Value, partner: Value, plan: EdgePlan) -> Value:
    return graph.elements[atom] * plan.elements + graph.elements[partner]


def _b_splines(
    k: Trace, grids: Grids[Pointer], pair: Value, r: Value, plan: EdgePlan
) -> tuple[Value, list[Number], list[Number]]:
    """The first table row that a distance reads, the weights of the rows from there, and their slopes."""
    order = plan.order
    row = grids.first_rows[pair]
    density = grids.densities[pair]
    t = (plan.root - k.sqrt(r.to(torch.float64))) * density  # float32 would blur its fraction
    interval = k.minimum(k.maximum(k.floor(t), 0.0), grids.intervals[pair] - 1)
    s = (t - interval).to(r.dtype)
    piece = (grids.first_pieces[pair] + interval).to(torch.int32) * (1 + order**2)
    knot = row.to(torch.int32) + grids.pieces[piece].to(torch.int32)
    values = []
    slopes = []
    for n in range(order):
        value: Number = 0.0
        slope: Number = 0.0
        for power in reversed(range(order)):
            slope = slope * s + value
            value = value * s + grids.pieces[piece + (1 + n * order + power)]
        values.append(value)
        slopes.append(slope * (-0.5 * density.to(r.dtype) / k.sqrt(r)))
    return knot, values, list(slopes)


@kernel
def _describe_edges(
    k: Trace,
    graph: Graph[Pointer],
    edges: EdgeLists[Pointer, Value],
    grids: Grids[Pointer],
    *,
    plan: EdgePlan,
) -> None:
    for atom in node(k, graph.nodes):
        for edge, exists, r, direction in _geometry(k, edges, atom):
            pair = _pair(graph, atom, edges.partners.load(edge, exists), plan)
            knot, spline, slopes = _b_splines(k, grids, pair, r, plan)
            graph.knots[edge] = knot
            record = EdgeRecord(k, graph.records, edge, plan)
            weight = graph.weights.load(edge, exists)
            record.write([weight * b for b in spline + slopes], harmonics(plan.degree, direction).values)
        for item in k.range(0, edges.counts[atom] * plan.adjoints, k.lanes):
            graph.adjoints[atom * edges.width * plan.adjoints + item + k.lane] = 0


def _repulsion(k: Trace, r: Value, pair: list[Value], zbl: Repulsion) -> tuple[Value, Value]:
    """The screened Coulomb energy of an edge, and its slope."""
    strength, screening, reach = pair
    p = zbl.power
    decays = [w * k.exp(-rate * r / screening) for w, rate in zip(zbl.weights, zbl.rates, strict=True)]
    core = strength / r * sum(decays)
    core_slope = -core / r - strength / (r * screening) * dot(decays, zbl.rates)
    x = k.minimum(r / reach, 1.0)
    envelope = polynomial_envelope(x, p)
    envelope_slope = -p * (p + 1) * (p + 2) / 2 * x**p * (1 - x) ** 2 / r
    return core * envelope, core_slope * envelope + core * envelope_slope


def _adjoint(k: Trace, adjoints: Pointer, edge: Value, exists: Value, plan: EdgePlan) -> Sequence[Value]:
    """The sum over the shares."""
    first = k.lane * plan.adjoints + first_lane(edge) * plan.adjoints
    totals = [k.variable(0, adjoints.dtype, wide=True) for _ in range((plan.degree + 1) ** 2)]
    for share in k.range(0, plan.adjoints, plan.adjoint):
        for i, total in enumerate(totals):
            total += adjoints.load(first + share + i, exists)
    return totals


class Readout(NamedTuple, Generic[Array]):
    """The parts of an atom's energy."""

    learned: Array  # [atoms, lanes], in the first lane
    offsets: Array  # [elements]
    repulsion: Array  # `Repulsion.pairs`


@kernel
def _close_edges(
    k: Trace,
    term: Contribution[Pointer],
    readout: Readout[Pointer],
    graph: Graph[Pointer],
    edges: EdgeLists[Pointer, Value],
    *,
    plan: EdgePlan,
) -> None:
    for atom in node(k, graph.nodes):
        repulsion = k.variable(0, torch.float64, wide=True)
        for edge, exists, r, direction in _geometry(k, edges, atom):
            radial, *angular = _adjoint(k, graph.adjoints, edge, exists, plan)
            if plan.repulsion is not None:
                pair = _pair(graph, atom, edges.partners.load(edge, exists), plan)
                strength, screening, reach = (readout.repulsion[3 * pair + i] for i in range(3))
                constants = [strength * graph.weights.load(edge, exists), screening, reach]
                energy, slope = _repulsion(k, r, constants, plan.repulsion)
                repulsion += k.where(exists, energy, 0.0)
                radial = radial + slope
            gradients = harmonics(plan.degree, direction).gradients[1:]
            turn: list[Number] = [0, 0, 0]  # in a model of degree 0
            if angular:
                turn = [dot(angular, [gradient[a] for gradient in gradients]) / r for a in range(3)]
            along = radial - dot(turn, direction)
            for a in range(3):
                term.gradients.store(edges.component(atom, edge, a), turn[a] + along * direction[a], exists)
        offset = readout.offsets[graph.elements[atom]]
        term.energies[atom] = offset + readout.learned[atom * k.lanes] + k.sum(repulsion)


class Edges:
    """The first and the last launch of a model."""

    def __init__(self, device: Device, network: Network, stages: list[FusedStage], order: int) -> None:
        count = len(network.numbers)
        degree = max(stage.degree for stage in stages)
        adjoint = blocks((degree + 1) ** 2, ADJOINT_STEP) * ADJOINT_STEP
        self.plan = EdgePlan(
            root=network.cutoff**0.5,
            order=order,
            degree=degree,
            fields=2 * order + (degree + 1) ** 2 - 1,
            adjoint=adjoint,
            adjoints=adjoint * max(stage.adjoint_shares for stage in stages),
            elements=count,
            has_many_tables=network.scales is not None,
            repulsion=network.repulsion,
        )
        self._repulsion = device.tensor(network.repulsion.pairs if network.repulsion else [0.0])
        bias = torch.zeros(1, 1) if network.energy.bias is None else network.energy.bias
        self._offsets = device.tensor(bias[:, 0].expand(count), torch.float64)

    def describe(self, workspace: Workspace) -> Call:
        grids = workspace.tables.grids
        return workspace.bind(_describe_edges, workspace.graph, workspace.edges, grids, plan=self.plan)

    def close(self, workspace: Workspace, learned: Tensor, term: Contribution[Tensor]) -> Call:
        readout = Readout(learned, self._offsets, self._repulsion)
        return workspace.bind(_close_edges, term, readout, workspace.graph, workspace.edges, plan=self.plan)
