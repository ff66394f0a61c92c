"""What the benchmarks share. One that misses a target exits with 1."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ase.io
import numpy as np

SCRATCH = tempfile.TemporaryDirectory()
MISSED = []


def scratch(name):
    return Path(SCRATCH.name) / name


def saved(structures, name="input.extxyz"):
    ase.io.write(scratch(name), structures)
    return str(scratch(name))


def campaign(path, count):
    """`count` structures: those of the file again and again, each rattled by 0.01 A in its own way."""
    structures, rng = ase.io.read(path, ":"), np.random.default_rng(0)
    for n in range(count):
        atoms = structures[n % len(structures)].copy()
        atoms.rattle(0.01, rng=rng)
        yield atoms


def fastest(call, repeats=3):
    """The least seconds of some calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def command(*args, launcher=(), **env):
    """Run `cellsmith ARGS --json`. Return its summary, with the wall time and the peak memory in MB."""
    call = [sys.executable, *launcher, "-m", "cellsmith", *map(str, args), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(call, env=os.environ | env, stdout=subprocess.PIPE) as process:
        status, peak = Path(f"/proc/{process.pid}/status"), 0.0
        while process.poll() is None:  # not ru_maxrss, which starts from this process's own size
            if found := re.search(r"VmHWM:\s*(\d+)", status.read_text()):
                peak = int(found[1]) / 1024
            time.sleep(0.02)
        wall, text = time.perf_counter() - start, process.stdout.read()
    return json.loads(text) | {"wall": wall, "peak": peak}


def working(summary):
    """A command's seconds without its start."""
    starting = ("start-up and other", "loading the model")
    return sum(seconds for stage, seconds in summary["stages"].items() if stage not in starting)


def peer(python, function, script="relax_peers.py", **arguments):
    call = [python, Path(__file__).with_name(script), function, json.dumps(arguments)]
    done = subprocess.run(call, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def energies(results):
    """In meV an atom."""
    return np.array([1000 * atoms.get_potential_energy() / len(atoms) for atoms in results])


def atom_calls(results):
    return sum(len(atoms) * atoms.info["force_calls"] for atoms in results)


def converged(results):
    return sum(atoms.info["status"] == "converged" for atoms in results)


def compare_energies(ours, theirs):
    gaps = np.asarray(ours) - theirs
    return (
        f"median {np.nanmedian(gaps):+.2f} meV/atom, {(gaps > 5).sum()} over 5 above"
        f" and {(gaps < -5).sum()} over 5 below"
    )


def check(name, value, least=-np.inf, most=np.inf):
    target = f"at least {least:g}" if least > -np.inf else f"at most {most:g}"
    met = least <= value <= most
    print(f"{'met   ' if met else 'MISSED'} {name}: {value:.4g} ({target})", flush=True)
    if not met:
        MISSED.append(name)


def conclude():
    sys.exit(1 if MISSED else 0)


def main(functions, usage):
    """Call the function that the first argument names, with the others."""
    by_name = {function.__name__: function for function in functions}
    if len(sys.argv) < 2 or sys.argv[1] not in by_name:
        sys.exit(usage)
    by_name[sys.argv[1]](*sys.argv[2:])
    conclude()
