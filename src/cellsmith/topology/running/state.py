"""Plain records of where a run stands. They live on the host, and do not depend on the number of ranks."""

from dataclasses import dataclass, field

import numpy as np

from cellsmith.topology.making.verdict import Verdict
from cellsmith.topology.measures import MODULI


@dataclass(frozen=True)
class Candidate:
    """What a finished attempt has to show."""

    verdict: Verdict
    solid: np.ndarray
    density: np.ndarray


@dataclass
class RunState:
    attempt: int = 0
    stage: int = 0  # one past the last while the 0/1 cell is finished
    stage_evaluations: int = 0
    proximal_weight: float | None = None  # of the stage's optimizer
    excess: float = 0.0  # of the solid fraction, that an optimum takes over what it is told to
    evaluations: int = 0
    iterations: int = 0  # of CG
    solid: np.ndarray | None = None  # the 0/1 cell, while it is finished
    best: Candidate | None = None

    def next_stage(self) -> None:
        self.stage += 1
        self.stage_evaluations = 0
        self.proximal_weight = None

    def next_attempt(self) -> None:
        self.attempt += 1
        self.stage = 0
        self.stage_evaluations = 0
        self.excess = 0.0
        self.solid = None


@dataclass(frozen=True)
class Iterate:
    """The figures of an accepted point."""

    attempt: int
    stage: int
    evaluations: int
    objective: float
    volume: float
    moduli: dict[str, float]  # the mean K and G, or k
    relative_error: float | None  # from the target

    def stored(self) -> dict[str, float]:
        """Under the names that a result's history has."""
        place = {"attempt": self.attempt, "stage": self.stage, "evaluations": self.evaluations}
        figures = {"objective": self.objective, "volume": self.volume, **self.moduli}
        if self.relative_error is not None:
            figures["miss"] = self.relative_error
        return place | figures

    @classmethod
    def from_stored(cls, stored: dict[str, float]) -> "Iterate":
        return cls(
            attempt=int(stored["attempt"]),
            stage=int(stored["stage"]),
            evaluations=int(stored["evaluations"]),
            objective=stored["objective"],
            volume=stored["volume"],
            moduli={name: stored[name] for name in MODULI.values() if name in stored},
            relative_error=stored.get("miss"),
        )


@dataclass(frozen=True)
class Snapshot:
    """All that a checkpoint holds of a run. By default, one that has not begun."""

    state: RunState = field(default_factory=RunState)
    history: list[Iterate] = field(default_factory=list)
    frames: dict[int, np.ndarray] = field(default_factory=dict)  # by their iterates' places in the history
    density: np.ndarray | None = None  # the design variable, while an attempt is under way
