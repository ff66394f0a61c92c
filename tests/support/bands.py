"""Small pairs of ends, and a surface whose passes are known."""

import numpy as np
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc100
from ase.calculators.calculator import Calculator
from ase.constraints import FixAtoms

import cellsmith


def morse(device="cpu", **options):
    return cellsmith.Morse(r0=2.6, epsilon=0.3, rho0=5, rcut1=1.5, rcut2=1.8, device=device, **options)


def vacancy(repeat=(2, 2, 2), seed=None):
    """An atom of copper moves to the site beside it, which is empty."""
    start = bulk("Cu", cubic=True) * repeat
    end = start.copy()
    end.positions[1] = start.positions[0]
    for n, atoms in enumerate((start, end)):
        del atoms[0]
        if seed is not None:
            atoms.rattle(0.03, seed=2 * seed + n)
    return start, end


def adatom():
    """It hops to the next hollow, on a slab whose lowest layer is fixed."""
    start = fcc100("Cu", (3, 2, 2), vacuum=5)
    start.set_constraint(FixAtoms(mask=start.get_tags() == 2))
    add_adsorbate(start, "Cu", 1.7, "hollow")
    start.info.clear()
    end = start.copy()
    end.positions[-1] += start.cell[0] / 3
    return start, end


class Landscape(Calculator):
    """One atom in the field `height(x, y)`, in a trough along z = 0. It counts its calls."""

    implemented_properties = ("energy", "forces")

    def __init__(self, height):
        super().__init__()
        self.height = lambda r: height(r[0], r[1]) + r[2] ** 2
        self.calls = 0

    def calculate(self, atoms, properties, changes):
        super().calculate(atoms)
        self.calls += 1
        (place,) = atoms.positions
        slopes = [self.height(place + 1e-20j * axis).imag / 1e-20 for axis in np.eye(3)]
        self.results = {"energy": self.height(place), "forces": -np.array([slopes])}


def across(first, last):
    return Atoms("H", [(*first, 0)]), Atoms("H", [(*last, 0)])
