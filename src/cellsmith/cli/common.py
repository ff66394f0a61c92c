"""Options and printing that all commands share. Results go to standard output, progress to standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, TextIO

import typer

STARTED = time.perf_counter()
LOG_SECONDS = 10  # between two lines of progress, where they pile up in a file

DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda (also for ROCm) or cuda:N.")]
PrecisionOption = Annotated[str, typer.Option(help="single or double.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON summary on standard output.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]


def printable(value: object) -> str:
    """Its text on one line, with the characters that a terminal would obey written as escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int, str], None]]:
    """Yield `show(done, text)`: a live bar on a terminal, and a line now and then in a log."""
    if not sys.stderr.isatty():
        last = time.perf_counter()

        def log(done: int, text: str) -> None:
            nonlocal last
            if time.perf_counter() - last > LOG_SECONDS:
                last = time.perf_counter()
                count = f"{done}/{total}" if total else done
                note(f"{title}: {count} {text}")

        yield log
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(title, markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, text: bar.update(task, completed=done, description=text)


def finish(
    summary: Mapping[str, object],
    text: str,
    stages: dict[str, float],
    as_json: bool,
    ok: bool,
    file: TextIO | None = None,
) -> None:
    """Print the closing summary with the time of each stage, and exit with 0, or with 1 unless `ok`."""
    seconds = time.perf_counter() - STARTED
    stages = {"start-up and other": max(seconds - sum(stages.values()), 0.0)} | stages
    if as_json:
        print(json.dumps({**summary, "seconds": seconds, "stages": stages}), file=file, flush=True)
    else:
        rows = [f"  {name:<20}{spent:9.2f} s" for name, spent in (stages | {"total": seconds}).items()]
        print(*map(printable, text.split("\n")), "Time", *rows, sep="\n", file=file, flush=True)
    raise typer.Exit(0 if ok else 1)
