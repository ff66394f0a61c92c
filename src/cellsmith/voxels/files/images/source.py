"""What a reader yields: the shape first, so that an image too large is refused before it is decompressed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellsmith.core.errors import InputError


@dataclass
class Source:
    """An open file. `axes` names the axes of the array that `read` returns."""

    shape: tuple[int, ...]
    axes: str
    read: Callable[[], Any]
    spacing: Sequence[float] | None = None
    plane: str | None = None
    material: str | None = None


def forward(shape: Sequence[Any]) -> str:
    """The axes in their own order."""
    return "xyz"[: len(shape)]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own errors for a damaged file
        raise InputError(f"cannot read {path}: {error or type(error).__name__}") from error
