"""What a job's closing summary says, counted from a short note on each structure."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict, cast

from cellsmith.atoms.files import Unreadable

MOST_NAMED = 100  # structures of each kind; the output tells of all
LARGE_VOLUME_CHANGE = 0.5  # of the first volume: rather a collapse or an explosion than a relaxation
SUCCESSES = ("converged", "evaluated", "finished")


class Note(TypedDict, total=False):
    id: str
    source: str
    status: str
    reason: str
    force_calls: int
    cell_relaxed: bool
    volume_change: float
    energy_gain: float  # of one that left a saddle, as are its space groups
    space_groups: str
    steps: int  # bytes of them in the journal, if the job keeps a trajectory


def note_of(info: Mapping[str, Any]) -> Note:
    """From a result's `info`, which ASE leaves untyped."""
    note: Note = {
        "id": str(info["id"]),
        "source": str(info["source"]),
        "status": info["status"],
        "force_calls": int(info["force_calls"]),
    }
    if info.get("cell_relaxed"):
        note["cell_relaxed"] = True
    change = info.get("volume_change") or 0.0
    if abs(change) > LARGE_VOLUME_CHANGE:
        note["volume_change"] = float(change)
    if info.get("saddles_escaped"):
        note["energy_gain"] = float(info["energy_gain"])
        if "space_group_before" in info and "space_group_after" in info:
            note["space_groups"] = f"{info['space_group_before']} to {info['space_group_after']}"
    if "reason" in info:
        note["reason"] = str(info["reason"])
    return note


def note_of_unreadable(item: Unreadable) -> Note:
    return {"source": item.source, "status": "unreadable", "reason": item.reason}


@dataclass
class Examples:
    """How many structures are of one kind, and the first of them."""

    shown: tuple[str, ...] = ("id", "source")
    count: int = 0
    first: list[Note] = field(default_factory=list)

    def add(self, note: Note) -> None:
        self.count += 1
        if self.count <= MOST_NAMED:
            kept = {key: value for key, value in note.items() if key in self.shown}
            self.first.append(cast(Note, kept))


@dataclass
class Tally:
    statuses: Counter[str] = field(default_factory=Counter)
    force_calls: int = 0
    problems: Examples = field(default_factory=lambda: Examples(("id", "source", "status", "reason")))
    free_cells: Examples = field(default_factory=Examples)
    fixed_cells: Examples = field(default_factory=Examples)
    changed_cells: Examples = field(default_factory=lambda: Examples(("id", "source", "volume_change")))
    saddles: Examples = field(
        default_factory=lambda: Examples(("id", "source", "energy_gain", "space_groups"))
    )

    @property
    def written(self) -> int:
        return self.statuses.total() - self.statuses["unreadable"]

    def add(self, note: Note) -> None:
        status = note["status"]
        self.statuses[status] += 1
        self.force_calls += note.get("force_calls", 0)
        if status not in SUCCESSES:
            self.problems.add(note)
        if note.get("cell_relaxed"):
            self.free_cells.add(note)
        elif status not in ("failed", "unreadable"):
            self.fixed_cells.add(note)
        if "volume_change" in note:
            self.changed_cells.add(note)
        if "energy_gain" in note:
            self.saddles.add(note)
