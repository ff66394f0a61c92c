"""The tensor-product convolution, fused with the radial spline and the sum over neighbours.

    out_i[path, m3, c] = sum_j w[path, c](r_ij) sum_{m1, m2} C[m1, m2, m3] x_j[m1, c] Y_m2(r_j - r_i)

Lanes are channels. Forward, a program owns a receiver and keeps its sums in registers. Backward it owns a
sender, whose own list holds the same edges reversed, with Y_l(-v) = (-1)^l Y_l(v). Nothing of size
edges x channels is stored. A table row is [source irrep, block of channels, path, lane].
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value, Variable
from cellsmith.potentials.engine import network, shares
from cellsmith.potentials.engine.edges import Record
from cellsmith.potentials.engine.layout import Graph, Layout, Plan, combine

GPU_SUMS = 40  # that a warp keeps in registers
GPU_OVERLAP = 1


class Route(NamedTuple):
    degree: int
    entries: list[tuple[int, int, int, float]]  # m1, m2, m3, C
    targets: tuple[int, ...]  # where each m3 starts in an output row
    column: int  # in its block of a table row


class Source(NamedTuple):
    rows: tuple[int, ...]
    width: int
    table: int
    routes: list[Route]


def _passes(routes: list[Route], accumulators: int) -> list[list[Route]]:
    """Split the paths of a source, so that each pass over the edges has its sums in registers."""
    passes: list[list[Route]] = [[]]
    for route in sorted(routes):
        if passes[-1] and sum(len(r.targets) for r in [*passes[-1], route]) > accumulators:
            passes.append([])
        passes[-1].append(route)
    return passes


def _sweeps(
    sources: list[Source], lanes: int, triton: bool, dtype: torch.dtype
) -> list[tuple[Source, list[list[Route]]]]:
    """The kinds of share of the forward kernel: a source, and the passes that each of its blocks makes."""
    if triton:
        return [(source, [routes]) for source in sources for routes in _passes(source.routes, GPU_SUMS)]
    return [(source, _passes(source.routes, 6 * lanes // dtype.itemsize)) for source in sources]


def _mix(weights: list[Value], rows: list[Value]) -> Any:
    return sum(w * row for w, row in zip(weights, rows, strict=True))


def _send(route: Route, w: Value, x: list[Value], y: list[Any], sums: list[Any]) -> None:
    """Add one edge's message. The weight multiplies the input or the output, whichever is narrower."""
    early = len(x) <= len(sums)
    x = [w * item for item in x] if early else x
    for m3, total in enumerate(sums):
        value = total.get() if early else 0
        for m1, m2, _, c in (entry for entry in route.entries if entry[2] == m3):
            product = (abs(c) * x[m1]) * y[m2]
            value = value + product if c > 0 else value - product
        total.set(value if early else total + w * value)


@kernel
def _convolve(
    k: Trace,
    out: Pointer,
    features: Pointer,
    table: Pointer,
    nodes: Pointer,
    counts: Pointer,
    index: Pointer,
    knots: Pointer,
    records: Pointer,
    width: Value,
    *,
    plan: Plan,
    edges: Plan,
) -> None:
    def sweep(atom: Value, source: Source, routes: list[Route], block: Value) -> None:
        sums = [[k.variable(0, out.dtype, wide=True) for _ in route.targets] for route in routes]
        for edge in k.range(atom * width, atom * width + counts[atom], overlap=GPU_OVERLAP):
            record = Record(k, records, edge, edges)
            x = [features[index[edge] * plan.size_in + block + k.lane + row] for row in source.rows]
            knot = knots[edge] * plan.columns + block * len(source.routes) + k.lane + source.table
            spline = record.spline()
            for route, own in zip(routes, sums, strict=True):
                rows = [table[knot + (n * plan.columns + route.column)] for n in range(edges.order)]
                _send(route, _mix(spline, rows), x, record.harmonics(route.degree), own)
        for route, own in zip(routes, sums, strict=True):
            for target, total in zip(route.targets, own, strict=True):
                out[atom * plan.size_out + block + k.lane + target] = total

    sweeps = _sweeps(plan.sources, k.lanes, k.triton, out.dtype)
    counts_of_blocks = [source.width // k.lanes for source, _ in sweeps]
    for atom in shares.own_atom(k, nodes, counts_of_blocks):
        for kind, number in shares.own_shares(k, counts_of_blocks):
            source, passes = sweeps[kind]
            for routes in passes:
                sweep(atom, source, routes, number * k.lanes)


def _pull(route: Route, g: list[Value], y: list[Any], wx: list[Value], dy: list[Any]) -> list[Any]:
    """Add an edge's dE/dY, and return sum_{m2, m3} C Y g for each m1."""
    terms = defaultdict(list)
    for m1, m2, m3, c in route.entries:
        terms[m1, m2].append((c * (-1) ** route.degree, g[m3]))
    pulled: list[Any] = [0] * len(wx)
    for (m1, m2), own in terms.items():
        p = combine(own)
        pulled[m1] = pulled[m1] + p * y[m2]
        if route.degree:
            dy[m2] += p * wx[m1]
    return pulled


@kernel
def _convolve_back(
    k: Trace,
    dx: Pointer,
    adjoints: Pointer,
    gradient: Pointer,
    features: Pointer,
    table: Pointer,
    nodes: Pointer,
    counts: Pointer,
    index: Pointer,
    knots: Pointer,
    records: Pointer,
    width: Value,
    *,
    plan: Plan,
    edges: Plan,
) -> None:
    def pull_block(edge: Value, source: Source, block: Value, x: list[Value], back: list, sums: list) -> list:
        """Add an edge's dE/dr and dE/dY to `sums`, and return `back` plus its dE/dx."""
        record = Record(k, records, edge, edges)
        spline, slope, stretch = record.spline(), record.spline(slope=True), 0
        for route in source.routes:
            column = block * len(source.routes) + k.lane + (source.table + route.column)
            rows = [table[knot + column + n * plan.columns] for n in range(edges.order)]
            w, l = _mix(spline, rows), route.degree
            g = [gradient[receiver + block + k.lane + target] for target in route.targets]
            pulled = _pull(route, g, record.harmonics(l), [w * v for v in x], sums[l * l : (l + 1) ** 2])
            stretch = stretch + _mix(slope, rows) * _mix(pulled, x)
            back = [b + w * p for b, p in zip(back, pulled, strict=True)]
        sums[0] += stretch
        return back

    def places(atom: Value, source: Source, block: Value) -> list[Value]:
        return [atom * plan.size_in + block + k.lane + row for row in source.rows]

    def new_sums() -> list[Variable]:
        return [k.variable(0, dx.dtype, wide=True) for _ in range((plan.degree + 1) ** 2)]

    def add_to_adjoint(start: Value, sums: list) -> None:
        for first in range(0, len(sums), k.lanes):
            at = start + first + k.lane
            mask = k.lane < len(sums) - first if k.lanes > edges.adjoint - first else None
            total = k.lane_sums(sums[first : first + k.lanes])
            adjoints.store(at, adjoints.load(at, mask) + total, mask)

    counts_of_blocks = [source.width // k.lanes for source in plan.sources]
    for atom in shares.own_atom(k, nodes, counts_of_blocks):
        if k.triton:  # a block stays in registers through all edges, and has an adjoint of its own on each
            for kind, number in shares.own_shares(k, counts_of_blocks):
                source, block = plan.sources[kind], number * k.lanes
                x = [features[place] for place in places(atom, source, block)]
                totals = [k.variable(0, dx.dtype, wide=True) for _ in x]
                share = sum(counts_of_blocks[:kind]) + number
                for edge in k.range(atom * width, atom * width + counts[atom], overlap=GPU_OVERLAP):
                    knot, receiver = knots[edge] * plan.columns, index[edge] * plan.size_out
                    sums = new_sums()
                    back = pull_block(edge, source, block, x, totals, sums)
                    for total, value in zip(totals, back, strict=True) if plan.propagates else ():
                        total.set(value)
                    add_to_adjoint(edge * edges.adjoints + share * edges.adjoint, sums)
                for place, total in (
                    zip(places(atom, source, block), totals, strict=True) if plan.propagates else ()
                ):
                    dx[place] = total
            continue
        for item in k.range(0, plan.size_in * plan.propagates, k.lanes):
            dx[atom * plan.size_in + item + k.lane] = 0
        for edge in k.range(atom * width, atom * width + counts[atom]):
            knot, receiver = knots[edge] * plan.columns, index[edge] * plan.size_out
            sums = new_sums()
            for kind, number in shares.own_shares(k, counts_of_blocks):
                source, block = plan.sources[kind], number * k.lanes
                own = places(atom, source, block)
                x = [features[place] for place in own]
                back = [dx[place] if plan.propagates else 0 for place in own]
                back = pull_block(edge, source, block, x, back, sums)
                for place, value in zip(own, back, strict=True) if plan.propagates else ():
                    dx[place] = value
            add_to_adjoint(edge * edges.adjoints, sums)


def _entries(coupling: torch.Tensor) -> tuple[list[tuple[int, int, int, float]], float]:
    """The non-zero coefficients in units of the commonest one, which then needs no product, and that unit."""
    places = (coupling.abs() > 1e-7).nonzero().tolist()
    values = coupling[coupling.abs() > 1e-7].tolist()
    unit = Counter(round(abs(c), 14) for c in values).most_common(1)[0][0]
    return [(m1, m2, m3, round(c / unit, 12)) for (m1, m2, m3), c in zip(places, values, strict=True)], unit


class Convolution:
    """`radial` is the radial network with its columns in the order of `table`, which the model fills."""

    table: torch.Tensor
    edges: Plan

    def __init__(self, layer: network.Convolution, takes: Layout, gives: Layout, device: Device) -> None:
        lanes = device.lanes
        weights = layer.last.split([path.channels for path in layer.paths], dim=1)
        sources, columns = [], list[torch.Tensor]()
        for irrep, width in takes.width.items():
            routes, own = list[Route](), []
            for i, path in enumerate(layer.paths):
                if path.source == irrep:
                    entries, unit = _entries(path.coupling)
                    run = sum(other.target == path.target for other in layer.paths[:i])
                    routes.append(
                        Route(path.degree, entries, gives.components(path.target, run), len(routes) * lanes)
                    )
                    padded = torch.nn.functional.pad(unit * weights[i], (0, width - path.channels))
                    own.append(padded.unflatten(1, (-1, lanes)))
            sources.append(Source(takes.components(irrep), width, sum(c.shape[1] for c in columns), routes))
            columns.append(torch.stack(own, dim=2).flatten(1))
        self.radial = (layer.hidden, torch.cat(columns, dim=1))
        self.plan = Plan(
            sources=sources,
            columns=self.radial[1].shape[1],
            size_in=takes.size,
            size_out=gives.size,
            degree=max(path.degree for path in layer.paths),
            propagates=bool(layer.input.terms),  # the first layer's input depends on no position
        )
        sweeps = _sweeps(sources, lanes, device.triton, device.dtype)
        self._forward_shares = shares.programs([source.width // lanes for source, _ in sweeps], device.triton)
        self.backward_shares = shares.programs([source.width // lanes for source in sources], device.triton)

    def _lists(self, graph: Graph) -> tuple:
        n = graph.neighbours
        return self.table, graph.nodes, n.counts, n.index, graph.knots, graph.records, n.width

    def forward(self, graph: Graph, out: torch.Tensor, x: torch.Tensor) -> None:
        programs = graph.atoms * self._forward_shares
        _convolve(programs, out, x, *self._lists(graph), plan=self.plan, edges=self.edges)

    def backward(self, graph: Graph, dx: torch.Tensor, x: torch.Tensor, gradient: torch.Tensor) -> None:
        args = (dx, graph.adjoints, gradient, x, *self._lists(graph))
        _convolve_back(graph.atoms * self.backward_shares, *args, plan=self.plan, edges=self.edges)
