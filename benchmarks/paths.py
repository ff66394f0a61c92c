"""Every feature as a function and as a command, at three sizes. docs/performance-paths.md holds the results.

python benchmarks/paths.py [--cpu] [NAME...]

It makes its own inputs, and prints Markdown. With names, it runs the rows whose titles contain one of them.
With --cpu, times are the processor's, summed over threads, which a busy machine disturbs less.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import NamedTuple

from measuring import check, conclude
from paths_jobs import ROWS

MOST_GROWTH = 1.5  # of the time, over that of the job. Large arrays fall out of the processor's caches
MOST_START = 0.6  # seconds of a small command, beyond its function and the import of PyTorch
MOST_SHARE = 1.25  # of a large command over its function, once the start is taken off
A_PICTURE = 0.2  # seconds more, for each that only the command draws
MATPLOTLIB = 0.5  # and for its import
MOST_COMPILING = 5  # seconds
MOST_HELP = 0.3  # seconds
REPEAT_BELOW = 0.5  # seconds. A call as short as that counts as the fastest of three

RELAXING = "from ase.build import bulk; import cellsmith; cellsmith.relax(bulk('Cu'), cellsmith.load_model())"
HOMOGENIZING = "import cellsmith, numpy; cellsmith.homogenize(numpy.eye(20, dtype=int), ['0:k=1', '1:k=9'])"


class Times(NamedTuple):
    """The seconds of one row. A feature without a command has only the first three."""

    small: float
    usual: float
    large: float
    cold_command: float | None = None
    small_command: float | None = None
    large_command: float | None = None


def processor_time():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def python(*words, **variables):
    """It may keep bytecode. Without any, each import compiles its source again."""
    variables["PYTHONDONTWRITEBYTECODE"] = ""
    call = [sys.executable, *map(str, words)]
    done = subprocess.run(call, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(call)}\n{done.stdout}{done.stderr}")


class Stopwatch:
    def __init__(self, clock):
        self.clock = clock

    def once(self, call):
        began = self.clock()
        call()
        return self.clock() - began

    def least(self, call, repeats):
        return min(self.once(call) for _ in range(repeats))

    def function(self, case):
        first = self.once(case.call)
        return min(first, self.least(case.call, 2)) if first < REPEAT_BELOW else first

    def warm(self, *words, repeats=1):
        return self.least(partial(python, *words), repeats)

    def cold(self, *words):
        """With an empty cache of kernels."""
        with tempfile.TemporaryDirectory() as empty:
            return self.once(partial(python, *words, CELLSMITH_CACHE=empty))

    def row(self, row):
        case = row.case(row.sizes[0])  # a case's files are those of the next, so they are made in turn
        case.call()
        small = self.function(case)
        if case.words is None:
            return Times(small, *(self.function(row.case(size)) for size in row.sizes[1:]))
        small_command = self.warm("-m", "cellsmith", *case.words, repeats=2)
        cold_command = self.cold("-m", "cellsmith", *case.words)
        usual = self.function(row.case(row.sizes[1]))
        case = row.case(row.sizes[2])
        large = self.function(case)
        large_command = self.warm("-m", "cellsmith", *case.words)
        return Times(small, usual, large, cold_command, small_command, large_command)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def as_text(seconds):
    if seconds is None:
        return ""
    return f"{seconds:.1f}" if seconds >= 1 else f"{seconds:#.2g}"


def print_starts(watch):
    """Return the seconds for PyTorch's import and for --help."""
    bare = watch.warm("-c", "import torch", repeats=4)
    helping = watch.warm("-m", "cellsmith", "--help", repeats=4)
    print("| A new process | Cold | Warm |\n|---|--:|--:|")
    print_row("`import torch`", "", as_text(bare))
    print_row("`cellsmith --help`", "", as_text(helping))
    print_row("`cellsmith models`", "", as_text(watch.warm("-m", "cellsmith", "models", repeats=2)))
    scripts = {"relaxes one atom": RELAXING, "homogenizes 20 \N{MULTIPLICATION SIGN} 20 voxels": HOMOGENIZING}
    for deed, script in scripts.items():
        warm = watch.warm("-c", script, repeats=3)
        print_row(f"A script that {deed}", as_text(watch.cold("-c", script)), as_text(warm))
    return bare, helping


def drawing(pictures):
    return MATPLOTLIB + A_PICTURE * pictures if pictures else 0


def check_targets(row, times, bare):
    growth = times.large / times.usual / row.growth
    check(f"{row.title}: growth of the time over that of the job", growth, most=MOST_GROWTH)
    if times.small_command is None:
        return
    small_extra, large_extra = (bare + MOST_START + drawing(count) for count in row.pictures)
    allowed = times.small + small_extra
    check(f"{row.title}: seconds of the small command", times.small_command, most=round(allowed, 2))
    compiling = times.cold_command - times.small_command
    check(f"{row.title}: seconds more when cold", compiling, most=MOST_COMPILING)
    allowed = MOST_SHARE * times.large + large_extra
    check(f"{row.title}: seconds of the large command", times.large_command, most=round(allowed, 2))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("names", nargs="*", default=[""])
    arguments = parser.parse_args()
    rows = [row for row in ROWS if any(name in row.title for name in arguments.names)]
    if not rows:
        parser.error("no row has such a title")
    watch = Stopwatch(processor_time if arguments.cpu else time.perf_counter)
    bare, helping = print_starts(watch)
    print()
    print_row("Job", "Sizes", "Small", "Usual", "Large", "Command: small, cold", "Small", "Large")
    print("|---|---" + "|--:" * len(Times._fields) + "|")
    measured = []
    for row in rows:
        times = watch.row(row)
        print_row(row.title, row.sizes_text, *map(as_text, times))
        measured.append(times)
    print()
    check("seconds for --help", helping, most=MOST_HELP)
    for row, times in zip(rows, measured, strict=True):
        check_targets(row, times, bare)
    conclude()


if __name__ == "__main__":
    main()
