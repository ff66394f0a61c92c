from pathlib import Path

from cellsmith.atoms import defaults
from cellsmith.cli import common, structures
from cellsmith.core.defaults import DEVICE, MODEL, PRECISION


def evaluate(
    inputs: structures.Inputs,
    output: structures.Output = Path(defaults.EVALUATED_FILE),
    model: structures.ModelOption = MODEL,
    head: structures.HeadOption = None,
    d3: structures.D3Option = None,
    format: structures.FormatOption = None,
    types: structures.TypesOption = None,
    output_format: structures.OutputFormat = None,
    summary: structures.SummaryOption = None,
    device: common.DeviceOption = DEVICE,
    precision: common.PrecisionOption = PRECISION,
    no_symmetry: structures.NoSymmetryOption = False,
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Compute energy, forces and stress. Nothing moves."""
    from cellsmith.atoms.jobs.job import Request
    from cellsmith.atoms.jobs.outputs import Outputs
    from cellsmith.atoms.jobs.tasks import Evaluating

    request = Request(
        inputs=inputs,
        outputs=Outputs(output, summary),
        format=format,
        types=structures.symbols(types),
        output_format=output_format,
        model=model,
        head=head,
        d3=d3,
        device=device,
        precision=precision,
        symmetry=not no_symmetry,
        resume=resume,
        overwrite=overwrite,
    )
    structures.run(Evaluating(), request, as_json)
