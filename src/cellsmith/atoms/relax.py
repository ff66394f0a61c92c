"""`relax`, `relax_stream` and `evaluate`."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.entries import failure
from cellsmith.atoms.runner import Runner
from cellsmith.atoms.settings import SINGLE_POINT, Settings
from cellsmith.atoms.trajectory import check_trajectory, recording
from cellsmith.core.errors import InputError
from cellsmith.potentials.adapters import as_potential


def structures_of(source: Any) -> Iterator[Atoms | files.Unreadable]:
    """One structure or path, or an iterable of them, lazily."""
    single = (
        isinstance(source, str | Path | Atoms) or hasattr(source, "sites") or not isinstance(source, Iterable)
    )
    for item in [source] if single else source:
        if isinstance(item, str | Path):
            yield from files.read_structures([item])
            continue
        try:
            yield files.convert(item)
        except InputError as error:
            if single:
                raise
            yield files.Unreadable(type(item).__name__, str(error))


def run(runner: Any, source: Any) -> Iterator[tuple[int, Atoms]]:
    """Results with their place in the input. What cannot be read keeps its place, as an empty failure."""
    unreadable: list[tuple[int, Atoms]] = []

    def readable() -> Iterator[tuple[int, Atoms]]:
        for index, item in enumerate(structures_of(source)):
            if isinstance(item, files.Unreadable):
                unreadable.append((index, failure(Atoms(info={"source": item.source}), item.reason)))
            else:
                yield index, item

    for result in runner.stream(readable()):
        yield from unreadable
        unreadable.clear()
        yield result
    yield from unreadable


def in_order(results: Iterable[tuple[int, Any]]) -> list[Any]:
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]


def relax_stream(
    structures: Any,
    model: Any = "sevennet-0",
    *,
    trajectory: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Iterator[tuple[int, Atoms]]:
    """Like `relax`, but yield (place in the input, result) as each finishes. Memory stays flat."""
    if unknown := options.keys() - (names := [field.name for field in fields(Settings)]):
        raise InputError(f"unknown option {', '.join(sorted(unknown))}; the options are {', '.join(names)}")
    settings, path = Settings(**options), None if trajectory is None else Path(trajectory)
    if path:
        check_trajectory(path, overwrite)
    potential = as_potential(model)

    def results() -> Iterator[tuple[int, Atoms]]:
        with recording(path, overwrite) as record:
            yield from run(Runner(potential, settings, record=record), structures)

    return results()


def relax(structures: Any, model: Any = "sevennet-0", **options: Any) -> list[Atoms]:
    """Relax structures, and return copies in input order. Check each one's `info["status"]`.

    structures: ASE, pymatgen or phonopy objects, or paths; one, or any iterable of them.
    model: a name or file, a loaded model, an ASE calculator, a TorchSim model or a batched PyTorch model.
    options: optimizer="precon", fmax=0.05, steps=500, pressure_gpa=0, cell="auto", cell_filter="frechet",
        keep_symmetry, strain_mask, hydrostatic_strain, constant_volume, trajectory and overwrite.
    """
    return in_order(relax_stream(structures, model, **options))


def evaluate(structures: Any, model: Any = "sevennet-0") -> list[Atoms]:
    """Copies of the structures, in input order, with their energy, forces and stress. Nothing moves."""
    return in_order(run(Runner(as_potential(model), SINGLE_POINT), structures))
