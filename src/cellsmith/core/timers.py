"""Time per stage, without making the host wait."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Timers:
    """Charges time to the innermost open stage, so that the stages add up.

    On a GPU a stage lasts from one event on the stream to the next. Events are read once they have passed.
    A replayed graph has no stages inside it: its time goes to the stage around it.
    """

    def __init__(self, where: torch.device | None = None) -> None:
        self._gpu = where if where is not None and where.type == "cuda" else None
        self._open: list[str] = []
        self._marks: deque[tuple[str | None, Any]] = deque()  # the stage that starts, and when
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
        moment: Any = time.perf_counter()
        if self._gpu is not None:
            if torch.cuda.is_current_stream_capturing():
                return
            moment = torch.cuda.Event(enable_timing=True)
            moment.record(torch.cuda.current_stream(self._gpu))
        self._marks.append((self._open[-1] if self._open else None, moment))
        self._collect()

    def _collect(self) -> None:
        while len(self._marks) > 1 and (self._gpu is None or self._marks[1][1].query()):
            (stage, start), end = self._marks.popleft(), self._marks[0][1]
            if stage is not None:
                self._seconds[stage] += end - start if self._gpu is None else start.elapsed_time(end) / 1000

    def seconds(self) -> dict[str, float]:
        """The totals. This waits for the device, so call it when the job is over."""
        if self._gpu is not None and self._marks:
            self._marks[-1][1].synchronize()
        self._collect()
        return dict(self._seconds)
