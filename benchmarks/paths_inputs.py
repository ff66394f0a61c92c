"""Seeded inputs for paths.py. No constant of cellsmith was tuned on them."""

import ase.io
import numpy as np
import tifffile
import trimesh
from ase.build import add_adsorbate, bulk, fcc111
from ase.constraints import FixAtoms
from ase.data import atomic_numbers, covalent_radii
from homogenize import blobs
from measuring import scratch
from PIL import Image
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

METALS = ["Al", "Ni", "Cu", "Pd", "Ag", "Pt", "Au"]
CATIONS = ["Mg", "Ca", "Sr", "Ba", "Zn", "Cd"]
ANIONS = ["O", "S", "Se", "Te"]
VOXELS_A_GRAIN = 200


def alloy(repeats, rng=None):
    """A rattled fcc solid solution, which has no symmetry."""
    rng = rng or np.random.default_rng(0)
    atoms = bulk("Cu", a=3.85, cubic=True) * repeats
    atoms.symbols = rng.choice(METALS, len(atoms))
    atoms.rattle(0.03, rng=rng)
    return atoms


def alloys(count):
    rng = np.random.default_rng(0)
    return [alloy((1, 1, rng.integers(1, 3)), rng) for _ in range(count)]


def crystals(count):
    """Binary compounds with their full symmetry, at a guessed lattice constant."""
    rng = np.random.default_rng(0)
    made = []
    for _ in range(count):
        pair = [rng.choice(CATIONS), rng.choice(ANIONS)]
        bond = 1.05 * sum(covalent_radii[atomic_numbers[symbol]] for symbol in pair)
        kind, edge = [("rocksalt", 2), ("zincblende", 2.31), ("wurtzite", 1.63)][rng.integers(3)]
        made.append(bulk("".join(pair), kind, a=edge * bond))
    return made


def slabs(count):
    """Oxygen on 2 x 2 x 3 atoms of a metal, whose lowest layer is fixed."""
    rng = np.random.default_rng(0)
    made = []
    for _ in range(count):
        slab = fcc111(rng.choice(METALS), (2, 2, 3), vacuum=7, periodic=True)
        add_adsorbate(slab, "O", 1.4, "fcc")
        del slab.info["adsorbate_info"]
        slab.rattle(0.02, rng=rng)
        slab.set_constraint(FixAtoms(range(4)))
        made.append(slab)
    return made


def hops(count, repeats=(2, 2, 2)):
    """Start, end, start, end and so on, of a vacancy's hop in dilute alloys of copper."""
    rng = np.random.default_rng(0)
    made = []
    for _ in range(count):
        start = bulk("Cu", a=3.63, cubic=True) * repeats
        start.symbols[rng.integers(2, len(start))] = rng.choice(METALS)
        end = start.copy()
        end.positions[1] = start.positions[0]
        made += [start[1:], end[1:]]
    return made


def folder(name):
    path = scratch(name)
    path.mkdir(exist_ok=True)
    return path


def cif_folder(count):
    path = folder(f"{count}-cifs")
    for number, atoms in enumerate(crystals(count)):
        ase.io.write(path / f"{number}.cif", atoms)
    return path


def particles(shape):
    return blobs(*shape, solid=0.3)


def scan(shape):
    """Porous, and cut from a larger image, so that its faces do not match."""
    return blobs(*np.add(shape, 8), solid=0.6)[(slice(8, None),) * len(shape)]


def tiff_scan(shape):
    tifffile.imwrite(path := scratch("scan.tif"), scan(shape).T, photometric="minisblack", compression="zlib")
    return path


def png_slices(shape):
    path = folder(f"{shape[2]}-slices")
    for number, picture in enumerate(scan(shape).T):
        Image.fromarray(picture).save(path / f"{number}.png")
    return path


def ball(triangles):
    """An STL file of 20 x 4^n triangles."""
    subdivisions = round(np.emath.logn(4, triangles / 20))
    trimesh.creation.icosphere(subdivisions).export(path := scratch("ball.stl"))
    return path


def polycrystal(edge):
    """Files of Voronoi grains and of their random orientations."""
    count = edge**3 // VOXELS_A_GRAIN
    seeds = KDTree(np.random.default_rng(0).uniform(0, edge, (count, 3)), boxsize=edge)
    grains = 1 + seeds.query(np.moveaxis(np.indices((edge,) * 3), 0, -1))[1]
    np.save(image := scratch("grains.npy"), grains)
    angles = Rotation.random(count, 0).as_euler("ZXZ", degrees=True) % 360
    rows = np.column_stack([np.arange(1, count + 1), angles])
    np.savetxt(table := scratch("euler.csv"), rows, "%g", ",", header="grain,phi1,Phi,phi2", comments="")
    return image, table
