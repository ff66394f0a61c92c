"""The file that lets a design go on from where it stood, on any number of ranks.

It is an .npz. Its array `about` is JSON, with the stamp, the settings and the state's numbers. Its others
are `density`, `part`, `leader`, `best_density`, `best_solid`, `best_part` and `frame_N`, as far as
there are any.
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
from cellsmith.topology.making.verdict import WORST_SCORE, Verdict
from cellsmith.topology.running.state import Calibration, Candidate, Iterate, Leader, RunState, Snapshot
from cellsmith.topology.settings import DesignSettings

WORK_PER_SAVE = 30  # the time between two saves, over the time that the last one took
FRAME = "frame_"
LAST_COMMON_STAGE = 4  # up to here, the first format's stages are those of today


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
        "symmetry": state.symmetry,
        "scouts": state.scouts,
        "stage": state.stage,
        "stage_evaluations": state.stage_evaluations,
        "proximal_weight": state.proximal_weight,
        "excess": state.excess,
        "evaluations": state.evaluations,
        "iterations": state.iterations,
        "history": [iterate.stored() for iterate in snapshot.history],
        "leader": None if state.leader is None else state.leader.value,
        "calibration": None if state.calibration is None else asdict(state.calibration),
        "errors": state.errors,
        "best": None if state.best is None else asdict(state.best.verdict),
    }


def _stored_arrays(snapshot: Snapshot) -> dict[str, np.ndarray]:
    state = snapshot.state
    arrays = {f"{FRAME}{place}": frame for place, frame in snapshot.frames.items()}
    if snapshot.density is not None:
        arrays["density"] = snapshot.density
    if state.part is not None:
        arrays["part"] = state.part
    if state.leader is not None:
        arrays["leader"] = state.leader.field
    if state.best is not None:
        arrays["best_solid"] = state.best.solid
        arrays["best_density"] = state.best.density
        if state.best.part is not None:
            arrays["best_part"] = state.best.part
    return arrays


def _upgraded(numbers: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """From the first format. A cell that had been cut goes on from its density.

    A finished cell stays the staircase that it was, but if it has missed, any smooth part is preferred.
    """
    upgraded = {
        **numbers,
        "symmetry": settings["symmetry"] if numbers["spent"] else None,
        "scouts": 0,
        "stage_evaluations": numbers["spent"],
        "proximal_weight": numbers["caution"],
        "leader": None,
        "calibration": None,
        "errors": [],
    }
    if settings["phase_field"] is None:
        upgraded["stage"] = min(numbers["stage"], LAST_COMMON_STAGE)
        upgraded["proximal_weight"] = None
        if numbers["best"] is not None:
            upgraded["best"] = numbers["best"] | {"score": WORST_SCORE}
    return upgraded


def _restored(numbers: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Snapshot:
    state = RunState(
        attempt=numbers["attempt"],
        stage=numbers["stage"],
        symmetry=numbers["symmetry"],
        scouts=numbers["scouts"],
        stage_evaluations=numbers["stage_evaluations"],
        proximal_weight=numbers["proximal_weight"],
        excess=numbers["excess"],
        evaluations=numbers["evaluations"],
        iterations=numbers["iterations"],
        part=arrays.get("part"),
        errors=numbers["errors"],
    )
    if numbers["leader"] is not None:
        state.leader = Leader(numbers["leader"], arrays["leader"])
    if numbers["calibration"] is not None:
        state.calibration = Calibration(**numbers["calibration"])
    if numbers["best"] is not None:
        verdict = Verdict(**numbers["best"])
        state.best = Candidate(verdict, arrays["best_solid"], arrays["best_density"], arrays.get("best_part"))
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
            first_format = DESIGN_CHECKPOINT.check(about) == 1
            settings = dict(about["settings"])
            numbers = _upgraded(about["state"], settings) if first_format else about["state"]
            snapshot = _restored(numbers, arrays)
        except (zipfile.BadZipFile, EOFError) as error:
            if self._writes:
                warnings.warn(f"{self.path} is damaged ({error}), so the design starts anew", stacklevel=3)
            return Snapshot()
        except DAMAGE as error:
            cause = cause_of(error)
            raise InputError(f"{self.path} is not a checkpoint that this release reads: {cause}") from error
        self._settings.check_resumes(self.path, settings, first_format)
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
