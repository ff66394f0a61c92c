"""The file that lets a design go on from where it stood, on any number of ranks.

It is an .npz. Its array `about` is JSON, with the stamp, the settings and the state's numbers. Its others
are `density`, `solid`, `best_density`, `best_solid` and `frame_N`, as far as there are any.
"""

import json
import math
import time
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith.core.claim import on_first_rank
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, locking, replacing
from cellsmith.core.ranks import Ranks
from cellsmith.core.stored import DAMAGE, DESIGN_CHECKPOINT, cause_of
from cellsmith.topology.making.verdict import Verdict
from cellsmith.topology.running.state import Candidate, Iterate, RunState, Snapshot
from cellsmith.topology.settings import DesignSettings

WORK_PER_SAVE = 30  # the time between two saves, over the time that the last one took
FRAME = "frame_"


class Interrupted(Exception):
    """The design was asked to stop, and has saved its checkpoint."""


@contextmanager
def holding(path: Path | None, inputs: Iterable[Path], ranks: Ranks) -> Iterator[None]:
    """Keep other jobs from the checkpoint, which must be none of the design's inputs."""
    with ExitStack() as stack:

        def lock() -> None:
            if path is not None:
                stack.enter_context(locking([path], inputs))
                check_output(path, overwrite=True)

        on_first_rank(ranks, lock)
        yield


def _stored_numbers(snapshot: Snapshot) -> dict[str, object]:
    state = snapshot.state
    return {
        "attempt": state.attempt,
        "stage": state.stage,
        "spent": state.stage_evaluations,
        "caution": state.proximal_weight,
        "excess": state.excess,
        "evaluations": state.evaluations,
        "iterations": state.iterations,
        "history": [iterate.stored() for iterate in snapshot.history],
        "best": None if state.best is None else asdict(state.best.verdict),
    }


def _stored_arrays(snapshot: Snapshot) -> dict[str, np.ndarray]:
    state = snapshot.state
    arrays = {f"{FRAME}{place}": frame for place, frame in snapshot.frames.items()}
    if snapshot.density is not None:
        arrays["density"] = snapshot.density
    if state.solid is not None:
        arrays["solid"] = state.solid
    if state.best is not None:
        arrays["best_solid"] = state.best.solid
        arrays["best_density"] = state.best.density
    return arrays


def _restored(numbers: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Snapshot:
    state = RunState(
        attempt=numbers["attempt"],
        stage=numbers["stage"],
        stage_evaluations=numbers["spent"],
        proximal_weight=numbers["caution"],
        excess=numbers["excess"],
        evaluations=numbers["evaluations"],
        iterations=numbers["iterations"],
        solid=arrays.get("solid"),
    )
    if numbers["best"] is not None:
        state.best = Candidate(Verdict(**numbers["best"]), arrays["best_solid"], arrays["best_density"])
    history = [Iterate.from_stored(row) for row in numbers["history"]]
    frames = {int(name.removeprefix(FRAME)): arrays[name] for name in arrays if name.startswith(FRAME)}
    return Snapshot(state, history, frames, arrays.get("density"))


class Checkpoint:
    """Every rank reads it, and one `writes` it. Without a path, it holds nothing."""

    def __init__(self, path: Path | None, settings: DesignSettings, writes: bool) -> None:
        self.path = path
        self._settings = settings
        self._writes = writes
        self._next_save = 0.0 if writes and path is not None else math.inf

    @property
    def due(self) -> bool:
        return time.perf_counter() >= self._next_save

    @contextmanager
    def pacing(self) -> Iterator[None]:
        """The longer the block takes to gather and save, the later the next save is due."""
        began = time.perf_counter()
        yield
        ended = time.perf_counter()
        if self._writes:
            self._next_save = ended + WORK_PER_SAVE * (ended - began)

    def load(self) -> Snapshot:
        if self.path is None or not self.path.exists():
            return Snapshot()
        try:
            with self.path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                arrays = dict(file)
            about = json.loads(arrays["about"].tobytes())
            DESIGN_CHECKPOINT.check(about)
            settings = dict(about["settings"])
            snapshot = _restored(about["state"], arrays)
        except (zipfile.BadZipFile, EOFError) as error:
            if self._writes:
                warnings.warn(f"{self.path} is damaged ({error}), so the design starts anew", stacklevel=3)
            return Snapshot()
        except DAMAGE as error:
            cause = cause_of(error)
            raise InputError(f"{self.path} is not a checkpoint that this release reads: {cause}") from error
        self._settings.check_resumes(self.path, settings)
        return snapshot

    def save(self, snapshot: Snapshot) -> None:
        if self.path is None or not self._writes:
            return
        about = {
            **DESIGN_CHECKPOINT.written(),
            "settings": self._settings.stored(),
            "state": _stored_numbers(snapshot),
        }
        arrays: dict[str, Any] = _stored_arrays(snapshot)
        arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        try:
            with replacing(self.path) as partial, partial.open("wb") as file:
                np.savez(file, **arrays)
        except OSError as error:
            cause = error.strerror or error
            raise OSError(f"cannot write {self.path}: {cause}; make room, and resume") from error
