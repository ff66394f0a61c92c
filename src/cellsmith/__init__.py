"""Optimize periodic unit cells, of atoms or of voxels, with the whole loop on the device."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `cellsmith --help` does not wait for PyTorch.
_HOMES = {
    "InputError": "core.errors",
    "UntrustedGPU": "core.trust",
    "join": "core.ranks",
    "load_model": "potentials.loading",
    "LennardJones": "potentials.pairs",
    "Morse": "potentials.pairs",
    "evaluate": "atoms.calls",
    "relax": "atoms.calls",
    "relax_stream": "atoms.calls",
    "elastic": "atoms.studies.elastic",
    "Calculator": "atoms.calculator",
    "homogenize": "voxels.homogenize",
    "Homogenized": "voxels.result",
    "NotConverged": "core.errors",
    "design": "topology.design",
    "MissedTarget": "topology.design",
    "export": "topology.files.export",
    "Design": "topology.result",
    "DesignProblem": "topology.derivatives",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cellsmith' has no attribute {name!r}")
    return getattr(import_module(f"cellsmith.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
