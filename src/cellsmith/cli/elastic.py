import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cellsmith.atoms import defaults
from cellsmith.cli import common, structures
from cellsmith.core.defaults import DEVICE, MODEL, PRECISION

SHOWN = 20  # results printed
LARGEST_SHOWN = 2**20  # bytes. A larger file, of over a few hundred results, is not read again to print some


def _moduli(result: dict[str, Any]) -> str:
    """Of a result as `json` has read it."""
    if not result["stable"]:
        return f"mechanically unstable, as {result['instability']}"
    bulk, shear, young = (result[f"{name}_modulus_gpa"]["hill"] for name in ("bulk", "shear", "youngs"))
    return (
        f"K = {bulk:.1f} GPa, G = {shear:.1f} GPa, E = {young:.1f} GPa, "
        f"nu = {result['poissons_ratio']['hill']:.3f} (Hill); asymmetry {result['asymmetry']:.1%}"
    )


def _table(path: Path) -> list[str]:
    if path.stat().st_size > LARGEST_SHOWN:
        return []
    stored = json.loads(path.read_text())
    results = [result for result in stored["results"] if result["status"] == "converged"][:SHOWN]
    lines = [f"{result['id']} ({result['formula']}): {_moduli(result)}" for result in results]
    if len(results) == 1:
        lines.append(f"Stiffness ({stored['convention']})")
        for row in results[0]["stiffness_gpa"]:
            lines.append("".join(f"{value:z9.1f}" for value in row))
    return lines


def elastic(
    inputs: structures.Inputs,
    output: structures.Output = Path(defaults.ELASTIC_FILE),
    model: structures.ModelOption = MODEL,
    head: structures.HeadOption = None,
    d3: structures.D3Option = None,
    strain: Annotated[
        float, typer.Option(help="The strain of the central differences.")
    ] = defaults.ELASTIC_STRAIN,
    fmax: structures.FmaxOption = defaults.ELASTIC_FMAX,
    steps: structures.StepsOption = defaults.STEPS,
    cell: Annotated[
        str, typer.Option(help="auto takes bulk crystals only; free takes any cell.")
    ] = defaults.CELL,
    keep_symmetry: structures.KeepSymmetryOption = False,
    format: structures.FormatOption = None,
    types: structures.TypesOption = None,
    device: common.DeviceOption = DEVICE,
    precision: common.PrecisionOption = PRECISION,
    no_symmetry: structures.NoSymmetryOption = False,
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Relax crystals, then compute their relaxed-ion stiffness in GPa."""
    from cellsmith.atoms.jobs.job import Request
    from cellsmith.atoms.jobs.outputs import Outputs
    from cellsmith.atoms.jobs.tasks import Straining
    from cellsmith.atoms.relax.settings import Settings

    settings = Settings(fmax=fmax, steps=steps, cell=cell, keep_symmetry=keep_symmetry)
    request = Request(
        inputs=inputs,
        outputs=Outputs(output),
        format=format,
        types=structures.symbols(types),
        model=model,
        head=head,
        d3=d3,
        device=device,
        precision=precision,
        symmetry=not no_symmetry,
        resume=resume,
        overwrite=overwrite,
    )
    structures.run(Straining(settings, strain), request, as_json, _table)
