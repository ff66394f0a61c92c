"""`cellsmith homogenize`."""

import json
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from cellsmith.cli.common import DeviceOption, JsonOption, OverwriteOption, PrecisionOption, finish, progress
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output

if TYPE_CHECKING:
    from cellsmith.voxels.result import Homogenized

NUMBER = r"[-+]?[\d.][\d.,]*(e[-+]?\d+)?[,;]?"
NAME = r"[^\W\d]+"
# How an option's value ends, and a word that goes on with it, as in `100 x 100` and `1: E = 2, nu = 0.3`.
CONTINUATIONS = [
    (rf"(.*[ =])?{NUMBER}|.* x", NUMBER),
    (r"(.* )?\d+", "x"),
    (r".*[:=].*", rf"{NAME}=({NUMBER})?|nu|g|[,;]"),
    (r".*[:=,;]", rf"{NAME}(=.*)?|{NUMBER}({NAME}=.*)?"),
    (r"[^-].*", r"[:=].*"),
]
PHASE_HELP = "LABEL:E=210,nu=0.3 or LABEL:K=175,G=81 or LABEL:k=129 or LABEL:void. Repeat it for each label."
LOAD_HELP = "For --fields: a case (default: xx or x), or the macroscopic Voigt strain or gradient."


def _continues(value: str, word: str) -> bool:
    return any(re.fullmatch(a, value.lower()) and re.fullmatch(b, word.lower()) for a, b in CONTINUATIONS)


class Numbers(TyperCommand):
    """Lets an option be followed by any count of numbers or name=number pairs, which reach it as one text."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined and _continues(joined[-1], word):
                joined[-1] += f" {word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def numbers(option: str, text: str | None, kind: type) -> list[Any] | None:
    if kind is float and text and any(re.fullmatch(r"\d+,\d+", word) for word in text.split()):
        raise InputError(
            f"{option} {text} is ambiguous: write decimals with a point, and part them by spaces"
        )
    try:
        return None if text is None else [kind(word) for word in re.split(r"[\sx,]+", text.strip().lower())]
    except ValueError:
        raise InputError(f"{option} takes {'whole ' * (kind is int)}numbers, not {text!r}") from None


def homogenize(
    image: Annotated[
        Path, Argument(help=".npy, TIFF, PNG, HDF5, NetCDF, .vti, a folder of slices, or raw bytes.")
    ],
    phase: Annotated[list[str] | None, Option(help=PHASE_HELP)] = None,
    shape: Annotated[str | None, Option(metavar="NX NY [NZ]", help="Of raw bytes, with x fastest.")] = None,
    dtype: Annotated[str | None, Option(help="Of raw bytes: uint8 (default), uint16, '>u2', ...")] = None,
    variable: Annotated[str | None, Option(help="The array to read, in a file with several.")] = None,
    axes: Annotated[str | None, Option(help="The file's axes, slowest first, such as zyx.")] = None,
    spacing: Annotated[str | None, Option(metavar="DX DY [DZ]", help="Voxel edges, in any unit.")] = None,
    plane: Annotated[str | None, Option(help="In 2D: strain (default) or stress.")] = None,
    tolerance: Annotated[float, Option(help="Relative error allowed in the tensor.")] = 1e-5,
    max_iterations: Annotated[int, Option(help="For each load case.")] = 5000,
    preconditioner: Annotated[str, Option(help="auto, multigrid or fft.")] = "auto",
    output: Annotated[Path | None, Option("--output", "-o", help="Write the result as .json.")] = None,
    fields: Annotated[Path | None, Option(help="Write local stress and strain, or flux, as .vti.")] = None,
    load: Annotated[str | None, Option(help=LOAD_HELP)] = None,
    plot: Annotated[Path | None, Option(help="Plot the directional stiffness as .png, .pdf or .svg.")] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "single",
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Find the effective stiffness or conductivity of a periodic, segmented image."""
    _check_outputs(image, {".json": output, ".vti": fields, ".png .pdf .svg": plot}, overwrite)
    if load is not None and fields is None:
        raise InputError("--load is the load of the local fields; give --fields FILE.vti too")
    from cellsmith.core.ranks import join
    from cellsmith.core.timers import Timers
    from cellsmith.voxels import homogenize as library
    from cellsmith.voxels.images import read_image
    from cellsmith.voxels.phases import are_elastic, parse_phases

    phases, timers, (chosen, ranks) = parse_phases(phase or []), Timers(), join(device, precision)
    with timers("read"):
        found = read_image(
            image, shape=numbers("--shape", shape, int), dtype=dtype, variable=variable, axes=axes,
            known=phases, admit=lambda size: library.check_size(size, are_elastic(phases), chosen, ranks),
        )  # fmt: skip
    if found.material:
        phases = parse_phases({0: "void", 1: found.material}) | phases
    with (
        progress("load cases") as show,
        warnings.catch_warnings(action="ignore", category=library.NotConverged),
    ):
        result = library.homogenize(
            found.labels, phases, spacing=numbers("--spacing", spacing, float) or found.spacing,
            plane=plane or (found.labels.ndim == 2 and found.plane) or "strain", tolerance=tolerance,
            max_iterations=max_iterations, preconditioner=preconditioner, device=chosen.where,
            load=fields and (load or ("xx" if are_elastic(phases) else "x")),
            precision=precision, ranks=ranks, progress=show if ranks.rank == 0 else None,
        )  # fmt: skip
    if ranks.rank == 0:
        result.settings.update(image=str(image), axes=found.axes)
        with timers("write"):
            _write(result, found.labels, output, fields, plot)
        text = f"Read {image}, with its axes stored as {', '.join(found.axes)} (slowest first)\n{result}"
        finish(result.summary(), text, timers.seconds() | result.seconds, as_json, result.converged)


def _check_outputs(image: Path, outputs: dict[str, Path | None], overwrite: bool) -> None:
    for suffixes, path in outputs.items():
        if path is None:
            continue
        if path.suffix.lower() not in suffixes.split():
            raise InputError(f"{path} must end in {' or '.join(suffixes.split())}")
        if path.exists() and image.exists() and path.samefile(image):
            raise InputError(f"{path} is the input; give the output another name")
        check_output(path, overwrite)


def _write(
    result: "Homogenized", labels: Any, output: Path | None, fields: Path | None, plot: Path | None
) -> None:
    element = result.element
    if output:
        result.save(output)
    if fields:
        from cellsmith.voxels.vti import write_vti

        arrays = {"label": labels.astype("i8") if labels.dtype.kind == "f" else labels} | {
            f"{name}_{part}": field[..., i]
            for name, field in result.fields.items()
            for i, part in enumerate(element.names)
        }
        write_vti(fields, arrays, result.settings["spacing"], json.dumps(result.summary()))
    if plot:
        from cellsmith.voxels.plots import plot_directional

        plot_directional(plot, result.tensor, element.elastic, element.dimension)
