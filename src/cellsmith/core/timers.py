"""Time per stage, without making the host wait."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class _Mark(NamedTuple):
    """The moment at which a stage starts or goes on, by the host's clock or a GPU's event."""

    stage: str | None
    clock: float
    event: torch.cuda.Event | None

    def has_passed(self) -> bool:
        return self.event is None or self.event.query()

    def seconds_until(self, later: "_Mark") -> float:
        if self.event is None or later.event is None:
            return later.clock - self.clock
        return self.event.elapsed_time(later.event) / 1000


class Timers:
    """Charges time to the innermost open stage, so that the stages add up.

    On a GPU a stage lasts from one event on the stream to the next. Events are read once they have passed.
    A replayed graph has no stages inside it: its time goes to the stage around it.
    """

    def __init__(self, where: torch.device | None = None) -> None:
        self._gpu = where if where is not None and where.type == "cuda" else None
        self._open: list[str] = []
        self._marks: deque[_Mark] = deque()
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        self._open.append(stage)
        self._mark()
        try:
            yield
        finally:
            self._open.pop()
            self._mark()

    def _mark(self) -> None:
        event = None
        if self._gpu is not None:
            if torch.cuda.is_current_stream_capturing():
                return
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._gpu))
        stage = self._open[-1] if self._open else None
        self._marks.append(_Mark(stage, time.perf_counter(), event))
        self._collect()

    def _collect(self) -> None:
        while len(self._marks) > 1 and self._marks[1].has_passed():
            start = self._marks.popleft()
            if start.stage is not None:
                self._seconds[start.stage] += start.seconds_until(self._marks[0])

    def seconds(self) -> dict[str, float]:
        """The totals. This waits for the device, so call it when the job is over."""
        if self._marks and self._marks[-1].event is not None:
            self._marks[-1].event.synchronize()
        self._collect()
        return dict(self._seconds)
