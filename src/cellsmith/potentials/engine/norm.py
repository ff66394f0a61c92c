"""The layer norm of an atom's features. Lanes are channels.

y = s gain x,    s = (epsilon + sum share x^2)^(-1/2),    dx = s gain dy - s^3 share x sum gain x dy
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.engine.layout import Layout, Plan, upload
from cellsmith.potentials.engine.network import LayerNorm
from cellsmith.potentials.engine.stage import Backward, Call, Workspace, node


class NormedIrrep(NamedTuple):
    start: int  # in a row
    stop: int
    share: float


@dataclass(frozen=True, eq=False)
class NormPlan(Plan):
    irreps: list[NormedIrrep]
    size: int  # of a row
    epsilon: float


def _items(k: Trace, atom: Value, plan: NormPlan) -> Iterator[tuple[float, Value, Value]]:
    """Yield the share of each block of an atom's row, its place in the row, and its place in the buffer."""
    for irrep in plan.irreps:
        for block in k.range(irrep.start, irrep.stop, k.lanes):
            yield irrep.share, block + k.lane, atom * plan.size + block + k.lane


def _scale(k: Trace, x: Pointer, atom: Value, plan: NormPlan) -> Value:
    squares = k.variable(0, x.dtype, wide=True)
    for share, _, item in _items(k, atom, plan):
        squares += share * x[item] ** 2
    return 1 / k.sqrt(k.sum(squares) + plan.epsilon)


@kernel
def _normalize(k: Trace, y: Pointer, x: Pointer, gains: Pointer, nodes: Pointer, *, plan: NormPlan) -> None:
    for atom in node(k, nodes):
        scale = _scale(k, x, atom, plan)
        for _, column, item in _items(k, atom, plan):
            y[item] = scale * gains[column] * x[item]


@kernel
def _normalize_back(
    k: Trace, flow: Backward[Pointer], gains: Pointer, nodes: Pointer, *, plan: NormPlan
) -> None:
    for atom in node(k, nodes):
        scale = _scale(k, flow.x, atom, plan)
        by_scale = k.variable(0, flow.x.dtype, wide=True)
        for _, column, item in _items(k, atom, plan):
            by_scale += gains[column] * flow.x[item] * flow.dy[item]
        along = scale**2 * k.sum(by_scale)
        for share, column, item in _items(k, atom, plan):
            flow.dx[item] = scale * (gains[column] * flow.dy[item] - share * along * flow.x[item])


class FusedLayerNorm:
    radial = None
    degree = 0
    adjoint_shares = 0

    def __init__(self, layer: LayerNorm, layout: Layout, device: Device) -> None:
        gains = torch.zeros(layout.size, dtype=torch.float64)
        irreps = []
        for irrep, width in layout.width.items():
            rows = layout.components(irrep)
            for row in rows:
                gains[row + layout.channels(irrep)] = layer.gains[irrep]
            irreps.append(NormedIrrep(rows[0], rows[-1] + width, layer.shares[irrep]))
        self._gains = upload(device, gains)
        self.plan = NormPlan(irreps, layout.size, layer.epsilon)

    def forward(self, workspace: Workspace, y: Tensor, x: Tensor) -> Call:
        return workspace.bind(_normalize, y, x, self._gains, workspace.graph.nodes, plan=self.plan)

    def backward(self, workspace: Workspace, dx: Tensor, x: Tensor, dy: Tensor) -> Call:
        flow = Backward(dx, x, dy)
        return workspace.bind(_normalize_back, flow, self._gains, workspace.graph.nodes, plan=self.plan)
