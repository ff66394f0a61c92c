"""The folder for compiled kernels and downloaded models. Nothing in it is used unchecked."""

import hashlib
import os
import sys
from pathlib import Path
from types import ModuleType

from platformdirs import user_cache_path

from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing

CHECKSUM_BYTES = 32  # of SHA-256


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("CELLSMITH_CACHE") or user_cache_path("cellsmith")) / name


def unwritable(error: OSError) -> str:
    return (
        f"cannot write the kernel cache {cache_folder('')} ({error.strerror}); "
        "set CELLSMITH_CACHE to a folder you can write to"
    )


def _read(path: Path) -> bytes:
    """A file that cannot be read counts as empty, and so as damaged."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(content)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def store(folder: str, name: str, content: bytes) -> None:
    """Keep `content` with a checksum, or raise OSError."""
    _write(cache_folder(folder) / name, _checksum(name, content) + content)


def recall(folder: str, name: str) -> bytes | None:
    """What was stored under this name, unless it is missing or damaged."""
    stored = _read(cache_folder(folder) / name)
    content = stored[CHECKSUM_BYTES:]
    return content if stored[:CHECKSUM_BYTES] == _checksum(name, content) else None


def cached_module(folder: str, name: str, source: str) -> ModuleType:
    """Run `source` as a module that has a file, which Triton needs. `name` must change with the source."""
    path = cache_folder(folder) / f"{name}.py"
    if _read(path) != source.encode():
        try:
            _write(path, source.encode())
        except OSError as error:
            raise InputError(unwritable(error)) from error
    module = ModuleType(f"_cellsmith_{folder}_{name}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))  # an import would trust cached bytecode
    return module
