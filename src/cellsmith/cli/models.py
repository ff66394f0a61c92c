"""`cellsmith models`: list the models that have a name, or check one against its own package."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from cellsmith.cli import common, structures
from cellsmith.core.defaults import DEVICE, PRECISION

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def models(context: typer.Context, as_json: common.JsonOption = False) -> None:
    """List the models that have a name, or check one."""
    if context.invoked_subcommand:
        return
    from cellsmith.potentials.catalogue import MODELS

    rows = [
        {
            "name": name,
            "elements": str(model.elements),
            "licence": model.licence,
            "cached": str(model.cached() or ""),
        }
        for name, model in MODELS.items()
    ]
    if as_json:
        print(json.dumps({"models": rows}))
        return
    heading = {key: key for key in rows[0]}
    for row in [heading, *rows]:
        print(f"{row['name']:<22}{row['elements']:<27}{row['licence']:<23}{row['cached'] or 'no'}")


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="A name or a checkpoint file.")],
    head: structures.HeadOption = None,
    device: common.DeviceOption = DEVICE,
    precision: common.PrecisionOption = PRECISION,
    as_json: common.JsonOption = False,
) -> None:
    """Compare cellsmith with the model's own package. That package runs the file's pickle: trust it first."""
    from cellsmith.atoms.check import check_model

    with redirect_stdout(sys.stderr):  # the packages print as they load
        result = check_model(model, device, precision, head)
    lines = [f"{result.description['model']} against {result.package}, on {result.structures} structures"]
    lines += [f"  {name:<7} relative error {error:.1e}" for name, error in result.errors.items()]
    verdict = "They agree" if result.agrees else "They DO NOT agree"
    lines.append(f"{verdict} within {result.tolerance:.0e}.")
    summary = result.description | {
        "package": result.package,
        "structures": result.structures,
        "errors": result.errors,
        "tolerance": result.tolerance,
        "agrees": result.agrees,
    }
    common.finish(summary, "\n".join(lines), {}, as_json, ok=result.agrees)
