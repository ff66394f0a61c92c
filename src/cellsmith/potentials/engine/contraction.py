"""MACE's symmetric contraction: in each channel, a polynomial of the components x = input / (1 + density).

    out[m] = sum over monomials x_i x_j ... of (sum_k U[m, monomial, k] w[element, k]) x_i x_j ...

The file's basis is symmetrized, which leaves far fewer independent weights, and brought to echelon form,
which leaves about one weight for each monomial. Evaluation is Horner's rule over the tree of sorted
monomials.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.engine import network
from cellsmith.potentials.engine.edges import Record
from cellsmith.potentials.engine.layout import Graph, Layout, Plan, combine, node, upload

Monomial = tuple[int, ...]
Terms = dict[Monomial, list[tuple[float, int]]]  # the coefficient of a monomial, as (U, k)


def _reduce(polynomial: network.Polynomial) -> tuple[list[tuple[int, Monomial]], np.ndarray, torch.Tensor]:
    """The pairs (m, monomial), their sparse basis, and the weights in that basis."""
    from scipy.linalg import qr  # slow to import, and only MACE needs it

    basis = polynomial.basis.numpy()
    *places, column = np.nonzero(basis)
    keys = np.column_stack([places[0], np.sort(np.column_stack(places[1:]), axis=1)])
    keys, row = np.unique(keys, axis=0, return_inverse=True)
    symmetric = np.zeros((len(keys), basis.shape[-1]))
    np.add.at(symmetric, (row, column), basis[*places, column])
    if not len(keys):
        return [], symmetric[:, :0], polynomial.weights[:, :0]
    triangle, pivots = qr(symmetric.T, mode="r", pivoting=True)
    chosen = symmetric[np.sort(pivots[: (np.abs(np.diag(triangle)) > 1e-5).sum()])]
    sparse = symmetric @ np.linalg.pinv(chosen)
    sparse = np.where(np.abs(sparse) > 1e-5, sparse.round(12), 0)
    return (
        [(m, tuple(rest)) for m, *rest in keys.tolist()],
        sparse,
        torch.from_numpy(chosen) @ polynomial.weights,
    )


def _branches(monomials: list[Monomial], depth: int) -> Iterator[tuple[int, list[Monomial]]]:
    groups = defaultdict(list)
    for monomial in monomials:
        if len(monomial) > depth:
            groups[monomial[depth]].append(monomial)
    yield from sorted(groups.items())


def _horner(
    coefficient: Callable[[Monomial], Any],
    monomials: list[Monomial],
    x: list[Value],
    dx: list[Any] | None = None,
    prefix: Monomial = (),
    product: Any = 1,
) -> Any:
    """The polynomial of the monomials that start with `prefix`, over the prefix. Add its gradient to `dx`."""
    total = coefficient(prefix) if prefix in monomials else 0
    for i, group in _branches(monomials, len(prefix)):
        inner = _horner(coefficient, group, x, dx, (*prefix, i), product * x[i] if dx else 1)
        total = total + inner * x[i]
        if dx:
            dx[i] = dx[i] + inner * product
    return total


def _densities(
    k: Trace, atom: Value, lists: tuple, edges: Plan, slope: bool = False
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield edges, which of them exist, and their density or its slope."""
    table, counts, knots, records, width = lists
    for edge, exists in span(k, atom * width, counts[atom]):
        spline = Record(k, records, edge.start, edges, wide=True).spline(slope)  # type: ignore[arg-type]
        value: Any = sum(b * table.load(knots[edge] + n, exists) for n, b in enumerate(spline))
        yield edge, exists, value


def _scale(k: Trace, atom: Value, lists: tuple, edges: Plan) -> Any:
    if not lists:
        return 1
    density = k.variable(0, lists[0].dtype, wide=True)
    for _, _, value in _densities(k, atom, lists, edges):
        density += value
    return 1 / (1 + k.sum(density))


@kernel
def _contract(
    k: Trace,
    out: Pointer,
    features: Pointer,
    weights: Pointer,
    nodes: Pointer,
    elements: Pointer,
    *lists: Any,
    plan: Plan,
    edges: Plan,
) -> None:
    for atom in node(k, nodes):
        scale = _scale(k, atom, lists, edges)
        for block in k.range(0, plan.width, k.lanes):
            x = [scale * features[atom * plan.size_in + block + k.lane + row] for row in plan.rows]
            own = elements[atom] * plan.element_stride + block * plan.weights + k.lane
            w = [weights[own + n * k.lanes] for n in range(plan.weights)]
            for row, terms in plan.outputs.items():
                coefficients = {monomial: [(u, w[n]) for u, n in parts] for monomial, parts in terms.items()}
                value = _horner(lambda monomial, c=coefficients: combine(c[monomial]), list(terms), x)  # type: ignore[misc]
                out[atom * plan.size_out + block + k.lane + row] = value


@kernel
def _contract_back(
    k: Trace,
    dx: Pointer,
    adjoints: Pointer,
    gradient: Pointer,
    features: Pointer,
    weights: Pointer,
    nodes: Pointer,
    elements: Pointer,
    *lists: Any,
    plan: Plan,
    edges: Plan,
) -> None:
    for atom in node(k, nodes):
        scale, work = _scale(k, atom, lists, edges), k.variable(0, dx.dtype, wide=True)
        for block in k.range(0, plan.width, k.lanes):
            at = atom * plan.size_in + block + k.lane
            x = [scale * features[at + row] for row in plan.rows]
            own = elements[atom] * plan.element_stride + block * plan.weights + k.lane
            w = [weights[own + n * k.lanes] for n in range(plan.weights)]
            parts = defaultdict[Monomial, list](list)  # of the one scalar polynomial, gradient . out
            for row, terms in plan.outputs.items():
                g = gradient[atom * plan.size_out + block + k.lane + row]
                for monomial, coefficient in terms.items():
                    parts[monomial] += [(u, g, w[n]) for u, n in coefficient]
            slopes: list[Any] = [0] * len(x)
            _horner(lambda m, p=parts: combine((u, g * w) for u, g, w in p[m]), list(parts), x, slopes)  # type: ignore[misc]
            for row, value, slope in zip(plan.rows, x, slopes, strict=True):
                dx[at + row] = scale * slope
                work += value * slope
        if lists:
            by_density = -scale * k.sum(work)
            for edge, exists, slope in _densities(k, atom, lists, edges, slope=True):
                radial = k.lane * edges.adjoints + edge.start * edges.adjoints
                adjoints.store(radial, adjoints.load(radial, exists) + by_density * slope, exists)


class Contraction:
    table: torch.Tensor
    edges: Plan

    def __init__(self, layer: network.Contraction, takes: Layout, gives: Layout, device: Device) -> None:
        outputs: dict[int, Terms] = {row: {} for irrep in gives.space for row in gives.components(irrep)}
        parts: list[torch.Tensor] = []
        for polynomial in layer.polynomials:
            keys, basis, weights = _reduce(polynomial)
            first, rows = sum(part.shape[1] for part in parts), gives.components(polynomial.target)
            for (m, monomial), coefficients in zip(keys, basis.tolist(), strict=True):
                if terms := [(u, first + n) for n, u in enumerate(coefficients) if u]:
                    outputs[rows[m]][monomial] = terms
            parts.append(weights)
        width, elements = takes.width[layer.sources[0]], max(map(len, parts))
        weights = torch.cat([part.expand(elements, -1, -1) for part in parts], dim=1)
        weights = torch.nn.functional.pad(weights, (0, width - weights.shape[2]))
        self.weights = upload(device, weights.unflatten(2, (-1, device.lanes)).transpose(1, 2))
        self.radial = layer.density and (layer.density, torch.ones(1, 1, dtype=torch.float64))
        self.plan = Plan(
            rows=[row for irrep in layer.sources for row in takes.components(irrep)],
            outputs=outputs,
            width=width,
            weights=weights.shape[1],
            element_stride=self.weights[0].numel() if elements > 1 else 0,
            size_in=takes.size,
            size_out=gives.size,
        )

    def _lists(self, graph: Graph) -> tuple:
        n = graph.neighbours
        density = (self.table, n.counts, graph.knots, graph.records, n.width) if self.radial else ()
        return self.weights, graph.nodes, graph.elements, *density

    def forward(self, graph: Graph, out: torch.Tensor, x: torch.Tensor) -> None:
        _contract(graph.atoms, out, x, *self._lists(graph), plan=self.plan, edges=self.edges)

    def backward(self, graph: Graph, dx: torch.Tensor, x: torch.Tensor, gradient: torch.Tensor) -> None:
        args = (dx, graph.adjoints, gradient, x, *self._lists(graph))
        _contract_back(graph.atoms, *args, plan=self.plan, edges=self.edges)
