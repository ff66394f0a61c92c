"""`relax`, `relax_stream` and `evaluate`."""

import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import torch
from ase import Atoms

from cellsmith.atoms import defaults, files
from cellsmith.atoms.driver.results import Provenance, failure, snapshot
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint
from cellsmith.atoms.driver.trajectory import check_trajectory, recording
from cellsmith.atoms.files.fields import mark_results
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.placement import expected_calls, placed, sized
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.defaults import MODEL
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.core.keywords import known_keywords
from cellsmith.potentials.potential import Potential

Item = Atoms | files.Unreadable
UNFINISHED = {"failed": "failed", "step_limit": "did not converge"}
CALLER = 4  # frames from a warning up to the user's call: ours, the public function and its keyword check


class Streamer(Protocol):
    provenance: Provenance

    def stream(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]: ...


def structures_of(
    source: object, format: str | None = None, types: Sequence[str] | None = None, output: Path | None = None
) -> Iterator[Item]:
    """One structure or path, or an iterable of them, lazily. Each structure is a copy of its own.

    `output` is a file that the run will write, and so must not read.
    """
    is_structure = isinstance(source, str | Path | Atoms) or hasattr(source, "sites")
    items = source if isinstance(source, Iterable) and not is_structure else [source]
    single = items is not source
    if format is None and types is None:
        return _converted(items, single, output)
    paths = []
    for item in items:
        if not isinstance(item, str | Path):
            raise InputError(
                f"format and types describe files, but an input is of type {type(item).__name__}"
            )
        paths.append(Path(item))
    return _read(paths, format, types, output)


def _read(
    paths: list[Path], format: str | None, types: Sequence[str] | None, output: Path | None
) -> Iterator[Item]:
    lister = files.list_inputs if output is None else Outputs(output).list_inputs
    listing = lister(paths, format)
    for remark in files.skipping_remarks(listing.skipped):
        warnings.warn(remark, stacklevel=2)
    return files.read_structures(listing.files, format, types)


def _converted(items: Iterable[object], single: bool, output: Path | None) -> Iterator[Item]:
    for item in items:
        if isinstance(item, str | Path):
            yield from _read([Path(item)], None, None, output)
            continue
        try:
            yield snapshot(files.convert(item))
        except InputError as error:
            if single:
                raise
            yield files.Unreadable(type(item).__name__, str(error))


def run(streamer: Streamer, items: Iterable[Item]) -> Iterator[tuple[int, Atoms]]:
    """Results with their place in the input. What cannot be read keeps its place, as an empty failure."""
    unreadable: list[tuple[int, Atoms]] = []

    def readable() -> Iterator[tuple[int, Atoms]]:
        for index, item in enumerate(items):
            if isinstance(item, files.Unreadable):
                empty = Atoms(info={"source": item.source})
                unreadable.append((index, failure(empty, item.reason, streamer.provenance)))
            else:
                yield index, item

    def results() -> Iterator[tuple[int, Atoms]]:
        for result in streamer.stream(readable()):
            yield from unreadable
            unreadable.clear()
            yield result
        yield from unreadable

    for index, atoms in results():
        mark_results(atoms)
        yield index, atoms


def _trouble(index: int, atoms: Atoms) -> str:
    cause = f": {atoms.info['reason']}" if "reason" in atoms.info else ""
    return f"structure {index} {UNFINISHED[atoms.info['status']]}{cause}"


def collect(results: Iterable[tuple[int, Atoms]]) -> list[Atoms]:
    """In input order, with one warning for all that failed or did not converge."""
    ordered = sorted(results, key=itemgetter(0))
    unfinished = [(index, atoms) for index, atoms in ordered if atoms.info["status"] in UNFINISHED]
    if unfinished:
        counts = Counter(UNFINISHED[atoms.info["status"]] for _, atoms in unfinished)
        tally = " and ".join(f"{count} {words}" for words, count in counts.items())
        message = f"{_trouble(*unfinished[0])}. Of {len(ordered)} in all, {tally}; see info['status']"
        warnings.warn(message, NotConverged, stacklevel=CALLER)
    return [atoms for _, atoms in ordered]


def _warning_once(results: Generator[tuple[int, Atoms], None, None]) -> Iterator[tuple[int, Atoms]]:
    """At the first that failed or did not converge, as a stream may have no end."""
    with closing(results):
        for index, atoms in results:
            if atoms.info["status"] in UNFINISHED:
                message = f"{_trouble(index, atoms)}; see info['status'] for the others"
                warnings.warn(message, NotConverged, stacklevel=2)
                yield index, atoms
                break
            yield index, atoms
        yield from results


def _checked_trajectory(trajectory: str | Path | None, overwrite: bool) -> Path | None:
    if trajectory is None:
        if overwrite:
            raise InputError("overwrite replaces a trajectory, and none was asked for")
        return None
    path = Path(trajectory)
    check_trajectory(path, overwrite)
    return path


def _relaxed(
    items: Iterable[Item], potential: Potential, settings: Settings, path: Path | None, overwrite: bool
) -> Generator[tuple[int, Atoms], None, None]:
    with recording(path, overwrite) as recorder:
        yield from run(Runner(potential, Relaxation(settings), recorder=recorder), items)


def _relaxing(
    structures: object,
    model: object,
    *,
    trajectory: str | Path | None,
    overwrite: bool,
    format: str | None,
    types: Sequence[str] | None,
    device: str | torch.device | None,
    precision: str | None,
    head: str | None,
    d3: str | None,
    symmetry: bool,
    **choices: Any,
) -> Generator[tuple[int, Atoms], None, None]:
    """From all the arguments of `relax` or `relax_stream`. Bad ones are refused at the call."""
    settings = Settings(**choices)
    path = _checked_trajectory(trajectory, overwrite)
    items = structures_of(structures, format, types, path)
    seconds, items = sized(items, expected_calls(settings), model, device)
    potential = placed(model, device, precision, head, settings, seconds, d3=d3, symmetry=symmetry)
    return _relaxed(items, potential, settings, path, overwrite)


@known_keywords
def relax(
    structures: object,
    model: object = MODEL,
    *,
    optimizer: str = defaults.OPTIMIZER,
    fmax: float = defaults.FMAX,
    steps: int = defaults.STEPS,
    pressure_gpa: float = defaults.PRESSURE_GPA,
    cell: str = defaults.CELL,
    cell_filter: str = defaults.CELL_FILTER,
    keep_symmetry: bool = False,
    strain_mask: Sequence[int] | None = None,
    hydrostatic_strain: bool = False,
    constant_volume: bool = False,
    minimum: bool = False,
    seed: int = 0,
    trajectory: str | Path | None = None,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> list[Atoms]:
    """Relax structures, and return copies in input order, each with its `info["status"]`.

    structures: ASE, pymatgen or phonopy objects, or paths; one, or any iterable of them.
    model: a name or file, a loaded model, an ASE calculator, a TorchSim model or a batched PyTorch model.
    d3: adds dispersion to the model, for the functional that it was trained on, such as "pbe".
    symmetry: False computes every atom, also those that are equal. `keep_symmetry` is a constraint instead.
    minimum: leave saddles, and converge only where the lowest curvature is positive.
    A pressure, strain mask, hydrostatic strain or constant volume means that the cell moves.
    """
    return collect(_relaxing(**locals()))


@known_keywords
def relax_stream(
    structures: object,
    model: object = MODEL,
    *,
    optimizer: str = defaults.OPTIMIZER,
    fmax: float = defaults.FMAX,
    steps: int = defaults.STEPS,
    pressure_gpa: float = defaults.PRESSURE_GPA,
    cell: str = defaults.CELL,
    cell_filter: str = defaults.CELL_FILTER,
    keep_symmetry: bool = False,
    strain_mask: Sequence[int] | None = None,
    hydrostatic_strain: bool = False,
    constant_volume: bool = False,
    minimum: bool = False,
    seed: int = 0,
    trajectory: str | Path | None = None,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> Iterator[tuple[int, Atoms]]:
    """Like `relax`, but yield (place in the input, result) as each finishes. Memory stays flat."""
    return _warning_once(_relaxing(**locals()))


@known_keywords
def evaluate(
    structures: object,
    model: object = MODEL,
    *,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> list[Atoms]:
    """Copies of the structures, in input order, with their energy, forces and stress. Nothing moves."""
    items = structures_of(structures, format, types)
    seconds, items = sized(items, 1, model, device)
    potential = placed(model, device, precision, head, None, seconds, d3=d3, symmetry=symmetry)
    return collect(run(Runner(potential, SinglePoint()), items))
