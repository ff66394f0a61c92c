"""Checks of one option each. They return it in its plain type, or raise an InputError that names it."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

from cellsmith.core.errors import InputError


def as_choice(name: str, given: object, choices: Collection[str]) -> str:
    """In any case, and with any spaces around it."""
    text = str(given).strip().lower()
    if text not in choices:
        raise InputError(f"unknown {name} {given!r}; choose from {', '.join(choices)}")
    return text


def as_number(name: str, given: object) -> float:
    if not _lies_between(given, -math.inf, math.inf):
        raise InputError(f"{name} must be a finite number, not {given!r}")
    return _as_float(given)


def as_positive(name: str, given: object, below: float = math.inf) -> float:
    if not _lies_between(given, 0, below):
        limit = f" below {below:g}" if below < math.inf else ""
        raise InputError(f"{name} must be a positive number{limit}, not {given!r}")
    return _as_float(given)


def as_in_range(name: str, given: object, least: float, most: float) -> float:
    """Both ends are allowed."""
    if not least <= _as_float(given) <= most:
        raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {given!r}")
    return _as_float(given)


def as_whole_number(name: str, given: object, least: int, most: float = math.inf) -> int:
    if not (isinstance(given, Integral) and least <= int(given) <= most):
        limits = f" from {least:,} to {most:,}" if most < math.inf else f", at least {least:,}"
        raise InputError(f"{name} must be a whole number{limits}, not {given!r}")
    return int(given)


def as_flag(name: str, given: object) -> bool:
    if not isinstance(given, Integral | np.bool_) or given not in (0, 1):
        raise InputError(f"{name} must be True or False, not {given!r}")
    return bool(given)


def check_function(name: str, given: object) -> None:
    """None stands for no function."""
    if given is not None and not callable(given):
        raise InputError(f"{name} must be a function, not {given!r}")


def _as_float(given: object) -> float:
    """NaN, which lies in no range, for what no float can hold."""
    try:
        return float(given) if isinstance(given, Real) else math.nan
    except OverflowError:
        return math.nan


def _lies_between(given: object, low: float, high: float) -> bool:
    return low < _as_float(given) < high
