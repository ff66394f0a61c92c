"""Slow, obvious finite elements: Gauss quadrature, an assembled sparse matrix and a direct solve."""

import itertools

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

SHEARS = {2: [(0, 1)], 3: [(1, 2), (0, 2), (0, 1)]}


def hooke(dimension, young, poisson):
    """Plane strain in 2D."""
    lame, shear = young * poisson / (1 + poisson) / (1 - 2 * poisson), young / 2 / (1 + poisson)
    voigt = np.diag([2 * shear] * dimension + [shear] * len(SHEARS[dimension]))
    voigt[:dimension, :dimension] += lame
    return voigt


def strain_matrix(point, spacing, elastic):
    """[Voigt component, corner x component] at a point of the unit voxel."""
    d = len(spacing)
    corners = np.array(list(itertools.product((0, 1), repeat=d)))
    hats = np.where(corners, point, 1 - np.array(point))
    slopes = [(2 * corners[:, a] - 1) / spacing[a] * np.delete(hats, a, 1).prod(1) for a in range(d)]
    if not elastic:
        return np.array(slopes)
    table = np.zeros((d + len(SHEARS[d]), 2**d, d))
    for row, (i, j) in enumerate([(a, a) for a in range(d)] + SHEARS[d]):
        table[row, :, i], table[row, :, j] = slopes[j], slopes[i]
    return table.reshape(len(table), -1)


def assumed_stresses(point, elastic):
    """Pian's stresses [Voigt component, parameter]: each is multilinear in the axes not its own."""
    d = len(point)
    components = [(a,) for a in range(d)] + (SHEARS[d] if elastic else [])
    columns = []
    for row, axes in enumerate(components):
        factors = [(1.0,) if a in axes else (1.0, point[a] - 0.5) for a in range(d)]
        columns += [np.eye(len(components))[row] * np.prod(term) for term in itertools.product(*factors)]
    return np.transpose(columns)


def hybrid_strains(b, stresses, materials):
    """The strains [voxel, point, ...] of the assumed stress that does the same work as the strains `b`."""
    solid = materials.any((1, 2))[:, None, None]
    compliances = np.linalg.inv(np.where(solid, materials, np.eye(materials.shape[-1])))
    flexibility = np.einsum("gvp,evw,gwq->epq", stresses, compliances, stresses, optimize=True)
    parameters = np.linalg.solve(flexibility, np.einsum("gvp,gvi->pi", stresses, b))
    return np.einsum("evw,gwp,epi->egvi", compliances, stresses, parameters, optimize=True)


class Assembled:
    """`materials` is [x, y, (z,) case, case], and fields are [case, component, x, ...]."""

    def __init__(self, materials, spacing, elastic, hybrid=True):
        self.shape = shape = materials.shape[:-2]
        d, cases = len(shape), materials.shape[-1]
        self.components = n = d if elastic else 1
        points = list(itertools.product((0.5 - 0.5 / 3**0.5, 0.5 + 0.5 / 3**0.5), repeat=d))
        b = np.array([strain_matrix(point, spacing, elastic) for point in points])
        self.materials = materials.reshape(-1, cases, cases)
        self.strains = np.broadcast_to(b, (len(self.materials), *b.shape))
        if hybrid:
            stresses = np.array([assumed_stresses(point, elastic) for point in points])
            self.strains = hybrid_strains(b, stresses, self.materials)
        nodes = np.arange(np.prod(shape)).reshape(shape)
        corners = [np.roll(nodes, [-c for c in at], range(d)).ravel() for at in np.ndindex(*[2] * d)]
        self.dofs = (np.array(corners).T[:, :, None] + nodes.size * np.arange(n)).reshape(nodes.size, -1)
        blocks = (self.strains.mT @ self.materials[:, None] @ self.strains).mean(1)
        rows, columns = np.broadcast_arrays(self.dofs[:, :, None], self.dofs[:, None, :])
        self.matrix = scipy.sparse.csc_array((blocks.ravel(), (rows.ravel(), columns.ravel())))
        self.loads = np.zeros((n * nodes.size, cases))
        np.add.at(self.loads, self.dofs, -np.einsum("vi,evc->eic", b.mean(0), self.materials))

    def solve(self):
        held = self.matrix + 1e-11 * scipy.sparse.eye_array(len(self.loads), format="csc")
        return scipy.sparse.linalg.splu(held).solve(self.loads).T.reshape(-1, self.components, *self.shape)

    def gauss_strains(self, u, affine=True):
        """[voxel, Gauss point, Voigt component, case]."""
        strains = np.einsum("egvi,cei->egvc", self.strains, u.reshape(len(u), -1)[:, self.dofs])
        return strains + np.eye(strains.shape[2]) if affine else strains

    def products(self, u, v=None):
        """u_i K_e v_j as [i, j, x, ...]. Without v, both are u with its unit strains."""
        left = self.gauss_strains(u)
        right = left if v is None else self.gauss_strains(v, affine=False)
        q = np.einsum("egvi,evw,egwj->ije", left, self.materials, right, optimize=True) / left.shape[1]
        return q.reshape(*q.shape[:2], *self.shape)

    def tensor(self):
        q = self.products(self.solve())
        return q.reshape(*q.shape[:2], -1).mean(-1)
