"""Optimize periodic unit cells, of atoms or of voxels, with the whole loop on the device."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Names load on first use, so that `cellsmith --help` does not wait for PyTorch.
_HOMES = {
    "InputError": "core.errors",
    "UntrustedGPU": "core.trust",
    "join": "core.ranks",
    "load_model": "potentials.loading",
    "D3": "potentials.dispersion.d3",
    "LennardJones": "potentials.pairs",
    "Morse": "potentials.pairs",
    "Sum": "potentials.sums",
    "evaluate": "atoms.calls",
    "relax": "atoms.calls",
    "relax_stream": "atoms.calls",
    "elastic": "atoms.studies.elastic",
    "relax_files": "atoms.jobs.calls",
    "evaluate_files": "atoms.jobs.calls",
    "elastic_files": "atoms.jobs.calls",
    "phonons": "atoms.studies.phonons.calls",
    "phonons_files": "atoms.studies.phonons.calls",
    "Calculator": "atoms.calculator",
    "homogenize": "voxels.homogenize",
    "Homogenized": "voxels.result",
    "NotConverged": "core.errors",
    "design": "topology.design",
    "MissedTarget": "topology.design",
    "Interrupted": "topology.files.checkpoint",
    "export": "topology.files.export",
    "Design": "topology.result",
    "DesignProblem": "topology.derivatives",
    "read_image": "voxels.files.images",
    "voxelize": "voxels.geometry.voxelize",
    "neb": "atoms.bands.calls",
    "neb_files": "atoms.bands.calls",
    "Band": "atoms.bands.band",
    "md": "atoms.md.calls",
    "md_files": "atoms.md.calls",
    "Simulation": "atoms.md.calls",
}
__all__ = [
    "D3",
    "Band",
    "Calculator",
    "Design",
    "DesignProblem",
    "Homogenized",
    "InputError",
    "Interrupted",
    "LennardJones",
    "MissedTarget",
    "Morse",
    "NotConverged",
    "Simulation",
    "Sum",
    "UntrustedGPU",
    "design",
    "elastic",
    "elastic_files",
    "evaluate",
    "evaluate_files",
    "export",
    "homogenize",
    "join",
    "load_model",
    "md",
    "md_files",
    "neb",
    "neb_files",
    "phonons",
    "phonons_files",
    "read_image",
    "relax",
    "relax_files",
    "relax_stream",
    "voxelize",
]

if TYPE_CHECKING:  # editors and type checkers see each name, and no name besides
    from cellsmith.atoms.bands.band import Band
    from cellsmith.atoms.bands.calls import neb, neb_files
    from cellsmith.atoms.calculator import Calculator
    from cellsmith.atoms.calls import evaluate, relax, relax_stream
    from cellsmith.atoms.jobs.calls import elastic_files, evaluate_files, relax_files
    from cellsmith.atoms.md.calls import Simulation, md, md_files
    from cellsmith.atoms.studies.elastic import elastic
    from cellsmith.atoms.studies.phonons.calls import phonons, phonons_files
    from cellsmith.core.errors import InputError, NotConverged
    from cellsmith.core.ranks import join
    from cellsmith.core.trust import UntrustedGPU
    from cellsmith.potentials.dispersion.d3 import D3
    from cellsmith.potentials.loading import load_model
    from cellsmith.potentials.pairs import LennardJones, Morse
    from cellsmith.potentials.sums import Sum
    from cellsmith.topology.derivatives import DesignProblem
    from cellsmith.topology.design import MissedTarget, design
    from cellsmith.topology.files.checkpoint import Interrupted
    from cellsmith.topology.files.export import export
    from cellsmith.topology.result import Design
    from cellsmith.voxels.files.images import read_image
    from cellsmith.voxels.geometry.voxelize import voxelize
    from cellsmith.voxels.homogenize import homogenize
    from cellsmith.voxels.result import Homogenized
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'cellsmith' has no attribute {name!r}")
        return getattr(import_module(f"cellsmith.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
