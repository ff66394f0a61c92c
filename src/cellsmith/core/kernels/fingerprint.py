"""Short names for content, which are the same in every process. They key the cache of kernels."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import torch

LITERALS = (int, float, str, type(None), torch.dtype, np.generic)  # whose repr is exact


def digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:20]


def _spell(value: object) -> str:
    if isinstance(value, LITERALS):
        return repr(value)
    parts: Sequence[object]
    if isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, torch.Tensor | np.ndarray):
        array = np.asarray(value)
        parts = (array.dtype.str, array.shape, digest(array.tobytes()))
    elif is_dataclass(value):
        parts = [getattr(value, field.name) for field in fields(value)]
    elif hasattr(value, "fingerprint"):
        parts = (value.fingerprint,)
    else:
        raise TypeError(f"a {type(value).__name__} is not plain data")
    return f"{type(value).__name__}({','.join(map(_spell, parts))})"


def fingerprint(value: object) -> str:
    """Of numbers, text, arrays, and containers and dataclasses of them. Anything else is a TypeError."""
    return digest(_spell(value))


def _stamps() -> list[tuple[int, int]]:
    return [(status.st_ctime_ns, status.st_size) for status in map(os.stat, _SOURCE_FILES)]


def source_is_unchanged() -> bool:
    """Since the package was imported. Reading it all again would take a sixth of a kernel's compilation."""
    try:
        return _stamps() == _IMPORTED_STAMPS
    except OSError:
        return False


_SOURCE_FILES = sorted(Path(__file__).parents[2].rglob("*.py"), key=str)
_IMPORTED_STAMPS = _stamps()
IMPORTED_SOURCE = digest(b"\0".join(file.read_bytes() for file in _SOURCE_FILES))
