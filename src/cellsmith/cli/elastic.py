import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cellsmith.cli import common, structures

SHOWN = 20  # results printed, from a file small enough to hold no more than a few hundred


def _moduli(result: dict[str, Any]) -> str:
    if not result["stable"]:
        return f"mechanically unstable, as {result['instability']}"
    bulk, shear, young = (result[f"{name}_modulus_gpa"]["hill"] for name in ("bulk", "shear", "youngs"))
    return (
        f"K = {bulk:.1f} GPa, G = {shear:.1f} GPa, E = {young:.1f} GPa, "
        f"nu = {result['poissons_ratio']['hill']:.3f} (Hill); asymmetry {result['asymmetry']:.1%}"
    )


def _table(path: Path) -> list[str]:
    if path.stat().st_size > 2**20:
        return []
    stored = json.loads(path.read_text())
    results = [result for result in stored["results"] if result["status"] == "converged"][:SHOWN]
    lines = []
    for result in results:
        lines.append(f"{result['id']} ({result['formula']}): {_moduli(result)}")
    if len(results) == 1:
        lines.append(f"Stiffness ({stored['convention']})")
        lines += ["".join(f"{value:z9.1f}" for value in row) for row in results[0]["stiffness_gpa"]]
    return lines


def elastic(
    inputs: structures.Inputs,
    output: structures.Output = Path("elastic.json"),
    model: structures.ModelOption = "sevennet-0",
    head: structures.HeadOption = None,
    strain: Annotated[float, typer.Option(help="The strain of the central differences.")] = 0.005,
    fmax: structures.FmaxOption = 0.001,
    steps: structures.StepsOption = 500,
    cell: Annotated[str, typer.Option(help="auto takes bulk crystals only; free takes any cell.")] = "auto",
    keep_symmetry: structures.SymmetryOption = False,
    format: structures.FormatOption = None,
    types: structures.TypesOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "single",
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Relax crystals, then compute their relaxed-ion stiffness in GPa."""
    from cellsmith.atoms.jobs.job import Request
    from cellsmith.atoms.jobs.outputs import Outputs
    from cellsmith.atoms.jobs.tasks import Straining
    from cellsmith.atoms.relax.settings import Settings
    from cellsmith.atoms.studies.elastic import check_options

    settings = Settings(fmax=fmax, steps=steps, cell=cell, keep_symmetry=keep_symmetry)
    check_options(settings, strain)
    request = Request(
        inputs=inputs,
        outputs=Outputs(output),
        format=format,
        types=structures.symbols(types),
        model=model,
        head=head,
        resume=resume,
        overwrite=overwrite,
    )
    structures.run(Straining(settings, strain), request, device, precision, as_json, _table)
