"""Results as records, and records as output files."""

import io
from collections.abc import Iterable
from pathlib import Path

from ase import Atoms

from cellsmith.core.output import check_output, replacing


class Writer:
    def __init__(self, path: Path, format: str | None, overwrite: bool, summary: Path | None = None) -> None:
        check_output(path, overwrite)
        self.path = path

    def encode(self, atoms: Atoms) -> bytes:
        from ase.io.extxyz import write_xyz

        text = io.StringIO()
        atoms.info["cellsmith_format_version"] = 1
        write_xyz(text, atoms)
        return text.getvalue().encode()

    def write(self, records: Iterable[bytes]) -> None:
        with replacing(self.path) as partial, partial.open("wb") as file:
            file.writelines(records)
