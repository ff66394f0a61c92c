"""The gate: out = f(x) on scalars, and out[m] = f(gate) x[m] on the other irreps. Lanes are channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.potentials.engine.layout import Layout, Plan
from cellsmith.potentials.engine.network import SCALAR, Activation, Gate
from cellsmith.potentials.engine.stage import Backward, Call, Workspace, node


class GatedIrrep(NamedTuple):
    activation: Activation
    width: int
    argument: int  # where the activated scalars start in an input row
    gated: tuple[int, ...]  # where each m does; empty for scalars
    out: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class GatePlan(Plan):
    irreps: list[GatedIrrep]
    size_in: int
    size_out: int


def _activate(k: Trace, activation: Activation, x: Value) -> tuple[Value, Value]:
    """The value and the slope."""
    decay = k.exp(-abs(x) * (2 if activation.name == "tanh" else 1))
    sign = k.where(x < 0, -1, k.constant(1, x.dtype))
    sigmoid = k.where(x < 0, decay, 1) / (1 + decay)
    match activation.name:
        case "silu":
            value = x * sigmoid
            slope = sigmoid * (1 + x * (1 - sigmoid))
        case "tanh":
            value = sign * (1 - decay) / (1 + decay)
            slope = 4 * decay / (1 + decay) ** 2
        case "ssp":
            value = k.maximum(0, x) + k.log(1 + decay) - math.log(2)
            slope = sigmoid
    return activation.gain * value, activation.gain * slope


def _blocks(k: Trace, nodes: Pointer, plan: GatePlan) -> Iterator[tuple[GatedIrrep, Value, Value]]:
    """Yield each block of channels of this program's atom: its irrep, and its offsets in x and in y."""
    for atom in node(k, nodes):
        for irrep in plan.irreps:
            for block in k.range(0, irrep.width, k.lanes):
                yield irrep, atom * plan.size_in + block + k.lane, atom * plan.size_out + block + k.lane


@kernel
def _gate(k: Trace, y: Pointer, x: Pointer, nodes: Pointer, *, plan: GatePlan) -> None:
    for irrep, source, target in _blocks(k, nodes, plan):
        value, _ = _activate(k, irrep.activation, x[source + irrep.argument])
        for m, row in enumerate(irrep.out):
            y[target + row] = value * x[source + irrep.gated[m]] if irrep.gated else value


@kernel
def _gate_back(k: Trace, flow: Backward[Pointer], nodes: Pointer, *, plan: GatePlan) -> None:
    for irrep, source, target in _blocks(k, nodes, plan):
        value, slope = _activate(k, irrep.activation, flow.x[source + irrep.argument])
        dy = [flow.dy[target + row] for row in irrep.out]
        by_value: Number = 0 if irrep.gated else dy[0]
        for m, row in enumerate(irrep.gated):
            by_value = by_value + dy[m] * flow.x[source + row]
            flow.dx[source + row] = value * dy[m]
        flow.dx[source + irrep.argument] = slope * by_value


class FusedGate:
    radial = None
    degree = 0
    adjoint_shares = 0

    def __init__(self, layer: Gate, takes: Layout, gives: Layout) -> None:
        irreps = []
        gates = 0  # runs of them so far, which follow the run of even scalars
        for irrep, width in gives.width.items():
            gated: tuple[int, ...] = ()
            if irrep[0] == 0:
                (argument,) = takes.components(irrep)
            else:
                gates += 1
                (argument,) = takes.components(SCALAR, gates)
                gated = takes.components(irrep)
            irreps.append(
                GatedIrrep(layer.activations[irrep], width, argument, gated, gives.components(irrep))
            )
        self.plan = GatePlan(irreps, takes.size, gives.size)

    def forward(self, workspace: Workspace, y: Tensor, x: Tensor) -> Call:
        return workspace.bind(_gate, y, x, workspace.graph.nodes, plan=self.plan)

    def backward(self, workspace: Workspace, dx: Tensor, x: Tensor, dy: Tensor) -> Call:
        return workspace.bind(_gate_back, Backward(dx, x, dy), workspace.graph.nodes, plan=self.plan)
