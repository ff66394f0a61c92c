"""Records a design's accepted iterates, and shows each as it comes."""

from collections.abc import Callable

import numpy as np

from cellsmith.topology.making.verdict import measured
from cellsmith.topology.measures import mode_error
from cellsmith.topology.running.state import Iterate, RunState
from cellsmith.topology.settings import DesignSettings

Progress = Callable[[int, str], None]  # evaluations so far, and a line of text


class Logbook:
    def __init__(
        self,
        settings: DesignSettings,
        history: list[Iterate],
        frames: dict[int, np.ndarray],
        progress: Progress | None,
    ) -> None:
        self.settings = settings
        self.history = history
        self.frames = frames
        self.progress = progress

    @property
    def wants_frame(self) -> bool:
        """Of the iterate that is recorded next."""
        return self.settings.frames > 0 and len(self.history) % self.settings.frames == 0

    def add_frame(self, density: np.ndarray) -> None:
        self.frames[len(self.history)] = density

    def add(self, state: RunState, title: str, value: float, response: np.ndarray) -> None:
        """`title` says on which grid, and in which stage, the run is."""
        physics = self.settings.physics
        target = self.settings.target
        tensor, volume = measured(self.settings, response)
        iterate = Iterate(
            attempt=state.attempt,
            stage=state.stage,
            evaluations=state.evaluations,
            objective=value,
            volume=volume,
            moduli=physics.mean_moduli(tensor),
            miss=None if target is None else mode_error(tensor, target),
        )
        self.history.append(iterate)
        if self.progress:
            self.progress(state.evaluations, self._line(title, iterate))

    def _line(self, title: str, iterate: Iterate) -> str:
        moduli = {name: f"{name} {value:.4g}" for name, value in iterate.moduli.items()}
        if self.settings.target is not None:
            for name, wanted in self.settings.physics.mean_moduli(self.settings.target).items():
                moduli[name] += f"/{wanted:.4g}"
        if iterate.attempt:
            title = f"attempt {iterate.attempt + 1}, {title}"
        return f"{title}: f {iterate.objective:.4g}, {', '.join(moduli.values())}, solid {iterate.volume:.1%}"

    def objectives(self, attempt: int, stage: int) -> list[float]:
        """At the accepted iterates of one stage."""
        return [row.objective for row in self.history if row.attempt == attempt and row.stage == stage]

    def columns(self) -> dict[str, np.ndarray]:
        """The history, as a result holds it."""
        rows = [iterate.stored() for iterate in self.history]
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}
