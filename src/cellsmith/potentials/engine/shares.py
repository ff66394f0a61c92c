"""Splits an atom's work into shares that do not depend on each other.

A CPU's program does all of them in turn. On a GPU each share has a program of its own. A warp waits for every
load in turn, so that is what makes a small batch fast, and it keeps what a warp rereads in its cache.
"""

from collections.abc import Iterator, Sequence

from cellsmith.core.kernels.trace import Pointer, Trace, Value


def programs(counts: Sequence[int], triton: bool) -> int:
    """For one atom, whose shares are of several kinds, with `counts` of each."""
    return sum(counts) if triton else 1


def own_shares(k: Trace, counts: Sequence[int]) -> Iterator[tuple[int, Value]]:
    """Yield the kind of each share that this program does, and its number within that kind."""
    if not k.triton:
        for kind, count in enumerate(counts):
            for number in k.range(0, count):
                yield kind, number
        return
    number = k.program % sum(counts)
    for kind, count in enumerate(counts):
        with k.when((number >= 0) & (number < count)):
            yield kind, number
        number = number - count


def own_atom(k: Trace, nodes: Pointer, counts: Sequence[int]) -> Iterator[Value]:
    """Yield this program's atom, if there are that many active ones."""
    place = k.program // sum(counts) if k.triton else k.program
    with k.when(place < nodes[0]):
        yield nodes[place + 1]
