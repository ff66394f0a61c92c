"""The host's free memory. This imports no PyTorch, so commands without a device can ask too."""

from pathlib import Path

import psutil


def free_host_bytes() -> int:
    return min(psutil.virtual_memory().available, _container_bytes(), _address_bytes())


def _container_bytes() -> int:
    """The control group's memory limit, which psutil does not see."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    return 2**63 if text == "max" else int(text)


def _address_bytes() -> int:
    """What is left under `ulimit -v`, which some schedulers set."""
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    return 2**63 if limit < 0 else limit - process.memory_info().vms
