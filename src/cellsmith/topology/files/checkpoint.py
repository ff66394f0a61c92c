"""Where a design stands, and the file that lets it go on from there, on any number of ranks."""

import json
import os
import re
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cellsmith.core.claim import on_first_rank
from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, is_stream, locking, replacing
from cellsmith.core.ranks import Ranks

FORMAT, FORMAT_VERSION = "cellsmith design checkpoint", 1
PATIENCE = 30  # work between two saves, over the time that the last one took


class Interrupted(Exception):
    """The design was asked to stop, and has saved its checkpoint."""


@dataclass
class State:
    attempt: int = 0
    stage: int = 0  # one past the plan's last while the 0/1 cell is finished
    spent: int = 0  # evaluations in this stage
    caution: float | None = None
    excess: float = 0.0  # of the solid fraction, that an optimum takes over what it is told to
    evaluations: int = 0
    iterations: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Any] | None = None  # what is known of the best finished attempt, besides its arrays
    # density, solid, best_density, best_solid and frame_N, as far as there are any.
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def next_stage(self) -> None:
        self.stage, self.spent, self.caution = self.stage + 1, 0, None

    def next_attempt(self) -> None:
        self.attempt, self.stage, self.spent, self.excess = self.attempt + 1, 0, 0, 0.0
        self.arrays.pop("solid", None)


def check_same(path: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    for name, value in json.loads(json.dumps(settings)).items():
        if stored.get(name) != value:
            change = (
                "is another" if name in ("target", "start") else f"was {stored.get(name)}, and is now {value}"
            )
            raise InputError(
                f"cannot resume from {path}: {name} {change}; restore it, or start anew with --overwrite"
            )


def crystal_choice(solid: str | Path) -> str:
    """The colon and id that may follow the name of a solid's file."""
    found = re.search(r"(?is)(?<=\.json):.*", str(solid))
    return found[0] if found else ""


def input_files(options: Mapping[str, Any]) -> dict[str, Path]:
    """The files that a design's options name."""
    files = {}
    for option in ("start", "target", "solid"):
        if isinstance(given := options.get(option), str | Path):
            path = Path(str(given).removesuffix(crystal_choice(given)).strip())
            if os.path.isfile(path) or is_stream(path):
                files[option] = path
    return files


@contextmanager
def holding(path: Path | None, options: Mapping[str, Any], ranks: Ranks) -> Iterator[None]:
    """Keep other jobs from the checkpoint, which must be none of the design's inputs."""
    with ExitStack() as stack:

        def lock() -> None:
            if path is not None:
                stack.enter_context(locking([path], input_files(options).values()))
                check_output(path, overwrite=True)

        on_first_rank(ranks, lock)
        yield


class Checkpoint:
    """Saves as often as costs a thirtieth of the time, and when `stop()` asks. Without a path, nothing."""

    def __init__(
        self, path: Path | None, settings: dict[str, Any], stop: Callable[[], bool] | None, device: Device,
        ranks: Ranks,
    ) -> None:  # fmt: skip
        self.path, self.settings, self.stop, self.device, self.ranks = path, settings, stop, device, ranks
        self._due = 0.0

    def load(self) -> State:
        if self.path is None or not self.path.exists():
            return State()
        try:
            with self.path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                arrays = dict(file)
            about = json.loads(arrays.pop("about").tobytes())
            if about["format"] != FORMAT or about["format_version"] > FORMAT_VERSION:
                raise ValueError(f"it is {about['format']!r}, format version {about['format_version']}")
            state = State(**about["state"], arrays=arrays)
        except (zipfile.BadZipFile, EOFError) as error:
            if self.ranks.rank == 0:
                warnings.warn(f"{self.path} is damaged ({error}), so the design starts anew", stacklevel=3)
            return State()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is not a checkpoint that this release reads: {error}") from error
        check_same(self.path, about["settings"], self.settings)
        return state

    def offer(self, state: Callable[[], State]) -> None:
        """Every rank calls this at the same moments. `state` gathers the fields, only to save them."""
        flags = [bool(self.stop and self.stop()), self.path is not None and time.perf_counter() >= self._due]
        if self.ranks.size > 1:
            flags = self.ranks.max_(self.device.tensor(flags, torch.int32)).tolist()
        if self.path is not None and any(flags):
            began = time.perf_counter()
            self.save(state())
            took = time.perf_counter() - began
            self._due = began + (1 + PATIENCE) * took if self.ranks.rank == 0 else np.inf
        if flags[0]:
            raise Interrupted

    def save(self, state: State) -> None:
        if (path := self.path) is None or self.ranks.rank > 0:
            return
        plain = {item.name: getattr(state, item.name) for item in fields(state) if item.name != "arrays"}
        about = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "state": plain,
        }
        arrays: dict[str, Any] = state.arrays | {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)}
        try:
            with replacing(path) as partial, partial.open("wb") as file:
                np.savez(file, **arrays)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror or error}; make room, and resume") from error
