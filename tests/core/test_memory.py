import numpy as np
import pytest

import cellsmith
from cellsmith.core import memory

MIB = 2**20
FILES = {
    "0::": ("", "memory.max", "memory.current", "inactive_file", "max"),
    "4:cpu,memory:": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        2**62,
    ),
}


@pytest.fixture(params=FILES)
def limit(request, tmp_path, monkeypatch):
    """Puts this process in the group job/step, and returns a function that sets the job's figures in MiB."""
    folder, limit_file, usage_file, cached_name, unlimited = FILES[request.param]
    (tmp_path / "own").write_text(f"7:pids:/other\n{request.param}/job/step\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)

    def write(most, used, cached):
        for group, size in (("job", most * MIB), ("job/step", unlimited)):
            (tmp_path / folder / group).mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / group / limit_file).write_text(f"{size}\n")
            (tmp_path / folder / group / usage_file).write_text(f"{used * MIB}\n")
            (tmp_path / folder / group / "memory.stat").write_text(f"anon 5\n{cached_name} {cached * MIB}\n")

    return write


def test_free_memory_allows_for_what_an_outer_group_uses(limit):
    limit(400, used=300, cached=50)
    assert memory.free_host_bytes() == 150 * MIB


def test_a_job_that_fits_the_limit_but_not_what_is_left_is_refused(limit):
    labels = np.ones((64, 64, 64), int)
    limit(4000, used=3995, cached=0)
    with pytest.raises(cellsmith.InputError, match="free"):
        cellsmith.homogenize(labels, {1: "k=1"}, device="cpu")
    limit(4000, used=3995, cached=1000)
    assert cellsmith.homogenize(labels, {1: "k=1"}, device="cpu").converged
