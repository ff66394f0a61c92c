"""The equation of a cell: div(C G grad u) = 0, for a field u with one or several components.

The table G takes the gradient d_a u_i to the *strain*: the Voigt strain with engineering shear, or the
temperature gradient. A material is the symmetric matrix C on it. A load case is one unit macroscopic strain,
and so also a row of the effective tensor. In 2D, K is the planar bulk modulus: lambda + mu in plane strain.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import numpy as np

from cellsmith.core import voigt
from cellsmith.core.errors import InputError
from cellsmith.voxels import defaults
from cellsmith.voxels.physics import anisotropy
from cellsmith.voxels.physics.bounds import enclosing_moduli, shifted_mean
from cellsmith.voxels.physics.material import Material, Rows

AXES = "xyz"
SINGULAR = 1e-13  # eigenvalues below this share of the largest belong to loads that nothing resists
NEGLIGIBLE = 1e3 * SINGULAR  # a modulus below this share of the largest entry comes of such an eigenvalue
Moduli = dict[str, float]  # K and G, or k


@dataclass(frozen=True)
class Physics(ABC):
    dimension: int

    tensor_name: ClassVar[str]
    directional_name: ClassVar[str]  # of what `directional` gives
    constants_name: ClassVar[str]
    field_names: ClassVar[tuple[str, str]]  # of the strain, and of the response to it
    response_sign: ClassVar[int]  # the response is this times C times the strain

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """Of the load cases. Each is spelt with the axes that it involves, in their order."""

    @property
    @abstractmethod
    def component_axes(self) -> Sequence[int | None]:
        """The axis along which each component of u points, or None for a scalar."""

    @property
    @abstractmethod
    def gradient(self) -> np.ndarray:
        """G [case, component, axis]."""

    @cached_property
    def components(self) -> int:
        return len(self.component_axes)

    @cached_property
    def cases(self) -> int:
        return len(self.names)

    @cached_property
    def unit_loads(self) -> np.ndarray:
        """The symmetric gradient [case, component, axis] of each unit macroscopic strain."""
        return self.gradient / self.gradient.sum((1, 2), keepdims=True)

    @property
    def planar(self) -> bool:
        """Whether there is a choice between plane strain and plane stress."""
        return False

    def tensor(self, material: Material, plane: str = defaults.PLANE) -> np.ndarray:
        return self.tensors([material], plane)[0]

    def tensors(self, materials: Sequence[Material], plane: str = defaults.PLANE) -> np.ndarray:
        """C [material, case, case], in the image's axes."""
        if self.dimension == 3 and any(material.planar for material in materials):
            rows = self.cases
            raise InputError(f"a phase has a 2D {self.tensor_name}, and a 3D cell needs {rows} x {rows}")
        tensors = np.empty((len(materials), self.cases, self.cases))
        crystals = []
        for place, material in enumerate(materials):
            if material.stiffness or material.conductivities:
                crystals.append(place)
            else:
                tensors[place] = self._isotropic_tensor(material, plane)
        if crystals:
            whole = self._in_space([materials[place] for place in crystals], plane)
            tensors[crystals] = whole[:, self._in_cell][:, :, self._in_cell]
        return tensors

    @property
    def _in_cell(self) -> list[int]:
        """The cases of a 3D cell that this one has."""
        return list(range(self.cases)) if self.dimension == 3 else anisotropy.IN_PLANE[self.cases]

    def _in_space(self, materials: Sequence[Material], plane: str) -> np.ndarray:
        """The 3D tensors, in the image's axes. Under plane stress, they have no response out of the plane."""
        space = type(self)(3)

        @cache  # thousands of grains share one
        def own(rows: Rows) -> np.ndarray:
            return anisotropy.in_space(np.array(rows), space.cases)

        tensors = []
        for material in materials:
            rows = material.stiffness or material.conductivities
            tensors.append(own(rows) if rows else space._isotropic_tensor(material, plane))
        whole = _in_image_axes(tensors, materials)
        if self.planar and plane == "stress":
            return relaxed(whole, np.isin(range(space.cases), self._in_cell))
        return whole

    def thermal_stresses(self, materials: Sequence[Material], plane: str = defaults.PLANE) -> np.ndarray:
        """beta [material, case], in the image's axes: the stress is C strain - beta dT."""
        alphas = _in_image_axes([np.array(m.expansion or np.zeros((3, 3))) for m in materials], materials)
        strains = np.einsum("vij,mij->mv", LinearElasticity(3).gradient, alphas)
        return np.einsum("mvw,mw->mv", self._in_space(materials, plane), strains)[:, self._in_cell]

    def as_matrix(self, strain: np.ndarray) -> np.ndarray:
        """The symmetric gradient [component, axis] of a strain."""
        return strain[self.unit_loads.argmax(0)] * self.unit_loads.max(0)

    @abstractmethod
    def _isotropic_tensor(self, material: Material, plane: str) -> np.ndarray: ...

    @abstractmethod
    def isotropic_parts(self) -> dict[str, np.ndarray]:
        """The tensors of which an isotropic one is the sum, when each is multiplied by its modulus."""

    @abstractmethod
    def mean_moduli(self, tensor: np.ndarray) -> Moduli:
        """Those of the tensor's isotropic part: its (Voigt) average over all orientations."""

    @abstractmethod
    def constants(self, tensor: np.ndarray) -> dict[str, float | None]: ...

    @abstractmethod
    def directional(self, tensor: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The modulus along unit vectors [..., axis]."""

    @abstractmethod
    def convention(self, plane: str) -> str:
        """How to read a tensor, in words."""

    @abstractmethod
    def constrained_components(self, periods: np.ndarray) -> np.ndarray:
        """The combinations [row, component] of u that cannot grow freely along a piece with these periods."""

    @abstractmethod
    def _shifts(self, reference: Moduli) -> Moduli:
        """Hashin and Shtrikman's shift of each modulus, for a reference material."""

    @cached_property
    def _projections(self) -> np.ndarray:
        """[modulus, case, case]: a mean modulus is the sum of these times the tensor's entries."""
        entries = np.eye(self.cases**2).reshape(-1, self.cases, self.cases)
        moduli = np.array([list(self.mean_moduli(entry).values()) for entry in entries])
        return moduli.T.reshape(-1, self.cases, self.cases)

    def _from_moduli(self, moduli: np.ndarray) -> np.ndarray:
        """Isotropic tensors from [..., modulus]."""
        return np.tensordot(moduli, np.array(list(self.isotropic_parts().values())), 1)

    def isotropic_means(self, tensors: np.ndarray) -> np.ndarray:
        """The averages of tensors [..., case, case] over all orientations."""
        return self._from_moduli(np.einsum("mij,...ij->...m", self._projections, tensors))

    def is_isotropic(self, tensors: np.ndarray) -> bool:
        """Whether all of [..., case, case] are, to within rounding."""
        departures = abs(tensors - self.isotropic_means(tensors)).max((-2, -1))
        return bool((departures <= SINGULAR * abs(tensors).max((-2, -1))).all())

    def bounds(self, tensors: Sequence[np.ndarray], fractions: Sequence[float]) -> dict[str, Moduli]:
        """Bounds on each mean modulus, from the phases' tensors.

        Those of Hashin and Shtrikman, in Walpole's form for any number of phases, hold where the phases are
        arranged isotropically.
        """
        present = np.flatnonzero(fractions)
        shares = np.array(fractions)[present]
        phases = np.array(tensors)[present]
        softest, stiffest = enclosing_moduli(phases, self.isotropic_parts())
        means = {
            "reuss": shifted_mean(phases, shares, np.zeros_like(phases[0])),
            "hashin_shtrikman_lower": shifted_mean(phases, shares, self._shift(softest)),
            "hashin_shtrikman_upper": shifted_mean(phases, shares, self._shift(stiffest)),
            "voigt": np.tensordot(shares, phases, 1),
        }
        moduli = {kind: self.mean_moduli(mean) for kind, mean in means.items()}
        return {name: {kind: moduli[kind][name] for kind in means} for name in self.isotropic_parts()}

    def _shift(self, reference: Moduli) -> np.ndarray:
        return self._from_moduli(np.array(list(self._shifts(reference).values())))


@dataclass(frozen=True)
class LinearElasticity(Physics):
    tensor_name = "stiffness"
    directional_name = "Young's modulus"
    constants_name = "Engineering constants"
    field_names = ("strain", "stress")
    response_sign = 1

    @property
    def names(self) -> list[str]:
        return list(voigt.NAMES[self.dimension])

    @property
    def component_axes(self) -> Sequence[int | None]:
        return range(self.dimension)

    @cached_property
    def gradient(self) -> np.ndarray:
        table = np.zeros((self.cases, self.dimension, self.dimension))
        for case, (i, j) in enumerate(voigt.PAIRS[self.dimension]):
            table[case, i, j] = table[case, j, i] = 1
        return table

    @property
    def planar(self) -> bool:
        return self.dimension == 2

    def _isotropic_tensor(self, material: Material, plane: str) -> np.ndarray:
        return isotropic(self.dimension, material.young, material.poisson, plane)

    def isotropic_parts(self) -> dict[str, np.ndarray]:
        return {"K": from_lame(self.dimension, 1, 0), "G": from_lame(self.dimension, -2 / self.dimension, 1)}

    def mean_moduli(self, tensor: np.ndarray) -> Moduli:
        d = self.dimension
        bulk = tensor[:d, :d].sum() / d**2
        trace = np.trace(tensor[:d, :d]) + 2 * np.trace(tensor[d:, d:])
        return {"K": float(bulk), "G": float((trace - d * bulk) / (2 * self.cases - 2))}

    def constants(self, tensor: np.ndarray) -> dict[str, float | None]:
        """nu_xy is the contraction along y under a stress along x, and None where x or y has no stiffness."""
        compliance = _inverse(tensor)
        moduli = _or_zero(1 / compliance.diagonal(), tensor)
        result: dict[str, float | None] = {}
        for case, name in enumerate(self.names):
            result[f"E_{name[0]}" if case < self.dimension else f"G_{name}"] = float(moduli[case])
        for i, j in itertools.permutations(range(self.dimension), 2):
            ratio = float(-compliance[i, j] * moduli[i]) if moduli[i] and moduli[j] else None
            result[f"nu_{AXES[i]}{AXES[j]}"] = ratio
        return result | self.mean_moduli(tensor)

    def directional(self, tensor: np.ndarray, directions: np.ndarray) -> np.ndarray:
        stress = np.stack(
            [directions[..., i] * directions[..., j] for i, j in voigt.PAIRS[self.dimension]], -1
        )
        return _or_zero(1 / np.einsum("...i,ij,...j", stress, _inverse(tensor), stress), tensor)

    def convention(self, plane: str) -> str:
        order = f"Voigt order {' '.join(self.names)}, engineering shear"
        return f"{order}; plane {plane}, K = (C11 + 2 C12 + C22) / 4" if self.planar else order

    def constrained_components(self, periods: np.ndarray) -> np.ndarray:
        """The piece follows the others by a rigid rotation."""
        return periods

    def _shifts(self, reference: Moduli) -> Moduli:
        d = self.dimension
        bulk, shear = reference["K"], reference["G"]
        ratio = (d * d * bulk + 2 * (d + 1) * (d - 2) * shear) / (2 * d * (bulk + 2 * shear)) if shear else 0
        return {"K": 2 * (d - 1) / d * shear, "G": shear * ratio}


@dataclass(frozen=True)
class Conduction(Physics):
    tensor_name = "conductivity"
    directional_name = "Conductivity"
    constants_name = "Principal values"
    field_names = ("gradient", "flux")
    response_sign = -1

    @property
    def names(self) -> list[str]:
        return list(AXES[: self.dimension])

    @property
    def component_axes(self) -> Sequence[int | None]:
        return (None,)

    @cached_property
    def gradient(self) -> np.ndarray:
        return np.eye(self.dimension)[:, None, :]

    def _isotropic_tensor(self, material: Material, plane: str) -> np.ndarray:
        return material.conductivity * np.eye(self.dimension)

    def isotropic_parts(self) -> dict[str, np.ndarray]:
        return {"k": np.eye(self.dimension)}

    def mean_moduli(self, tensor: np.ndarray) -> Moduli:
        return {"k": float(np.trace(tensor) / self.dimension)}

    def constants(self, tensor: np.ndarray) -> dict[str, float | None]:
        result: dict[str, float | None] = {}
        for number, value in enumerate(np.linalg.eigvalsh(tensor)[::-1], start=1):
            result[f"k_{number}"] = float(max(value, 0))
        return result | self.mean_moduli(tensor)

    def directional(self, tensor: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return np.einsum("...i,ij,...j", directions, tensor, directions)

    def convention(self, plane: str) -> str:
        return f"axes {' '.join(self.names)}"

    def constrained_components(self, periods: np.ndarray) -> np.ndarray:
        return np.ones((1, 1))

    def _shifts(self, reference: Moduli) -> Moduli:
        return {"k": (self.dimension - 1) * reference["k"]}


def _in_image_axes(tensors: Sequence[np.ndarray], materials: Sequence[Material]) -> np.ndarray:
    return anisotropy.in_image_axes(np.array(tensors), [m.euler or (0, 0, 0) for m in materials])


def relaxed(tensors: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """[..., case, case], responding only in the cases `kept` [..., case]: the compliance block's inverse.

    It comes from eliminating the others, which needs no inverse of a nearly incompressible tensor.
    """
    for case in range(tensors.shape[-1]):
        column = tensors[..., case]
        pivot = column[..., case]
        shares = column / np.where(kept[..., case] | (pivot <= 0), np.inf, pivot)[..., None]
        tensors = tensors - column[..., None] * shares[..., None, :]
    return tensors * (kept[..., None] & kept[..., None, :])


def physics_of(materials: Iterable[Material], dimension: int) -> Physics:
    """The one for which these materials have constants."""
    if any(material.elastic for material in materials):
        return LinearElasticity(dimension)
    return Conduction(dimension)


def isotropic(dimension: int, young: float, poisson: float, plane: str = defaults.PLANE) -> np.ndarray:
    """The Voigt stiffness, with engineering shear."""
    shear = young / (2 * (1 + poisson))
    plane_stress = dimension == 2 and plane == "stress"
    lame = 2 * shear * poisson / (1 - poisson if plane_stress else 1 - 2 * poisson)
    return from_lame(dimension, lame, shear)


def from_lame(dimension: int, lame: float, shear: float) -> np.ndarray:
    normal = np.array([1.0 if i == j else 0.0 for i, j in voigt.PAIRS[dimension]])
    return lame * np.outer(normal, normal) + shear * np.diag(1 + normal)


def _inverse(tensor: np.ndarray) -> np.ndarray:
    """The inverse, huge in the directions where the tensor is singular."""
    values, vectors = np.linalg.eigh(tensor)
    return vectors / np.maximum(values, SINGULAR * values.max() or 1e-300) @ vectors.T


def _or_zero(moduli: np.ndarray, tensor: np.ndarray) -> np.ndarray:
    return np.where(moduli > max(NEGLIGIBLE * tensor.max(), 1e-290), moduli, 0.0)
