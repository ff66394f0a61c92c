"""A link in the cache leads from a kernel's recipe to its compiled code, so that a warm start traces nothing.

It holds only while the package's source is the same. Without a recipe there is no link.
"""

from contextlib import suppress

from cellsmith.core.cache import recall, store
from cellsmith.core.kernels.fingerprint import IMPORTED_SOURCE, digest, source_is_unchanged


def _file(recipe: str, version: str) -> str:
    return f"{digest(repr((recipe, IMPORTED_SOURCE, version)))}.link"


def follow(folder: str, recipe: str | None, version: str) -> str | None:
    target = recall(folder, _file(recipe, version)) if recipe else None
    return None if target is None else target.decode()


def leave(folder: str, recipe: str | None, version: str, target: str) -> None:
    if recipe and source_is_unchanged():  # else the package was replaced while it ran
        with suppress(OSError):  # a link only saves time
            store(folder, _file(recipe, version), target.encode())
