"""What lies beyond the faces of a cell. Stencils, transfers, halos, the Green operator, the local fields and
the search for connected pieces all ask a `Boundary`, and none of them wraps an index by itself.

An index counts the nodes or voxels along one axis, or the ranks that share the first. A kernel takes the
boundary as a constant, so asking it costs nothing at run time. Exporting a design needs only its pieces, so
importing this module does not import PyTorch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch

    from cellsmith.core.kernels.launch import Count

Index = TypeVar("Index", int, np.ndarray, "torch.Tensor")


@dataclass(frozen=True)
class Boundary(ABC):
    @abstractmethod
    def before_first(self, count: Count) -> Count | int:
        """The index that stands for -1. Kernels may ask."""

    @abstractmethod
    def after_last(self, count: Count) -> Count | int:
        """The index that stands for `count`. Kernels may ask."""

    @abstractmethod
    def image(self, index: Index, count: int) -> Index:
        """The index inside the cell that stands for any other."""

    @abstractmethod
    def cell_of(self, index: np.ndarray, count: int) -> np.ndarray:
        """The copy of the cell in which an index lies: 0 for the cell itself."""

    @abstractmethod
    def longest_wave(self, count: int) -> int:
        """The voxels after which the longest wave that fits the boundary repeats."""

    @abstractmethod
    def to_waves(self, field: torch.Tensor, spectrum: torch.Tensor, dimension: int) -> None:
        """Expand a field in those waves, along its last axes."""

    @abstractmethod
    def from_waves(self, spectrum: torch.Tensor, field: torch.Tensor, dimension: int) -> None:
        """The inverse of `to_waves`, times the number of voxels."""


@dataclass(frozen=True)
class Periodic(Boundary):
    """The cell repeats, so opposite faces are joined."""

    def before_first(self, count: Count) -> Count:
        return count - 1

    def after_last(self, count: Count) -> int:
        return 0

    def image(self, index: Index, count: int) -> Index:
        return index % count

    def cell_of(self, index: np.ndarray, count: int) -> np.ndarray:
        return index // count

    def longest_wave(self, count: int) -> int:
        return count

    def to_waves(self, field: torch.Tensor, spectrum: torch.Tensor, dimension: int) -> None:
        from torch.fft import rfftn

        rfftn(field, dim=tuple(range(-dimension, 0)), out=spectrum)

    def from_waves(self, spectrum: torch.Tensor, field: torch.Tensor, dimension: int) -> None:
        from torch.fft import irfftn

        irfftn(spectrum, field.shape[-dimension:], tuple(range(-dimension, 0)), "forward", out=field)


PERIODIC = Periodic()
