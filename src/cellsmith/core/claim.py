"""A job's hold on its files. The first rank takes it for all, so that they agree on what they find."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from cellsmith.core.errors import InputError
from cellsmith.core.inputs import Input, taking
from cellsmith.core.output import check_output, locking

if TYPE_CHECKING:
    from cellsmith.core.ranks import Ranks

Answer = TypeVar("Answer")


def on_first_rank(ranks: "Ranks | None", action: Callable[[], Answer]) -> Answer:
    """Rank 0 acts. Every rank returns its value, or raises its refusal."""
    if ranks is None:
        return action()
    answers: list[Answer] = []
    refusal = None
    if ranks.rank == 0:
        try:
            answers.append(action())
        except (InputError, OSError) as error:
            refusal = error
    answers, refusal = ranks.broadcast((answers, refusal))
    if refusal is not None:
        raise refusal
    return answers[0]


@dataclass(frozen=True)
class Claim:
    inputs: list[Input]

    def path_of(self, name: Path) -> Path:
        """Where an input is read."""
        return next(item.path for item in self.inputs if item.name == name)

    def check_unchanged(self) -> None:
        """Call it before an output is written."""
        for item in self.inputs:
            item.check_unchanged()


@contextmanager
def claiming(
    outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool, ranks: "Ranks | None" = None
) -> Iterator[Claim]:
    """Lock and check the output files, and take the inputs."""
    with ExitStack() as stack:

        def take() -> Claim:
            stack.enter_context(locking(outputs, inputs))
            for path in outputs:
                check_output(path, overwrite)
            return Claim(stack.enter_context(taking(inputs, outputs[0] if outputs else None)))

        yield on_first_rank(ranks, take)
