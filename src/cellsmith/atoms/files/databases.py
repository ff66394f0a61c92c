"""ASE's own containers: trajectories, and databases in SQLite, LMDB or JSON."""

import json
import math
import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.db import connect
from ase.db.core import Database, check
from ase.db.row import AtomsRow
from ase.io import jsonio
from ase.io.trajectory import TrajectoryReader

from cellsmith.atoms.files.fields import (
    VERSION_KEY,
    input_name,
    numbers_as_array,
    per_atom_array,
    results_of,
    to_json,
    vouch_for_version_1,
)
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import MAX_BYTES, OpenInput
from cellsmith.core.errors import InputError

_ROW_ARRAYS = {"numbers", "positions", "initial_magmoms", "initial_charges", "masses", "tags", "momenta"}
# The results that a row has a column for, with the dimensions that ASE reads them back in.
_ROW_RESULTS = {
    **dict.fromkeys(["energy", "free_energy", "magmom"], 0),
    **dict.fromkeys(["stress", "dipole", "magmoms", "charges"], 1),
    "forces": 2,
}
_FORMULA = re.compile(r"([A-Z][a-z]?\d*)+")
_PAGE = 256  # ASE fetches all the rows of a query at once


def trajectory_frames(source: OpenInput) -> Iterator[Frame]:
    with source.on_disk() as plain, TrajectoryReader(str(plain)) as trajectory:
        for index in range(len(trajectory)):
            yield partial(trajectory.__getitem__, index)


def trajectory_length(path: Path) -> int:
    with TrajectoryReader(str(path)) as trajectory:
        return len(trajectory)


def sqlite_frames(source: OpenInput) -> Iterator[Frame]:
    with source.on_disk() as plain:
        database = _open(plain)
        last = 0
        while rows := list(database.select(f"id>{last}", limit=_PAGE, sort="id")):
            yield from (partial(_from_row, row) for row in rows)
            last = rows[-1].id


def sqlite_length(path: Path) -> int:
    return _open(path).count()


def lmdb_frames(source: OpenInput) -> Iterator[Frame]:
    """Each row is compressed JSON under its id. ASE's plugin would bring two SQL servers' drivers."""
    import lmdb

    with (
        source.on_disk() as plain,
        lmdb.open(str(plain), subdir=False, readonly=True, lock=False) as database,
    ):
        if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > plain.stat().st_size:
            raise InputError("the database is cut short")  # LMDB would crash the process
        with database.begin() as rows:
            ids = sorted(int(key) for key in rows.cursor().iternext(values=False) if key.isdigit())
            for index in ids:
                yield partial(_from_lmdb, rows.get(str(index).encode(), b""))


def _from_lmdb(packed: bytes) -> Atoms:
    if not packed.startswith(b"x"):  # as zlib's streams do
        raise InputError(
            "not a row of an ASE database; older LMDB sets hold pickles, which could run any code"
        )
    text = zlib.decompressobj().decompress(packed, MAX_BYTES).decode()
    return _from_row(AtomsRow(jsonio.decode(text)))


def json_frames(text: str) -> Iterator[Frame]:
    rows = jsonio.decode(text)
    for index in rows["ids"]:
        yield partial(_from_row, AtomsRow(rows[index]))


def write_sqlite(path: Path, structures: Iterable[Atoms]) -> None:
    """Plain values become keys to query by. `data` holds all of info, and what else a row lacks."""
    with connect(path, type="db", use_lock_file=False, serial=True) as database:
        database.count()  # makes the tables, were there no rows
        for atoms in structures:
            names = [name for name in atoms.arrays if not _in_row(atoms, name)]
            extra = {name: atoms.arrays.pop(name) for name in names}
            data = {"info": atoms.info, "arrays": extra}
            results = results_of(atoms)
            others = [name for name, value in results.items() if _ROW_RESULTS.get(name) != np.ndim(value)]
            if others:
                data["results"] = {name: results.pop(name) for name in others}
            keys = {"structure_id": atoms.info.get("id")} | atoms.info
            keys = {key: value for key, value in keys.items() if _is_key(key, value)}
            database.write(atoms, keys, data={"cellsmith": to_json(data)})


def _open(path: Path) -> Database:
    """ASE would add its tables to any other SQLite file."""
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name='systems'").fetchone():
            raise InputError("not an ASE database")
    return connect(path.absolute(), type="db", use_lock_file=False, serial=True)


def _in_row(atoms: Atoms, name: str) -> bool:
    kinds = "i" if name == "tags" else "if"
    return name in _ROW_ARRAYS and atoms.arrays[name].dtype.kind in kinds


def _is_key(key: str, value: object) -> bool:
    if _FORMULA.fullmatch(key) or key == "external_tables" or not isinstance(value, str | int | float):
        return False
    try:
        check({key: value})
        return bool(value.encode()) if isinstance(value, str) else math.isfinite(value)
    except (ValueError, OverflowError):
        return False


def _from_row(row: AtomsRow) -> Atoms:
    atoms = row.toatoms()
    atoms.info.update(row.key_value_pairs)
    data = dict(row.data)
    if VERSION_KEY in atoms.info and "cellsmith" in data:
        stored = json.loads(data.pop("cellsmith"))
        if "structure_id" not in stored["info"]:
            atoms.info.pop("structure_id", None)
        atoms.info = {key: numbers_as_array(value) for key, value in stored["info"].items()} | atoms.info
        atoms.arrays.update({name: per_atom_array(values) for name, values in stored["arrays"].items()})
        if atoms.calc is not None:
            atoms.calc.results.setdefault("energy", np.nan)  # SQLite stores NaN as NULL
            atoms.calc.results |= {name: np.array(v) for name, v in stored.get("results", {}).items()}
        vouch_for_version_1(atoms)
    for key, value in data.items():
        name = input_name(key, atoms.info) if key in atoms.info else key
        atoms.info[name] = value
    return atoms
