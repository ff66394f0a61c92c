"""SIGINT and SIGTERM, by which users and schedulers ask a job to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM)


def exit_status(number: int) -> int:
    """What shells report for a process that this signal ended."""
    return 128 + number


@contextmanager
def on_signals(action: Callable[[int], None]) -> Iterator[None]:
    """Within the block, either signal calls `action` with its number."""
    before = {number: signal.signal(number, lambda caught, _: action(caught)) for number in STOPPING}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class StopRequest:
    """Holds signals back, for a job that saves its state before it stops."""

    def __init__(self) -> None:
        self._caught: list[int] = []

    @contextmanager
    def listening(self) -> Iterator[Callable[[], bool]]:
        """Yield the test of whether a signal has come."""
        with on_signals(self._caught.append):
            yield lambda: bool(self._caught)

    @property
    def exit_status(self) -> int:
        """A rank that stops because another one was signalled reports SIGTERM."""
        return exit_status(self._caught[0] if self._caught else signal.SIGTERM)
