"""The equivariant linear layer: out[atom, m, :] = bias[element] + sum over sources x[atom, m, :] W[element].

A register-tiled product. Unlike a library's, it skips idle atoms, takes weights by element, and gives each
atom the same bits in any batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value, Variable
from cellsmith.potentials.batch import TILE
from cellsmith.potentials.engine import shares
from cellsmith.potentials.engine.layout import Layout, Plan, upload
from cellsmith.potentials.engine.network import SCALAR, Irrep, Matrices
from cellsmith.potentials.engine.stage import Call, Graph, Workspace

# On an H200, a step of 66 atoms takes 0.9 ms with these, and 1.6 with 40 and 4. A full batch is as fast.
GPU_REGISTERS = 20
GPU_OVERLAP = 8
CPU_REGISTER_BYTES = 8  # times the lanes, over an item's size: the sums and weights that a tile may hold


class StoredWeights(NamedTuple):
    start: int
    element_stride: int  # 0 where all elements share them


class Summand(NamedTuple):
    source: int
    rows: tuple[int, ...]  # where each m starts in the source
    depth: int
    weights: StoredWeights  # [element, panel, depth, panel width]


class Block(NamedTuple):
    """One irrep of the output."""

    rows: tuple[int, ...]
    width: int
    atoms: int  # of a register tile
    vectors: int  # across a register tile, and a panel of weights
    summands: list[Summand]
    bias: StoredWeights | None

    def tiles(self, lanes: int) -> int:
        """The register tiles of TILE atoms."""
        return self.width // (self.vectors * lanes) * (TILE // self.atoms)


@dataclass(frozen=True, eq=False)
class LinearPlan(Plan):
    size: int  # of a row of the output
    sizes: list[int]  # and of each source
    blocks: list[Block]


def _tile_shape(components: int, vectors: int, shared: bool, registers: int) -> tuple[int, int]:
    """The atoms and vectors of the register tile with the most multiplications for each load."""

    def fits(atoms: int, across: int) -> bool:
        rows = atoms * components
        return TILE % atoms == 0 and vectors % across == 0 and rows * across + min(across, rows) < registers

    def intensity(shape: tuple[int, int]) -> float:
        atoms, across = shape
        return atoms * components * across / (atoms * components + across)

    most_atoms = TILE if shared else 1
    shapes = product(range(1, most_atoms + 1), range(1, vectors + 1))
    return max((shape for shape in shapes if fits(*shape)), key=intensity, default=(1, 1))


def _own_tiles(k: Trace, nodes: Pointer, plan: LinearPlan) -> Iterator[tuple[Block, Value, Value]]:
    """Yield the block, first channel and first node of each register tile that this program computes."""
    if k.triton:  # each register tile is a share
        counts = [block.tiles(k.lanes) for block in plan.blocks]
        for kind, number in shares.own_shares(k, counts):
            block = plan.blocks[kind]
            groups = TILE // block.atoms
            atom = k.program // sum(counts) * TILE + number % groups * block.atoms
            with k.when(atom < nodes[0]):
                yield block, number // groups * (block.vectors * k.lanes), atom
        return
    first = k.program * TILE
    stop = k.minimum(first + TILE, nodes[0])
    with k.when(first < stop):
        for block in plan.blocks:
            for panel in k.range(0, block.width, block.vectors * k.lanes):
                for atom in k.range(first, stop, block.atoms):
                    yield block, panel, atom


@kernel
def _linear(
    k: Trace, out: Pointer, weights: Pointer, graph: Graph[Pointer], *sources: Pointer, plan: LinearPlan
) -> None:
    def first_of(stored: StoredWeights, atom: Value) -> Value:
        return stored.start + graph.elements[atom] * stored.element_stride

    for block, panel, first in _own_tiles(k, graph.nodes, plan):
        atoms = [graph.nodes[1 + first + a] for a in range(block.atoms)]
        columns = [v * k.lanes + k.lane for v in range(block.vectors)]
        sums: dict[tuple[int, int, int], Variable] = {}  # by atom, m and vector
        for a, atom in enumerate(atoms):
            for v, column in enumerate(columns):
                bias: Number = weights[first_of(block.bias, atom) + panel + column] if block.bias else 0
                for m in range(len(block.rows)):
                    sums[a, m, v] = k.variable(bias, out.dtype, wide=True)
        for summand in block.summands:
            matrices = [first_of(summand.weights, atom) + panel * summand.depth for atom in atoms]
            inputs = [atom * plan.sizes[summand.source] for atom in atoms]
            for i in k.range(0, summand.depth, overlap=GPU_OVERLAP):
                for a in range(block.atoms):
                    if a == 0 or summand.weights.element_stride:
                        w = [weights[matrices[a] + i * (block.vectors * k.lanes) + c] for c in columns]
                    for m, row in enumerate(summand.rows):
                        x = sources[summand.source][inputs[a] + i + row]
                        for v in range(block.vectors):
                            sums[a, m, v] += x * w[v]
        for (a, m, v), total in sums.items():
            out[atoms[a] * plan.size + block.rows[m] + panel + columns[v]] = total


class Linear:
    def __init__(
        self, device: Device, out: Layout, sources: list[tuple[Layout, Matrices]], bias: Tensor | None
    ) -> None:
        parts = [torch.zeros(device.lanes, dtype=torch.float64)]  # so that a layer without weights has some
        blocks = []
        for irrep in out.space:
            blocks.append(_block(device, out, irrep, sources, bias if irrep == SCALAR else None, parts))
        self.weights = upload(device, torch.cat(parts))
        self.plan = LinearPlan(out.size, [layout.size for layout, _ in sources], blocks)
        self._shares = shares.programs([block.tiles(device.lanes) for block in blocks], device.triton)

    def bind(self, workspace: Workspace, out: Tensor, *sources: Tensor) -> Call:
        programs = workspace.atoms // TILE * self._shares
        return _linear.bind(
            programs, out, self.weights, workspace.graph, *sources, plan=self.plan, threaded=None
        )


def _store(parts: list[Tensor], weights: Tensor) -> StoredWeights:
    """Append weights [1 or elements, ...] to `parts`."""
    start = sum(map(len, parts))
    parts.append(weights.flatten())
    return StoredWeights(start, weights[0].numel() if len(weights) > 1 else 0)


def _block(
    device: Device,
    out: Layout,
    irrep: Irrep,
    sources: list[tuple[Layout, Matrices]],
    bias: Tensor | None,
    parts: list[Tensor],
) -> Block:
    """Lay out one irrep's product, and append its padded weights to `parts`."""
    width = out.width[irrep]
    feeding = {}
    for number, (layout, matrices) in enumerate(sources):
        if irrep in matrices and irrep in layout.space:
            feeding[number] = matrices[irrep]
    shared = any(len(matrix) == 1 for matrix in feeding.values())
    registers = GPU_REGISTERS if device.triton else CPU_REGISTER_BYTES * device.lanes // device.dtype.itemsize
    atoms, vectors = _tile_shape(2 * irrep[0] + 1, width // device.lanes, shared, registers)
    summands = []
    for number, matrix in feeding.items():
        layout, _ = sources[number]
        padded = matrix.new_zeros(len(matrix), layout.width[irrep], width)
        padded[:, layout.channels(irrep)[:, None], out.channels(irrep)] = matrix
        panels = padded.unflatten(2, (-1, vectors * device.lanes)).transpose(1, 2)
        summands.append(Summand(number, layout.components(irrep), layout.width[irrep], _store(parts, panels)))
    offset = None
    if bias is not None:
        offset = _store(parts, bias.new_zeros(len(bias), width).index_copy_(1, out.channels(irrep), bias))
    return Block(out.components(irrep), width, atoms, vectors, summands, offset)
