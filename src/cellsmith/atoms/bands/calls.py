"""`neb` and `neb_files`."""

import warnings
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from ase import Atoms

from cellsmith.atoms import defaults
from cellsmith.atoms.bands.band import Band
from cellsmith.atoms.bands.job import BandJob, BandsOutcome
from cellsmith.atoms.bands.picture import MOST_DRAWN, check_picture, write_picture
from cellsmith.atoms.bands.search import BandSearch, Ends, count_pairs
from cellsmith.atoms.bands.settings import BandSettings
from cellsmith.atoms.bands.task import Banding
from cellsmith.atoms.calls import CALLER, UNFINISHED, Item, structures_of
from cellsmith.atoms.jobs.calls import FileName, as_optional_path, as_path, input_paths, run_job
from cellsmith.atoms.jobs.job import Request
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.placement import placed, sized
from cellsmith.core.defaults import MODEL
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.core.keywords import known_keywords
from cellsmith.core.options import as_flag
from cellsmith.core.output import locking


def _is_one_input(item: object) -> bool:
    return isinstance(item, str | Atoms) or hasattr(item, "sites") or not isinstance(item, Iterable)


def _warn_of_unfinished(bands: list[Band]) -> None:
    unfinished = [band for band in bands if band.status in UNFINISHED]
    if unfinished:
        first = unfinished[0]
        cause = "" if first.reason is None else f": {first.reason}"
        tally = f"Of {len(bands)} in all, {len(unfinished)} failed or did not converge; see their status"
        message = f"band {first.index} {UNFINISHED[first.status]}{cause}. {tally}"
        warnings.warn(message, NotConverged, stacklevel=CALLER)


def _ends_in_turn(pairs: object, format: str | None, types: Sequence[str] | None) -> list[Item]:
    """Start, end, start, end. Structures and files that stand in no pair are paired in their order."""
    found: list[Item] = []
    for item in [pairs] if _is_one_input(pairs) else cast(Iterable[object], pairs):
        if _is_one_input(item):
            found += structures_of([item], format, types)
            continue
        pair = list(structures_of(item, format, types))
        if len(pair) != 2 or len(found) % 2:
            count = 1 if len(found) % 2 else len(pair)
            raise InputError(f"pair {len(found) // 2} must be a start and an end, not {count} structures")
        found += pair
    return found


@known_keywords
def neb(
    pairs: object,
    model: object = MODEL,
    *,
    images: int = defaults.IMAGES,
    fmax: float = defaults.FMAX,
    steps: int = defaults.STEPS,
    as_given: bool = False,
    plot: FileName | None = None,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> list[Band]:
    """Find the path of least energy between each start and end, and its barrier. Bands are in input order.

    pairs: [(start, end), ...] of whatever `relax` takes as a structure, or files whose structures pair up.
    model: as for `relax`.
    images: between the ends, which are relaxed first.
    as_given: do not shift or turn an end onto its start, nor renumber its like atoms.
    """
    task = Banding(BandSettings(images=images, fmax=fmax, steps=steps, as_given=as_given))
    path = as_optional_path("plot", plot)
    if as_flag("overwrite", overwrite) and path is None:
        raise InputError("overwrite replaces a plot, and none was asked for")
    with locking([] if path is None else [path]):
        if path is not None:
            check_picture(path, overwrite)
        ends = _ends_in_turn(pairs, format, types)
        count = count_pairs(len(ends))
        seconds, _ = sized(ends, task.expected_calls, model, device)
        potential = placed(
            model, device, precision, head, None, seconds, d3=d3, symmetry=symmetry, more_trials=task.trials
        )
        given = ((n, Ends(n, ends[2 * n], ends[2 * n + 1])) for n in range(count))
        found = dict(BandSearch(potential, task.bands).stream(given))
        bands = [found[n] for n in range(count)]
        if path is not None:
            write_picture(path, bands[:MOST_DRAWN], count, None)
    _warn_of_unfinished(bands)
    return bands


@known_keywords
def neb_files(
    inputs: FileName | Iterable[FileName],
    output: FileName,
    model: object = MODEL,
    *,
    images: int = defaults.IMAGES,
    fmax: float = defaults.FMAX,
    steps: int = defaults.STEPS,
    as_given: bool = False,
    plot: FileName | None = None,
    output_format: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> BandsOutcome | None:
    """Do what `cellsmith neb` does, as `relax_files`. The outcome's `bands` has each band's barriers."""
    request = Request(
        inputs=input_paths(inputs),
        outputs=Outputs(as_path("output", output), plot=as_optional_path("plot", plot)),
        output_format=output_format,
        resume=resume,
        overwrite=overwrite,
        format=format,
        types=types,
        model=model,
        device=device,
        precision=precision,
        head=head,
        d3=d3,
        symmetry=symmetry,
    )
    task = Banding(BandSettings(images=images, fmax=fmax, steps=steps, as_given=as_given))
    return cast(BandsOutcome | None, run_job(BandJob(task, request)))
