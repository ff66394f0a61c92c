"""The tensor-product convolution, fused with the radial spline and the sum over neighbours.

    out_i[path, m3, c] = sum_j w[path, c](r_ij) sum_{m1, m2} C[m1, m2, m3] x_j[m1, c] Y_m2(r_j - r_i)

Lanes are channels. Forward, a program owns a receiver and keeps its sums in registers. Backward it owns a
sender, whose own list holds the same edges reversed, with Y_l(-v) = (-1)^l Y_l(v). Nothing of size
edges x channels is stored. A table row is [source irrep, block of channels, path, lane].
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.matrices import dot
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value, Variable
from cellsmith.potentials.engine import shares
from cellsmith.potentials.engine.edges import EdgeRecord
from cellsmith.potentials.engine.layout import Layout, Plan, combine
from cellsmith.potentials.engine.network import Convolution, Irrep
from cellsmith.potentials.engine.radial import Radial
from cellsmith.potentials.engine.stage import Backward, Call, EdgePlan, Graph, Workspace
from cellsmith.potentials.neighbours import EdgeLists

GPU_SUMS = 40  # that a warp keeps in registers. On an H200, 16 is 7% slower and 64 no faster
CPU_SUM_BYTES = 6  # times the lanes, over an item's size: the sums that leave a quarter of the registers free
# Tables by the pair of elements outgrow a CPU's caches. It asks for the rows of an edge so far ahead.
FORWARD_LOOKAHEAD = 4
BACKWARD_LOOKAHEAD = 1
ZERO_COUPLING = 1e-7  # a smaller coefficient is the rounding of a file's float32


class Coupling(NamedTuple):
    m1: int
    m2: int
    m3: int
    coefficient: float


class Route(NamedTuple):
    """A path, laid out."""

    degree: int
    couplings: list[Coupling]
    targets: tuple[int, ...]  # where each m3 starts in an output row
    column: int  # in its block of a table row


class SourceIrrep(NamedTuple):
    rows: tuple[int, ...]
    width: int
    table: int  # its first column there
    routes: list[Route]


@dataclass(frozen=True, eq=False)
class ConvolutionPlan(Plan):
    sources: list[SourceIrrep]
    columns: int  # of the table
    size_in: int
    size_out: int
    degree: int
    propagates: bool  # false in the first layer, whose input depends on no position


class Sweep(NamedTuple):
    """A kind of share: one pass over an atom's edges, for some paths and some blocks of their source."""

    source: SourceIrrep
    routes: list[Route]
    blocks: int = 1

    def count(self, lanes: int) -> int:
        """Of such shares, which cover the source's channels."""
        return self.source.width // (self.blocks * lanes)


def _sums(routes: list[Route]) -> int:
    return sum(len(route.targets) for route in routes)


def _passes(routes: list[Route], accumulators: int) -> list[list[Route]]:
    """Split the paths of a source, so that each pass over the edges has its sums in registers."""
    passes: list[list[Route]] = [[]]
    for route in sorted(routes):
        if passes[-1] and _sums([*passes[-1], route]) > accumulators:
            passes.append([])
        passes[-1].append(route)
    return passes


def _by_degree(sources: list[SourceIrrep]) -> Iterator[Sweep]:
    """A CPU has registers for the harmonics of one degree. With all at once, it is a tenth slower."""
    for source in sources:
        for degree in sorted({route.degree for route in source.routes}):
            yield Sweep(source, [route for route in source.routes if route.degree == degree])


def _forward_sweeps(sources: list[SourceIrrep], lanes: int, triton: bool, dtype: torch.dtype) -> list[Sweep]:
    """On a CPU, paths with few sums take several blocks at once, which share the loads of an edge."""
    if triton:
        return [Sweep(source, routes) for source in sources for routes in _passes(source.routes, GPU_SUMS)]
    accumulators = CPU_SUM_BYTES * lanes // dtype.itemsize
    sweeps = []
    for whole in _by_degree(sources):
        count = whole.count(lanes)
        for routes in _passes(whole.routes, accumulators):
            fitting = [n for n in range(1, accumulators // _sums(routes) + 1) if count % n == 0]
            sweeps.append(Sweep(whole.source, routes, max(fitting, default=1)))
    return sweeps


def _backward_sweeps(sources: list[SourceIrrep], triton: bool) -> list[Sweep]:
    return [Sweep(source, source.routes) for source in sources] if triton else list(_by_degree(sources))


def _rows_ahead(
    k: Trace,
    graph: Graph[Pointer],
    edges: EdgeLists[Pointer, Value],
    atom: Value,
    edge: Value,
    plan: EdgePlan,
) -> list[Value]:
    """The table rows to ask for: those of this edge, or of the atom's last if it has no such one."""
    if k.triton or not plan.has_many_tables:
        return []
    last = atom * edges.width + edges.counts[atom] - 1
    knot = graph.knots[k.minimum(edge, last)]
    return [knot + n for n in range(plan.order)]


def _send(route: Route, w: Value, x: list[Value], y: list[Number], sums: list[Variable]) -> None:
    """Add one edge's message. The weight multiplies the input or the output, whichever is narrower."""
    early = len(x) <= len(sums)
    if early:
        x = [w * item for item in x]
    for target, total in enumerate(sums):
        value: Number = total.get() if early else 0
        for m1, m2, m3, c in route.couplings:
            if m3 == target:
                term = (abs(c) * x[m1]) * y[m2]
                value = value + term if c > 0 else value - term
        total.set(value if early else total + w * value)


@kernel
def _convolve(
    k: Trace,
    out: Pointer,
    features: Pointer,
    table: Pointer,
    graph: Graph[Pointer],
    edges: EdgeLists[Pointer, Value],
    *,
    plan: ConvolutionPlan,
    edge_plan: EdgePlan,
) -> None:
    def receive(atom: Value, sweep: Sweep, first: Value) -> None:
        """From the channel `first` on."""
        source = sweep.source
        blocks = range(0, sweep.blocks * k.lanes, k.lanes)
        sums = {
            (block, route.column): [k.variable(0, out.dtype, wide=True) for _ in route.targets]
            for block, route in product(blocks, sweep.routes)
        }
        for edge in edges.each(k, atom):
            record = EdgeRecord(k, graph.records, edge, edge_plan)
            spline = record.spline()
            sender = edges.partners[edge] * plan.size_in + first + k.lane
            knot = graph.knots[edge] * plan.columns + first * len(source.routes) + k.lane
            ahead = _rows_ahead(k, graph, edges, atom, edge + FORWARD_LOOKAHEAD, edge_plan)
            for block in blocks:
                x = [features[sender + (block + row)] for row in source.rows]
                for route in sweep.routes:
                    column = source.table + block * len(source.routes) + route.column
                    rows = [table[knot + (n * plan.columns + column)] for n in range(len(spline))]
                    for row in ahead:
                        table.prefetch(row * plan.columns + first * len(source.routes) + column)
                    _send(
                        route, dot(spline, rows), x, record.harmonics(route.degree), sums[block, route.column]
                    )
        for block, route in product(blocks, sweep.routes):
            for target, total in zip(route.targets, sums[block, route.column], strict=True):
                out[atom * plan.size_out + first + k.lane + (block + target)] = total

    sweeps = _forward_sweeps(plan.sources, k.lanes, k.triton, out.dtype)
    counts = [sweep.count(k.lanes) for sweep in sweeps]
    for atom in shares.own_atom(k, graph.nodes, counts):
        for kind, number in shares.own_shares(k, counts):
            receive(atom, sweeps[kind], number * (sweeps[kind].blocks * k.lanes))


def _pull(route: Route, g: list[Value], y: list[Number], wx: list[Value], dy: list[Variable]) -> list[Number]:
    """Add an edge's dE/dY, and return sum_{m2, m3} C Y g for each m1."""
    terms = defaultdict(list)
    for m1, m2, m3, c in route.couplings:
        terms[m1, m2].append((c * (-1) ** route.degree, g[m3]))
    pulled: list[Number] = [0] * len(wx)
    for (m1, m2), own in terms.items():
        p = combine(own)
        pulled[m1] = pulled[m1] + p * y[m2]
        if route.degree:
            dy[m2] += p * wx[m1]
    return pulled


class _ReverseEdge(NamedTuple):
    number: Value
    knot: Value  # where its rows start in the table
    receiver: Value  # where that atom's row starts in dy
    sums: list[Variable]  # its dE/dr and dE/dY, with a channel in each lane
    ahead: list[Value]  # the table rows to ask for


@dataclass(frozen=True)
class _Sender:
    """The mathematics of the backward pass for one atom. The two schedules below put it in their order."""

    k: Trace
    flow: Backward[Pointer]
    table: Pointer
    graph: Graph[Pointer]
    edges: EdgeLists[Pointer, Value]
    plan: ConvolutionPlan
    edge_plan: EdgePlan
    atom: Value

    def places(self, source: SourceIrrep, block: Value) -> list[Value]:
        """Of each m of a block of channels, in x and dx."""
        return [self.atom * self.plan.size_in + block + self.k.lane + row for row in source.rows]

    def each_edge(self) -> Iterator[_ReverseEdge]:
        plan = self.plan
        for edge in self.edges.each(self.k, self.atom):
            knot = self.graph.knots[edge] * plan.columns
            receiver = self.edges.partners[edge] * plan.size_out
            sums = [self.k.variable(0, self.flow.dx.dtype, wide=True) for _ in range((plan.degree + 1) ** 2)]
            following = edge + BACKWARD_LOOKAHEAD
            ahead = _rows_ahead(self.k, self.graph, self.edges, self.atom, following, self.edge_plan)
            yield _ReverseEdge(edge, knot, receiver, sums, ahead)

    def pull(
        self, edge: _ReverseEdge, sweep: Sweep, block: Value, x: list[Value], dx: Sequence[Number]
    ) -> Sequence[Number]:
        """Add a block's dE/dr and dE/dY to the edge's sums, and return `dx` plus its dE/dx."""
        lane = self.k.lane
        source = sweep.source
        record = EdgeRecord(self.k, self.graph.records, edge.number, self.edge_plan)
        spline = record.spline()
        slopes = record.slopes()
        by_length: Number = 0
        for route in sweep.routes:
            l = route.degree
            column = block * len(source.routes) + (source.table + route.column)
            rows = [self.table[edge.knot + column + lane + n * self.plan.columns] for n in range(len(spline))]
            for row in edge.ahead:
                self.table.prefetch(row * self.plan.columns + column)
            w = dot(spline, rows)
            g = [self.flow.dy[edge.receiver + block + lane + target] for target in route.targets]
            pulled = _pull(route, g, record.harmonics(l), [w * v for v in x], edge.sums[l * l : (l + 1) ** 2])
            by_length = by_length + dot(slopes, rows) * dot(pulled, x)
            dx = [total + w * p for total, p in zip(dx, pulled, strict=True)]
        edge.sums[0] += by_length
        return dx

    def add_to_adjoint(self, edge: _ReverseEdge, share: Value | int) -> None:
        """Add up the channels of the edge's sums. The lanes beyond them may only spill into padding."""
        k = self.k
        adjoints = self.graph.adjoints
        start = edge.number * self.edge_plan.adjoints + share * self.edge_plan.adjoint
        lacks_harmonics = self.plan.degree < self.edge_plan.degree  # that another layer has
        for first in range(0, len(edge.sums), k.lanes):
            at = start + first + k.lane
            overhangs = k.lanes > self.edge_plan.adjoint - first
            mask = k.lane < len(edge.sums) - first if overhangs or lacks_harmonics else None
            total = k.lane_sums(list(edge.sums[first : first + k.lanes]))
            adjoints.store(at, adjoints.load(at, mask) + total, mask)


def _block_by_block(sender: _Sender, sweeps: list[Sweep]) -> None:
    """For a GPU. A block stays in registers through all edges, and has an adjoint of its own on each."""
    k = sender.k
    flow = sender.flow
    counts = [sweep.count(k.lanes) for sweep in sweeps]
    for kind, number in shares.own_shares(k, counts):
        sweep = sweeps[kind]
        block = number * k.lanes
        places = sender.places(sweep.source, block)
        x = [flow.x[place] for place in places]
        totals = [k.variable(0, flow.dx.dtype, wide=True) for _ in x]
        share = sum(counts[:kind]) + number
        for edge in sender.each_edge():
            dx = sender.pull(edge, sweep, block, x, totals)
            if sender.plan.propagates:
                for total, value in zip(totals, dx, strict=True):
                    total.set(value)
            sender.add_to_adjoint(edge, share)
        if sender.plan.propagates:
            for place, total in zip(places, totals, strict=True):
                flow.dx[place] = total


def _edge_by_edge(sender: _Sender, sweeps: list[Sweep]) -> None:
    """For a CPU. An edge's sums stay in registers through all blocks, and dx stays in the cache."""
    k = sender.k
    flow = sender.flow
    plan = sender.plan
    if plan.propagates:
        for item in k.range(0, plan.size_in, k.lanes):
            flow.dx[sender.atom * plan.size_in + item + k.lane] = 0
    for edge in sender.each_edge():
        for kind, number in shares.own_shares(k, [sweep.count(k.lanes) for sweep in sweeps]):
            sweep = sweeps[kind]
            block = number * k.lanes
            places = sender.places(sweep.source, block)
            x = [flow.x[place] for place in places]
            so_far: list[Number] = [flow.dx[place] if plan.propagates else 0 for place in places]
            dx = sender.pull(edge, sweep, block, x, so_far)
            if plan.propagates:
                for place, value in zip(places, dx, strict=True):
                    flow.dx[place] = value
        sender.add_to_adjoint(edge, 0)


@kernel
def _convolve_back(
    k: Trace,
    flow: Backward[Pointer],
    table: Pointer,
    graph: Graph[Pointer],
    edges: EdgeLists[Pointer, Value],
    *,
    plan: ConvolutionPlan,
    edge_plan: EdgePlan,
) -> None:
    schedule = _block_by_block if k.triton else _edge_by_edge
    sweeps = _backward_sweeps(plan.sources, k.triton)
    for atom in shares.own_atom(k, graph.nodes, [sweep.count(k.lanes) for sweep in sweeps]):
        schedule(_Sender(k, flow, table, graph, edges, plan, edge_plan, atom), sweeps)


def _couplings(coupling: Tensor) -> tuple[list[Coupling], float]:
    """The non-zero coefficients in units of the commonest one, which then needs no product, and that unit."""
    present = coupling.abs() > ZERO_COUPLING
    values = coupling[present].tolist()
    ((unit, _),) = Counter(round(abs(c), 14) for c in values).most_common(1)
    entries = zip(present.nonzero().tolist(), values, strict=True)
    return [Coupling(m1, m2, m3, round(c / unit, 12)) for (m1, m2, m3), c in entries], unit


def _routes(
    layer: Convolution, irrep: Irrep, width: int, gives: Layout, lanes: int
) -> tuple[list[Route], Tensor]:
    """The paths from one irrep, and the radial network's last layer with their columns in a table's order."""
    weights = layer.last.split([path.channels for path in layer.paths], dim=1)
    routes: list[Route] = []
    columns = []
    for i, path in enumerate(layer.paths):
        if path.source != irrep:
            continue
        couplings, unit = _couplings(path.coupling)
        run = [other.target for other in layer.paths[:i]].count(path.target)
        routes.append(Route(path.degree, couplings, gives.components(path.target, run), len(routes) * lanes))
        padded = torch.nn.functional.pad(unit * weights[i], (0, width - path.channels))
        columns.append(padded.unflatten(1, (-1, lanes)))
    return routes, torch.stack(columns, dim=2).flatten(1)


class FusedConvolution:
    def __init__(self, layer: Convolution, takes: Layout, gives: Layout, device: Device) -> None:
        lanes = device.lanes
        sources = []
        parts: list[Tensor] = []
        for irrep, width in takes.width.items():
            routes, columns = _routes(layer, irrep, width, gives, lanes)
            first_column = sum(part.shape[1] for part in parts)
            sources.append(SourceIrrep(takes.components(irrep), width, first_column, routes))
            parts.append(columns)
        self.radial = Radial(layer.hidden, torch.cat(parts, dim=1))
        self.degree = max(path.degree for path in layer.paths)
        self.plan = ConvolutionPlan(
            sources=sources,
            columns=self.radial.last.shape[1],
            size_in=takes.size,
            size_out=gives.size,
            degree=self.degree,
            propagates=bool(layer.input.terms),
        )
        forward = _forward_sweeps(sources, lanes, device.triton, device.dtype)
        backward = _backward_sweeps(sources, device.triton)
        self._forward_shares = shares.programs([sweep.count(lanes) for sweep in forward], device.triton)
        self.adjoint_shares = shares.programs([sweep.count(lanes) for sweep in backward], device.triton)

    def forward(self, workspace: Workspace, y: Tensor, x: Tensor) -> Call:
        return workspace.bind_on_edges(
            _convolve, y, x, workspace.tables[self.radial], shares=self._forward_shares, plan=self.plan
        )

    def backward(self, workspace: Workspace, dx: Tensor, x: Tensor, dy: Tensor) -> Call:
        table = workspace.tables[self.radial]
        return workspace.bind_on_edges(
            _convolve_back, Backward(dx, x, dy), table, shares=self.adjoint_shares, plan=self.plan
        )
