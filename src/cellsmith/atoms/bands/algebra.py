"""Vectors of one image inside a kernel, so that its step reads like the formulas. A lane is a number.

Sums and multiples are expressions, which are computed where they are used: in `@`, `longest` or `set`.
"""

from collections.abc import Callable

import torch

from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.core.kernels.walks import span

Items = Callable[[Value, Value], Value]  # from the numbers' places in an image, and which of them exist


class Expression:
    def __init__(self, k: Trace, size: Value, items: Items) -> None:
        self.k = k
        self.size = size  # in atoms
        self.items = items

    def __add__(self, other: "Expression") -> "Expression":
        return Expression(self.k, self.size, lambda *at: self.items(*at) + other.items(*at))

    def __sub__(self, other: "Expression") -> "Expression":
        return self + other * -1

    def __mul__(self, factor: Number) -> "Expression":
        return Expression(self.k, self.size, lambda *at: self.items(*at) * factor)

    def __matmul__(self, other: "Expression") -> Value:
        total = self.k.variable(0, torch.float64, wide=True)
        for item, exists in span(self.k, 0, 3 * self.size):
            total += self.k.where(exists, self.items(item, exists) * other.items(item, exists), 0.0)
        return self.k.sum(total)

    def norm(self) -> Value:
        return self.k.sqrt(self @ self)

    def across(self, direction: "Expression") -> "Expression":
        """Without its part along a unit vector."""
        return self - direction * (self @ direction)

    def mean(self) -> "Expression":
        """The mean of the atoms' parts, for each atom."""
        k = self.k
        totals = [k.variable(0, torch.float64, wide=True) for _ in range(3)]
        for atom, exists in span(k, 0, self.size):
            for axis in range(3):
                totals[axis] += k.where(exists, self.items(3 * atom + axis, exists), 0.0)
        x, y, z = (k.sum(total) / self.size.to(torch.float64) for total in totals)
        return Expression(
            k, self.size, lambda item, _: k.where(item % 3 == 0, x, k.where(item % 3 == 1, y, z))
        )

    def weighted(self, other: "Expression") -> "Expression":
        """Each atom's part, times the squared length of its part in `other`."""

        def items(item: Value, exists: Value) -> Value:
            first = item // 3 * 3
            return self.items(item, exists) * sum(other.items(first + axis, exists) ** 2 for axis in range(3))

        return Expression(self.k, self.size, items)

    def longest(self) -> Value:
        """The length of the longest atom's part."""
        k = self.k
        largest = k.variable(0, torch.float64, wide=True)
        for atom, exists in span(k, 0, self.size):
            square = sum(self.items(3 * atom + axis, exists) ** 2 for axis in range(3))
            largest.set(k.maximum(largest, k.where(exists, square, 0.0)))
        return k.sqrt(k.max(largest))


class ImageVector(Expression):
    """So many rows of an array [rows, 3], from `row` on."""

    def __init__(self, k: Trace, size: Value, array: Pointer, row: Value) -> None:
        super().__init__(k, size, lambda item, exists: array.load(item + 3 * row, exists))
        self.array = array
        self.row = row

    def set(self, value: Expression) -> None:
        self.k.barrier()
        for item, exists in span(self.k, 0, 3 * self.size):
            self.array.store(item + 3 * self.row, value.items(item, exists), exists)
        self.k.barrier()
