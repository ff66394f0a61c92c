"""A reader yields frames. Each is built on its own, so that each can fail alone."""

from collections.abc import Callable

from ase import Atoms

from cellsmith.core.errors import InputError

Frame = Callable[[], Atoms]


def failing(reason: str) -> Frame:
    def frame() -> Atoms:
        raise InputError(reason)

    return frame
