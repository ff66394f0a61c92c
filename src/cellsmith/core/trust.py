"""Decides whether a job runs on the GPU: it must gain from the card, and the card must have earned trust.

The first time that a kind of job meets a card with given library versions, a tiny case of it runs there and
on the CPU. The verdict is kept in the cache. A trial that could not run at all leaves none, since the cause,
such as a missing compiler, may be mended.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import numpy as np
import torch

from cellsmith.core.cache import recall, store
from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.kernels.fingerprint import IMPORTED_SOURCE, digest
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace
from cellsmith.core.ranks import Ranks

START_SECONDS = 3.0  # of a GPU in a new process, with its kernels cached
TOLERANCE = 1e-3  # of each result's largest value. Rounding gives 1e-5, and a race far more
ADVICE = ". Choose the device cpu; `cellsmith doctor` tells more"


class UntrustedGPU(RuntimeWarning):
    """A job that was left to choose its device runs on the CPU, though there is a GPU."""


@dataclass(frozen=True)
class Trial:
    name: str  # tells it from every other
    run: Callable[[Device], Sequence[np.ndarray]]  # takes enough steps to replay a graph


_examined: ContextVar[dict[str, float] | None] = ContextVar("examined", default=None)


@contextmanager
def examination() -> Iterator[dict[str, float]]:
    """In this block each trial runs once, whatever is remembered. Yield their differences, by name."""
    differences: dict[str, float] = {}
    token = _examined.set(differences)
    try:
        yield differences
    finally:
        _examined.reset(token)


@kernel
def _probe(k: Trace, out: Pointer) -> None:
    out[k.lane] = k.lane


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


def _cannot_launch(device: Device) -> str:
    """Why no kernel runs on this card, or nothing."""
    try:
        lanes = device.zeros(device.lanes, dtype=torch.int32)
    except (RuntimeError, AssertionError) as error:  # the second, from a build without CUDA
        return f"PyTorch cannot use it ({str(error).strip().splitlines()[0]})"
    try:
        _probe(1, lanes)
    except ModuleNotFoundError as error:
        return f"the package {error.name} is not installed"
    except Exception as error:  # Triton has no common class for its failures
        return f"Triton cannot run on it ({_last_line(error)})"
    return "" if lanes.tolist() == list(range(device.lanes)) else "a kernel gave a wrong result on it"


def platform() -> str:
    """What this build of PyTorch is for."""
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"


@cache
def setting(where: torch.device) -> str:
    """The card and the libraries, which a verdict holds for."""
    triton = import_module("triton").__version__
    return f"{torch.cuda.get_device_name(where)}, {platform()}, PyTorch {torch.__version__}, Triton {triton}"


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    if np.array_equal(found, expected, equal_nan=True):
        return 0.0
    with np.errstate(all="ignore"):
        error = float(np.abs(found - expected).max() / np.abs(expected).max())
    return math.inf if math.isnan(error) else error


def difference(trial: Trial, device: Device) -> float:
    """The largest relative difference between the trial's results on this card and on the CPU."""
    expected = trial.run(device.on_cpu())
    found = trial.run(device)
    return max(_relative_error(*pair) for pair in zip(found, expected, strict=True))


def _doubt(trial: Trial, device: Device) -> str:
    """Why this kind of job should not run on this card, or nothing."""
    name = digest(repr((setting(device.where), IMPORTED_SOURCE, trial.name, device.precision)))
    examined = _examined.get()
    remembered = recall("verdicts", name)
    if remembered is not None and (examined is None or trial.name in examined):
        return remembered.decode()
    try:
        relative = difference(trial, device)
    except Exception as error:  # whatever it is, the CPU may still do the job
        return f"a trial of {trial.name} failed on it ({_last_line(error)})"
    if examined is not None:
        examined[trial.name] = relative
    cause = ""
    if relative > TOLERANCE:
        cause = f"a trial of {trial.name} differs from the CPU's by {relative:.0e}"
    with suppress(OSError):  # with a read-only cache, each process runs the trial
        store("verdicts", name, cause.encode())
    return cause


def _first(causes: Iterable[str]) -> str:
    return next(filter(None, causes), "")


def _shared_cards(device: Device, ranks: Ranks) -> str:
    if ranks.size == 1:
        return ""
    cards = ranks.exchange(str(torch.cuda.get_device_properties(device.where).uuid))
    return "" if len(set(cards)) == ranks.size else "ranks that split one grid need a GPU each"


def too_small(core_seconds: float) -> bool:
    """Whether the CPU would finish while a GPU starts. Small jobs gain little from many threads."""
    return core_seconds / math.sqrt(torch.get_num_threads()) < START_SECONDS


def place(
    device: Device, trials: Sequence[Trial], core_seconds: float = math.inf, ranks: Ranks | None = None
) -> Device:
    """The device for a job that would take one core so long. Any `ranks` share a grid, and decide alike."""
    ranks = ranks or Ranks()
    if device.where.type == "cpu":
        return device
    if device.automatic and ranks.size == 1 and too_small(core_seconds):
        return device.on_cpu()
    own = _cannot_launch(device) or _first(_doubt(trial, device) for trial in trials)
    cause = _first(ranks.exchange(own)) or _shared_cards(device, ranks)
    if not cause:
        return device
    if not device.automatic:
        raise InputError(f"the GPU cannot be used: {cause}{ADVICE}")
    message = f"running on the CPU and not the GPU: {cause}. `cellsmith doctor` tells more"
    warnings.warn(message, UntrustedGPU, stacklevel=3)
    return device.on_cpu()
