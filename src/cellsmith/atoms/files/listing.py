"""The structure files that the user's paths stand for, and how many others were passed over."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cellsmith.atoms.files.archives import skipped_members
from cellsmith.atoms.files.formats import checked_format
from cellsmith.atoms.files.selection import choose, is_backup, is_bundle, is_hidden, lack
from cellsmith.atoms.files.streams import open_source
from cellsmith.core.errors import InputError
from cellsmith.core.output import is_stream


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    skipped: dict[Path, int]  # for each folder or archive that has any, its visible files that were not taken


def input_files(paths: Sequence[str | Path], format: str | None = None) -> list[Path]:
    """The files named, and the structure files in and below the folders named, sorted within each."""
    format = checked_format(format)
    files = []
    for path in map(Path, paths):
        files += _chosen(path, _visible_files(path), format) if _is_folder(path) else [path]
    return files


def list_inputs(
    paths: Sequence[str | Path], format: str | None = None, ignored: Callable[[Path], bool] = lambda _: False
) -> Listing:
    """As `input_files`, with a count of the rest. A folder's `ignored` files are not even counted."""
    format = checked_format(format)
    files = []
    skipped = {}
    for path in map(Path, paths):
        if _is_folder(path):
            visible = [file for file in _visible_files(path) if not ignored(file)]
            chosen = _chosen(path, visible, format)
            files += chosen
            skipped[path] = len(visible) - len(chosen)
        else:
            files.append(path)
            skipped[path] = skipped_members(path, format)
    return Listing(files, {path: count for path, count in skipped.items() if count})


def skipping_remarks(skipped: Mapping[Path, int]) -> Iterator[str]:
    for path, count in skipped.items():
        noun = "file" if count == 1 else "files"
        yield f"{path}: skipped {count} {noun} not taken for structures"


def _is_folder(path: Path) -> bool:
    if is_stream(path):
        return False
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist")
    return path.is_dir() and not is_bundle(path)


def _chosen(folder: Path, visible: list[Path], format: str | None) -> list[Path]:
    chosen = choose(visible, format, open_source)
    if not chosen:
        raise InputError(f"the folder {folder} holds {lack(format)}")
    return chosen


def _visible_files(folder: Path) -> list[Path]:
    return list(_walk(folder, {folder.resolve()}))


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder  # to be reported as unreadable
        return
    for entry in entries:
        path = Path(entry.path)
        if is_hidden(entry.name):
            continue
        if not os.path.isdir(path):
            if os.path.isfile(path) or not os.path.exists(path):  # a broken link, but no pipe
                yield path
        elif is_bundle(path):
            yield path
        elif path.resolve() not in seen and not is_backup(entry.name):
            seen.add(path.resolve())
            yield from _walk(path, seen)
