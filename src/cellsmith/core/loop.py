"""The device loop, which serves relaxation, CG and design.

A step reads and writes preallocated tensors and never makes the host wait. On a GPU it is captured once as a
graph and replayed, and the host learns the outcome a step late, from a pinned copy, while the next step runs.
So a step must be harmless once its work is finished: it masks that work, and its kernels skip it.
"""

import gc
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

Report = list[np.ndarray]
PATIENCE_SECONDS = 1800.0  # with a rank that is alive but silent; a dead one is noticed at once

_graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


class NotCaptured(RuntimeWarning):
    """A GPU's step runs as plain launches."""


def release_graphs() -> None:
    """NCCL cannot shut down while a graph holds its calls, and a traceback can keep one alive to the end."""
    for graph in list(_graphs):
        graph.reset()


def _among_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _wait(event: torch.cuda.Event) -> None:
    """NCCL's watchdog does not see replayed messages, so among ranks the wait has a deadline of its own."""
    if not _among_ranks():
        event.synchronize()
        return
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not event.query():
        if time.monotonic() > deadline:
            raise ConnectionError(f"another rank has not answered for {PATIENCE_SECONDS / 60:.0f} minutes")
        time.sleep(0)


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector could destroy an older graph, which would invalidate the one being captured."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _capture(step: Callable[[], object], where: torch.device) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(where), _no_collection():
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # torch.cuda.graph would synchronize the device first
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                step()
            except BaseException:
                with suppress(RuntimeError):  # that of the step says more
                    graph.capture_end()
                raise
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
    _graphs.add(graph)
    return graph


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
            _wait(self._done)
        return [host.numpy() for host in self._host]


class DeviceLoop:
    """Repeats `step`, and reports the `watched` tensors. Make a new loop if any tensor is replaced."""

    # Steps between a step and its report. Tests set the CPU's to 1, to run the GPU's schedule.
    LAG = {"cpu": 0, "cuda": 1}  # noqa: RUF012

    def __init__(self, step: Callable[[], None], *watched: torch.Tensor, waits: bool = False) -> None:
        """A step that `waits` for the host all the same is neither captured nor reported late."""
        self.step = step
        self.watched = watched
        self.where = watched[0].device
        unsafe = bool(torch.version.hip) and _among_ranks()  # RCCL's watchdog can abort a capture
        self.replayed = self.where.type == "cuda" and not waits and not unsafe
        self.lag = 0 if waits else self.LAG[self.where.type]
        self.steps = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pending: deque[Download] = deque()

    def advance(self) -> Report | None:
        """Queue a step. Return the report of the step `lag` before it, if there was one."""
        if self.replayed and self.steps == 1:  # the first step has compiled kernels and planned FFTs
            self._graph = self._capture()
        if self._graph is None:
            self.step()
        else:
            self._graph.replay()
        self.steps += 1
        self._pending.append(Download(*self.watched))
        return self._pending.popleft().arrays() if len(self._pending) > self.lag else None

    def drain(self) -> list[Report]:
        """Wait for the steps in flight, and return their reports."""
        reports = [download.arrays() for download in self._pending]
        self._pending.clear()
        return reports

    def run(self, finished: Callable[..., object], limit: int) -> Report:
        """Step until `finished(*report)`, or `limit` times (at least once). Return the last step's report."""
        reports = []
        for _ in range(max(limit, 1)):
            report = self.advance()
            reports = [] if report is None else [report]
            if report is not None and finished(*report):
                break
        return (reports + self.drain())[-1]

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        """A capture runs nothing, so where it fails the step can still be launched plainly."""
        try:
            return _capture(self.step, self.where)
        except RuntimeError as error:
            self.replayed = False
            with suppress(RuntimeError):  # PyTorch makes no random numbers until a capture has ended well
                _capture(self.watched[0].clone, self.where)
            cause = str(error).strip().splitlines()[0]
            message = f"a step could not be captured as a graph, so it runs more slowly ({cause})"
            warnings.warn(message, NotCaptured, stacklevel=1)
            return None
