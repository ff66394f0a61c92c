"""Turns a `Network` into a fixed sequence of kernel launches, forward and backward.

Operation n reads the buffer ("x", n) and writes ("y", n). The gradient of the energy with respect to those is
("dx", n) and ("dy", n). A linear layer makes x from earlier y, and its transpose makes dy from later dx.
Where x is the y just before it, which then has no other reader, the two are one buffer, as are dy and dx.

With symmetry, only one atom of each orbit is computed, and only its distinct edges. A convolution reads its
neighbours' x or dy, so those are first spread over the orbits. What is made of its sums is then projected.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.engine.contraction import FusedContraction
from cellsmith.potentials.engine.convolution import FusedConvolution
from cellsmith.potentials.engine.edges import Edges
from cellsmith.potentials.engine.gate import FusedGate
from cellsmith.potentials.engine.layout import Layout
from cellsmith.potentials.engine.linear import Linear
from cellsmith.potentials.engine.network import (
    SCALAR,
    Affine,
    Contraction,
    Convolution,
    Gate,
    LayerNorm,
    Network,
    Operation,
)
from cellsmith.potentials.engine.norm import FusedLayerNorm
from cellsmith.potentials.engine.radial import Tables
from cellsmith.potentials.engine.selection import EveryAtom, Representatives, Turn
from cellsmith.potentials.engine.stage import Buffer, Call, FusedStage, Graph, Workspace
from cellsmith.potentials.neighbours import Neighbours
from cellsmith.potentials.potential import Description, Term
from cellsmith.potentials.sums import Additive
from cellsmith.potentials.symmetry.edges import DISTINCT_EDGE_ITEMS
from cellsmith.potentials.symmetry.search import SEARCH_BYTES

ENERGY: Buffer = ("energy", 0)
OTHER_EDGE_ITEMS = 4  # beside an edge's record and adjoints: its knot and its gradient


class Launch(NamedTuple):
    bind: Callable[..., Call]  # of a workspace and the buffers
    size: int  # of a row of the buffer it writes
    buffers: tuple[Buffer, ...]  # that one, then those it reads
    before: tuple[Turn, ...] = ()  # where symmetry is used
    after: tuple[Turn, ...] = ()


def _fuse(layer: Operation, takes: Layout, gives: Layout, device: Device) -> FusedStage:
    match layer:
        case Convolution():
            return FusedConvolution(layer, takes, gives, device)
        case Contraction():
            return FusedContraction(layer, takes, gives, device)
        case Gate():
            return FusedGate(layer, takes, gives)
        case LayerNorm():
            return FusedLayerNorm(layer, takes, device)
    raise TypeError(f"the engine has no kernels for a {type(layer).__name__}")


def _schedule(network: Network, device: Device) -> tuple[list[Launch], list[FusedStage]]:
    layers = network.operations
    takes = [Layout(layer.takes, device.lanes) for layer in layers]
    gives = [Layout(layer.gives, device.lanes) for layer in layers]
    stages = [_fuse(layer, takes[n], gives[n], device) for n, layer in enumerate(layers)]

    def affine(target: Buffer, layout: Layout, function: Affine) -> Launch:
        sources = {layers.index(layer): matrices for layer, matrices in function.terms.items()}
        linear = Linear(device, layout, [(gives[n], own) for n, own in sources.items()], function.bias)
        return Launch(linear.bind, layout.size, (target, *(("y", n) for n in sources)))

    def transpose(n: int) -> Launch:
        users = [u for u, user in enumerate(layers) if layers[n] in user.input.terms]
        sources = []
        for u in users:
            matrices = layers[u].input.terms[layers[n]]
            sources.append((takes[u], {irrep: matrix.mT for irrep, matrix in matrices.items()}))
        direct = network.energy.terms.get(layers[n], {}).get(SCALAR)
        linear = Linear(device, gives[n], sources, None if direct is None else direct[:, :, 0])
        return Launch(linear.bind, gives[n].size, (("dy", n), *(("dx", u) for u in users)))

    joined = {n for n, layer in enumerate(layers) if layer.input.is_output}
    x = [("y", n - 1) if n in joined else ("x", n) for n in range(len(layers))]
    dy = [("dx", n + 1) if n + 1 in joined else ("dy", n) for n in range(len(layers))]
    launches = []
    for n, layer in enumerate(layers):
        if n not in joined:
            launches.append(affine(x[n], takes[n], layer.input))
        before = []
        if any(isinstance(source, Convolution) for source in layer.input.terms):
            before.append(Turn(x[n], takes[n], spreads=False))
        if isinstance(layer, Convolution):
            before.append(Turn(x[n], takes[n], spreads=True))
        launches.append(Launch(stages[n].forward, gives[n].size, (("y", n), x[n]), tuple(before)))
    launches.append(affine(ENERGY, Layout({SCALAR: (1,)}, device.lanes), Affine(network.energy.terms)))
    for n in reversed(range(len(layers))):
        if n + 1 not in joined:
            launches.append(transpose(n))
        launch = Launch(stages[n].backward, takes[n].size, (("dx", n), x[n], dy[n]))
        if isinstance(layers[n], Convolution):
            after = (Turn(("dx", n), takes[n], spreads=False),) if layers[n].input.terms else ()
            launch = launch._replace(before=(Turn(dy[n], gives[n], spreads=True),), after=after)
        launches.append(launch)
    return launches, stages


def _share_memory(launches: list[Launch]) -> dict[Buffer, range]:
    """Give each buffer a stretch of one store, in items an atom. Those that are never alive together overlap.

    The largest go first, and each takes the lowest gap that holds it.
    """
    first = {launch.buffers[0]: i for i, launch in enumerate(launches)}
    last = {buffer: i for i, launch in enumerate(launches) for buffer in launch.buffers}
    last[ENERGY] = len(launches)
    stretches: dict[Buffer, range] = {}
    for launch in sorted(launches, key=lambda launch: -launch.size):
        own = launch.buffers[0]
        alive = [
            at for other, at in stretches.items() if first[other] <= last[own] and first[own] <= last[other]
        ]
        start = 0
        for taken in sorted(alive, key=lambda at: at.start):
            if taken.start < start + launch.size:
                start = max(start, taken.stop)
        stretches[own] = range(start, start + launch.size)
    return stretches


class Model(Additive, Term):
    """A machine-learned potential on the fused engine. It never changes, so copies and threads share it.

    `rebuild` makes it anew from its checkpoint's bytes. That is what a pickle holds, since layouts and tables
    depend on the machine.
    """

    cutoff: float
    learned = True

    def __init__(
        self,
        network: Network,
        numbers: list[int],
        device: Device,
        identity: dict[str, str],
        rebuild: Callable[[Device], "Model"],
    ) -> None:
        self.name = identity["model"]
        self.head = identity.get("head")
        self.device = device
        self.cutoff = network.cutoff
        self.numbers = numbers  # the network's elements that it was trained on
        self._identity = identity
        self._rebuild = rebuild
        self._twin: Model | None = None
        self._uses_symmetry = True
        self._has_parity = network.has_parity
        self._launches, stages = _schedule(network, device)
        self._stretches = _share_memory(self._launches)
        self._items = max(stretch.stop for stretch in self._stretches.values())
        self._tables = Tables(device, network, [stage.radial for stage in stages if stage.radial is not None])
        self._edges = Edges(device, network, stages, self._tables.order)
        self._elements = np.full(len(chemical_symbols), -1)
        self._elements[self.numbers] = [network.numbers.index(number) for number in self.numbers]
        self._device_elements = device.tensor(self._elements.clip(0), torch.int32)
        plan = self._edges.plan
        edge_items = plan.fields + plan.adjoints + OTHER_EDGE_ITEMS + DISTINCT_EDGE_ITEMS
        self.bytes_per_atom = self._items * device.dtype.itemsize + SEARCH_BYTES
        self.bytes_per_edge = edge_items * device.dtype.itemsize

    def __repr__(self) -> str:
        return f"<cellsmith model {self.name}, {self.device.precision} precision, on {self.device.where}>"

    def __reduce__(self) -> tuple[Callable[[Device], "Model"], tuple[Device]]:
        return self._rebuild, (self.device,)

    def on_cpu(self) -> "Model":
        self._twin = self._twin or self._rebuild(self.device.on_cpu())
        return self._twin

    def __copy__(self) -> "Model":
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "Model":
        return self

    def without_symmetry(self) -> "Model":
        """It shares the weights and tables. It is for a job that has been placed: a twin is a usual model."""
        plain = Model.__new__(Model)
        vars(plain).update(vars(self), _uses_symmetry=False)
        return plain

    def describe(self) -> Description:
        return {**self._identity} if self._uses_symmetry else {**self._identity, "symmetry": False}

    def admit(self, numbers: np.ndarray) -> None:
        present = np.flatnonzero(np.bincount(numbers))
        elements = self._elements[present]
        if elements.min() < 0:
            missing = ", ".join(chemical_symbols[z] for z in present[elements < 0])
            raise InputError(f"the model {self.name} lacks the element {missing}")
        self._tables.fill(elements)

    def _graph(self, atoms: int, width: int) -> Graph[torch.Tensor]:
        zeros = self.device.zeros
        return Graph(
            nodes=zeros(1 + atoms, dtype=torch.int64),
            elements=zeros(atoms, dtype=torch.int32),
            weights=zeros(atoms, width).fill_(1),
            knots=zeros(atoms, width, dtype=torch.int32),
            records=zeros(atoms, width, self._edges.plan.fields),
            adjoints=zeros(atoms, width, self._edges.plan.adjoints),
        )

    def _selection(
        self, batch: Batch, neighbours: Neighbours, weights: torch.Tensor
    ) -> EveryAtom | Representatives:
        if not (batch.uses_symmetry and self._uses_symmetry):
            return EveryAtom(batch, neighbours)
        turns = [turn for launch in self._launches for turn in launch.before + launch.after]
        irreps = sorted({irrep for turn in turns for irrep in turn.layout.space})
        selection = Representatives(batch, neighbours, weights, tuple(irreps), mirrors=self._has_parity)
        batch.orbits[self] = selection.orbits
        return selection

    def bind(self, batch: Batch, neighbours: Neighbours) -> Call:
        """Binding prepares every kernel before the first is launched, so a GPU's compile side by side."""
        graph = self._graph(batch.atoms, neighbours.width)
        selection = self._selection(batch, neighbours, graph.weights)
        workspace = Workspace(graph, selection.edges, self._edges.plan, self._tables)
        store = self.device.large_zeros(
            self._items, batch.atoms
        )  # a kernel reads a stretch as [atoms, items]
        buffers = {buffer: store[at.start : at.stop] for buffer, at in self._stretches.items()}
        calls = [self._edges.describe(workspace)]
        for launch in self._launches:
            calls += selection.bind(launch.before, buffers)
            calls.append(launch.bind(workspace, *(buffers[buffer] for buffer in launch.buffers)))
            calls += selection.bind(launch.after, buffers)
        calls.append(self._edges.close(workspace, buffers[ENERGY], selection.assembly.term))
        calls.append(selection.assembly)

        def call() -> None:
            active = selection.select()
            order = torch.argsort(active.to(torch.uint8), descending=True, stable=True)
            torch.cat([active.sum(0, keepdim=True), order], out=graph.nodes)
            torch.index_select(self._device_elements, 0, batch.numbers, out=graph.elements)
            for bound in calls:
                bound()

        return call
