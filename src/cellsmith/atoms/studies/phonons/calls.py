"""`phonons` and `phonons_files`."""

from collections.abc import Iterable, Sequence

import torch

from cellsmith.atoms import defaults
from cellsmith.atoms.calls import collect, run, structures_of
from cellsmith.atoms.driver.results import provenance
from cellsmith.atoms.jobs.calls import FileName, as_path, input_paths, run_job
from cellsmith.atoms.jobs.job import Job, Outcome, Request
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.placement import placed, sized
from cellsmith.atoms.studies.phonons.result import Phonons, phonons_of
from cellsmith.atoms.studies.phonons.settings import PhononSettings
from cellsmith.atoms.studies.phonons.study import EXPECTED_CALLS, PhononStudy
from cellsmith.core.defaults import MODEL
from cellsmith.core.keywords import known_keywords


@known_keywords
def phonons(
    structures: object,
    model: object = MODEL,
    *,
    supercell: Sequence[int] | None = None,
    supercell_length: float | None = None,
    displacement: float = defaults.DISPLACEMENT,
    fmax: float = defaults.PHONON_FMAX,
    steps: int = defaults.STEPS,
    cell: str = defaults.CELL,
    pressure_gpa: float = defaults.PRESSURE_GPA,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> list[Phonons]:
    """Relax structures, and return their vibrations in input order. Structures and model are as for `relax`.

    supercell: the repeats along the three cell vectors. Without it, one is chosen by `supercell_length`.
    """
    settings = PhononSettings(
        supercell=supercell,
        supercell_length=supercell_length,
        displacement=displacement,
        fmax=fmax,
        steps=steps,
        cell=cell,
        pressure_gpa=pressure_gpa,
    )
    items = structures_of(structures, format, types)
    seconds, items = sized(items, EXPECTED_CALLS, model, device)
    potential = placed(model, device, precision, head, settings.relaxation, seconds, d3=d3, symmetry=symmetry)
    study = PhononStudy(potential, settings, provenance(potential, settings.stored()))
    return list(map(phonons_of, collect(run(study, items))))


@known_keywords
def phonons_files(
    inputs: FileName | Iterable[FileName],
    output: FileName,
    model: object = MODEL,
    *,
    supercell: Sequence[int] | None = None,
    supercell_length: float | None = None,
    displacement: float = defaults.DISPLACEMENT,
    temperature_k: float | Sequence[float] = defaults.TEMPERATURES_K,
    fmax: float = defaults.PHONON_FMAX,
    steps: int = defaults.STEPS,
    cell: str = defaults.CELL,
    pressure_gpa: float = defaults.PRESSURE_GPA,
    resume: bool = False,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
    symmetry: bool = True,
) -> Outcome | None:
    """Do what `cellsmith phonons` does, as `relax_files`."""
    from cellsmith.atoms.studies.phonons.task import Vibrating  # only this needs Matplotlib

    request = Request(
        inputs=input_paths(inputs),
        outputs=Outputs(as_path("output", output)),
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
    settings = PhononSettings(
        supercell=supercell,
        supercell_length=supercell_length,
        displacement=displacement,
        fmax=fmax,
        steps=steps,
        cell=cell,
        pressure_gpa=pressure_gpa,
    )
    return run_job(Job(Vibrating(settings, temperature_k), request))
