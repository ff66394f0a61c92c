"""The equivariant linear layer: out[atom, m, :] = bias[element] + sum over sources x[atom, m, :] W[element].

A register-tiled product. Unlike a library's, it skips idle atoms, takes weights by element, and gives each
atom the same bits in any batch.
"""

from typing import NamedTuple

import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value, Variable
from cellsmith.potentials.batch import TILE
from cellsmith.potentials.engine import shares
from cellsmith.potentials.engine.layout import Graph, Layout, Plan, upload
from cellsmith.potentials.engine.network import SCALAR, Matrices

GPU_REGISTERS = 40
GPU_OVERLAP = 4


class Term(NamedTuple):
    source: int
    rows: tuple[int, ...]  # where each m starts in the source
    depth: int
    weights: int  # where they start: [element, panel, depth, panel width]
    element_stride: int  # 0 where all elements share them


class Block(NamedTuple):
    rows: tuple[int, ...]
    width: int
    atoms: int  # of a register tile
    vectors: int  # across a register tile, and a panel of weights
    terms: list[Term]
    bias: tuple[int, int] | None  # start and element stride

    def tiles(self, lanes: int) -> int:
        """The register tiles of TILE atoms."""
        return self.width // (self.vectors * lanes) * (TILE // self.atoms)


def _tile(components: int, vectors: int, shared: bool, registers: int) -> tuple[int, int]:
    """The atoms and vectors of the register tile with the most multiplications for each load."""
    shapes = [
        (a, v)
        for a in range(1, (TILE if shared else 1) + 1)
        for v in range(1, vectors + 1)
        if TILE % a == 0 and vectors % v == 0 and a * components * v + min(v, a * components) < registers
    ]
    return max(shapes or [(1, 1)], key=lambda s: s[0] * components * s[1] / (s[0] * components + s[1]))


@kernel
def _linear(
    k: Trace, out: Pointer, weights: Pointer, nodes: Pointer, elements: Pointer, *sources: Pointer, plan: Plan
) -> None:
    def tile(block: Block, panel: Value, first: Value) -> None:
        atoms = [nodes[1 + first + a] for a in range(block.atoms)]
        columns = [v * k.lanes + k.lane for v in range(block.vectors)]
        sums: dict[tuple[int, int, int], Variable] = {}
        for a, atom in enumerate(atoms):
            for v, column in enumerate(columns):
                start = (
                    weights[block.bias[0] + elements[atom] * block.bias[1] + panel + column]
                    if block.bias
                    else 0
                )
                sums |= {(a, m, v): k.variable(start, out.dtype, wide=True) for m in range(len(block.rows))}
        for term in block.terms:
            matrices = [term.weights + elements[a] * term.element_stride + panel * term.depth for a in atoms]
            inputs = [atom * plan.sizes[term.source] for atom in atoms]
            for i in k.range(0, term.depth, overlap=GPU_OVERLAP):
                for a in range(block.atoms):
                    if a == 0 or term.element_stride:
                        w = [weights[matrices[a] + i * (block.vectors * k.lanes) + c] for c in columns]
                    for m, row in enumerate(term.rows):
                        x = sources[term.source][inputs[a] + i + row]
                        for v in range(block.vectors):
                            sums[a, m, v] += x * w[v]
        for (a, m, v), total in sums.items():
            out[atoms[a] * plan.size + block.rows[m] + panel + columns[v]] = total

    if k.triton:  # each register tile is a share
        counts = [block.tiles(k.lanes) for block in plan.blocks]
        for kind, number in shares.own_shares(k, counts):
            block = plan.blocks[kind]
            groups = TILE // block.atoms
            atom = k.program // sum(counts) * TILE + number % groups * block.atoms
            with k.when(atom < nodes[0]):
                tile(block, number // groups * (block.vectors * k.lanes), atom)
        return
    first = k.program * TILE
    stop = k.minimum(first + TILE, nodes[0])
    with k.when(first < stop):
        for block in plan.blocks:
            for panel in k.range(0, block.width, block.vectors * k.lanes):
                for atom in k.range(first, stop, block.atoms):
                    tile(block, panel, atom)


class Linear:
    def __init__(
        self, device: Device, out: Layout, sources: list[tuple[Layout, Matrices]], bias: torch.Tensor | None
    ) -> None:
        registers = GPU_REGISTERS if device.triton else 2 * device.lanes * 4 // device.dtype.itemsize
        parts, blocks = [torch.zeros(device.lanes, dtype=torch.float64)], []

        def place(weights: torch.Tensor) -> tuple[int, int]:
            parts.append(weights.flatten())
            return sum(map(len, parts[:-1])), weights[0].numel() if len(weights) > 1 else 0

        for irrep, width in out.width.items():
            feeding = [(i, at, m[irrep]) for i, (at, m) in enumerate(sources) if irrep in m.keys() & at.space]
            shared = any(len(matrix) == 1 for *_, matrix in feeding)
            atoms, vectors = _tile(2 * irrep[0] + 1, width // device.lanes, shared, registers)
            terms, offset = [], None
            for i, layout, matrix in feeding:
                padded = matrix.new_zeros(len(matrix), layout.width[irrep], width)
                padded[:, layout.channels(irrep)[:, None], out.channels(irrep)] = matrix
                panels = padded.unflatten(2, (-1, vectors * device.lanes)).transpose(1, 2)
                terms.append(Term(i, layout.components(irrep), layout.width[irrep], *place(panels)))
            if irrep == SCALAR and bias is not None:
                offset = place(bias.new_zeros(len(bias), width).index_copy_(1, out.channels(irrep), bias))
            blocks.append(Block(out.components(irrep), width, atoms, vectors, terms, offset))
        self.weights = upload(device, torch.cat(parts))
        self.plan = Plan(size=out.size, sizes=[layout.size for layout, _ in sources], blocks=blocks)
        self._programs = shares.programs([block.tiles(device.lanes) for block in blocks], device.triton)

    def __call__(self, graph: Graph, out: torch.Tensor, *sources: torch.Tensor) -> None:
        programs = graph.atoms // TILE * self._programs
        _linear(programs, out, self.weights, graph.nodes, graph.elements, *sources, plan=self.plan)
