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
    part: np.ndarray | None = None  # the level set's values


@dataclass(frozen=True)
class Leader:
    """The best of the scouts so far."""

    value: float
    field: np.ndarray  # its design variable


@dataclass(frozen=True)
class Calibration:
    """From the last verification."""

    response: list[float]  # on the design's own grid
    true: list[float]


@dataclass
class RunState:
    attempt: int = 0
    symmetry: str | None = None  # of the attempt
    scouts: int = 0  # that have come back
    stage: int = 0
    stage_evaluations: int = 0
    proximal_weight: float | None = None  # of the stage's optimizer
    excess: float = 0.0  # of the solid fraction, that an optimum takes over what it is told to
    evaluations: int = 0
    iterations: int = 0  # of CG
    leader: Leader | None = None
    part: np.ndarray | None = None  # the values of the level set whose surface the stage moves
    calibration: Calibration | None = None
    errors: list[float] = field(default_factory=list)  # that the attempt's verifications found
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
        self.symmetry = None
        self.scouts = 0
        self.part = None
        self.calibration = None
        self.errors = []


@dataclass(frozen=True)
class Iterate:
    """The figures of an accepted point."""

    attempt: int
    stage: int
    evaluations: int
    objective: float
    volume: float
    moduli: dict[str, float]  # the mean K and G, or k
    miss: float | None  # the relative error in the worst mode

    def stored(self) -> dict[str, float]:
        """Under the names that a result's history has."""
        place = {"attempt": self.attempt, "stage": self.stage, "evaluations": self.evaluations}
        figures = {"objective": self.objective, "volume": self.volume, **self.moduli}
        if self.miss is not None:
            figures["miss"] = self.miss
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
            miss=stored.get("miss"),
        )


@dataclass(frozen=True)
class Snapshot:
    """All that a checkpoint holds of a run. By default, one that has not begun."""

    state: RunState = field(default_factory=RunState)
    history: list[Iterate] = field(default_factory=list)
    frames: dict[int, np.ndarray] = field(default_factory=dict)  # by their iterates' places in the history
    density: np.ndarray | None = None  # the design variable, while an attempt is under way
