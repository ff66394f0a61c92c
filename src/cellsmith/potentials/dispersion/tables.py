"""D3's data of the elements, in A and eV, from the package tad-dftd3.

Each element has up to 7 reference states, and C6 is tabulated for each pair of them. That matrix is an
integral over frequency of a product of polarizabilities, so few channels c reproduce it:

    C6[a, b] = sum_c signs[c] factors[a, c] factors[b, c]
"""

import io
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from ase.units import Bohr, Hartree
from torch import Tensor

from cellsmith.core.cache import recall, store
from cellsmith.core.errors import InputError
from cellsmith.core.kernels.fingerprint import fingerprint
from cellsmith.core.kernels.trace import Pointer

ELEMENTS = 104  # rows of each table; row 0 is no element's
STATES = 7
# There are two sets of channels. The short one gives each C6 up to radon within 8e-4, and 2e-5 typically.
# The long one is for heavier elements and for molecules, and gives all within 1e-5.
FEW_CHANNELS = 6
CHANNELS = 24
RADON = 86
CACHE_FOLDER = "dispersion"

Table = TypeVar("Table", np.ndarray, Tensor, Pointer)


class ElementData(NamedTuple, Generic[Table]):
    covalent_radii: Table  # [elements], with D3's factor of 4/3
    sizes: Table  # [elements]. A pair has C8 = C6 (its two sizes' product)^2
    pair_radii: Table  # [elements, elements], of zero damping
    states: Table  # [elements, states]: the coordination number of each, or -1 where there is none
    factors: Table  # [2 sets, elements, states, channels]
    signs: Table  # [2 sets, channels]


def package_folder() -> Path:
    """The package is imported only to fill the cache, since that takes seconds."""
    spec = find_spec("tad_dftd3")
    if spec is None or spec.origin is None:
        raise InputError("D3's tables come with the package tad-dftd3: pip install tad-dftd3")
    return Path(spec.origin).parent


def _factorize(c6: np.ndarray, used: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the states that are `used`. Scaled to a unit diagonal, all pairs get a like relative error."""
    matrix = c6[np.ix_(used, used)]
    scale = np.sqrt(matrix.diagonal())
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    largest = np.argsort(-np.abs(values))[:channels]
    factors = np.zeros((len(c6), CHANNELS))
    factors[used, :channels] = scale[:, None] * vectors[:, largest] * np.sqrt(np.abs(values[largest]))
    signs = np.zeros(CHANNELS)
    signs[:channels] = np.sign(values[largest])
    return factors.reshape(ELEMENTS, STATES, CHANNELS), signs


def _from_package() -> ElementData[np.ndarray]:
    import torch
    from tad_dftd3.data import R4R2
    from tad_dftd3.reference import Reference
    from tad_mctc.data.radii import COV_D3, VDW_PAIRWISE

    cpu = torch.device("cpu")
    reference = Reference(device=cpu, dtype=torch.float64)
    states = reference.cn.numpy()
    c6 = Hartree * Bohr**6 * reference.c6.permute(0, 2, 1, 3).reshape(states.size, states.size).numpy()
    known = states.ravel() >= 0
    light = np.arange(ELEMENTS).repeat(STATES) <= RADON
    sets = [_factorize(c6, known & light, FEW_CHANNELS), _factorize(c6, known, CHANNELS)]
    return ElementData(
        covalent_radii=Bohr * COV_D3(cpu, torch.float64).numpy()[:ELEMENTS],
        sizes=np.sqrt(3**0.5 * Bohr * R4R2(device=cpu, dtype=torch.float64).numpy()[:ELEMENTS]),
        pair_radii=Bohr * VDW_PAIRWISE(cpu, torch.float64).numpy().clip(min=1),  # an idle lane divides by it
        states=states,
        factors=np.array([factors for factors, _ in sets]),
        signs=np.array([signs for _, signs in sets]),
    )


@cache
def element_data() -> ElementData[np.ndarray]:
    """The cache serves for as long as the package's version and this module stay the same."""
    sources = (package_folder() / "__version__.py", Path(__file__))
    name = fingerprint([path.read_text(encoding="utf-8") for path in sources])
    stored = recall(CACHE_FOLDER, name)
    if stored is not None:
        return ElementData(**np.load(io.BytesIO(stored)))
    data = _from_package()
    packed = io.BytesIO()
    np.savez(packed, **data._asdict())
    with suppress(OSError):  # the next run is then as slow to start as this one
        store(CACHE_FOLDER, name, packed.getvalue())
    return data
