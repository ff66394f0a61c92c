"""The host's free memory, and the refusal of work that does not fit.

This imports no PyTorch, so commands without a device can ask too.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from cellsmith.core.errors import InputError

GIB = 2**30
OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")


class _Files(NamedTuple):
    """Where a version of Linux's control groups keeps its figures."""

    folder: str
    limit: str
    usage: str
    cached: tuple[str, str]  # entries of memory.stat: pages of files, which are given back on demand


VERSION_1 = _Files(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
VERSION_2 = _Files("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def free_host_bytes() -> int:
    return max(min([psutil.virtual_memory().available, *_group_bytes(), *_address_bytes()]), 0)


def ranks_on_host(ranks: int) -> int:
    """How many of a job's ranks share this host's memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if ranks > 1 else 1


def shortage(work: str, needed: float, free: float, remedy: str, place: str = "cpu") -> str:
    """Why `work` does not fit in the memory of `place`, a device's type. Empty if it fits."""
    if needed <= free:
        return ""
    return (
        f"{work} would need about {needed / GIB:,.1f} GiB on the {place.upper()}, and {free / GIB:,.1f} GiB"
        f" are free; {remedy}"
    )


def check_fits(work: str, needed: float, free: float, remedy: str, place: str = "cpu") -> None:
    cause = shortage(work, needed, free, remedy, place)
    if cause:
        raise InputError(cause)


def _group_bytes() -> Iterator[int]:
    """What is left in each control group around this process. Containers and Slurm set those limits."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = VERSION_1 if controllers else VERSION_2
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            yield from _left_in(GROUPS / files.folder / group, files)


def _left_in(group: Path, files: _Files) -> Iterator[int]:
    try:
        limit = (group / files.limit).read_text().strip()
        if limit == "max":
            return
        usage = int((group / files.usage).read_text())
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:  # a container sees only some of the groups around it
        return
    yield int(limit) - usage + sum(int(counts.get(name, 0)) for name in files.cached)


def _address_bytes() -> Iterator[int]:
    """What is left under `ulimit -v`, which some schedulers set."""
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    if limit >= 0:
        yield limit - process.memory_info().vms
