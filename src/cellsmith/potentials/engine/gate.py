"""The gate: out = f(x) on scalars, and out[m] = f(gate) x[m] on the other irreps. Lanes are channels."""

import math
from typing import Any, NamedTuple

import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.engine import network
from cellsmith.potentials.engine.layout import Graph, Layout, Plan, node
from cellsmith.potentials.engine.network import SCALAR, Activation


class Run(NamedTuple):
    activation: Activation
    width: int
    argument: int  # where the activated scalars start in an input row
    gated: tuple[int, ...]  # empty for scalars
    out: tuple[int, ...]


def _activate(k: Trace, activation: Activation, x: Value) -> tuple[Value, Value]:
    """The value and the slope."""
    decay = k.exp(-abs(x) * (2 if activation.name == "tanh" else 1))
    sign, sigmoid = k.where(x < 0, -1, k.constant(1, x.dtype)), k.where(x < 0, decay, 1) / (1 + decay)
    match activation.name:
        case "silu":
            value, slope = x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
        case "tanh":
            value, slope = sign * (1 - decay) / (1 + decay), 4 * decay / (1 + decay) ** 2
        case "ssp":
            value, slope = k.maximum(0, x) + k.log(1 + decay) - math.log(2), sigmoid
    return activation.gain * value, activation.gain * slope


@kernel
def _gate(k: Trace, out: Pointer, x: Pointer, nodes: Pointer, *, plan: Plan) -> None:
    for atom in node(k, nodes):
        for run in plan.runs:
            for block in k.range(0, run.width, k.lanes):
                source, target = (atom * size + block + k.lane for size in (plan.size_in, plan.size_out))
                value, _ = _activate(k, run.activation, x[source + run.argument])
                for m, row in enumerate(run.out):
                    out[target + row] = value * x[source + run.gated[m]] if run.gated else value


@kernel
def _gate_back(k: Trace, dx: Pointer, x: Pointer, gradient: Pointer, nodes: Pointer, *, plan: Plan) -> None:
    for atom in node(k, nodes):
        for run in plan.runs:
            for block in k.range(0, run.width, k.lanes):
                source, target = (atom * size + block + k.lane for size in (plan.size_in, plan.size_out))
                value, slope = _activate(k, run.activation, x[source + run.argument])
                g = [gradient[target + row] for row in run.out]
                pull: Any = 0 if run.gated else g[0]
                for m, row in enumerate(run.gated):
                    pull = pull + g[m] * x[source + row]
                    dx[source + row] = value * g[m]
                dx[source + run.argument] = slope * pull


class Gate:
    def __init__(self, layer: network.Gate, takes: Layout, gives: Layout) -> None:
        runs: list[Run] = []
        for irrep, width in gives.width.items():
            if irrep[0] == 0:
                (argument,), gated = takes.components(irrep), tuple[int, ...]()
            else:
                (argument,) = takes.components(SCALAR, 1 + sum(bool(run.gated) for run in runs))
                gated = takes.components(irrep)
            runs.append(Run(layer.activations[irrep], width, argument, gated, gives.components(irrep)))
        self.plan = Plan(runs=runs, size_in=takes.size, size_out=gives.size)

    def forward(self, graph: Graph, out: torch.Tensor, x: torch.Tensor) -> None:
        _gate(graph.atoms, out, x, graph.nodes, plan=self.plan)

    def backward(self, graph: Graph, dx: torch.Tensor, x: torch.Tensor, gradient: torch.Tensor) -> None:
        _gate_back(graph.atoms, dx, x, gradient, graph.nodes, plan=self.plan)
