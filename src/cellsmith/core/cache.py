"""The folder for compiled kernels and downloaded models."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from platformdirs import user_cache_path

from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("CELLSMITH_CACHE") or user_cache_path("cellsmith")) / name


def cached_module(folder: str, name: str, source: str) -> ModuleType:
    """Import `source` from a file, which both compilers need. `name` must change whenever the kernel does."""
    path = cache_folder(folder) / f"{name}.py"
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.write_text(source)
        except OSError as error:
            raise InputError(
                f"cannot write the kernel cache ({error}); set CELLSMITH_CACHE to a folder you can write to"
            ) from error
    spec = importlib.util.spec_from_file_location(f"_cellsmith_{folder}_{name}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
