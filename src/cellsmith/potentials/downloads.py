"""A published checkpoint: its makers' address, its checksum, and where their own package keeps a copy."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from cellsmith.core.cache import cache_folder
from cellsmith.core.errors import InputError


class Coverage(NamedTuple):
    """The elements of a model's training data."""

    symbols: str
    numbers: tuple[int, ...]

    def __str__(self) -> str:
        return f"{len(self.numbers)}: {self.symbols}"


MATERIALS = Coverage("H-Bi, Ac-Pu", (*range(1, 84), *range(89, 95)))
PATIENCE_SECONDS = 30  # with a silent server; a node without a network should not hang


@dataclass(frozen=True)
class Hosted:
    """A checkpoint that is downloaded from its makers."""

    url: str
    licence: str
    sha256: str
    elements: Coverage = MATERIALS
    with_dispersion: tuple[str | None, ...] = ()  # the heads that learned it. None stands for the only head

    @property
    def path(self) -> Path:
        return cache_folder("models") / self.url.rpartition("/")[2]

    def makers_copies(self) -> list[Path]:
        """Where the makers' package puts its own download."""
        return []

    def advice(self) -> str:
        """How to get the file on a machine that cannot download it."""
        return f"Fetch it elsewhere and save it as {self.path}"

    def cached(self) -> Path | None:
        return next((path for path in [self.path, *self.makers_copies()] if path.is_file()), None)

    def fetch(self) -> Path:
        path = self.cached()
        if path is None:
            return self._download()
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == self.sha256:
                return path
        raise InputError(
            f"{path} does not have the published checksum; delete it to download it again, "
            "or give its path as the model to use it as it is"
        )

    def _download(self) -> Path:
        import pooch  # slow to import

        try:
            download = pooch.HTTPDownloader(timeout=PATIENCE_SECONDS)
            return Path(
                pooch.retrieve(self.url, self.sha256, self.path.name, self.path.parent, downloader=download)
            )
        except OSError as error:
            raise InputError(f"cannot download {self.url}: {_cause(error)}. {self.advice()}") from error
        except ValueError as error:
            raise InputError(
                f"{self.url} did not arrive with the published checksum, and was discarded. "
                "To use it all the same, fetch it yourself and give its path as the model"
            ) from error


def _cause(error: OSError) -> str:
    response = getattr(error, "response", None)
    if response is not None:
        return f"the server answered with status {response.status_code}"
    if error.filename:
        return f"{error.filename} cannot be written ({error.strerror}); CELLSMITH_CACHE moves the cache"
    return error.strerror or "the connection failed"


class MaceFile(Hosted):
    def makers_copies(self) -> list[Path]:
        """Under either of mace-torch's ways to name it."""
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mace"
        return [folder / re.sub(r"\W", "", self.path.name), folder / self.path.name]


class NequixFile(Hosted):
    def makers_copies(self) -> list[Path]:
        return [Path.home() / ".cache/nequix/models" / self.path.name]


def _sevenn_folders() -> list[Path]:
    """That of the checkpoints in the `sevenn` package, if it is installed. It is never imported."""
    spec = find_spec("sevenn")
    return [Path(spec.origin).parent / "pretrained_potentials"] if spec and spec.origin else []


@dataclass(frozen=True)
class SevenNetFile(Hosted):
    folder: str = field(kw_only=True)  # in which `sevenn` keeps it

    def makers_copies(self) -> list[Path]:
        roots = [*_sevenn_folders(), Path.home() / ".cache/sevennet"]
        return [root / self.folder / self.path.name for root in roots]


class Packaged(Hosted):
    """A checkpoint that also comes inside `sevenn`. Its address ends with its path there."""

    def _installed(self) -> Path | None:
        paths = [root.joinpath(*self.url.split("/")[-2:]) for root in _sevenn_folders()]
        return next((path for path in paths if path.is_file()), None)

    def advice(self) -> str:
        return f"{super().advice()}, or install the package that holds it: pip install sevenn"

    def cached(self) -> Path | None:
        return self._installed() or super().cached()

    def fetch(self) -> Path:
        return self._installed() or super().fetch()
