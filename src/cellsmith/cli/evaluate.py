from contextlib import nullcontext
from pathlib import Path

from cellsmith.cli import common, structures


def evaluate(
    inputs: structures.Inputs,
    output: structures.Output = Path("energies.extxyz"),
    model: structures.ModelOption = "sevennet-0",
    head: structures.HeadOption = None,
    format: structures.FormatOption = None,
    output_format: structures.OutputFormat = None,
    summary: structures.SummaryOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "single",
    resume: structures.ResumeOption = False,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Compute energy, forces and stress. Nothing moves."""
    from cellsmith.atoms.files import Writer
    from cellsmith.atoms.runner import Runner
    from cellsmith.atoms.settings import SINGLE_POINT

    job = structures.Job(
        "evaluate", inputs, output, format, model, head, device, precision, resume, overwrite, as_json
    )
    job.run(
        {},
        lambda replace, _: Writer(output, output_format, replace, summary),
        lambda potential, timers, _: nullcontext(Runner(potential, SINGLE_POINT, timers)),
        {"output format": output_format, "summary": summary is not None},
    )
