"""The device loop, which serves relaxation, CG and design.

A step reads and writes preallocated tensors and never makes the host wait. On a GPU it is captured once as a
graph and replayed, and the host learns the outcome a step late, from a pinned copy, while the next step runs.
So a step must be harmless once its work is finished: it masks that work, and its kernels skip it.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Report = list[np.ndarray]


class Download:
    """A copy of tensors to the host, ordered with the device's work. Only `arrays` can wait."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        pinned = tensors[0].is_cuda
        self._host = [torch.empty(t.shape, dtype=t.dtype, pin_memory=pinned) for t in tensors]
        for host, tensor in zip(self._host, tensors, strict=True):
            host.copy_(tensor, non_blocking=pinned)
        self._done = torch.cuda.current_stream(tensors[0].device).record_event() if pinned else None

    def arrays(self) -> Report:
        if self._done is not None:
            self._done.synchronize()
        return [host.numpy() for host in self._host]


class DeviceLoop:
    """Repeats `step`, and reports the `watched` tensors. Make a new loop if any tensor is replaced."""

    # Steps between a step and its report. Tests set the CPU's to 1, to run the GPU's schedule.
    LAG = {"cpu": 0, "cuda": 1}  # noqa: RUF012

    def __init__(self, step: Callable[[], None], *watched: torch.Tensor, waits: bool = False) -> None:
        """A step that `waits` for the host all the same is neither captured nor reported late."""
        self.step, self.watched = step, watched
        self.where = watched[0].device
        self.replayed = self.where.type == "cuda" and not waits
        self.lag = 0 if waits else self.LAG[self.where.type]
        self.steps = 0
        self._graph: Any = None
        self._pending: deque[Download] = deque()

    def advance(self) -> Report | None:
        """Queue a step. Return the report of the step `lag` before it, if there was one."""
        if not self.replayed or self.steps == 0:  # the first step compiles kernels and plans FFTs
            self.step()
        else:
            self._graph = self._graph or self._capture()
            self._graph.replay()
        self.steps += 1
        self._pending.append(Download(*self.watched))
        return self._pending.popleft().arrays() if len(self._pending) > self.lag else None

    def drain(self) -> list[Report]:
        """Wait for the steps in flight, and return their reports."""
        reports = [download.arrays() for download in self._pending]
        self._pending.clear()
        return reports

    def run(self, finished: Callable[..., Any], limit: int) -> Report:
        """Step until `finished(*report)`, or `limit` times (at least once). Return the last step's report."""
        for _ in range(max(limit, 1)):
            if (report := self.advance()) is not None and finished(*report):
                break
        return (self.drain() or [report])[-1]  # type: ignore[list-item]

    def _capture(self) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.where):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # torch.cuda.graph would synchronize the device first
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self.step()
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
        return graph
