"""The refusal of a file that cannot be read."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cellsmith.core.errors import InputError
from cellsmith.core.stored import cause_of


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Each library has its own errors for a damaged file. Python's would tell a user nothing."""
    try:
        yield
    except Exception as error:
        cause = cause_of(error)
        home = type(error).__module__.partition(".")[0]
        if home != "cellsmith" and home not in sys.stdlib_module_names:
            cause += f" ({' '.join(str(error).split())})"
        raise InputError(f"cannot read {path}: {cause}") from error
