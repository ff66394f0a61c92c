"""`cellsmith homogenize`."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from cellsmith.cli.common import (
    DeviceOption,
    JsonOption,
    OverwriteOption,
    PrecisionOption,
    finish,
    printable,
    progress,
)
from cellsmith.core.errors import InputError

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
    outputs = _outputs({".json": output, ".vti": fields, ".png .pdf .svg": plot})
    if load is not None and fields is None:
        raise InputError("--load is the load of the local fields; give --fields FILE.vti too")
    if overwrite and not outputs:
        raise InputError("--overwrite has nothing to replace; give -o, --fields or --plot")
    from cellsmith.core.claim import claiming
    from cellsmith.core.ranks import join
    from cellsmith.core.timers import Timers
    from cellsmith.voxels import homogenize as library
    from cellsmith.voxels.files.images import read_image
    from cellsmith.voxels.physics.phases import are_elastic, parse_phases
    from cellsmith.voxels.trial import place_cell

    phases = parse_phases(phase or [])
    chosen, ranks = join(device, precision)
    timers = Timers()

    def admit(size: Sequence[int]) -> None:
        nonlocal chosen
        chosen = place_cell(size, phases, chosen, ranks)
        library.check_size(size, are_elastic(phases), chosen, ranks)

    with claiming(outputs, _files_of(image), overwrite, ranks) as claim:
        with timers("read"):
            found = read_image(
                image if image.is_dir() else claim.path_of(image),
                shape=numbers("--shape", shape, int),
                dtype=dtype,
                variable=variable,
                axes=axes,
                known=phases,
                admit=admit,
            )
        if found.material:
            phases = parse_phases({0: "void", 1: found.material}) | phases
        if fields and load is None:
            load = "xx" if are_elastic(phases) else "x"
        if plane is None and found.labels.ndim == 2 and are_elastic(phases):
            plane = found.plane
        with (
            progress("load cases") as show,
            warnings.catch_warnings(action="ignore", category=library.NotConverged),
        ):
            result = library.homogenize(
                found.labels,
                phases,
                spacing=numbers("--spacing", spacing, float) or found.spacing,
                plane=plane,
                tolerance=tolerance,
                max_iterations=max_iterations,
                preconditioner=preconditioner,
                load=load,
                device=chosen,
                precision=precision,
                ranks=ranks,
                progress=show if ranks.rank == 0 else None,
            )
        if ranks.rank > 0:
            return
        claim.check_unchanged()
        result.settings.update(image=str(image), axes=found.axes)
        with timers("write"):
            _write(result, found.labels, output, fields, plot)
    origin = f"Read {printable(image)}, with its axes stored as {', '.join(found.axes)} (slowest first)"
    stages = timers.seconds() | result.seconds
    finish(result.summary(), f"{origin}\n{result}", stages, as_json, result.converged)


def _outputs(by_suffixes: dict[str, Path | None]) -> list[Path]:
    for suffixes, path in by_suffixes.items():
        if path is not None and path.suffix.lower() not in suffixes.split():
            raise InputError(f"{path} must end in {' or '.join(suffixes.split())}")
    return [path for path in by_suffixes.values() if path is not None]


def _files_of(image: Path) -> list[Path]:
    """The file itself, or a folder's slices."""
    from cellsmith.voxels.files.images.pictures import PICTURES, TIFFS

    if not image.is_dir():
        return [image]
    return [file for file in image.iterdir() if file.suffix.lower() in PICTURES + TIFFS]


def _write(
    result: "Homogenized", labels: Any, output: Path | None, fields: Path | None, plot: Path | None
) -> None:
    element = result.element
    if output:
        result.save(output)
    if fields:
        from cellsmith.voxels.files.vti import write_vti

        arrays = {"label": labels.astype("i8") if labels.dtype.kind == "f" else labels} | {
            f"{name}_{part}": field[..., i]
            for name, field in result.fields.items()
            for i, part in enumerate(element.names)
        }
        write_vti(fields, arrays, result.settings["spacing"], json.dumps(result.summary()))
    if plot:
        from cellsmith.voxels.plots import plot_directional

        plot_directional(plot, result.tensor, element.elastic, element.dimension)
