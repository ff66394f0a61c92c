"""MACE's symmetric contraction: in each channel, a polynomial of the components x = input / (1 + density).

    out[m] = sum over monomials x_i x_j ... of (sum_k U[m, monomial, k] w[element, k]) x_i x_j ...

The file's basis is symmetrized, which leaves far fewer independent weights, and brought to echelon form,
which leaves about one weight for each monomial. Evaluation is Horner's rule over the tree of sorted
monomials.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.potentials.engine.edges import EdgeRecord, first_lane
from cellsmith.potentials.engine.layout import Layout, Plan, combine, upload
from cellsmith.potentials.engine.network import Contraction, Polynomial
from cellsmith.potentials.engine.radial import Radial
from cellsmith.potentials.engine.stage import Backward, Call, EdgePlan, Graph, Workspace, node
from cellsmith.potentials.neighbours import EdgeLists

ZERO_BASIS = 1e-5  # a smaller pivot or coefficient is the rounding of a file's float32

Monomial = tuple[int, ...]
Coefficients = dict[Monomial, list[tuple[float, int]]]  # each as a sum of (U, k)


@dataclass(frozen=True, eq=False)
class ContractionPlan(Plan):
    rows: list[int]  # where each component starts in an input row
    outputs: dict[int, Coefficients]  # by where they start in an output row
    width: int
    weights: int  # of a channel
    element_stride: int  # 0 where all elements share them
    size_in: int
    size_out: int
    has_density: bool


class ContractionWeights(NamedTuple, Generic[Array]):
    polynomials: Array  # [1 or elements, block of channels, weight, lane]
    density: Array  # its table, which is read only if the plan has one


def _reduce(polynomial: Polynomial) -> tuple[list[tuple[int, Monomial]], np.ndarray, Tensor]:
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
    rank = np.count_nonzero(np.abs(np.diag(triangle)) > ZERO_BASIS)
    chosen = symmetric[np.sort(pivots[:rank])]
    sparse = symmetric @ np.linalg.pinv(chosen)
    sparse = np.where(np.abs(sparse) > ZERO_BASIS, sparse.round(12), 0)
    pairs = [(m, tuple(monomial)) for m, *monomial in keys.tolist()]
    return pairs, sparse, torch.from_numpy(chosen) @ polynomial.weights


def _branches(monomials: list[Monomial], depth: int) -> list[tuple[int, list[Monomial]]]:
    groups = defaultdict(list)
    for monomial in monomials:
        if len(monomial) > depth:
            groups[monomial[depth]].append(monomial)
    return sorted(groups.items())


def _horner(
    coefficient: Callable[[Monomial], Number],
    monomials: list[Monomial],
    x: list[Value],
    dx: list[Number] | None = None,
    prefix: Monomial = (),
    product: Number = 1,
) -> Number:
    """The polynomial of the monomials that start with `prefix`, over the prefix. Add its gradient to `dx`."""
    total = coefficient(prefix) if prefix in monomials else 0
    for i, group in _branches(monomials, len(prefix)):
        inner = _horner(coefficient, group, x, dx, (*prefix, i), product * x[i] if dx else 1)
        total = total + inner * x[i]
        if dx:
            dx[i] = dx[i] + inner * product
    return total


def _weighted(coefficients: Coefficients, w: list[Value], monomial: Monomial) -> Number:
    return combine((u, w[n]) for u, n in coefficients[monomial])


def _projected(
    outputs: dict[int, Coefficients], dy: dict[int, Value], w: list[Value], monomial: Monomial
) -> Number:
    """A coefficient of the one scalar polynomial dy . out."""
    return combine((u, dy[row] * w[n]) for row, own in outputs.items() for u, n in own.get(monomial, ()))


@dataclass(frozen=True)
class _Centre:
    """What both passes read for one atom."""

    k: Trace
    weights: ContractionWeights[Pointer]
    graph: Graph[Pointer]
    edges: EdgeLists[Pointer, Value]
    plan: ContractionPlan
    edge_plan: EdgePlan
    atom: Value

    def densities(self, basis: Callable[[EdgeRecord], list[Number]]) -> Iterator[tuple[Value, Value, Number]]:
        """Yield edges, which of them exist, and their density or its slope, whichever `basis` reads."""
        for edge, exists in self.edges.of(self.k, self.atom):
            value: Number = 0
            for n, b in enumerate(basis(EdgeRecord(self.k, self.graph.records, edge, self.edge_plan))):
                value = value + b * self.weights.density.load(self.graph.knots[edge] + n, exists)
            yield edge, exists, value

    def scale(self) -> Number:
        if not self.plan.has_density:
            return 1
        density = self.k.variable(0, self.weights.density.dtype, wide=True)
        for _, _, value in self.densities(EdgeRecord.spline):
            density += value
        return 1 / (1 + self.k.sum(density))

    def blocks(self, features: Pointer, scale: Number) -> Iterator[tuple[Value, list[Value], list[Value]]]:
        """Yield the first channel of each block, its scaled components, and its weights."""
        k = self.k
        plan = self.plan
        for block in k.range(0, plan.width, k.lanes):
            x = [scale * features[self.atom * plan.size_in + block + k.lane + row] for row in plan.rows]
            own = self.graph.elements[self.atom] * plan.element_stride + block * plan.weights + k.lane
            yield block, x, [self.weights.polynomials[own + n * k.lanes] for n in range(plan.weights)]


@kernel
def _contract(
    k: Trace,
    out: Pointer,
    features: Pointer,
    weights: ContractionWeights[Pointer],
    graph: Graph[Pointer],
    edges: EdgeLists[Pointer, Value],
    *,
    plan: ContractionPlan,
    edge_plan: EdgePlan,
) -> None:
    for atom in node(k, graph.nodes):
        centre = _Centre(k, weights, graph, edges, plan, edge_plan, atom)
        for block, x, w in centre.blocks(features, centre.scale()):
            for row, coefficients in plan.outputs.items():
                value = _horner(partial(_weighted, coefficients, w), list(coefficients), x)
                out[atom * plan.size_out + block + k.lane + row] = value


@kernel
def _contract_back(
    k: Trace,
    flow: Backward[Pointer],
    weights: ContractionWeights[Pointer],
    graph: Graph[Pointer],
    edges: EdgeLists[Pointer, Value],
    *,
    plan: ContractionPlan,
    edge_plan: EdgePlan,
) -> None:
    monomials = sorted({monomial for coefficients in plan.outputs.values() for monomial in coefficients})
    for atom in node(k, graph.nodes):
        centre = _Centre(k, weights, graph, edges, plan, edge_plan, atom)
        scale = centre.scale()
        work = k.variable(0, flow.dx.dtype, wide=True)  # x . dE/dx
        for block, x, w in centre.blocks(flow.x, scale):
            dy = {row: flow.dy[atom * plan.size_out + block + k.lane + row] for row in plan.outputs}
            slopes: list[Number] = [0] * len(x)
            _horner(partial(_projected, plan.outputs, dy, w), monomials, x, slopes)
            for row, value, slope in zip(plan.rows, x, slopes, strict=True):
                flow.dx[atom * plan.size_in + block + k.lane + row] = scale * slope
                work += value * slope
        if plan.has_density:
            by_density = -scale * k.sum(work)
            for edge, exists, slope in centre.densities(EdgeRecord.slopes):
                radial = k.lane * edge_plan.adjoints + first_lane(edge) * edge_plan.adjoints
                graph.adjoints.store(radial, graph.adjoints.load(radial, exists) + by_density * slope, exists)


def _expand(layer: Contraction, gives: Layout) -> tuple[dict[int, Coefficients], Tensor]:
    """Each output's coefficients, and the weights [1 or elements, k, channels] that they refer to."""
    outputs: dict[int, Coefficients] = {row: {} for irrep in gives.space for row in gives.components(irrep)}
    parts: list[Tensor] = []
    for polynomial in layer.polynomials:
        pairs, basis, weights = _reduce(polynomial)
        first = sum(part.shape[1] for part in parts)
        rows = gives.components(polynomial.target)
        for (m, monomial), coefficients in zip(pairs, basis.tolist(), strict=True):
            if any(coefficients):
                outputs[rows[m]][monomial] = [(u, first + n) for n, u in enumerate(coefficients) if u]
        parts.append(weights)
    elements = max(map(len, parts))
    return outputs, torch.cat([part.expand(elements, -1, -1) for part in parts], dim=1)


class FusedContraction:
    degree = 0
    adjoint_shares = 1

    def __init__(self, layer: Contraction, takes: Layout, gives: Layout, device: Device) -> None:
        outputs, weights = _expand(layer, gives)
        elements, count, channels = weights.shape
        width = takes.width[layer.sources[0]]
        padded = torch.nn.functional.pad(weights, (0, width - channels))
        self._polynomials = upload(device, padded.unflatten(2, (-1, device.lanes)).transpose(1, 2))
        self._no_table = device.zeros(1)
        self.radial = Radial(layer.density, torch.ones(1, 1, dtype=torch.float64)) if layer.density else None
        self.plan = ContractionPlan(
            rows=[row for irrep in layer.sources for row in takes.components(irrep)],
            outputs=outputs,
            width=width,
            weights=count,
            element_stride=count * width if elements > 1 else 0,
            size_in=takes.size,
            size_out=gives.size,
            has_density=self.radial is not None,
        )

    def _weights(self, workspace: Workspace) -> ContractionWeights[Tensor]:
        density = self._no_table if self.radial is None else workspace.tables[self.radial]
        return ContractionWeights(self._polynomials, density)

    def forward(self, workspace: Workspace, y: Tensor, x: Tensor) -> Call:
        return workspace.bind_on_edges(_contract, y, x, self._weights(workspace), plan=self.plan)

    def backward(self, workspace: Workspace, dx: Tensor, x: Tensor, dy: Tensor) -> Call:
        flow = Backward(dx, x, dy)
        return workspace.bind_on_edges(_contract_back, flow, self._weights(workspace), plan=self.plan)
