"""What a reader yields: the shape first, so that an image too large is refused before it is decompressed."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cellsmith.core.errors import InputError


@dataclass(frozen=True)
class OpenImage:
    """An open file. `axes` names the axes of the array that `read` returns."""

    shape: tuple[int, ...]
    axes: str
    read: Callable[[], np.ndarray]
    spacing: Sequence[float] | None = None
    plane: str | None = None
    material: str | None = None


def forward(shape: Sized) -> str:
    """The axes in their own order."""
    return "xyz"[: len(shape)]


def backward(shape: Sized) -> str:
    """The axes of an array in which x changes fastest."""
    return forward(shape)[::-1]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own errors for a damaged file
        raise InputError(f"cannot read {path}: {error or type(error).__name__}") from error
