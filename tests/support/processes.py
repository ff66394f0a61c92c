"""Commands in other processes: as ranks on the loopback interface, and forked, for tests that kill many."""

import io
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from cellsmith import cli
from support import ROOT

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "filelock",
        "ase.io",
        "cellsmith.cli",
        "cellsmith.atoms.jobs.job",
        "cellsmith.atoms.calls",
        "cellsmith.atoms.md.job",
        "cellsmith.topology.design",
    ]
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(count, *args):
    """Return the standard output of `torchrun ARGS`, which must succeed."""
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", str(count)]
    words = [sys.executable, "-m", "torch.distributed.run", *place, *map(str, args)]
    env = os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")])}
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def call(*args, stdin=b""):
    """`cellsmith ARGS` in this process."""
    out = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    err = io.StringIO()
    with (
        mock.patch.multiple(
            sys, argv=["cellsmith", *map(str, args)], stdin=io.TextIOWrapper(io.BytesIO(stdin))
        ),
        mock.patch.object(cli, "gc"),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    return Ended(ended.value.code, out.buffer.getvalue().decode(), err.getvalue())


def _main(args, log, env, largest_file):
    torch.set_num_threads(1)
    os.environ.update(env)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.argv = ["cellsmith", *args]
    with open(log, "w") as sys.stdout:
        sys.stderr, output = sys.stdout, sys.stdout
        try:
            cli.main()
        finally:
            output.flush()
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


class Forked:
    """`cellsmith ARGS`, without the seconds that imports take. `largest_file` bytes stand for a full disk."""

    def __init__(self, log, *args, env=None, largest_file=None):
        self.log = log
        self.process = SERVER.Process(
            target=_main, args=([*map(str, args)], log, env or {}, largest_file), daemon=True
        )
        self.process.start()

    def until(self, condition):
        """Wait for the condition or for the command's end, and say whether the command still runs."""
        while self.process.is_alive() and not condition():
            time.sleep(0.002)
        return self.process.is_alive()

    @contextmanager
    def paused(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.process.pid, signal.SIGCONT)

    def signal(self, number):
        os.kill(self.process.pid, number)
        return self.end()

    def end(self):
        """The exit status, and all that was printed."""
        self.process.join(600)
        text = self.log.read_text() if self.log.exists() else ""
        assert self.process.exitcode is not None and "Traceback" not in text, text
        return self.process.exitcode, text


def forked_ranks(count, log, *args):
    """Ranks without torchrun's agent, which would stop the others when one dies."""
    env = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(count)}
    return [
        Forked(log.with_stem(f"{log.stem}{n}"), *args, env=env | {"RANK": str(n), "LOCAL_RANK": str(n)})
        for n in range(count)
    ]
