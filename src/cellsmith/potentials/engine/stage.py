"""What the engine asks of an operation's kernels, and what it gives them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol

from torch import Tensor

from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.engine.layout import Plan
from cellsmith.potentials.engine.network import Repulsion
from cellsmith.potentials.engine.radial import Radial, Tables
from cellsmith.potentials.neighbours import EdgeLists

Call = Callable[[], None]
Buffer = tuple[str, int]  # its kind, and the number of its operation


class Graph(NamedTuple, Generic[Array]):
    """What the engine keeps on a batch's atoms and edges, beside the neighbour list."""

    nodes: Array  # [1 + atoms]: the number of atoms to compute, then their rows, then the other rows
    elements: Array  # [atoms]
    weights: Array  # [atoms, width]: how many equal edges each stands for
    knots: Array  # [atoms, width]: each edge's first row in the radial tables
    records: Array  # [atoms, width / lanes, field, lanes]: spline weights and harmonics
    adjoints: Array  # [atoms, width, share, harmonics]: dE/dr, then dE/dY for l > 0


class Backward(NamedTuple, Generic[Array]):
    """Of an operation y(x): the energy's gradient `dx` is made from `x` and its gradient `dy`."""

    dx: Array
    x: Array
    dy: Array


@dataclass(frozen=True, eq=False)
class EdgePlan(Plan):
    root: float  # of the cutoff
    order: int  # terms of the spline
    degree: int  # of the highest harmonic
    fields: int  # in an edge's record
    adjoint: int  # the size of one share's
    adjoints: int  # the size of all of an edge's
    elements: int
    has_many_tables: bool  # the radial functions depend on the pair of elements
    repulsion: Repulsion | None


@dataclass(frozen=True)
class Workspace:
    """All that a model's launches are bound to for one batch, but the features."""

    graph: Graph[Tensor]
    edges: EdgeLists[Tensor, int]
    edge_plan: EdgePlan
    tables: Tables

    @property
    def atoms(self) -> int:
        return len(self.graph.elements)

    def bind(self, body: kernel, *arguments: object, plan: Plan) -> Call:
        """A launch with a program for each atom."""
        return body.bind(self.atoms, *arguments, plan=plan, threaded=None)

    def bind_on_edges(self, body: kernel, *arguments: object, plan: Plan, shares: int = 1) -> Call:
        """The same for each share, of a kernel that also takes the graph, the edges and their plan."""
        return body.bind(
            self.atoms * shares,
            *arguments,
            self.graph,
            self.edges,
            plan=plan,
            edge_plan=self.edge_plan,
            threaded=None,
        )


class FusedStage(Protocol):
    """The kernels of one operation. `forward` and `backward` bind them, and launch nothing."""

    @property
    def radial(self) -> Radial | None:
        """A function of distance that it needs as a table."""

    @property
    def degree(self) -> int:
        """Of the highest harmonic that it reads."""

    @property
    def adjoint_shares(self) -> int:
        """How many programs add to an edge's adjoint at once, and so need one each."""

    def forward(self, workspace: Workspace, y: Tensor, x: Tensor) -> Call: ...

    def backward(self, workspace: Workspace, dx: Tensor, x: Tensor, dy: Tensor) -> Call: ...


def node(k: Trace, nodes: Pointer) -> Iterator[Value]:
    """Yield this program's atom, if there are that many active ones."""
    with k.when(k.program < nodes[0]):
        yield nodes[k.program + 1]
