"""Records every step of every structure, from a thread of its own so that the loop goes on meanwhile."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from cellsmith.atoms.entries import Entry, result
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output

BACKLOG = 2_000  # structures whose steps may wait in memory


def check_trajectory(path: Path, overwrite: bool) -> None:
    if path.suffix != ".traj":
        raise InputError(f"a trajectory is written in ASE's format, so {path} must end in .traj")
    check_output(path, overwrite)


@contextmanager
def recording(path: Path | None, append: bool = False) -> Iterator[Callable[[Entry], None] | None]:
    """Yield what a `Runner` calls with a finished structure. Its steps are written together, in order."""
    if path is None:
        yield None
        return
    from ase.io.trajectory import TrajectoryWriter

    pending: deque[Future] = deque()
    stack = ExitStack()

    @cache  # opened at the first structure, so that a call that is refused leaves no file
    def writer() -> TrajectoryWriter:
        return stack.enter_context(TrajectoryWriter(path, "a" if append else "w", master=True))

    def write(entry: Entry) -> None:
        for step, frame in enumerate(entry.frames):
            writer().write(result(entry.atoms, {"structure": entry.key, "step": step}, *frame))

    def record(entry: Entry) -> None:
        while pending and (pending[0].done() or len(pending) > BACKLOG):
            pending.popleft().result()
        pending.append(thread.submit(write, entry))

    with stack, ThreadPoolExecutor(1) as thread:
        yield record
        for future in pending:
            future.result()
