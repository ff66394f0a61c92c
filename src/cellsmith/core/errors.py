"""The error that a caller can fix."""


class InputError(ValueError):
    """An argument, option or file is wrong. The message names the cause; the command exits with 2."""
