"""What files say of their own format, and whether a stored job is the one that is asked for now.

A format's version rises whenever its layout changes. Every earlier version still opens.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from cellsmith.core.errors import InputError


class LaterFormat(InputError):
    """The file is whole, but a later release wrote it."""


# What a damaged file raises, in the libraries that read it and in the code that takes its entries.
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, ArithmeticError)


def cause_of(error: Exception) -> str:
    """One of `DAMAGE`, in the user's words."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, KeyError):
        return f"it lacks the entry {error}"
    if isinstance(error, OSError) and (error.errno or 0) > 0:  # netCDF's own numbers are negative
        return str(error.strerror)
    return "it is damaged, cut short or of another kind"


@dataclass(frozen=True)
class Stamp:
    name: str | None  # None where the file's own name tells its format
    version: int

    def written(self) -> dict[str, str | int]:
        """The entries to store."""
        version: dict[str, str | int] = {"format_version": self.version}
        return version if self.name is None else {"format": self.name} | version

    def check(self, stored: object) -> int:
        """The version of a file with these entries. Errors say "it", for the caller to name the file."""
        entries = stored if isinstance(stored, Mapping) else {}
        found = entries.get("format")
        if self.name is not None and not (isinstance(found, str) and found == self.name):
            cause = "it names no format" if found is None else f"its format is {found!r}"
            raise InputError(f"{cause}, where {self.name!r} is expected")
        version = entries.get("format_version")
        if not isinstance(version, Integral):
            raise InputError("it has no format version")
        if int(version) > self.version:
            raise LaterFormat(f"it has format version {version}, from a later release of cellsmith")
        return int(version)


ELASTIC = Stamp("cellsmith-elastic", 2)
JOURNAL = Stamp(None, 2)
DYNAMICS_RESTART = Stamp("cellsmith md restart", 1)
HOMOGENIZED = Stamp("cellsmith homogenize", 2)
DESIGN = Stamp("cellsmith design", 2)
DESIGN_CHECKPOINT = Stamp("cellsmith design checkpoint", 2)


def difference(
    stored: Mapping[str, object], current: Mapping[str, object], unquoted: Collection[str] = ()
) -> str | None:
    """The first setting that differs as JSON holds it, in words. One that is absent counts as None.

    The values of the settings in `unquoted` would tell a reader nothing, as with hashes and matrices.
    """
    current = json.loads(json.dumps(current))
    for name in {**stored, **current}:
        old = stored.get(name)
        new = current.get(name)
        if old == new:
            continue
        if name in unquoted:
            return f"{name} is another"
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return f"{name} was {_shown(old)}, and now is {_shown(new)}"
        change = difference(old, new, unquoted)
        if change:
            return change
    return None


def _shown(value: object) -> object:
    return "absent" if value is None else value


def check_resumable(
    path: Path, stored: Mapping[str, object], current: Mapping[str, object], unquoted: Collection[str] = ()
) -> None:
    """Refuse to go on from `path` with other settings than those that it was made with."""
    change = difference(stored, current, unquoted)
    if change:
        raise InputError(
            f"cannot resume from {path}: {change}; restore it, or start anew with --overwrite and no --resume"
        )
