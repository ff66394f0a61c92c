"""The `cellsmith` command. Each command's file parses, calls the library and prints.

Those files import the library inside their functions, so that `--help` answers at once.
"""

import errno
import gc
import io
import sys
import warnings
from typing import Annotated

import typer

from cellsmith import __version__
from cellsmith.cli import design, doctor, elastic, evaluate, export, md, models, neb, phonons, relax
from cellsmith.cli.common import note
from cellsmith.cli.homogenize import homogenize
from cellsmith.cli.numbers import Numbers
from cellsmith.cli.structures import Elements
from cellsmith.core.errors import InputError
from cellsmith.core.signals import exit_status, on_signals

WRONG_PATH = (errno.ENAMETOOLONG, errno.ELOOP)  # faults of the call, and not of the machine
GC_THRESHOLD = 200_000  # objects. Collecting while PyTorch and SciPy load frees nothing, and takes 0.5 s

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command(cls=Numbers)(homogenize)
app.command(cls=Numbers)(design.design)
app.command(cls=Numbers)(export.export)
app.command(cls=Elements)(relax.relax)
app.command(cls=Elements)(evaluate.evaluate)
app.command(cls=Elements)(elastic.elastic)
app.command(cls=md.NumbersAndElements)(md.md)
app.command(cls=md.NumbersAndElements)(phonons.phonons)
app.command(cls=Elements)(neb.neb)
app.command()(doctor.doctor)
app.add_typer(models.app, name="models")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cellsmith {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Relax crystals and run their dynamics, and homogenize and design metamaterial cells."""


def _cause(error: OSError) -> str:
    if error.strerror is None:
        return str(error)
    return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an id may have letters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with on_signals(lambda number: sys.exit(exit_status(number))), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"warning: {message}")
            app(prog_name="cellsmith")
    except InputError as error:
        note(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        note(f"error: {_cause(error)}")
        sys.exit(2 if error.errno in WRONG_PATH else 1)
    except MemoryError as error:
        note(f"error: out of memory. {error}")
        sys.exit(1)
    finally:
        if "triton" not in sys.modules:  # whose bindings would print a list of what was not collected
            gc.freeze()  # collecting as the interpreter ends is wasted too
