"""The processes of one job under `torchrun`, with one device each.

NCCL carries tensors between GPUs, and Gloo all else. NCCL starts at the first such tensor, so ranks that
exchange none, as in a job of atoms, may share a card.
A job that runs alone is `Ranks()`, whose methods return at once, without importing `torch.distributed`.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib import import_module
from types import ModuleType
from typing import TypeVar

import torch

from cellsmith.core.defaults import PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.keywords import known_keywords
from cellsmith.core.loop import PATIENCE_SECONDS, release_graphs

Item = TypeVar("Item")
Message = tuple[torch.Tensor, int]  # a contiguous tensor, and the other rank


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @contextmanager
    def talking(self) -> Iterator[ModuleType]:
        """Yield `torch.distributed`. Its failures become a `ConnectionError` that says what happened."""
        dist = import_module("torch.distributed")
        try:
            yield dist
        except torch.OutOfMemoryError:
            raise
        except dist.DistBackendError as error:
            cause = " ".join(str(error).split())
            raise ConnectionError(
                f"rank {self.rank} of {self.size} stops because NCCL failed ({cause})"
            ) from error
        except RuntimeError as error:
            raise ConnectionError(
                f"rank {self.rank} of {self.size} stops because another rank died or does not answer"
                f" ({str(error).splitlines()[0]})"
            ) from error

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add a contiguous tensor over the ranks, in place. On a GPU the host does not wait."""
        return self._reduce(tensor, "SUM")

    def max_(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._reduce(tensor, "MAX")

    def _reduce(self, tensor: torch.Tensor, operation: str) -> torch.Tensor:
        if self.size > 1:
            with self.talking() as dist:
                dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor

    def broadcast(self, item: Item) -> Item:
        """Rank 0's Python object."""
        box = [item]
        if self.size > 1:
            with self.talking() as dist:
                dist.broadcast_object_list(box)
        return box[0]

    def gather(self, item: Item) -> list[Item]:
        """On rank 0, every rank's Python object in order. Elsewhere, an empty list."""
        if self.size == 1:
            return [item]
        items = [item] * self.size if self.rank == 0 else None
        with self.talking() as dist:
            dist.gather_object(item, items)
        return items or []

    def exchange(self, item: Item) -> list[Item]:
        """Every rank's Python object, in order."""
        return self.broadcast(self.gather(item))

    def swap(self, send: Sequence[Message], receive: Sequence[Message]) -> Callable[[], None]:
        """Start messages, and return the call that waits for them. Two ranks pair theirs in order."""
        with self.talking() as dist:
            receipts = [dist.P2POp(dist.irecv, *message) for message in receive]
            sendings = [dist.P2POp(dist.isend, *message) for message in send]
            requests = dist.batch_isend_irecv(receipts + sendings)

        def wait() -> None:
            with self.talking():
                for request in requests:
                    request.wait()

        return wait


def _take_own_cores() -> None:
    """Where a node's ranks fill its cores exactly, each keeps to its share, which gains about 5%."""
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        threads = torch.get_num_threads()
        if len(cores) == threads * int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
            first = threads * int(os.environ["LOCAL_RANK"])
            with suppress(OSError):
                os.sched_setaffinity(0, cores[first : first + threads])


@contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started here wait for a free core when they wake, and do not take one from a running thread.

    With every core busy, Gloo's receiver would displace the thread that holds its lock, and then spin on that
    lock for a time slice. That made two ranks no faster than one.
    """
    changed = False
    with suppress(OSError):  # a sandbox may forbid it
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _leave() -> None:
    dist = import_module("torch.distributed")
    if dist.is_initialized():
        release_graphs()
        dist.destroy_process_group()


@known_keywords
def join(device: str | torch.device | None = None, precision: str = PRECISION) -> tuple[Device, Ranks]:
    """This process's device and place in the job. Under torchrun, a node's ranks take its GPUs in turn."""
    chosen = choose_device(device, precision)
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return chosen, Ranks()
    gpu = chosen.where.type == "cuda"
    if gpu:
        if ":" not in str(device):
            number = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
            chosen = replace(chosen, where=torch.device("cuda", number))
        with suppress(RuntimeError):  # `trust.place` says why a card cannot be used
            torch.cuda.set_device(chosen.where)
    ranks = Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    with ranks.talking() as dist:
        if not dist.is_initialized():
            if not gpu:
                _take_own_cores()
            has_nccl = gpu and torch.cuda.is_available() and dist.is_nccl_available()
            backends = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
            with nullcontext() if gpu else _polite_threads():
                dist.init_process_group(backends, timeout=timedelta(seconds=PATIENCE_SECONDS))
            atexit.register(_leave)
    return chosen, ranks
