"""The materials' part of the operator: from the modes of the two elements at each node to forces and energy.

Mixed voxels are sums of the same one or two materials. Indexed voxels each have one of any number. A run of
lanes meets few of those, so it takes them in turn, with the scale 0 in the lanes of all others. That reads
one table at a time, where a gather for each entry and lane would cost ten times as much.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value, Variable
from cellsmith.voxels.physics.element import Element

Table = Pointer | list[Value]  # numbers in memory, or already loaded
NO_MATERIAL = -1


class Sides(NamedTuple):
    """A property of the voxels below and above each node."""

    below: Value
    above: Value


def assign(variables: Sequence[Variable], values: Sequence[Number]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


class MaterialLoop:
    """A loop over the materials of a run, from the highest down.

    A sum over the lanes is slow to arrive, so each is asked for well before it is needed: make this early.
    """

    def __init__(self, k: Trace, scale: Sides, index: Sides) -> None:
        self.k = k
        self.index = Sides(*(k.where(s != 0, i, NO_MATERIAL) for s, i in zip(scale, index, strict=True)))
        self._changes = k.sum((self.index.below != self.index.above).to(torch.int32))
        self._next = k.variable(k.max(k.maximum(*self.index)), torch.int32)

    def __iter__(self) -> Iterator[Value]:
        k = self.k
        for _ in k.range(0, self._changes + 1):
            now = self._next.get()
            with k.when(now > NO_MATERIAL):
                lower = [k.where(side < now, side, NO_MATERIAL) for side in self.index]
                self._next.set(k.max(k.maximum(*lower)))
                yield now


class SummedShears:
    """Moves each mean shear into one of its two modes. The other is then 0, so its column of H is free."""

    def __init__(self, element: Element, matrices: Pointer) -> None:
        place = element.sparsity.matrix.index
        pairs = [] if element.isotropic else element.shear_unknowns()  # else the columns are too short
        self._ratios = {(i, j): matrices[place((i, j))] / matrices[place((i, i))] for i, j in pairs}

    def of(self, modes: list[Value]) -> list[Value]:
        summed = list(modes)
        for (kept, dropped), ratio in self._ratios.items():
            summed[kept] += ratio * modes[dropped]
            summed[dropped] *= 0
        return summed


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
        entries = self.element.sparsity.matrix
        half_energy: Number = 0
        for column, own in itertools.groupby(enumerate(entries), lambda item: item[1][1]):
            below = scale.below * modes_below[column]
            above = scale.above * modes_above[column]
            half_force: Number = 0  # from the upper triangle and half the diagonal
            for position, (row, _) in own:
                entry = self.matrices[material * len(entries) + position]  # type: ignore[index]
                mode, i = divmod(row, n)
                both = below - above if mode & 1 else below + above  # the node is the low corner of `above`
                forces[i][mode >> 1] += entry * both
                if self.with_energy and row <= column:
                    half_force += (entry if row < column else entry * 0.5) * modes_above[row]
            half_energy += half_force * above
        return Reaction(forces, before.energy + 2 * half_energy if self.with_energy else 0)

    def _at_rest(self) -> Reaction:
        return Reaction(
            [[0] * (self.element.corners // 2) for _ in range(self.element.physics.components)], 0
        )

    def mixed(self, scales: Sequence[Sides]) -> Reaction:
        reaction = self._at_rest()
        for material, scale in enumerate(scales):
            reaction = self._add(reaction, material, scale)
        return reaction

    def indexed(self, scale: Sides, materials: MaterialLoop) -> Reaction:
        k = materials.k
        dtype = scale.above.dtype
        forces = [[k.variable(0, dtype, wide=True) for _ in modes] for modes in self._at_rest().forces]
        energy = k.variable(0, dtype, wide=True)
        for material in materials:
            own = Sides(*(k.where(i == material, s, 0) for i, s in zip(materials.index, scale, strict=True)))
            before = Reaction([list(modes) for modes in forces], energy)
            after = self._add(before, material.to(torch.int64), own)
            for variables, values in zip(forces, after.forces, strict=True):
                assign(variables, values)
            energy.set(after.energy)
        return Reaction([[variable.get() for variable in modes] for modes in forces], energy.get())
