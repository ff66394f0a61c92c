"""One rank's runs, which are saved now and then, when they end, and when the job is asked to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

import torch
from ase import Atoms

from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.dynamics.preparation import Prepared
from cellsmith.atoms.files import records
from cellsmith.atoms.jobs.outputs import JOB_KEY
from cellsmith.atoms.md.recording import RunRecorder
from cellsmith.core.ranks import Ranks
from cellsmith.core.signals import on_signals
from cellsmith.core.timers import Timers

SAVE_SECONDS = 30.0  # of work, which a kill loses at most
SAVING_SHARE = 0.02  # of the time, at most, where a save is slow
REPORT_SECONDS = 0.25


def share_of(structures: Iterable[tuple[int, Atoms]], ranks: Ranks) -> Iterator[tuple[int, Atoms]]:
    """All runs have the same steps, so each goes to the rank that has the fewest atoms yet."""
    loads = [0] * ranks.size
    for place, atoms in structures:
        rank = loads.index(min(loads))
        loads[rank] += len(atoms)
        if rank == ranks.rank:
            yield place, atoms


class RollCall:
    """Sums the ranks' steps as they work. One that is done hears of the others, so it can wait for days."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._counts = torch.tensor([0, ranks.size])  # steps, and ranks that are busy
        self._steps = 0
        self._round: torch.distributed.Work | None = None

    def _open_round(self, steps: int, busy: int) -> None:
        with self._ranks.talking() as dist:
            self._counts = torch.tensor([steps, busy])
            self._round = dist.all_reduce(self._counts, async_op=True)

    def _close_round(self) -> None:
        if self._round is not None:
            with self._ranks.talking():
                self._round.wait()
            self._steps = int(self._counts[0])

    def total(self, steps: int) -> int:
        """Give this rank's steps, and get those of all as last heard. It does not wait."""
        if self._ranks.size == 1:
            return steps
        if self._round is None or self._round.is_completed():
            self._close_round()
            self._open_round(steps, busy=1)
        return self._steps

    def wait_for_all(self, steps: int, show: Callable[[int], None]) -> None:
        self._close_round()
        while self._ranks.size > 1 and self._counts[1]:
            self._open_round(steps, busy=0)
            self._close_round()
            show(self._steps)


class Worker:
    def __init__(self, runner: Runner[Prepared], recorder: RunRecorder, ranks: Ranks, timers: Timers) -> None:
        self._runner = runner
        self._recorder = recorder
        self._ranks = ranks
        self._timers = timers
        self._roll = RollCall(ranks)
        self._save_at = time.monotonic() + SAVE_SECONDS
        self._report_at = 0.0

    def run(self, structures: Iterable[tuple[int, Atoms]], show: Callable[[int], None]) -> None:
        """`structures` are those of all ranks, and it returns when all are done. `show` gets their steps."""
        own = self._recorder.opening(share_of(structures, self._ranks))
        self._runner.feed(((place, [atoms]) for place, atoms in own), self._recorder.saved)
        while (caught := self._work_until_signal(show)) is not None:
            signal.raise_signal(caught)
        self._roll.wait_for_all(self._recorder.steps_taken, show)

    def _work_until_signal(self, show: Callable[[int], None]) -> int | None:
        """A signal is held back until the step is over and the runs are saved."""
        caught: list[int] = []
        gets_signals = threading.current_thread() is threading.main_thread()
        with on_signals(caught.append) if gets_signals else nullcontext():
            try:
                while not caught and self._runner.turn():
                    self._after_step(show)
            except ConnectionError:  # another rank has stopped, maybe at the same signal
                if not caught:
                    self._save_running()
                    raise
            self._save_running()
        return caught[0] if caught else None

    def _after_step(self, show: Callable[[int], None]) -> None:
        self._save_ended()
        now = time.monotonic()
        if now >= self._save_at:
            self._save_running()
            spent = time.monotonic() - now
            self._save_at = now + max(SAVE_SECONDS, spent / SAVING_SHARE)
        if now >= self._report_at:
            self._report_at = now + REPORT_SECONDS
            show(self._roll.total(self._recorder.steps_taken))

    def _save_ended(self) -> None:
        if not self._runner.finished:
            return
        with self._timers("writing"):
            while self._runner.finished:
                place, (atoms,) = self._runner.finished.popleft()
                atoms.info[JOB_KEY] = self._recorder.job
                run = self._recorder.close(place, atoms)
                run.result = records.encode(atoms)
                self._recorder.folder.save(run)

    def _save_running(self) -> None:
        states = self._runner.checkpoint()
        self._save_ended()
        with self._timers("writing"):
            for place, state in states.items():
                run = self._recorder.running[place]
                run.state = state
                self._recorder.folder.save(run)
