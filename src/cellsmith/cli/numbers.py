"""Options that take several numbers, as in `--shape 100 x 100` and `--phase 1: E = 2, nu = 0.3`."""

import re
from typing import Any, TypeVar

from typer.core import TyperCommand

from cellsmith.core.errors import InputError

Parsed = TypeVar("Parsed", int, float)

NUMBER = r"[-+]?[\d.][\d.,]*(e[-+]?\d+)?[,;]?"
NAME = r"[^\W\d]+\d{0,2}"  # E, nu, C11
PHASE_NAME = r"(nu|g)\d{0,2}|[ce]\d\d?|alpha|euler|axis|angle"  # those that follow another
LISTED = r"[-+\d.,;e()]*"  # numbers with no space between them
AXIS = r"-?[xyz],?"
# How an option's value ends, and a word that goes on with it.
CONTINUATIONS = [
    (rf"(.*[ =])?{NUMBER}|.* x", NUMBER),  # 100 100, and 100 x 100
    (r"(.* )?\d+", "x"),
    (r".*[:=].*", rf"{NAME}={LISTED}|{PHASE_NAME}|[,;]"),  # 1:E=2 nu=0.3
    (r".*[:=,;]", rf"{NAME}(=.*)?|{NUMBER}({NAME}=.*)?"),  # 1: E= 2, nu
    (r"[^-].*", r"[:=].*"),  # 1 :E =2
    (r"\w+ ?:", r".*\.json([:,].*)?"),  # 1: elastic.json
    (r"(--crop=)?[\d:, ]*:[\d, ]*", r"\d*:[\d:,]*"),  # 0:64 0:64
    (rf"{AXIS}( {AXIS})?", AXIS),  # z, y, x
]


def _continues(value: str, word: str) -> bool:
    return any(
        re.fullmatch(ending, value.lower()) and re.fullmatch(sequel, word.lower())
        for ending, sequel in CONTINUATIONS
    )


class Numbers(TyperCommand):
    """Lets an option be followed by any count of numbers or name=number pairs, which reach it as one text."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined and _continues(joined[-1], word):
                joined[-1] += f" {word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def numbers(option: str, text: str | None, kind: type[Parsed]) -> list[Parsed] | None:
    if text is None:
        return None
    if kind is float and any(re.fullmatch(r"\d+,\d+", word) for word in text.split()):
        advice = "write decimals with a point, and separate numbers by spaces"
        raise InputError(f"{option} {text} is ambiguous: {advice}")
    try:
        return [kind(word) for word in re.split(r"[\sx,]+", text.strip().lower())]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{option} takes {wanted}, not {text!r}") from None


def gathered(option: str, texts: list[str] | None) -> list[float] | None:
    """The numbers of an option that may be repeated."""
    return numbers(option, " ".join(texts), float) if texts else None
