"""Turns a `Network` into a fixed sequence of kernel launches, forward and backward.

Operation n reads the buffer ("x", n) and writes ("y", n). The gradient of the energy with respect to those is
("dx", n) and ("dy", n). A linear layer makes x from earlier y, and its transpose makes dy from later dx.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.kernels.launch import rehearsal
from cellsmith.potentials.assembly import Assembly
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.engine import network as described
from cellsmith.potentials.engine.contraction import Contraction
from cellsmith.potentials.engine.convolution import Convolution
from cellsmith.potentials.engine.edges import Edges
from cellsmith.potentials.engine.gate import Gate
from cellsmith.potentials.engine.layout import Graph, Layout
from cellsmith.potentials.engine.linear import Linear
from cellsmith.potentials.engine.network import SCALAR, Affine, Network, Operation
from cellsmith.potentials.engine.radial import Tables
from cellsmith.potentials.neighbours import Neighbours
from cellsmith.potentials.potential import Term
from cellsmith.potentials.sums import Additive

Buffer = tuple[str, int]
ENERGY: Buffer = ("energy", 0)


class Launch(NamedTuple):
    run: Callable[..., None]
    size: int  # of a row of the buffer it writes
    buffers: tuple[Buffer, ...]  # that one, then those it reads


def _stage(layer: Operation, takes: Layout, gives: Layout, device: Device) -> Any:
    if isinstance(layer, described.Convolution):
        return Convolution(layer, takes, gives, device)
    if isinstance(layer, described.Gate):
        return Gate(layer, takes, gives)
    assert isinstance(layer, described.Contraction)
    return Contraction(layer, takes, gives, device)


def _schedule(network: Network, device: Device) -> tuple[list[Launch], list[Any]]:
    layers = network.operations
    takes = [Layout(layer.takes, device.lanes) for layer in layers]
    gives = [Layout(layer.gives, device.lanes) for layer in layers]
    stages = [_stage(*parts, device) for parts in zip(layers, takes, gives, strict=True)]

    def affine(target: Buffer, layout: Layout, function: Affine) -> Launch:
        sources = [layers.index(layer) for layer in function.terms]
        linear = Linear(
            device, layout, [(gives[n], function.terms[layers[n]]) for n in sources], function.bias
        )
        return Launch(linear, layout.size, (target, *(("y", n) for n in sources)))

    def transpose(n: int) -> Launch:
        users = {
            u: layer.input.terms[layers[n]]
            for u, layer in enumerate(layers)
            if layers[n] in layer.input.terms
        }
        sources = [(takes[u], {irrep: m.mT for irrep, m in terms.items()}) for u, terms in users.items()]
        direct = network.energy.terms.get(layers[n], {}).get(SCALAR)
        linear = Linear(device, gives[n], sources, None if direct is None else direct[:, :, 0])
        return Launch(linear, gives[n].size, (("dy", n), *(("dx", u) for u in users)))

    launches = []
    for n, layer in enumerate(layers):
        launches.append(affine(("x", n), takes[n], layer.input))
        launches.append(Launch(stages[n].forward, gives[n].size, (("y", n), ("x", n))))
    launches.append(affine(ENERGY, Layout({SCALAR: (1,)}, device.lanes), Affine(network.energy.terms)))
    for n in reversed(range(len(layers))):
        launches.append(transpose(n))
        launches.append(Launch(stages[n].backward, takes[n].size, (("dx", n), ("x", n), ("dy", n))))
    return launches, stages


def _share_memory(launches: list[Launch]) -> tuple[dict[Buffer, int], list[int]]:
    """Give each buffer a store, reusing those whose last reader has run. Also return their row sizes."""
    last = {buffer: i for i, launch in enumerate(launches) for buffer in launch.buffers}
    stores: dict[Buffer, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for i, launch in enumerate(launches):
        fitting = [store for store in free if launch.size <= sizes[store] < 2 * launch.size]
        if fitting:
            free.remove(fitting[-1])  # the one freed last is the likeliest to be in the cache
        else:
            sizes.append(launch.size)
        stores[launch.buffers[0]] = fitting[-1] if fitting else len(sizes) - 1
        free += [stores[buffer] for buffer in launch.buffers if last[buffer] == i and buffer != ENERGY]
    return stores, sizes


class Model(Additive, Term):
    """A machine-learned potential on the fused engine. It never changes, so copies and threads share it.

    `rebuild` makes it anew from its checkpoint's bytes. That is what a pickle holds, since layouts and tables
    depend on the machine.
    """

    learned = True

    def __init__(
        self, network: Network, device: Device, identity: dict[str, Any], rebuild: Callable[[Device], "Model"]
    ) -> None:
        self._twin: Model | None = None
        self._rebuild = rebuild
        self.device, self.cutoff, self.numbers = device, network.cutoff, network.numbers
        self.name, self._identity = identity["model"], identity
        self._launches, stages = _schedule(network, device)
        self._rehearsed = not device.triton  # a CPU compiles one kernel at a time
        self._stores, self._sizes = _share_memory(self._launches)
        tabulated = [stage for stage in stages if getattr(stage, "radial", None)]
        self._tables = Tables(device, network, [stage.radial for stage in tabulated])
        convolutions = [stage for stage in stages if isinstance(stage, Convolution)]
        degree = max(stage.plan.degree for stage in convolutions)
        shares = max(stage.backward_shares for stage in convolutions)
        self._edges = Edges(device, network, degree, self._tables, shares)
        for stage, table in zip(tabulated, self._tables.tables, strict=True):
            stage.table = table
        for stage in stages:
            stage.edges = self._edges.plan
        self._elements = np.full(len(chemical_symbols), -1)
        self._elements[network.numbers] = range(len(network.numbers))
        self._device_elements = device.tensor(self._elements.clip(0), torch.int32)
        self.bytes_per_atom = sum(self._sizes) * device.dtype.itemsize
        self.bytes_per_edge = (
            self._edges.plan.fields + self._edges.plan.adjoints + 4
        ) * device.dtype.itemsize

    def __repr__(self) -> str:
        return f"<cellsmith model {self.name}, {self.device.precision} precision, on {self.device.where}>"

    def __reduce__(self) -> tuple[Callable[[Device], "Model"], tuple[Device]]:
        return self._rebuild, (self.device,)

    def on_cpu(self) -> "Model":
        self._twin = self._twin or self._rebuild(self.device.on_cpu())
        return self._twin

    def __copy__(self) -> "Model":
        return self

    def __deepcopy__(self, memo: dict) -> "Model":
        return self

    def describe(self) -> dict[str, Any]:
        return dict(self._identity)

    def admit(self, numbers: np.ndarray) -> None:
        present = np.flatnonzero(np.bincount(numbers))
        if (elements := self._elements[present]).min() < 0:
            missing = ", ".join(chemical_symbols[z] for z in present[elements < 0])
            raise InputError(f"the model {self.name} lacks the element {missing}")
        self._tables.fill(elements)

    def bind(self, batch: Batch, neighbours: Neighbours) -> Callable[[], None]:
        zeros, atoms, width, plan = self.device.zeros, batch.atoms, neighbours.width, self._edges.plan
        graph = Graph(
            neighbours,
            nodes=zeros(1 + atoms, dtype=torch.int64),
            elements=zeros(atoms, dtype=torch.int32),
            knots=zeros(atoms, width, dtype=torch.int32),
            records=zeros(atoms, width, plan.fields),
            adjoints=zeros(atoms, width, plan.adjoints),
        )
        assembly, stores = Assembly(batch, neighbours), [zeros(atoms, size) for size in self._sizes]
        calls = [(launch.run, [stores[self._stores[b]] for b in launch.buffers]) for launch in self._launches]

        def call() -> None:
            active = batch.active[batch.slot]
            order = torch.argsort(active.to(torch.uint8), descending=True, stable=True)
            torch.cat([active.sum(0, keepdim=True), order], out=graph.nodes)
            torch.index_select(self._device_elements, 0, batch.numbers, out=graph.elements)
            self._edges.describe(graph)
            for run, buffers in calls:
                run(graph, *buffers)
            self._edges.close(graph, stores[self._stores[ENERGY]], assembly)
            assembly()

        if not self._rehearsed:
            with rehearsal():
                call()
            self._rehearsed = True
        return call
