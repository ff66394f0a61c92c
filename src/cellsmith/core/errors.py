"""The error that a caller can fix, and the warning that a result is unfinished."""


class InputError(ValueError):
    """An argument, option or file is wrong. The message names the cause; the command exits with 2."""


class NotConverged(RuntimeWarning):
    """A solve or a relaxation stopped at its limit, or a structure failed."""
