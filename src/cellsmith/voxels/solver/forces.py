"""The materials' part of the operator: from the modes of the two elements at each node to forces and energy.

Mixed voxels are sums of the same one or two materials. Indexed voxels each have one of any number. A run of
lanes meets few of those, so it takes them in turn, with the scale 0 in the lanes of all others. That reads
one table at a time, where a gather for each entry and lane would cost ten times as much.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from cellsmith.core.kernels.matrices import dot
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element

Table = Pointer | list[Value]  # numbers in memory, or already loaded
NO_MATERIAL = -1


class Sides(NamedTuple):
    """A property of the voxels below and above each node."""

    below: Value
    above: Value


class Reaction(NamedTuple):
    forces: list[list[Number]]  # [component][mode across the row]
    energy: Number  # of the element above, if it was asked for


class ElementPair(NamedTuple):
    """The elements below and above each node of a run."""

    element: Element
    matrices: Table  # [material, entry]
    modes: list[list[Value]]  # [side][unknown]
    with_energy: bool

    def _add(self, before: Reaction, material: int | Value, scale: Sides) -> Reaction:
        n = self.element.physics.components
        modes_below, modes_above = self.modes
        forces = [list(modes) for modes in before.forces]
        halves: list[Number] = [
            0
        ] * self.element.unknowns  # H X, from the upper triangle and half the diagonal
        entries = self.element.sparsity.matrix
        for position, (row, column) in enumerate(entries):
            entry = self.matrices[material * len(entries) + position]  # type: ignore[index]
            mode, i = divmod(row, n)
            below = scale.below * modes_below[column]
            above = scale.above * modes_above[column]
            both = below - above if mode & 1 else below + above  # the node is the low corner of `above`
            forces[i][mode >> 1] += entry * both
            if self.with_energy and row <= column:
                halves[row] += (entry if row < column else entry * 0.5) * modes_above[column]
        if not self.with_energy:
            return Reaction(forces, 0)
        return Reaction(forces, before.energy + 2 * scale.above * dot(halves, modes_above))

    def _at_rest(self) -> Reaction:
        return Reaction(
            [[0] * (self.element.corners // 2) for _ in range(self.element.physics.components)], 0
        )

    def mixed(self, scales: Sequence[Sides]) -> Reaction:
        reaction = self._at_rest()
        for material, scale in enumerate(scales):
            reaction = self._add(reaction, material, scale)
        return reaction

    def indexed(self, k: Trace, scale: Sides, index: Sides) -> Reaction:
        dtype = scale.above.dtype
        forces = [[k.variable(0, dtype, wide=True) for _ in modes] for modes in self._at_rest().forces]
        energy = k.variable(0, dtype, wide=True)
        below, above = (k.where(s != 0, i, NO_MATERIAL) for s, i in zip(scale, index, strict=True))
        changes = k.sum((below != above).to(torch.int32))
        material = k.variable(k.max(k.maximum(below, above)), torch.int32)  # from the highest down
        for _ in k.range(0, changes + 1):
            now = material.get()
            with k.when(now > NO_MATERIAL):
                own = Sides(k.where(below == now, scale.below, 0), k.where(above == now, scale.above, 0))
                after = self._add(
                    Reaction([list(modes) for modes in forces], energy), now.to(torch.int64), own
                )
                for variables, values in zip(forces, after.forces, strict=True):
                    for variable, value in zip(variables, values, strict=True):
                        variable.set(value)
                energy.set(after.energy)
                lower = [k.where(side < now, side, NO_MATERIAL) for side in (below, above)]
                material.set(k.max(k.maximum(*lower)))
        return Reaction([[variable.get() for variable in modes] for modes in forces], energy.get())
