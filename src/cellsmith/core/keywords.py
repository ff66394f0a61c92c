"""A wrong keyword is the caller's error like any other, so it is an InputError that lists the right ones."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from cellsmith.core.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def known_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Refuse the keywords that `function` does not spell out."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]

    @wraps(function)
    def checked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        unknown = sorted(keywords.keys() - names)
        if unknown:
            raise InputError(f"unknown option {', '.join(unknown)}; the options are {', '.join(names)}")
        return function(*args, **keywords)

    return checked
