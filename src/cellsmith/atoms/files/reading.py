"""Structures from files and folders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ase import Atoms

from cellsmith.core.errors import InputError


@dataclass(frozen=True)
class Unreadable:
    """A file or frame that gave no structure."""

    source: str
    reason: str


def input_files(paths: Sequence[str | Path]) -> list[Path]:
    files = []
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        files += sorted(path.iterdir()) if path.is_dir() else [path]
    return files


def count_structures(paths: Sequence[str | Path], format: str | None = None) -> int | None:
    return None


def read_structures(paths: Sequence[str | Path], format: str | None = None) -> Iterator[Atoms | Unreadable]:
    return (item for path in input_files(paths) for item in _read(path, format))


def _read(path: Path, format: str | None) -> Iterator[Atoms | Unreadable]:
    from ase.io import iread

    try:
        for frame, atoms in enumerate(iread(path, ":", format=format)):
            atoms.info.setdefault("source", f"{path}@{frame}")
            atoms.info.setdefault("id", f"{path.stem}-{frame}")
            yield atoms
    except Exception as error:
        yield Unreadable(str(path), str(error))
